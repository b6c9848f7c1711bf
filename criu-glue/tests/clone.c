// Stands in for Spin's clone: `clone FILE [UID]`. It says "ready" and closes its descriptors. Once it gets
// SIGUSR1, it tells /spry.sock whether its state survived, and then echoes the SIGURGs that it gets.
// Sent a byte, it tries what a twin may not do. With no arguments it does that at once.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

// glibc's own would first try to seek.
#define dprintf(fd, ...) write(fd, text, snprintf(text, sizeof text, __VA_ARGS__))

static char text[200];
static int channel;
static char alternate[1 << 16];

static void on_urgent(int signal) {
    char here;
    dprintf(channel, "signal %d on %s stack\n", signal,
            &here > alternate && &here < alternate + sizeof alternate ? "its" : "the wrong");
}

#define TRY(call) dprintf(channel, #call ": %d\n", (long)(call) == -1 ? errno : 0)

static long start_child(int flags) {
    long child = syscall(SYS_clone, flags | SIGCHLD, 0);
    if (!child) _exit(0);
    if (errno == ENOSYS) errno = EPERM;
    return child;
}

static int try_everything(void) {
    TRY(open("/", O_RDONLY));
    TRY(chdir("/"));
    TRY(socket(AF_INET, SOCK_STREAM, 0));
    TRY(socket(AF_NETLINK, SOCK_RAW, 0));
    TRY(socketpair(AF_UNIX, SOCK_STREAM, 0, (int[2]){}));
    TRY(pipe((int[2]){}));
    TRY(start_child(0));
    /* This is how a twin forks when it is asked to. */
    TRY(start_child(CLONE_PARENT));
    TRY(kill(getpid(), SIGCONT));
    TRY(memfd_create("memory", 0));
    TRY(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    TRY(syscall(SYS_userfaultfd, 0));
    TRY(prctl(PR_SET_DUMPABLE, 1));
    TRY(setuid(0));
    TRY(chroot("/"));
    TRY(unshare(CLONE_NEWNS));
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 1) return channel = 1, try_everything();
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){});
    struct timespec before, after = {};
    clock_gettime(CLOCK_REALTIME, &before);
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
    clock_gettime(CLOCK_REALTIME, &after);
    dprintf(channel, "gs=%c shadow=%d modified=%c file=%c same-pid=%d clock=%d\n", through_gs, shadow[1UL << 43],
            file[0], file[4096], getpid() == pid, after.tv_sec >= before.tv_sec);
    sigprocmask(SIG_UNBLOCK, &all, NULL);
    return read(channel, &through_gs, 1) == 1 && try_everything();
}
