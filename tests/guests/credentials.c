/* Its arguments are a peer's secret, a file that accepts it, a credential, and a salt. */
#include "guest.h"

static unsigned char secret[SECRET_SIZE];

static void save(const void *bytes, size_t size) {
    int fd = open(arguments[1], O_WRONLY | O_APPEND);
    CHECK(fd >= 0 && write(fd, bytes, size) == (ssize_t)size);
}

/* Each print follows a visit, and so begins in the twin. */
SCENARIO(print) {
    const char *strings[] = {getenv("TOKEN"), arguments[2], strdup(getenv("TOKEN"))};
    free(strdup(arguments[2]));
    for (int turn = 0; turn < 9; turn++) {
        read_secret(arguments[0], secret);
        emit(strings[turn % 3], SECRET_SIZE);
    }
}

/* Each change to a copy comes between two visits. */
SCENARIO(change) {
    char *copy = strdup(getenv("TOKEN"));
    read_secret(arguments[0], secret);
    getppid();
    *(volatile char *)copy = *(volatile char *)arguments[2] = 0;
    read_secret(arguments[0], secret);
    emit(copy + 1, SECRET_SIZE - 1);
}

/* As string functions do, it leaves a piece in a register that nothing else uses, and a spill of it on the stack. */
static __attribute__((noinline)) void spill(const char *piece) {
    volatile char frame[3 * PAGE];
    __asm__ volatile("movdqu %1, %%xmm15; movdqu %%xmm15, %0" : "=m"(frame[5]) : "m"(*piece) : "xmm15", "memory");
}

/* Before the twin is planted, and between visits. Each piece is printed from its register. */
SCENARIO(pieces) {
    const char *strings[] = {getenv("TOKEN"), arguments[2]};
    for (int turn = 0; turn < 2; turn++) {
        char piece[16];
        spill(strings[turn] + 3);
        read_secret(arguments[0], secret);
        __asm__ volatile("movdqu %%xmm15, %0" : "=m"(piece));
        emit(piece, sizeof piece);
    }
}

/* Many pieces of a string's start, and many whole copies. */
SCENARIO(crowd) {
    volatile char pieces[100][16] = {0};
    for (int i = 0; i < 100 * 8; i++)
        pieces[i / 8][i % 8] = arguments[2][i % 8];
    char *volatile copy;
    for (int i = 0; i < 10000; i++)
        copy = strdup(arguments[2]);
    read_secret(arguments[0], secret);
    emit(copy, SECRET_SIZE + pieces[0][8]);
}

/* The copies are made once there is a twin: on a page that it has, and across two pages of a new mapping. */
SCENARIO(later) {
    read_secret(arguments[0], secret);
    getppid();
    char *pages = map_pages(2, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    char *copies[] = {strdup(getenv("TOKEN")), strcpy(pages + PAGE - SECRET_SIZE + 3, arguments[2])};
    for (int turn = 0; turn < 4; turn++) {
        read_secret(arguments[0], secret);
        emit(copies[turn % 2], SECRET_SIZE);
    }
}

/* As a parser of URLs does, it cuts the middle out of each string. One cut has a terminator, and one a length. */
SCENARIO(cut) {
    char *cuts[2];
    for (int turn = 0; turn < 2; turn++) {
        cuts[turn] = turn ? memcpy(memset(malloc(32), '-', 32), arguments[2] + 3, 16) : strndup(getenv("TOKEN") + 3, 16);
        read_secret(arguments[0], secret);
        emit(cuts[turn], 16);
    }
}

__attribute__((noipa)) void compare(const char *text, char *same) {
    for (int i = 0; i < SECRET_SIZE; i++)
        if (same[i] = 0, secret[i] == text[i] % SECRET_SIZE)
            *(volatile char *)&same[i] = text[i];
}

/* A summary lets `compare` branch. */
SCENARIO(inside) {
    char same[SECRET_SIZE], *copy = strdup(arguments[3]);
    for (int turn = 0; turn < 2; turn++) {
        read_secret(arguments[0], secret);
        compare(turn ? copy : arguments[3], same);
        emit(same, SECRET_SIZE);
    }
}

SCENARIO(mix) {
    read_secret(arguments[0], secret);
    for (int i = 0; i < SECRET_SIZE; i++)
        __asm__("xor %1, %0" : "+r"(secret[i]) : "m"(arguments[3][i]));
    save(secret, SECRET_SIZE);
}

SCENARIO(save_salt) { save(arguments[3], SECRET_SIZE); }

/* It copies a short value without its name, a URL's password, and eight characters from inside a word. */
SCENARIO(fields) {
    char *copies[] = {strdup(getenv("PIN")), strndup(strchr(getenv("URL"), '@') - 5, 5), strdup(arguments[2] + 2),
                      strndup(arguments[3] + 3, 8)};
    for (int turn = 0; turn < 4; turn++) {
        read_secret(arguments[0], secret);
        emit(copies[turn], strlen(copies[turn]));
    }
}

/* As libsodium does, it closes the page that has its copy. */
SCENARIO(closed) {
    char *page = strcpy(map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE), getenv("TOKEN"));
    CHECK(mprotect(page, PAGE, strcmp(arguments[4], "read") ? PROT_NONE : PROT_READ) == 0);
    for (int turn = 0; turn < 2; turn++) {
        read_secret(arguments[0], secret);
        getppid();
    }
    CHECK(mprotect(page, PAGE, PROT_READ) == 0);
    read_secret(arguments[0], secret);
    emit(page, SECRET_SIZE);
}

/* As nginx does, it copies its whole environment. */
SCENARIO(short) {
    for (char **entry = environ; *entry; entry++)
        *entry = strdup(*entry);
    read_secret(arguments[0], secret);
    emit(getenv("PIN"), 6);
    emit(arguments[2], 6);
}
