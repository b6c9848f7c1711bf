/* `watchful KEY` signs once for each line that it reads. It prints whether that worked, and how many bytes of its
 * memory have changed: inside the signature and its length, and anywhere else. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/rsa.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_RANGES = 256, COPY_SIZE = 64 << 20 };

static struct range { unsigned char *start, *end; } ranges[MOST_RANGES];
static int range_count;
static unsigned char digest[32], *copy;
static struct { unsigned char before[4096], signature[4096]; size_t length; } output;

/* All that the program can write, but for the copy and the part of the stack that is below `frame`. */
static void list_memory(unsigned char *frame) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512], access[8];
    range_count = 0;
    for (struct range range; fgets(line, sizeof line, maps);) {
        sscanf(line, "%p-%p %7s", (void **)&range.start, (void **)&range.end, access);
        if (strcmp(access, "rw-p") || (uintptr_t)range.start >> 44) continue;
        if (range.start <= frame && frame < range.end) range.start = frame;
        ranges[range_count++] = range;
    }
    fclose(maps);
}

static __attribute__((noinline)) void sign(RSA *rsa, EC_KEY *ec, EVP_PKEY *key, unsigned char *frame) {
    size_t room = EVP_PKEY_get_size(key), inside = 0, outside = 0;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    EVP_DigestSignInit(context, NULL, NULL, NULL, key);
    memset(&output, 0, sizeof output);
    output.length = room;
    list_memory(frame);
    unsigned char *kept = copy;
    for (struct range *range = ranges; range < ranges + range_count; kept += range->end - range->start, range++)
        memcpy(kept, range->start, range->end - range->start);

    int has_signed = rsa  ? RSA_private_encrypt(sizeof digest, digest, output.signature, rsa, RSA_PKCS1_PADDING) > 0
                     : ec ? ECDSA_sign(0, digest, sizeof digest, output.signature, (unsigned *)&output.length, ec)
                          : EVP_DigestSign(context, output.signature, &output.length, digest, sizeof digest);

    kept = copy;
    for (struct range *range = ranges; range < ranges + range_count; range++)
        for (unsigned char *byte = range->start; byte < range->end; byte++) {
            int is_output = (size_t)(byte - output.signature) < room ||
                            (size_t)(byte - (unsigned char *)&output.length) < sizeof output.length;
            *(is_output ? &inside : &outside) += *byte != *kept++;
        }
    printf("%d %zu %zu\n", has_signed, inside, outside + (output.length > room));
    fflush(stdout);
}

int main(int count, char **arguments) {
    FILE *file = count == 2 ? fopen(arguments[1], "r") : NULL;
    EVP_PKEY *key = file ? PEM_read_PrivateKey(file, NULL, NULL, NULL) : NULL;
    if (!key) return 1;
    RSA *rsa = EVP_PKEY_get1_RSA(key);
    EC_KEY *ec = EVP_PKEY_get1_EC_KEY(key);
    copy = mmap(NULL, COPY_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    puts("loaded");
    fflush(stdout);
    for (char line[8]; fgets(line, sizeof line, stdin);) sign(rsa, ec, key, __builtin_frame_address(0));
}
