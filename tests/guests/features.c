/* Prints the instruction sets that glibc and OpenSSL will use. */
#include "guest.h"
#include <openssl/crypto.h>
#include <sys/platform/x86.h>

static void show(const char *name, int used) {
    if (used)
        puts(name);
}

SCENARIO(show) {
    unsigned long first, second;
    CHECK(sscanf(OPENSSL_info(OPENSSL_INFO_CPU_SETTINGS), "OPENSSL_ia32cap=%lx:%lx", &first, &second) == 2);
    show("glibc:sse4_2", CPU_FEATURE_ACTIVE(SSE4_2));
    show("glibc:avx2", CPU_FEATURE_ACTIVE(AVX2));
    show("glibc:avx512f", CPU_FEATURE_ACTIVE(AVX512F));
    show("openssl:sse4_2", first >> 52 & 1);
    show("openssl:aes", first >> 57 & 1);
    show("openssl:avx2", second >> 5 & 1);
    show("openssl:avx512f", second >> 16 & 1);
}
