/* Threads leave home's secret in registers and on stacks. Then the process pays a peer its first visit, and
 * waits to be searched: `luggage SCENARIO SECRET CHECKSUM PINNED`. */
#include "travel.h"

static atomic_int sleeping;

static void ignore(int, siginfo_t *, void *) {}

/* Makes a system call with the secret in general and vector registers. */
static void call_with_the_secret(long call, long first, long second) {
    __asm__ volatile("mov (%1), %%r12; mov 8(%1), %%r13; movdqu (%1), %%xmm5; movdqu 16(%1), %%xmm6; syscall"
                     : "+a"(call)
                     : "r"(secret), "D"(first), "S"(second)
                     : "rcx", "r11", "r12", "r13", "xmm5", "xmm6", "memory");
}

static void *pause_with_the_secret(void *) {
    sleeping = 1;
    call_with_the_secret(SYS_pause, 0, 0);
    return NULL;
}

static void *end_with_the_secret(void *) {
    call_with_the_secret(SYS_tkill, gettid(), SIGUSR1);
    call_with_the_secret(SYS_exit, 0, 0);
    return NULL;
}

SCENARIO(threads) {
    load();
    handle(SIGUSR1, ignore, 0);
    start(pause_with_the_secret, NULL);
    join(start(end_with_the_secret, NULL));
    do
        usleep(50000);
    while (!sleeping);
    call_with_the_secret(SYS_open, (long)arguments[2], O_RDONLY);
    verify(secret);
    puts("visited");
    pause();
}
