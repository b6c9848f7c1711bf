/* located SECRET: checks a guess with two functions that are alike, and says what each finds. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* From libcrypto. It takes the same path whatever it compares. */
int CRYPTO_memcmp(const void *, const void *, size_t);

static char secret[8];

#define CHECKER(name)                                                                              \
    __attribute__((noipa)) static void name(void) {                                                \
        if (CRYPTO_memcmp(secret, "password", sizeof secret) != 0) dprintf(1, #name " says no\n"); \
        fsync(1);                                                                                  \
    }

CHECKER(first)
CHECKER(second)

int main(int count, char **words) {
    if (count != 2 || read(open(words[1], O_RDONLY), secret, sizeof secret) < 0) return 2;
    first();
    second();
}
