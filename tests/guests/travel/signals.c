/* Signals, faults and seccomp filters that meet a secret. */
#include "travel.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/time.h>

static volatile int count;
static unsigned char copy[SECRET_SIZE];
static sigjmp_buf landing;

static void tick(int, siginfo_t *, void *) { count++; }

static void verify_and_tick(int, siginfo_t *, void *) {
    verify(secret);
    count++;
}

static void set_timer(int microseconds) {
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL) == 0);
}

SCENARIO(timer_while_abroad) {
    handle(SIGALRM, tick, SA_RESTART);
    set_timer(2000);
    load();
    for (count = 0; count < 20;)
        verify(secret);
    set_timer(0);
    puts("ticked");
}

SCENARIO(handler_visits_too) {
    load();
    verify(secret);
    handle(SIGALRM, verify_and_tick, 0);
    while (count < 10) {
        int before = count;
        ualarm(2000, 0);
        while (count == before)
            verify(secret);
    }
    puts("ticked");
}

static void take_in_order(int, siginfo_t *info, void *) { CHECK(info->si_value.sival_int == count++); }

SCENARIO(queued_signals_while_abroad) {
    enum { SENT = 50 };
    load();
    handle(SIGRTMIN, take_in_order, SA_RESTART);
    pid_t child = fork();
    if (child == 0) {
        for (int index = 0; index < SENT; index++) {
            usleep(index % 5 * 300);
            CHECK(sigqueue(getppid(), SIGRTMIN, (union sigval){index}) == 0);
        }
        exit(0);
    }
    while (count < SENT)
        verify(secret);
    printf("status %d\n", await(child));
}

static void *wait_for_alarm(void *set) {
    CHECK(sigwaitinfo(set, NULL) == SIGALRM);
    count = 1;
    return NULL;
}

SCENARIO(another_thread_takes_the_signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGALRM);
    sigprocmask(SIG_BLOCK, &set, NULL);
    load();
    pthread_t waiter = start(wait_for_alarm, &set);
    ualarm(20000, 0);
    while (!count)
        verify(secret);
    join(waiter);
    puts("taken");
}

SCENARIO(stopped_continued_and_terminated_abroad) {
    int ready[2], status;
    CHECK(pipe(ready) == 0);
    load();
    pid_t child = fork();
    if (child == 0) {
        verify(secret);
        CHECK(close(ready[1]) == 0);
        for (;;)
            verify(secret);
    }
    CHECK(close(ready[1]) == 0 && read(ready[0], &status, 1) == 0);
    usleep(20000);
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    CHECK(kill(child, SIGCONT) == 0 && kill(child, SIGTERM) == 0);
    printf("status %d\n", await(child));
}

SCENARIO(signals_to_the_group_during_first_visits) {
    load();
    handle(SIGUSR1, tick, SA_RESTART);
    pid_t sender = fork();
    if (sender == 0)
        for (;; usleep(20))
            kill(0, SIGUSR1);
    for (int round = 0; round < 3; round++) {
        pid_t child = fork();
        if (child == 0)
            return verify(secret);
        printf("status %d\n", await(child));
    }
    CHECK(kill(sender, SIGKILL) == 0);
}

/* Takes SIGUSR1 while the secret is in registers, and then stores those in `copy`. */
static void signal_with_labelled_registers(void) {
    long pid = getpid(), call = SYS_kill;
    __asm__ volatile("mov (%1), %%r12; mov 8(%1), %%r9; movdqu 16(%1), %%xmm5; syscall;"
                     "mov %%r12, (%2); mov %%r9, 8(%2); movdqu %%xmm5, 16(%2)"
                     : "+a"(call)
                     : "r"(secret), "r"(copy), "D"(pid), "S"(SIGUSR1)
                     : "rcx", "r9", "r11", "r12", "xmm5", "memory");
}

static void clobber(int, siginfo_t *, void *) {
    verify(secret);
    __asm__ volatile("xor %%r9d, %%r9d; pcmpeqb %%xmm5, %%xmm5" : : : "r9", "xmm5");
    puts("in the handler");
}

static void use_alternate_stack(void) {
    stack_t stack = {.ss_sp = map_pages(16, READ_WRITE, MAP_PRIVATE), .ss_size = 16 * PAGE};
    CHECK(sigaltstack(&stack, NULL) == 0);
}

SCENARIO(handler_keeps_registers) {
    load();
    handle(SIGUSR1, clobber, SA_ONSTACK);
    signal_with_labelled_registers();
    verify(copy);
}

SCENARIO(alternate_stack_keeps_registers) {
    use_alternate_stack();
    scenario_handler_keeps_registers();
}

static void jump_out(int signal, siginfo_t *, void *) { siglongjmp(landing, signal); }

SCENARIO(longjmp_out_of_a_handler) {
    load();
    use_alternate_stack();
    handle(SIGUSR1, jump_out, SA_ONSTACK);
    if (sigsetjmp(landing, 1) != 0)
        verify(secret);
    if (++count < 4)
        signal_with_labelled_registers();
    printf("%d landings\n", count);
}

__attribute__((used)) static void jump_back(void) { siglongjmp(landing, 1); }

SCENARIO(longjmp_restores_labelled_registers) {
    load();
    __asm__ volatile("mov %%rsp, %%rbx; and $-16, %%rsp;"
                     "mov secret(%%rip), %%r12; mov secret+8(%%rip), %%r13;"
                     "mov secret+16(%%rip), %%r14; mov secret+24(%%rip), %%r15;"
                     "lea landing(%%rip), %%rdi; mov $1, %%esi; call __sigsetjmp@PLT; test %%eax, %%eax; jnz 1f;"
                     ".irp r, r12, r13, r14, r15; not %%\\r; .endr; call jump_back;"
                     "1: mov %%r12, copy(%%rip); mov %%r13, copy+8(%%rip);"
                     "mov %%r14, copy+16(%%rip); mov %%r15, copy+24(%%rip); mov %%rbx, %%rsp"
                     :
                     :
                     : "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
                       "r15", "memory");
    verify(copy);
    puts("restored");
}

static char *forbidden;

static void allow(int, siginfo_t *info, void *) {
    CHECK(info->si_code == SEGV_ACCERR && mprotect(forbidden, PAGE, READ_WRITE) == 0);
    count++;
}

SCENARIO(own_fault_handler) {
    forbidden = map_pages(1, READ_WRITE, MAP_PRIVATE);
    read_secret(arguments[0], forbidden);
    handle(SIGSEGV, allow, 0);
    for (int round = 0; round < 4; round++) {
        verify((unsigned char *)forbidden);
        if (round % 2)
            go_home();
        CHECK(mprotect(forbidden, PAGE, PROT_NONE) == 0);
    }
    printf("%d faults\n", count);
}

static void allow_that_page(int, siginfo_t *info, void *) {
    printf("fault at offset %ld\n", (char *)info->si_addr - forbidden);
    CHECK(mprotect(forbidden, PAGE, READ_WRITE) == 0);
}

/* As a collector's write barrier does. */
SCENARIO(fault_handler_uses_the_address) {
    forbidden = map_pages(1, PROT_READ, MAP_PRIVATE);
    load();
    handle(SIGSEGV, allow_that_page, 0);
    verify(secret);
    *(volatile char *)(forbidden + 5) = 1;
}

static void filter(int call, uint32_t verdict, int flags) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, verdict),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){4, code}) == 0);
}

/* A twin answers `getpid` itself. */
static void try_getpid_abroad(void) {
    verify(secret);
    long result = syscall(SYS_getpid);
    printf("getpid: %ld, %s\n", result, result < 0 ? strerror(errno) : "no error");
}

static void answer_for_the_kernel(int, siginfo_t *info, void *context) {
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = 1000 + info->si_syscall;
}

SCENARIO(filter_traps_abroad) {
    load();
    handle(SIGSYS, answer_for_the_kernel, 0);
    filter(SYS_getpid, SECCOMP_RET_TRAP, 0);
    try_getpid_abroad();
}

SCENARIO(filter_spares_the_runtime) {
    int calls[] = {SYS_clone, SYS_mprotect, SYS_sendmsg, SYS_recvmsg, SYS_ioctl, SYS_userfaultfd};
    puts("filtering");
    for (size_t index = 0; index < sizeof calls / sizeof *calls; index++)
        filter(calls[index], SECCOMP_RET_KILL_PROCESS, 0);
    load();
    verify(secret);
}

static void *try_when_filtered(void *) {
    while (!count)
        verify(secret);
    try_getpid_abroad();
    return NULL;
}

SCENARIO(filter_reaches_every_thread) {
    load();
    pthread_t other = start(try_when_filtered, NULL);
    filter(SYS_getpid, SECCOMP_RET_ERRNO | EDOM, SECCOMP_FILTER_FLAG_TSYNC);
    count = 1;
    join(other);
    join(start(try_when_filtered, NULL));
}

SCENARIO(filter_survives_exec) {
    if (!arguments[2]) {
        filter(SYS_getpid, SECCOMP_RET_ERRNO | EDOM, 0);
        CHECK(execl(program, program, "filter_survives_exec", arguments[0], arguments[1], "again", NULL) == 0);
    }
    load();
    try_getpid_abroad();
}

SCENARIO(filter_kills_abroad) {
    load();
    pid_t child = fork();
    if (child == 0) {
        filter(SYS_getpid, SECCOMP_RET_KILL_PROCESS, 0);
        try_getpid_abroad();
        exit(0);
    }
    printf("status %d\n", await(child));
}

SCENARIO(malformed_filters_are_refused) {
    struct sock_filter programs[][2] = {
        {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 64), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
        {BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 0), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
        {BPF_STMT(BPF_JMP | BPF_JA, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
        {BPF_STMT(BPF_ALU | BPF_DIV | BPF_K, 0), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
        {BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW), BPF_STMT(BPF_LD | BPF_IMM, 0)},
    };
    load();
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    for (size_t index = 0; index < sizeof programs / sizeof *programs; index++) {
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){2, programs[index]}) < 0);
        puts(strerror(errno));
    }
}
