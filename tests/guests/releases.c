/* Makes many releases with no system call between, and then lets the last result out. */
#include "guest.h"

static unsigned char secret[SECRET_SIZE];

__attribute__((noipa)) unsigned char parity(int round) { return (secret[0] + round) & 1; }

/* The arguments are the secret's file and the count. */
static unsigned char release_many(void) {
    unsigned char last = 0;
    int count = atoi(arguments[1]);
    read_secret(arguments[0], secret);
    for (int round = 0; round < count; round++)
        last = '0' + parity(round);
    return last;
}

SCENARIO(prints) {
    unsigned char last = release_many();
    emit(&last, 1);
}

/* The file is the owner's, so the twin writes to it without leaving. */
SCENARIO(writes) {
    int fd = open(arguments[2], O_WRONLY);
    unsigned char last = release_many();
    CHECK(write(fd, &last, 1) == 1);
    for (;;)
        ((volatile unsigned char *)secret)[1]++;
}

/* A store through a labelled address stops the process where it is. */
SCENARIO(stops) {
    static volatile unsigned char table[256];
    table[secret[release_many() & 1]] = 1;
    CHECK(table[0] == 2);
}
