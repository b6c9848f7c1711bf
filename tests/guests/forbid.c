/* forbid CALL ERRNO PROGRAM ARGS...: runs a program as if the kernel lacked or refused a feature.
 * For ERRNO, KILL does as a unit's SystemCallFilter does, and HANG makes the call wait for ever. */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    int is_prctl = !strcmp(argv[1], "prctl");
    int call = is_prctl ? SYS_prctl : !strcmp(argv[1], "setresuid") ? SYS_setresuid : SYS_userfaultfd;
    int error = !strcmp(argv[2], "EPERM") ? EPERM : !strcmp(argv[2], "EINVAL") ? EINVAL : ENOSYS;
    int hangs = !strcmp(argv[2], "HANG");
    unsigned action = hangs ? SECCOMP_RET_USER_NOTIF : strcmp(argv[2], "KILL") ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_KILL_PROCESS;
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
        /* Of prctl, only Syscall User Dispatch. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PR_SET_SYSCALL_USER_DISPATCH, 0, is_prctl),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, hangs ? SECCOMP_FILTER_FLAG_NEW_LISTENER : 0, &program);
    if (listener == 0 || (listener > 0 && fcntl(listener, F_SETFD, 0) == 0)) execvp(argv[3], argv + 3);
    return 2;
}
