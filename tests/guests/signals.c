/* Handlers, masks, timers and faults. */
#include "guest.h"
#include <setjmp.h>
#include <sys/time.h>
#include <time.h>
#include <ucontext.h>

static volatile sig_atomic_t caught;
static siginfo_t last;
static sigjmp_buf escape;
static char alternate[1 << 16];

static void count(int, siginfo_t *info, void *) {
    last = *info;
    caught++;
}

static void jump_out(int signal, siginfo_t *info, void *) {
    last = *info;
    siglongjmp(escape, signal);
}

static void mask(int how, int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK(sigprocmask(how, &set, NULL) == 0);
}

static int is_blocked(int signal) {
    sigset_t set;
    CHECK(sigprocmask(SIG_BLOCK, NULL, &set) == 0);
    return sigismember(&set, signal);
}

static void tick_every(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static void use_alternate_stack(void) {
    CHECK(sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL) == 0);
}

SCENARIO(masks) {
    handle(SIGUSR1, count, 0);
    mask(SIG_BLOCK, SIGUSR1);
    raise(SIGUSR1);
    raise(SIGUSR1);
    sigset_t pending;
    CHECK(sigpending(&pending) == 0);
    printf("caught %d, pending %d\n", caught, sigismember(&pending, SIGUSR1));
    mask(SIG_UNBLOCK, SIGUSR1);
    printf("caught %d\n", caught);
}

SCENARIO(everything_blocked) {
    sigset_t all;
    sigfillset(&all);
    CHECK(sigprocmask(SIG_SETMASK, &all, NULL) == 0);
    printf("SIGSYS %d, SIGSEGV %d, SIGKILL %d\n", is_blocked(SIGSYS), is_blocked(SIGSEGV),
           is_blocked(SIGKILL));
}

SCENARIO(queued_values) {
    handle(SIGRTMIN, count, 0);
    mask(SIG_BLOCK, SIGRTMIN);
    for (int value = 1; value <= 3; value++)
        CHECK(sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = value}) == 0);
    mask(SIG_UNBLOCK, SIGRTMIN);
    printf("caught %d, last %d, code %d\n", caught, last.si_value.sival_int, last.si_code);
}

SCENARIO(one_shot_handler) {
    handle(SIGUSR1, count, SA_RESETHAND);
    raise(SIGUSR1);
    printf("caught %d, reset %d\n", caught, signal(SIGUSR1, SIG_IGN) == SIG_DFL);
}

SCENARIO(own_sigsys_handler) {
    handle(SIGSYS, count, 0);
    raise(SIGSYS);
    printf("caught %d, code %d\n", caught, last.si_code);
}

static void report_stack(int signal, siginfo_t *, void *) {
    stack_t stack;
    CHECK(sigaltstack(NULL, &stack) == 0);
    int on_it = (uintptr_t)&stack - (uintptr_t)alternate < sizeof alternate;
    printf("on it %d, flags %d, blocked %d\n", on_it, stack.ss_flags, is_blocked(signal));
}

SCENARIO(alternate_stack) {
    use_alternate_stack();
    handle(SIGUSR1, report_stack, SA_ONSTACK);
    handle(SIGUSR2, report_stack, SA_NODEFER);
    raise(SIGUSR1);
    raise(SIGUSR2);
}

static int channel[2];

static void feed_on_third_tick(int, siginfo_t *, void *) {
    if (++caught == 3)
        CHECK(write(channel[1], "x", 1) == 1);
}

SCENARIO(restarted_read) {
    char byte;
    CHECK(pipe(channel) == 0);
    handle(SIGALRM, feed_on_third_tick, SA_RESTART);
    tick_every(5000);
    CHECK(read(channel[0], &byte, 1) == 1);
    tick_every(0);
    printf("read %c\n", byte);
}

SCENARIO(interrupted_calls) {
    char byte;
    struct timespec left = {0};
    CHECK(pipe(channel) == 0);
    handle(SIGALRM, count, 0);
    tick_every(5000);
    CHECK(read(channel[0], &byte, 1) == -1 && errno == EINTR);
    CHECK(nanosleep(&(struct timespec){.tv_sec = 1000}, &left) == -1 && errno == EINTR);
    tick_every(0);
    printf("time left %d\n", left.tv_sec > 0);
}

static void disturb_registers(int, siginfo_t *, void *) {
    __asm__ volatile("pcmpeqd %%xmm0, %%xmm0; pcmpeqd %%xmm1, %%xmm1" ::: "xmm0", "xmm1");
    caught++;
}

SCENARIO(timer_during_computation) {
    handle(SIGALRM, disturb_registers, 0);
    tick_every(2000);
    double sum = 0;
    long steps = 0;
    for (; caught < 10; steps++)
        sum += 1;
    tick_every(0);
    printf("registers survived %d\n", sum == steps);
}

SCENARIO(posix_timer) {
    timer_t timer;
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    mask(SIG_BLOCK, SIGUSR1);
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value = {9}};
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1000000}, NULL) == 0);
    CHECK(sigwaitinfo(&set, &last) == SIGUSR1);
    printf("code %d, value %d\n", last.si_code, last.si_value.sival_int);
}

SCENARIO(suspend) {
    sigset_t none;
    sigemptyset(&none);
    handle(SIGUSR1, count, 0);
    mask(SIG_BLOCK, SIGUSR1);
    raise(SIGUSR1);
    CHECK(sigsuspend(&none) == -1 && errno == EINTR);
    printf("caught %d, blocked again %d\n", caught, is_blocked(SIGUSR1));
}

static void open_page(int, siginfo_t *info, void *) {
    last = *info;
    CHECK(mprotect((void *)((uintptr_t)info->si_addr & -PAGE), PAGE, PROT_READ | PROT_WRITE) == 0);
}

SCENARIO(fault_and_retry) {
    volatile char *page = map_pages(1, PROT_READ, MAP_PRIVATE);
    handle(SIGSEGV, open_page, 0);
    page[100] = 42;
    printf("stored %d, code %d, offset %td\n", page[100], last.si_code, (char *)last.si_addr - page);
}

static void skip_ud2(int, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(memcmp(info->si_addr, "\x0f\x0b", 2) == 0 && registers[REG_RIP] == (greg_t)info->si_addr);
    registers[REG_RIP] += 2;
    registers[REG_RAX] += 1;
}

SCENARIO(handler_edits_context) {
    long value = 41;
    handle(SIGILL, skip_ud2, 0);
    __asm__ volatile("ud2" : "+a"(value));
    printf("%ld\n", value);
}

SCENARIO(jump_out_of_faults) {
    static volatile int zero, one = 1;
    char *data = map_pages(1, PROT_READ, MAP_PRIVATE);
    handle(SIGSEGV, jump_out, 0);
    handle(SIGFPE, jump_out, 0);
    handle(SIGTRAP, jump_out, 0);
    for (volatile int fault = 0; fault < 4; fault++) {
        int signal = sigsetjmp(escape, 1);
        if (signal)
            printf("signal %d, code %d, blocked %d\n", signal, last.si_code, is_blocked(signal));
        else if (fault == 0)
            *(volatile char *)(uintptr_t)zero = 1;
        else if (fault == 1)
            zero = (one + 1) / zero;
        else if (fault == 2)
            ((void (*)(void))data)();
        else
            __asm__ volatile("int3");
    }
}

SCENARIO(stack_overflow) {
    use_alternate_stack();
    handle(SIGSEGV, jump_out, SA_ONSTACK);
    if (!sigsetjmp(escape, 1))
        __asm__ volatile("1: call 1b");
    printf("signal %d\n", last.si_signo);
}

SCENARIO(waits_for_signals_that_spin_uses) {
    int signals[] = {SIGSEGV, SIGSYS, SIGRTMAX};
    sigset_t all;
    sigfillset(&all);
    CHECK(sigprocmask(SIG_BLOCK, &all, NULL) == 0);
    for (int index = 0; index < 3; index++) {
        CHECK(kill(getpid(), signals[index]) == 0);
        printf("%d\n", sigtimedwait(&all, NULL, &(struct timespec){.tv_sec = 5}));
    }
}
