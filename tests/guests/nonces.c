/* Signs with the key in the file that its argument names, and prints the signature in hex. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "guest.h"
#include <openssl/ec.h>
#include <openssl/pem.h>

static EVP_PKEY *load_key(void) {
    BIO *file = BIO_new_file(arguments[0], "r");
    CHECK(file);
    EVP_PKEY *key = PEM_read_bio_PrivateKey(file, NULL, NULL, NULL);
    CHECK(key);
    BIO_free(file);
    return key;
}

static void sign(EVP_PKEY *key, const EVP_MD *digest) {
    static unsigned char signature[512];
    size_t size = sizeof signature;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    CHECK(EVP_DigestSignInit(context, NULL, digest, NULL, key) > 0);
    if (EVP_DigestSign(context, signature, &size, (const unsigned char *)"a transcript", 12) <= 0)
        printf("failed %zu", size);
    for (size_t i = 0; i < size; i++)
        printf("%02x", signature[i]);
    puts("");
}

SCENARIO(own_nonce) { sign(load_key(), NULL); }

static BIGNUM *inverse, *r;

static int sign_with_prepared_nonce(int type, const unsigned char *digest, int digest_size,
                                    unsigned char *signature, unsigned *size, const BIGNUM *,
                                    const BIGNUM *, EC_KEY *key) {
    int (*own)(int, const unsigned char *, int, unsigned char *, unsigned *, const BIGNUM *,
               const BIGNUM *, EC_KEY *);
    EC_KEY_METHOD_get_sign(EC_KEY_OpenSSL(), &own, NULL, NULL);
    return own(type, digest, digest_size, signature, size, inverse, r, key);
}

/* Replaces ECDSA as an engine does, with a nonce from the random generator alone. It first prints the
 * nonce's inverse, which any domain could find in its memory. */
SCENARIO(random_nonce) {
    EC_KEY *numbers = EVP_PKEY_get1_EC_KEY(load_key());
    CHECK(numbers && ECDSA_sign_setup(numbers, NULL, &inverse, &r));
    puts(BN_bn2hex(inverse));
    ECDSA_SIG *(*compute)(const unsigned char *, int, const BIGNUM *, const BIGNUM *, EC_KEY *);
    EC_KEY_METHOD *method = EC_KEY_METHOD_new(EC_KEY_OpenSSL());
    EC_KEY_METHOD_get_sign(method, NULL, NULL, &compute);
    EC_KEY_METHOD_set_sign(method, sign_with_prepared_nonce, NULL, compute);
    EVP_PKEY *key = EVP_PKEY_new();
    CHECK(EC_KEY_set_method(numbers, method) && EVP_PKEY_assign_EC_KEY(key, numbers));
    sign(key, EVP_sha256());
}
