// signers KEY THREADS COUNT: each thread makes COUNT signatures of a digest.
#include <openssl/pem.h>
#include <pthread.h>

static EVP_PKEY *key;
static int count;

static void *sign(void *unused) {
    unsigned char digest[32] = {1}, signature[512];
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    EVP_PKEY_sign_init(context);
    EVP_PKEY_CTX_set_signature_md(context, EVP_sha256());
    for (int index = 0; index < count; index++)
        if (EVP_PKEY_sign(context, signature, &(size_t){sizeof signature}, digest, sizeof digest) != 1) exit(1);
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 4 || !(key = PEM_read_bio_PrivateKey(BIO_new_file(argv[1], "r"), NULL, NULL, NULL))) return 1;
    pthread_t threads[atoi(argv[2])];
    count = atoi(argv[3]);
    for (int index = 0; index < atoi(argv[2]); index++)
        if (pthread_create(&threads[index], NULL, sign, NULL)) return 1;
    for (int index = 0; index < atoi(argv[2]); index++) pthread_join(threads[index], NULL);
}
