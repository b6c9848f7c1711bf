// Small programs whose traces are known: `traced compute|bounce|hold|flicker|dwell FILE...`.

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static _Alignas(4096) long buffers[2][1024];
static volatile long sink;

KEPT static int load(const char *path, long *buffer) {
    int fd = open(path, O_RDONLY);
    return read(fd, buffer, sizeof buffers[0]) <= 0 || close(fd);
}

KEPT static long square(const long *number) { return *number * *number; }

KEPT static void compute(void) {
    access("/", F_OK);  // Only home can do this.
    sink = square(buffers[0]);
}

int main(int argc, char **argv) {
    // A twin has no arguments, and would go home to read one.
    volatile int bounces = !strcmp(argv[1], "bounce"), flickers = !strcmp(argv[1], "flicker");
    for (int file = 2; file < argc; file++)
        if (load(argv[file], buffers[file - 2])) return 1;
    if (!strcmp(argv[1], "compute")) compute();
    for (int round = 0; round < 100 && bounces; round++) compute();
    if (bounces) return write(1, buffers[0], 1) != -1;
    for (int round = 0; round < 1000 && flickers; round++) {
        __asm__ volatile("mov %0, %%rax; xor %%eax, %%eax" : : "m"(buffers[0][0]) : "rax");
        access("/", F_OK);
    }
    if (!strcmp(argv[1], "dwell"))
        for (compute();;) sink = square(buffers[0]);
    return 0;
}
