/* Signs with the key in a file, by each of OpenSSL's older interfaces: `signer SCENARIO KEY`.
 * Each scenario writes out a signature of MESSAGE, with SHA-256. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "guest.h"
#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/rsa.h>
#include <pthread.h>

static const unsigned char MESSAGE[] = "a message";
static unsigned char digest[32], signature[1024];

static EVP_PKEY *load_from(FILE *file) {
    CHECK(file && SHA256(MESSAGE, sizeof MESSAGE - 1, digest));
    EVP_PKEY *key = PEM_read_PrivateKey(file, NULL, NULL, NULL);
    CHECK(key);
    return key;
}

static EVP_PKEY *load(void) { return load_from(fopen(arguments[0], "r")); }

static size_t sign(EVP_PKEY *key, unsigned char *output) {
    size_t size = sizeof signature;
    int is_eddsa = EVP_PKEY_is_a(key, "ED25519") || EVP_PKEY_is_a(key, "ED448");
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    CHECK(EVP_DigestSignInit(context, NULL, is_eddsa ? NULL : EVP_sha256(), NULL, key) == 1);
    CHECK(EVP_DigestSign(context, output, &size, MESSAGE, sizeof MESSAGE - 1) == 1);
    EVP_MD_CTX_free(context);
    return size;
}

static void emit_parts(ECDSA_SIG *parts) {
    unsigned char *end = signature;
    CHECK(parts);
    emit(signature, i2d_ECDSA_SIG(parts, &end));
}

SCENARIO(digest_sign) { emit(signature, sign(load(), signature)); }

SCENARIO(sign_final) {
    unsigned size;
    EVP_PKEY *key = load();
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    CHECK(EVP_SignInit(context, EVP_sha256()) && EVP_SignUpdate(context, MESSAGE, sizeof MESSAGE - 1));
    CHECK(EVP_SignFinal(context, signature, &size, key));
    emit(signature, size);
}

SCENARIO(rsa_sign) {
    unsigned size;
    RSA *key = EVP_PKEY_get1_RSA(load());
    CHECK(RSA_sign(NID_sha256, digest, sizeof digest, signature, &size, key));
    emit(signature, size);
}

/* The program pads with a key that is only public, so the owner gets the whole block. */
SCENARIO(own_padding) {
    unsigned char block[sizeof signature];
    RSA *key = EVP_PKEY_get1_RSA(load());
    CHECK(RSA_padding_add_PKCS1_PSS(RSAPublicKey_dup(key), block, digest, EVP_sha256(), sizeof digest));
    CHECK(RSA_private_encrypt(RSA_size(key), block, signature, key, RSA_NO_PADDING) == RSA_size(key));
    emit(signature, RSA_size(key));
}

SCENARIO(ecdsa_sign) {
    unsigned size;
    EC_KEY *key = EVP_PKEY_get1_EC_KEY(load());
    CHECK(ECDSA_sign(0, digest, sizeof digest, signature, &size, key));
    emit(signature, size);
}

SCENARIO(ecdsa_do_sign) {
    EC_KEY *key = EVP_PKEY_get1_EC_KEY(load());
    emit_parts(ECDSA_do_sign(digest, sizeof digest, key));
}

SCENARIO(ecdsa_do_sign_ex) {
    EC_KEY *key = EVP_PKEY_get1_EC_KEY(load());
    emit_parts(ECDSA_do_sign_ex(digest, sizeof digest, NULL, NULL, key));
}

SCENARIO(duplicate) { emit(signature, sign(EVP_PKEY_dup(load()), signature)); }

/* As Apache keeps a key through a restart. */
SCENARIO(encode_and_decode) {
    unsigned char *der = NULL;
    int size = i2d_PrivateKey(load(), &der);
    emit(signature, sign(d2i_AutoPrivateKey(NULL, (const unsigned char **)&der, size), signature));
}

/* The next program gets the text that this one read, and never opens the file. A copy by branching has no tripwire. */
SCENARIO(hand_on) {
    static char text[8192];
    static volatile char copy[sizeof text];
    size_t size = fread(text, 1, sizeof text - 1, fopen(arguments[0], "r"));
    for (size_t at = 0; at < size; at++)
        while (copy[at] != text[at])
            copy[at]++;
    execl(program, program, "from_text", copy, NULL);
    CHECK(!"exec");
}

SCENARIO(from_text) {
    emit(signature, sign(load_from(fmemopen(arguments[0], strlen(arguments[0]), "r")), signature));
}

static void *sign_often(void *key) {
    unsigned char own[sizeof signature];
    for (int round = 0; round < 20; round++) {
        size_t size = sign(key, own);
        EVP_MD_CTX *context = EVP_MD_CTX_new();
        CHECK(EVP_DigestVerifyInit(context, NULL, NULL, NULL, key) == 1);
        CHECK(EVP_DigestVerify(context, own, size, MESSAGE, sizeof MESSAGE - 1) == 1);
    }
    return NULL;
}

SCENARIO(threads) {
    pthread_t threads[4];
    EVP_PKEY *key = load();
    for (int n = 0; n < 4; n++) CHECK(!pthread_create(&threads[n], NULL, sign_often, key));
    for (int n = 0; n < 4; n++) CHECK(!pthread_join(threads[n], NULL));
    emit(signature, sign(key, signature));
}

/* What is signed goes to the owner, so it must not hold the secret in the second file. */
SCENARIO(secret_input) {
    unsigned size;
    EC_KEY *key = EVP_PKEY_get1_EC_KEY(load());
    read_secret(arguments[1], digest);
    CHECK(ECDSA_sign(0, digest, sizeof digest, signature, &size, key));
    emit(signature, size);
}

SCENARIO(secret_number) {
    size_t size = 0;
    BIGNUM *number = NULL;
    EVP_PKEY *key = load();
    const char *name = EVP_PKEY_is_a(key, "RSA") ? OSSL_PKEY_PARAM_RSA_D : OSSL_PKEY_PARAM_PRIV_KEY;
    if (EVP_PKEY_is_a(key, "ED25519"))
        CHECK(EVP_PKEY_get_octet_string_param(key, name, signature, sizeof signature, &size));
    else
        CHECK(EVP_PKEY_get_bn_param(key, name, &number) && (size = BN_bn2bin(number, signature)));
    emit(signature, size);
}
