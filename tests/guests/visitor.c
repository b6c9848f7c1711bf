/* `visitor obey SECRET ORDERS`: does as each line of a pipe says, and answers with a line. */
#include "guest.h"
#include <dlfcn.h>

static volatile unsigned char secret[SECRET_SIZE];

/* Takes the process to the secret's owner, and makes no system call. */
static const char *use(void) {
    CHECK(secret[0] == 'Z');
    return "used";
}

static const char *load(const char *path) {
    int fd = open(path, O_RDONLY);
    if (fd < 0) return strerror(errno);
    CHECK(read(fd, (void *)secret, SECRET_SIZE) == SECRET_SIZE && close(fd) == 0);
    return "loaded";
}

static const char *fill(size_t size) {
    const char *outcome = use();
    char *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(block != MAP_FAILED);
    /* What has been made read-only takes memory too. */
    for (size_t at = 0; at < size; at += 1 << 20)
        CHECK(mprotect(memset(block + at, 1, 1 << 20), 1 << 20, PROT_READ) == 0);
    return outcome;
}

SCENARIO(obey) {
    FILE *orders = fopen(arguments[1], "r+");
    for (char line[300]; fgets(line, sizeof line, orders);) {
        const char *order = strtok(line, " \n"), *argument = strtok(NULL, "\n");
        if (!strcmp(order, "load")) puts(load(arguments[0]));
        if (!strcmp(order, "use")) puts(use());
        if (!strcmp(order, "fill")) puts(fill(strtoul(argument, NULL, 10) << 20));
        if (!strcmp(order, "plug")) puts(dlopen(argument, RTLD_NOW) ? "plugged" : dlerror());
        while (!strcmp(order, "linger")) use();
    }
}
