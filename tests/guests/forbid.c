/* forbid CALL ERRNO PROGRAM ARGS...: runs a program as if the kernel lacked or refused a feature.
 * For ERRNO, KILL does as a unit's SystemCallFilter does. */
#include <errno.h>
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
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
        /* Of prctl, only Syscall User Dispatch. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PR_SET_SYSCALL_USER_DISPATCH, 0, is_prctl),
        BPF_STMT(BPF_RET | BPF_K, strcmp(argv[2], "KILL") ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0) execvp(argv[3], argv + 3);
    return 2;
}
