// A library that makes the process which preloads it $BALLAST bytes larger, with no two pages alike.
#include <stdlib.h>

size_t *ballast;

__attribute__((constructor)) static void fill(void) {
    size_t count = atol(getenv("BALLAST")) / sizeof *ballast;
    if (!(ballast = malloc(count * sizeof *ballast))) abort();
    for (size_t index = 0; index < count; index++) ballast[index] = index * 0x9e3779b97f4a7c15;
}
