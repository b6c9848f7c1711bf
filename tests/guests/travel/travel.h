/* Guests that carry a secret about: `GUEST SCENARIO SECRET CHECKSUM`.
 *
 * They print only what they learn by branching, so a run under Spin can be compared with a native one. */
#pragma once
#include "../guest.h"
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>

enum { READ_WRITE = PROT_READ | PROT_WRITE };

static _Alignas(64) unsigned char secret[SECRET_SIZE];

/* Computes with every byte, which takes the process to the secret's owner, and makes no system call. */
__attribute__((noipa, unused)) static void verify(const volatile unsigned char *bytes) {
    uint32_t expected = strtoul(arguments[1], NULL, 10), checksum = 0;
    for (int index = 0; index < SECRET_SIZE; index++)
        checksum = checksum * 31 + bytes[index];
    CHECK(checksum == expected);
}

/* Only home can answer this call. */
static inline void go_home(void) { getppid(); }

/* Leaves the process at home, with the secret in `secret`. */
static inline void load(void) {
    read_secret(arguments[0], secret);
    go_home();
}

static inline pthread_t start(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

static inline void join(pthread_t thread) { CHECK(pthread_join(thread, NULL) == 0); }

static inline int64_t nanoseconds(clockid_t clock) {
    struct timespec time;
    CHECK(clock_gettime(clock, &time) == 0);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}
