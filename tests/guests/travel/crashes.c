/* Ways to crash with a secret in memory. Each scenario reports on a child, which may leave a core file. */
#include "travel.h"
#include <sys/prctl.h>
#include <sys/resource.h>

/* Returns in the child only. */
static void begin(void) {
    int status;
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}) == 0 && chmod(".", 0777) == 0);
    pid_t child = fork();
    if (child == 0)
        return load();
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    printf("signal %d\n", WTERMSIG(status));
    exit(0);
}

static void fault(void) {
    verify(secret);
    *(volatile char *)8 = 1;
}

SCENARIO(segmentation_fault) {
    begin();
    fault();
}

SCENARIO(illegal_instruction) {
    begin();
    verify(secret);
    __builtin_trap();
}

SCENARIO(division_by_zero) {
    begin();
    verify(secret);
    __asm__ volatile("xor %%ecx, %%ecx; div %%ecx" : : : "rax", "rcx", "rdx");
}

SCENARIO(wild_jump) {
    begin();
    verify(secret);
    ((void (*volatile)(void))8)();
}

SCENARIO(aborts) {
    begin();
    verify(secret);
    abort();
}

SCENARIO(quit_signal) {
    begin();
    kill(getpid(), SIGQUIT);
}

__attribute__((noipa)) static void descend(int more) {
    volatile char frame[16 * PAGE];
    frame[0] = 0;
    if (more)
        descend(more + frame[0]);
}

SCENARIO(stack_overflow) {
    begin();
    verify(secret);
    descend(1);
}

SCENARIO(asks_to_be_dumpable) {
    begin();
    CHECK(prctl(PR_SET_DUMPABLE, 1) == 0);
    fault();
}

SCENARIO(changes_user_and_asks_to_be_dumpable) {
    begin();
    CHECK(setuid(33) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0);
    fault();
}
