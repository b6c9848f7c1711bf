// Uses a key through GnuTLS, as user.py describes.
#include <gnutls/abstract.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", gnutls_strerror(status));
        exit(1);
    }
}

// GnuTLS 3.8.4 has this, and OAEP with it.
extern int gnutls_x509_spki_set_rsa_oaep_params(gnutls_x509_spki_t, gnutls_digest_algorithm_t, const gnutls_datum_t *)
    __attribute__((weak));

static void decrypt(gnutls_privkey_t key, const char *padding, char *hex, gnutls_datum_t *result) {
    gnutls_datum_t ciphertext, label = {(unsigned char *)"label", 5};
    if (!strcmp(padding, "oaep")) {
        gnutls_x509_spki_t parameters;
        check(gnutls_x509_spki_init(&parameters));
        check(gnutls_x509_spki_set_rsa_oaep_params(parameters, GNUTLS_DIG_SHA256, &label));
        check(gnutls_privkey_set_spki(key, parameters, 0));
    }
    check(gnutls_hex_decode2(&(gnutls_datum_t){(unsigned char *)hex, strlen(hex)}, &ciphertext));
    check(gnutls_privkey_decrypt_data(key, 0, &ciphertext, result));
}

int main(int count, char **arguments) {
    gnutls_datum_t content, result, message = {(unsigned char *)"a message", 9};
    gnutls_privkey_t key;
    check(gnutls_load_file(arguments[2], &content));
    check(gnutls_privkey_init(&key));
    gnutls_x509_crt_fmt_t form = content.data[0] == 0x30 ? GNUTLS_X509_FMT_DER : GNUTLS_X509_FMT_PEM;
    check(gnutls_privkey_import_x509_raw(key, &content, form, NULL, 0));
    gnutls_pk_algorithm_t algorithm = gnutls_privkey_get_pk_algorithm(key, NULL);
    gnutls_sign_algorithm_t scheme = !strcmp(arguments[3], "pss")         ? GNUTLS_SIGN_RSA_PSS_RSAE_SHA256
                                     : algorithm == GNUTLS_PK_EDDSA_ED25519 ? GNUTLS_SIGN_EDDSA_ED25519
                                     : algorithm == GNUTLS_PK_EDDSA_ED448   ? GNUTLS_SIGN_EDDSA_ED448
                                                                            : gnutls_pk_to_sign(algorithm, GNUTLS_DIG_SHA256);
    if (strcmp(arguments[1], "decrypt"))
        check(gnutls_privkey_sign_data2(key, scheme, 0, &message, &result));
    else
        decrypt(key, arguments[3], arguments[count - 1], &result);
    if (!strcmp(arguments[1], "keep"))
        result = content;
    for (unsigned at = 0; at < result.size; at++)
        printf("%02x", result.data[at]);
    puts("");
}
