/* Children and new programs. */
#include "guest.h"
#include <spawn.h>

SCENARIO(fork_copies_memory) {
    static int private = 1;
    char *shared = map_pages(1, PROT_READ | PROT_WRITE, MAP_SHARED);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        private = *shared = 2;
        exit(getppid() == parent ? 7 : 8);
    }
    int status = await(child);
    printf("status %d, private %d, shared %d\n", status, private, *shared);
}

SCENARIO(child_is_killed) {
    pid_t child = fork();
    if (child == 0) {
        sleep(60);
        exit(0);
    }
    CHECK(child > 0 && kill(child, SIGTERM) == 0);
    printf("status %d\n", await(child));
}

SCENARIO(vfork_and_exec) {
    pid_t child = vfork();
    if (child == 0) {
        execl("/bin/echo", "echo", "from the child", NULL);
        _exit(1);
    }
    printf("status %d\n", await(child));
}

SCENARIO(vfork_shares_the_stack) {
    volatile int note = 0;
    pid_t child = vfork();
    if (child == 0) {
        note = 5;
        _exit(3);
    }
    int status = await(child);
    printf("status %d, note %d\n", status, note);
}

SCENARIO(spawn) {
    pid_t child;
    char *command[] = {"sh", "-c", "echo $GREETING; exit 4", NULL}, *environment[] = {"GREETING=hello", NULL};
    CHECK(posix_spawn(&child, "/bin/sh", NULL, NULL, command, environment) == 0);
    printf("status %d\n", await(child));
    printf("missing program: %d\n", posix_spawn(&child, "./missing", NULL, NULL, command, environment));
}

SCENARIO(pipeline) {
    char line[64];
    FILE *output = popen("echo one two | tr a-z A-Z", "r");
    CHECK(output && fgets(line, sizeof line, output));
    printf("%sstatus %d\n", line, pclose(output));
}

static void do_nothing(int, siginfo_t *, void *) {}

SCENARIO(exec_keeps_and_resets) {
    sigset_t set;
    sigemptyset(&set);
    if (!arguments[0]) {
        CHECK(dup2(1, 20) == 20 && dup3(1, 21, O_CLOEXEC) == 21);
        signal(SIGUSR1, SIG_IGN);
        handle(SIGUSR2, do_nothing, 0);
        sigaddset(&set, SIGHUP);
        CHECK(sigprocmask(SIG_BLOCK, &set, NULL) == 0);
        CHECK(execl("/proc/self/exe", "renamed", "exec_keeps_and_resets", "again", NULL) == 0);
    }
    CHECK(sigprocmask(SIG_BLOCK, NULL, &set) == 0);
    printf("%s: descriptors %d %d\n", program, fcntl(20, F_GETFD), fcntl(21, F_GETFD));
    printf("ignored %d, blocked %d\n", signal(SIGUSR1, SIG_DFL) == SIG_IGN, sigismember(&set, SIGHUP));
    printf("handler reset %d\n", signal(SIGUSR2, SIG_DFL) == SIG_DFL);
}

SCENARIO(failed_exec_returns) {
    int fd = open("garbage", O_WRONLY | O_CREAT | O_TRUNC, 0755);
    CHECK(fd >= 0 && write(fd, "garbage", 7) == 7 && close(fd) == 0);
    const char *paths[] = {"./missing", "./garbage", "/dev/null", "/"};
    for (int index = 0; index < 4; index++) {
        execl(paths[index], "name", NULL);
        printf("%s: %s\n", paths[index], strerror(errno));
    }
}

SCENARIO(closes_every_descriptor) {
    closefrom(3);
    pid_t child = fork();
    if (child == 0)
        exit(open_to_read("/dev/null"));
    printf("the child's first descriptor is %d\n", await(child));
}

SCENARIO(vfork_child_grows_the_heap) {
    pid_t child = vfork();
    for (int block = 0; block < 100; block++)
        memset(malloc(10000), block, 10000);
    if (child == 0)
        _exit(3);
    printf("status %d\n", await(child));
}
