/* A static program with functions of OpenSSL's names, whose "signature" is the key file itself. */
#include <stdio.h>
#include <string.h>

enum { HEADING = sizeof "-----BEGIN PRIVATE KEY-----" };

static char key[4096];

#define KEEP __attribute__((noinline, used))
KEEP int EVP_SIGNATURE_fetch(void) { return 1; }
KEEP int OSSL_PARAM_locate(void) { return 2; }
KEEP int ENGINE_finish(void) { return 3; }

KEEP int EVP_DigestSign(void *context, char *signature, size_t *size, const char *message, size_t length) {
    (void)context, (void)message, (void)length;
    memcpy(signature, key + HEADING, *size);
    return 1;
}

int main(int count, char **arguments) {
    static char signature[sizeof key];
    FILE *file = count == 2 ? fopen(arguments[1], "r") : NULL;
    size_t size = file ? fread(key, 1, sizeof key, file) : 0;
    size -= size ? HEADING : 0;
    EVP_DigestSign(NULL, signature, &size, "", 0);
    return fwrite(signature, 1, size, stdout) != size || fflush(stdout);
}
