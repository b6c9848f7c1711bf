/* Reads a peer's secret, computes with it, and writes to the peer's log, going home between each. */
#include "guest.h"

static void go_home(void) { getppid(); }

SCENARIO(read_and_log) {
    unsigned char secret[SECRET_SIZE];
    int fd = open_to_read(arguments[0]);
    CHECK(read(fd, secret, 4) == 4);
    go_home();
    CHECK(read(fd, secret + 4, SECRET_SIZE - 4) == SECRET_SIZE - 4);
    go_home();
    /* The test's secret ends with its own checksum, so a read that skipped or repeated anything shows. */
    unsigned char sum = 0;
    for (int i = 0; i < SECRET_SIZE - 1; i++) sum = sum * 3 + secret[i];
    if (sum != secret[SECRET_SIZE - 1]) puts("damaged");
    int log = open(arguments[1], O_WRONLY | O_APPEND);
    CHECK(log >= 0);
    go_home();
    CHECK(write(log, "entry\n", 6) == 6);
    puts("written");
}
