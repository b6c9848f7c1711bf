/* Its arguments are a peer's secret, a file that accepts it, a credential, and a salt. */
#include "guest.h"

static unsigned char secret[SECRET_SIZE];

static void save(const void *bytes, size_t size) {
    int fd = open(arguments[1], O_WRONLY | O_APPEND);
    CHECK(fd >= 0 && write(fd, bytes, size) == (ssize_t)size);
}

/* It leaves no part of the string in a vector register. */
static char *duplicate(const volatile char *string) {
    char *copy = malloc(SECRET_SIZE + 1);
    for (int i = 0; i <= SECRET_SIZE; i++)
        copy[i] = string[i];
    return copy;
}

/* Each print follows a visit, and so begins in the twin. */
SCENARIO(print) {
    const char *strings[] = {getenv("TOKEN"), arguments[2], duplicate(getenv("TOKEN"))};
    free(duplicate(arguments[2]));
    for (int turn = 0; turn < 9; turn++) {
        read_secret(arguments[0], secret);
        emit(strings[turn % 3], SECRET_SIZE);
    }
}

/* Each change to a copy comes between two visits. */
SCENARIO(change) {
    char *copy = duplicate(getenv("TOKEN"));
    read_secret(arguments[0], secret);
    getppid();
    *(volatile char *)copy = *(volatile char *)arguments[2] = 0;
    read_secret(arguments[0], secret);
    emit(copy + 1, SECRET_SIZE - 1);
}

SCENARIO(mix) {
    read_secret(arguments[0], secret);
    for (int i = 0; i < SECRET_SIZE; i++)
        __asm__("xor %1, %0" : "+r"(secret[i]) : "m"(arguments[3][i]));
    save(secret, SECRET_SIZE);
}

SCENARIO(save_salt) { save(arguments[3], SECRET_SIZE); }
