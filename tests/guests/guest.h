/* A guest is a set of scenarios, run as `GUEST SCENARIO ARGUMENTS...`.
 * A failed check exits with status 13 if errno is EACCES, and otherwise with 1. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, SECRET_SIZE = 32 };

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

#define SCENARIO(name)                                                                             \
    static void scenario_##name(void);                                                             \
    __attribute__((constructor)) static void offer_##name(int argc, char **argv) {                 \
        if (argc > 1 && strcmp(argv[1], #name) == 0)                                               \
            chosen = scenario_##name;                                                              \
    }                                                                                              \
    static void scenario_##name(void)

static void (*chosen)(void);
static char *program;
/* What follows the scenario's name. */
static char **arguments;

static inline _Noreturn void fail(const char *condition, int line) {
    int error = errno;
    fprintf(stderr, "line %d: %s: %s\n", line, condition, strerror(error));
    _exit(error == EACCES ? EACCES : 1);
}

static inline void emit(const void *bytes, size_t size) {
    CHECK(write(STDOUT_FILENO, bytes, size) == (ssize_t)size);
}

static inline int open_to_read(const char *path) {
    int fd = open(path, O_RDONLY);
    CHECK(fd >= 0);
    return fd;
}

static inline void read_secret(const char *path, void *buffer) {
    int fd = open_to_read(path);
    CHECK(read(fd, buffer, SECRET_SIZE) == SECRET_SIZE);
    CHECK(close(fd) == 0);
}

static inline char *map_pages(size_t count, int protection, int sharing) {
    char *pages = mmap(NULL, count * PAGE, protection, sharing | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

/* A child's exit status, or minus the signal that killed it. */
static inline int await(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int main(int argc, char **argv) {
    CHECK(argc > 1 && chosen);
    program = argv[0];
    arguments = argv + 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    chosen();
    return 0;
}
