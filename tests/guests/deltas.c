/* Computes with the secret in the file that its argument names, going home after each step. */
#define main run_scenario
#include "guest.h"
#undef main
#include <emmintrin.h>
#include <openssl/pem.h>
#include <sys/time.h>

/* A twin reads its own host's clock and random generator, so the libraries get these instead. */
int getentropy(void *buffer, size_t size) { return memset(buffer, 7, size), 0; }
int clock_gettime(clockid_t, struct timespec *now) { return *now = (struct timespec){1, 0}, 0; }
int gettimeofday(struct timeval *now, void *) { return *now = (struct timeval){1, 0}, 0; }
time_t time(time_t *now) { return now ? *now = 1 : 1; }

__attribute__((noinline)) static void erase_stack(void) {
    char below[16 * PAGE];
    explicit_bzero(below, sizeof below);
}

/* The loader leaves readings of the time-stamp counter on the stack, so scenarios run on a clean part. */
int main(int argc, char **argv) {
    char gap[2 * PAGE];
    explicit_bzero(gap, sizeof gap);
    erase_stack();
    return run_scenario(argc, argv);
}

static uint8_t secret[SECRET_SIZE];
static volatile uint64_t result;

static void go_home(void) { emit("", 0); }

static void load_secret(void) {
    read_secret(arguments[0], secret);
    go_home();
}

SCENARIO(arithmetic) {
    load_secret();
    for (int i = 0; i < SECRET_SIZE; i++) {
        result = result * 31 + secret[i] / 3 + (secret[i] > 100);
        go_home();
    }
}

/* The secret chooses which pages are read for the first time. */
static void look_up(volatile uint8_t *table) {
    load_secret();
    for (int i = 0; i < SECRET_SIZE; i++)
        result = table[secret[i] * PAGE];
    go_home();
}

SCENARIO(zeroed_table) {
    static uint8_t table[256 * PAGE];
    look_up(table);
}

/* Its pages held data at the first move, and map the zero page when they are read again. */
SCENARIO(discarded_table) {
    uint8_t *table = memset(map_pages(256, PROT_READ | PROT_WRITE, MAP_PRIVATE), 1, 256 * PAGE);
    load_secret();
    CHECK(madvise(table, 256 * PAGE, MADV_DONTNEED) == 0);
    look_up(table);
}

SCENARIO(initialised_table) {
    static uint8_t table[256 * PAGE] = {1};
    look_up(table);
}

/* Each store changes memory for one secret, and leaves it as it was for the other. */
SCENARIO(same_or_changed) {
    load_secret();
    for (int i = 0; i < 4; i++) {
        result = secret[i] & 1;
        go_home();
    }
}

SCENARIO(registers) {
    load_secret();
    long call = 1, word = *(long *)secret;
    __m128i vector = _mm_loadu_si128((__m128i *)secret);
    long double real = word;
    __asm__ volatile("paddb %1, %1; fsqrt; add %3, %3; syscall"
                     : "+a"(call), "+x"(vector), "+t"(real), "+b"(word)
                     : "D"(STDOUT_FILENO), "S"(""), "d"(0)
                     : "rcx", "r11", "cc");
    go_home();
}

SCENARIO(heap) {
    load_secret();
    uint8_t *copy = memcpy(malloc(SECRET_SIZE), secret, SECRET_SIZE);
    copy[0] ^= copy[1];
    go_home();
    copy = realloc(copy, 100 * PAGE);
    copy[PAGE] = copy[0] + 1;
    free(copy);
    go_home();
}

/* The control: what a branch copies is not tracked. */
SCENARIO(branch) {
    load_secret();
    if (secret[0] & 1)
        result = 1;
    go_home();
}

/* sign KEY ADDRESS COUNT: loads a key as a server does, and makes signatures in the page at ADDRESS. */
SCENARIO(sign) {
    struct {
        size_t size;
        uint8_t bytes[512];
    } *signature = (void *)strtoul(arguments[1], NULL, 0);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(signature, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == signature);

    BIO *file = BIO_new_file(arguments[0], "r");
    EVP_PKEY *key = PEM_read_bio_PrivateKey(file, NULL, NULL, NULL);
    CHECK(key && BIO_free(file));
    go_home();
    for (uint16_t message = 0; message < atoi(arguments[2]); message++) {
        EVP_MD_CTX *context = EVP_MD_CTX_new();
        signature->size = sizeof signature->bytes;
        CHECK(EVP_DigestSignInit(context, NULL, NULL, NULL, key) > 0);
        CHECK(EVP_DigestSign(context, signature->bytes, &signature->size, (void *)&message, 2) > 0);
        EVP_MD_CTX_free(context);
        go_home();
    }
    EVP_PKEY_free(key);
    go_home();
}

/* Authenticates the file's own text under a public key, in one call and then in pieces. */
SCENARIO(authenticate) {
    uint8_t text[100], code[EVP_MAX_MD_SIZE];
    size_t size = sizeof code;
    CHECK(read(open_to_read(arguments[0]), text, sizeof text) == sizeof text);
    EVP_PKEY *key = EVP_PKEY_new_raw_private_key(EVP_PKEY_HMAC, NULL, (uint8_t *)"public", 6);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    CHECK(EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key) > 0);
    printf("%d ", EVP_DigestSign(context, code, &size, text, sizeof text));
    CHECK(EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key) > 0);
    printf("%d\n", EVP_DigestUpdate(context, text, sizeof text));
}
