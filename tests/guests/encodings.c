// Prints what one function makes of a secret file. Each is the kind of boundary that could be released.
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define TRANSFORM(name) __attribute__((noipa)) int name(unsigned char *out, const unsigned char *in, int size)

static const unsigned char PUBLIC[32] = "everyone knows these 32 bytes...";

TRANSFORM(copy) {
    memcpy(out, in, size);
    return size;
}

TRANSFORM(hex) {
    for (int i = 0; i < 2 * size; i++) out[i] = "0123456789abcdef"[in[i / 2] >> (i % 2 ? 0 : 4) & 15];
    return 2 * size;
}

TRANSFORM(base64) { return EVP_EncodeBlock(out, in, size); }

TRANSFORM(substitute) {
    for (int i = 0; i < size; i++) out[i] = in[i] * 167 + PUBLIC[i % 32];
    return size;
}

TRANSFORM(encipher) {
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    EVP_EncryptInit(context, EVP_aes_256_cbc(), PUBLIC, PUBLIC);
    EVP_EncryptUpdate(context, out, &size, in, size);
    return size;
}

// By its labels, each byte of the output depends on all of the input. Only its values give it away.
TRANSFORM(smear) {
    unsigned char sum = 0;
    for (int i = 0; i < size; i++) sum += in[i];
    for (int i = 0; i < size; i++) out[i] = in[size - 1 - i] ^ sum;
    return size;
}

TRANSFORM(mac) { return HMAC(EVP_sha256(), in, size, PUBLIC, sizeof PUBLIC, out, NULL) ? 32 : 0; }

// Only the second MAC is printed. The first is a key.
static inline __attribute__((always_inline)) int derive(unsigned char *out, const unsigned char *in, int size) {
    static unsigned char key[32];
    return mac(out, key, mac(key, in, size));
}

int main(int, char **words) {
    static unsigned char secret[64], out[256];
    int size = fread(secret, 1, sizeof secret, fopen(words[2], "r"));
#define OFFER(name) if (!strcmp(words[1], #name)) return write(1, out, name(out, secret, size)) < 0
    OFFER(copy);
    OFFER(hex);
    OFFER(base64);
    OFFER(substitute);
    OFFER(encipher);
    OFFER(smear);
    OFFER(mac);
    OFFER(derive);
    return 2;
}
