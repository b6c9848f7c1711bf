/* Children, new programs and changes of identity. */
#include "travel.h"
#include <grp.h>
#include <libgen.h>
#include <pwd.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>

enum { CHILDREN = 3 };

static void visit_often(void) {
    for (int round = 0; round < 10; round++) {
        secret[round] ^= 0x55;
        go_home();
        secret[round] ^= 0x55;
        verify(secret);
    }
}

static void first_visit(void) {
    load();
    visit_often();
    printf("verified as %d\n", getuid());
}

SCENARIO(children_visit_side_by_side) {
    pid_t children[CHILDREN];
    load();
    for (int index = 0; index < CHILDREN; index++)
        if ((children[index] = fork()) == 0) {
            visit_often();
            exit(index);
        }
    visit_often();
    for (int index = 0; index < CHILDREN; index++)
        printf("status %d\n", await(children[index]));
}

SCENARIO(children_outlive_their_parent) {
    load();
    pid_t parent = getpid();
    for (int index = 0; index < CHILDREN; index++)
        if (fork() == 0) {
            while (getppid() == parent)
                usleep(1000);
            visit_often();
            puts("an orphan has the secret");
            return;
        }
    memset(secret, 0, SECRET_SIZE);
    close(open_to_read(arguments[0]));
}

SCENARIO(grandchild_of_a_child_that_never_visited) {
    load();
    if (fork() != 0 || fork() != 0)
        return;
    visit_often();
    puts("verified");
}

SCENARIO(wipe_on_fork) {
    unsigned char *page = (unsigned char *)map_pages(1, READ_WRITE, MAP_PRIVATE);
    CHECK(madvise(page, PAGE, MADV_WIPEONFORK) == 0);
    read_secret(arguments[0], page);
    pid_t child = fork();
    if (child == 0)
        exit(page[0]);
    printf("status %d\n", await(child));
    verify(page);
}

SCENARIO(vfork_child_visits) {
    load();
    pid_t child = vfork();
    if (child == 0) {
        verify(secret);
        _exit(3);
    }
    printf("status %d\n", await(child));
    verify(secret);
}

SCENARIO(spawn_opens_the_secret) {
    if (arguments[2]) {
        CHECK(read(STDIN_FILENO, secret, SECRET_SIZE) == SECRET_SIZE);
        return verify(secret);
    }
    pid_t child;
    posix_spawn_file_actions_t actions;
    char *command[] = {program, "spawn_opens_the_secret", arguments[0], arguments[1], "child", NULL};
    load();
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, arguments[0], O_RDONLY, 0);
    CHECK(posix_spawn(&child, program, &actions, NULL, command, environ) == 0);
    printf("status %d\n", await(child));
    printf("missing program: %d\n", posix_spawn(&child, "./missing", &actions, NULL, command, environ));
    verify(secret);
}

SCENARIO(exec_keeps_a_descriptor) {
    enum { KEPT = 20, CLOSED = 21 };
    if (!arguments[2]) {
        int fd = open_to_read(arguments[0]);
        CHECK(dup2(fd, KEPT) == KEPT && dup3(fd, CLOSED, O_CLOEXEC) == CLOSED);
        CHECK(read(fd, secret, 5) == 5 && close(fd) == 0);
        CHECK(execl(program, program, "exec_keeps_a_descriptor", arguments[0], arguments[1], "again", NULL) == 0);
    }
    printf("offset %ld, closed %ld\n", lseek(KEPT, 0, SEEK_CUR), lseek(CLOSED, 0, SEEK_CUR));
    CHECK(pread(KEPT, secret, SECRET_SIZE, 0) == SECRET_SIZE);
    visit_often();
}

SCENARIO(daemonises) {
    CHECK(daemon(0, 1) == 0 && getsid(0) == getpid());
    first_visit();
}

static void become_www_data(void) {
    struct passwd *user = getpwnam("www-data");
    CHECK(user && setgroups(0, NULL) == 0 && setgid(user->pw_gid) == 0 && setuid(user->pw_uid) == 0);
}

SCENARIO(drops_privileges) {
    become_www_data();
    first_visit();
}

SCENARIO(drops_privileges_but_stays_dumpable) {
    become_www_data();
    CHECK(prctl(PR_SET_DUMPABLE, 1) == 0);
    first_visit();
}

SCENARIO(drops_privileges_for_now) {
    CHECK(seteuid(getpwnam("www-data")->pw_uid) == 0);
    first_visit();
}

SCENARIO(worker_drops_privileges) {
    load();
    pid_t child = fork();
    if (child == 0) {
        become_www_data();
        visit_often();
        exit(3);
    }
    printf("status %d\n", await(child));
}

SCENARIO(changes_root) {
    CHECK(chroot(dirname(strdup(arguments[0]))) == 0 && chdir("/") == 0);
    arguments[0] = strrchr(arguments[0], '/');
    first_visit();
}

SCENARIO(worker_is_jailed) {
    struct passwd *user = getpwnam("www-data");
    load();
    pid_t child = fork();
    if (child == 0) {
        CHECK(mkdir("jail", 0) == 0 && chroot("jail") == 0 && chdir("/") == 0);
        CHECK(setgid(user->pw_gid) == 0 && setuid(user->pw_uid) == 0);
        visit_often();
        exit(3);
    }
    printf("status %d\n", await(child));
}

SCENARIO(tunes_itself) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0 && nice(3) >= 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) == 0);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    signal(SIGCHLD, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
    first_visit();
    printf("children: %d\n", waitpid(-1, NULL, __WALL | WNOHANG));
}

SCENARIO(its_directory_is_gone) {
    CHECK(mkdir("gone", 0755) == 0 && chdir("gone") == 0 && rmdir("../gone") == 0);
    first_visit();
}

SCENARIO(exec_as_www_data) {
    if (arguments[2])
        return first_visit();
    int fd = open_to_read(program);
    become_www_data();
    fexecve(fd, (char *[]){program, "exec_as_www_data", arguments[0], arguments[1], "again", NULL}, environ);
    CHECK(!"fexecve");
}

SCENARIO(exec_in_a_jail) {
    int fd = open_to_read("/bin/busybox");
    first_visit();
    CHECK(mkdir("jail", 0755) == 0 && chroot("jail") == 0 && chdir("/") == 0);
    fexecve(fd, (char *[]){"ls", "-a", "/", NULL}, environ);
    CHECK(!"fexecve");
}

SCENARIO(later_visits_need_no_descriptor) {
    first_visit();
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}) == 0);
    while (dup(STDOUT_FILENO) >= 0) {}
    visit_often();
}
