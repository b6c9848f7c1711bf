/* repeatable PROGRAM ARGUMENTS...: runs a program with the same pid, layout and random bytes each time.
 * It needs a PID namespace in which the pid is free. The program's children are left alone. */
#define _GNU_SOURCE
#include <elf.h>
#include <err.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static const pid_t pid = 20000;

static long peek(uintptr_t address) { return ptrace(PTRACE_PEEKDATA, pid, address, 0); }

static void fill(uintptr_t address, size_t size) {
    for (uintptr_t at = address; at < address + size; at++)
        ptrace(PTRACE_POKEDATA, pid, at, (peek(at) & ~0xffL) | 0x5a);
}

static struct user_regs_struct registers(void) {
    struct user_regs_struct values;
    if (ptrace(PTRACE_GETREGS, pid, 0, &values))
        err(1, "reading registers");
    return values;
}

/* The auxiliary vector follows the count of arguments, the arguments and the environment. */
static void fix_auxiliary_vector(void) {
    uintptr_t at = registers().rsp;
    at += 8 * (peek(at) + 2);
    while (peek(at))
        at += 8;
    for (at += 8; peek(at) != AT_NULL; at += 16)
        if (peek(at) == AT_RANDOM)
            fill(peek(at + 8), 16);
}

static void fix_system_call(void) {
    struct user_regs_struct call = registers();
    if (call.orig_rax == SYS_getrandom && (long)call.rax > 0)
        fill(call.rdi, call.rax);
}

int main(int, char **argv) {
    struct clone_args how = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &how, sizeof how);
    if (child < 0)
        err(1, "making process %d", pid);
    if (child == 0) {
        if (personality(ADDR_NO_RANDOMIZE) >= 0 && ptrace(PTRACE_TRACEME, 0, 0, 0) == 0)
            execv(argv[1], argv + 1);
        err(1, "starting %s", argv[1]);
    }

    int status;
    waitpid(pid, &status, 0);
    fix_auxiliary_vector();
    ptrace(PTRACE_SETOPTIONS, pid, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
    for (int signal = 0; WIFSTOPPED(status);) {
        ptrace(PTRACE_SYSCALL, pid, 0, signal);
        waitpid(pid, &status, 0);
        signal = WSTOPSIG(status);
        if (WIFSTOPPED(status) && signal == (SIGTRAP | 0x80)) {
            fix_system_call();
            signal = 0;
        }
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
