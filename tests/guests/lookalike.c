/* Has a function with the name of one of OpenSSL's, whose output is not safe to release. */
#include "guest.h"

enum { LINE = 64 };

static char file[PAGE];

__attribute__((noipa)) int EVP_DigestSignFinal(const char *key, char *signature, size_t *size) {
    memcpy(signature, key, *size = LINE);
    return 1;
}

SCENARIO(sign) {
    char signature[LINE];
    size_t size = sizeof signature;
    CHECK(read(open_to_read(arguments[0]), file, sizeof file) > 0);
    CHECK(EVP_DigestSignFinal(strchr(file, '\n') + 1, signature, &size));
    emit(signature, size);
}
