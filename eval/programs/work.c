// work sign|hash|encrypt|compress FILE SECONDS: does that with the file again and again. It prints the seconds
// that the first time took, the median of the later times, and whether the work was on labelled bytes.
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <openssl/pem.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <zlib.h>

enum { MOST_TIMES = 1 << 16, SLACK = 4096 };

static unsigned char *input, *output;
static int size;
static EVP_PKEY *key;

static void require(int success, const char *what) {
    if (!success) errx(1, "%s failed", what);
}

// Each returns how many bytes of output it made.

static size_t sign(void) {
    size_t length = SLACK;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    require(EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key), "starting to sign");
    require(EVP_DigestSign(context, output, &length, (const unsigned char *)"a transcript", 12), "signing");
    EVP_MD_CTX_free(context);
    return 0;  // The signature is released, so it is the key file that shows the labels.
}

static size_t hash(void) {
    unsigned length;
    require(EVP_Digest(input, size, output, &length, EVP_sha256(), NULL), "hashing");
    return length;
}

// The key is secret too: it is the start of the file.
static size_t encrypt(void) {
    static const unsigned char nonce[12];
    int length, rest;
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    require(EVP_EncryptInit(context, EVP_aes_256_gcm(), input, nonce), "starting to encrypt");
    require(EVP_EncryptUpdate(context, output, &length, input, size), "encrypting");
    require(EVP_EncryptFinal(context, output + length, &rest), "finishing");
    EVP_CIPHER_CTX_free(context);
    return length;
}

static size_t gzip(void) {
    z_stream stream = {.next_in = input, .avail_in = size, .next_out = output, .avail_out = size + SLACK};
    require(deflateInit2(&stream, 6, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY) == Z_OK, "starting");
    require(deflate(&stream, Z_FINISH) == Z_STREAM_END && deflateEnd(&stream) == Z_OK, "compressing");
    return stream.total_out;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *one, const void *other) {
    return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

static void load(const char *path) {
    struct stat status;
    int fd = open(path, O_RDONLY);
    require(fd >= 0 && fstat(fd, &status) == 0, "opening the file");
    input = malloc(size = status.st_size), output = malloc(size + SLACK);
    for (int done = 0, length; done < size; done += length)
        require((length = read(fd, input + done, size - done)) > 0, "reading the file");
}

int main(int argc, char **argv) {
    static double times[MOST_TIMES];
    require(argc == 4, "reading the arguments");
    const char *name = argv[1];
    size_t (*work)(void) = !strcmp(name, "sign") ? sign : !strcmp(name, "hash") ? hash : !strcmp(name, "encrypt") ? encrypt : gzip;
    load(argv[2]);
    require(OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CONFIG, NULL), "starting OpenSSL");
    if (work == sign) require(!!(key = PEM_read_bio_PrivateKey(BIO_new_mem_buf(input, size), 0, 0, 0)), "decoding");

    double start = now();
    size_t length = work(), count = 0;
    dprintf(1, "%.9f ", now() - start);
    for (double end = now() + atof(argv[3]); count < MOST_TIMES && (start = now()) < end; count++) {
        work();
        times[count] = now() - start;
    }
    qsort(times, count, sizeof *times, ascending);
    int refused = write(open("/dev/null", O_WRONLY), length ? output : input, length ? length : size) < 0 && errno == EACCES;
    dprintf(1, "%.9f %s\n", times[count / 2], refused ? "labelled" : "public");
}
