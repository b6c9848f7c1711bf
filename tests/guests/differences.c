/* Where docs/compatibility.md says that a program can tell that it runs under Spin. */
#include "guest.h"
#include <sys/auxv.h>
#include <sys/resource.h>

SCENARIO(vfork_child_sets_a_global) {
    static volatile int note;
    pid_t child = vfork();
    if (child == 0) {
        note = 5;
        _exit(0);
    }
    CHECK(await(child) == 0);
    printf("%d\n", note);
}

SCENARIO(has_vdso) { printf("%d\n", getauxval(AT_SYSINFO_EHDR) != 0); }

SCENARIO(fork_with_no_descriptor_free) {
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){16, 16}) == 0);
    while (dup(STDOUT_FILENO) >= 0) {}
    pid_t child = fork();
    if (child != 0)
        printf("%d\n", child < 0 ? errno : await(child));
}
