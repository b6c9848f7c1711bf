// Stands in for Spin's clone: `clone FILE [UID]`. It says "ready" and closes its descriptors. Once it gets
// SIGUSR1, it tells /spry.sock whether its state survived, and then echoes the SIGURGs that it gets.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static int channel;
static char alternate[1 << 16];

static void on_urgent(int signal) {
    char here;
    dprintf(channel, "signal %d on %s stack\n", signal,
            &here > alternate && &here < alternate + sizeof alternate ? "its" : "the wrong");
}

int main(int argc, char **argv) {
    char *shadow = mmap((void *)(1UL << 44), 1UL << 44, PROT_READ,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
    char *label = shadow + (1UL << 40);
    char *file = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE, open(argv[1], O_RDONLY), 0);
    if (shadow == MAP_FAILED || file == MAP_FAILED || mprotect(label, 4096, PROT_READ | PROT_WRITE)) return 1;
    *label = 'L';
    file[0] = 'M';
    syscall(SYS_arch_prctl, ARCH_SET_GS, label);
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    sigaction(SIGURG, &(struct sigaction){.sa_handler = on_urgent, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
    if (argc > 2 && (setgid(atoi(argv[2])) || setuid(atoi(argv[2])))) return 1;
    if (setsid() < 0 || chdir("/")) return 1;

    sigset_t all, wake;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    sigemptyset(&wake);
    sigaddset(&wake, SIGUSR1);
    pid_t pid = getpid();
    dprintf(1, "ready\n");
    close_range(0, ~0U, 0);
    while (sigwaitinfo(&wake, NULL) != SIGUSR1) {}

    char through_gs;
    __asm__ volatile("movb %%gs:0, %0" : "=r"(through_gs));
    channel = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(channel, &(struct sockaddr_un){AF_UNIX, "/spry.sock"}, sizeof(struct sockaddr_un))) return 1;
    dprintf(channel, "gs=%c shadow=%d modified=%c file=%c uid=%d same-pid=%d\n", through_gs, shadow[1UL << 43],
            file[0], file[4096], getuid(), getpid() == pid);
    sigprocmask(SIG_UNBLOCK, &all, NULL);
    return read(channel, &through_gs, 1);
}
