/* Stores a secret over its own arguments or environment, and then prints what /proc shows of them. */
#include "travel.h"

static void show(const char *path) {
    static char text[1 << 16];
    int fd = open_to_read(path);
    /* A secret that is in use keeps its page open. */
    volatile char touched = arguments[2][0] + getenv("ROOM")[0];
    ssize_t size = read(fd, text, sizeof text);
    (void)touched;
    emit(text, size < 0 ? 0 : size);
}

static void show_both(void) {
    show("/proc/self/cmdline");
    show("/proc/self/environ");
}

static char *target(void) { return strcmp(arguments[3], "argument") == 0 ? arguments[2] : getenv("ROOM"); }

SCENARIO(copies) {
    load();
    memcpy(target(), secret, SECRET_SIZE);
    show_both();
}

SCENARIO(reads) {
    read_secret(arguments[0], target());
    show_both();
}

/* A secret on the stack does not keep a later title from showing. */
SCENARIO(retitles) {
    unsigned char local[SECRET_SIZE];
    read_secret(arguments[0], local);
    verify(local);
    memcpy(target(), "new title", 9);
    show_both();
}
