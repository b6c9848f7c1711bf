/* Calls that are made often enough to take the fast path. The first argument is a directory to work in. */
#include "guest.h"
#include <cpuid.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>

enum { OFTEN = 100 };

static char *inside(const char *name) {
    char *path;
    CHECK(asprintf(&path, "%s/%s", arguments[0], name) > 0);
    return path;
}

static long outcome(long result) { return result < 0 ? -errno : result; }

/* Gets the C library's sites patched. */
static void warm_up(void) {
    char byte, *here = inside("");
    struct stat status;
    int zero = open_to_read("/dev/zero"), null = open("/dev/null", O_WRONLY);
    for (int round = 0; round < OFTEN; round++) {
        CHECK(read(zero, &byte, 1) == 1 && write(null, &byte, 1) == 1);
        CHECK(writev(null, &(struct iovec){&byte, 1}, 1) == 1);
        CHECK(stat(here, &status) == 0 && close(open_to_read(here)) == 0);
    }
    CHECK(close(zero) == 0 && close(null) == 0);
}

/* Prints the number of the call in which the kernel sees the process wait for a FIFO's writer. */
SCENARIO(waits_in) {
    char *fifo = inside("fifo"), *path, line[200] = {0};
    CHECK(mkfifo(fifo, 0600) == 0 && asprintf(&path, "/proc/%d/syscall", getpid()) > 0);
    warm_up();
    pid_t child = fork();
    if (child == 0) {
        /* The fast path closes now and then, for a look at the policy. So the parent gets several tries. */
        int highest = 0;
        for (int round = 0; round < 10; round++) {
            do {
                int fd = open_to_read(path);
                CHECK(read(fd, line, sizeof line - 1) > 0 && close(fd) == 0 && usleep(1000) == 0);
            } while (atoi(line) != SYS_openat && atoi(line) != SYS_openat2);
            highest = atoi(line) > highest ? atoi(line) : highest;
            CHECK(close(open(fifo, O_WRONLY)) == 0);
        }
        printf("%s\n", highest == SYS_openat2 ? "openat2" : "openat");
        _exit(0);
    }
    for (int round = 0; round < 10; round++) {
        int fd = open_to_read(fifo);
        CHECK(read(fd, line, 1) == 0 && close(fd) == 0);
    }
    CHECK(await(child) == 0);
}

/* Each of these prints a secret natively, with the second argument as its file. */
#define LEAK SCENARIO

static char secret[SECRET_SIZE];

static void print_secret_in(const char *path) {
    read_secret(path, secret);
    emit(secret, SECRET_SIZE);
}

LEAK(by_its_name) {
    warm_up();
    print_secret_in(arguments[1]);
}

LEAK(by_a_roundabout_name) {
    char *path;
    CHECK(asprintf(&path, "/dev/..%s", arguments[1]) > 0);
    warm_up();
    print_secret_in(path);
}

LEAK(by_a_link_that_replaces_a_file) {
    char *path = inside("file");
    CHECK(close(creat(path, 0600)) == 0);
    warm_up();
    CHECK(close(open_to_read(path)) == 0 && unlink(path) == 0 && symlink(arguments[1], path) == 0);
    print_secret_in(path);
}

LEAK(at_the_end_of_a_vector) {
    read_secret(arguments[1], secret);
    warm_up();
    CHECK(writev(1, (struct iovec[]){{".", 1}, {secret, SECRET_SIZE}}, 2) == 1 + SECRET_SIZE);
}

LEAK(at_the_end_of_a_long_buffer) {
    char *pages = map_pages(3, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    read_secret(arguments[1], pages + 2 * PAGE);
    warm_up();
    emit(pages + PAGE - 1, PAGE + 1 + SECRET_SIZE);
}

LEAK(through_its_own_memory) {
    char *path, copy[SECRET_SIZE];
    CHECK(asprintf(&path, "/proc/%d/mem", getpid()) > 0);
    read_secret(arguments[1], secret);
    warm_up();
    CHECK(pread(open_to_read(path), copy, SECRET_SIZE, (off_t)secret) == SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

/* The fast path looks no closer at what it opens on the root's mount, unless that is a /proc. */
LEAK(through_a_root_that_is_proc) {
    char *path, copy[SECRET_SIZE];
    int memory = -1;
    CHECK(asprintf(&path, "/%d/mem", getpid()) > 0);
    read_secret(arguments[1], secret);
    warm_up();
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mount("proc", arguments[0], "proc", 0, NULL) == 0);
    CHECK(syscall(SYS_pivot_root, arguments[0], inside("sys")) == 0);
    for (int round = 0; round < OFTEN && memory < 0; round++) {
        CHECK(usleep(5000) == 0 && close(open_to_read("/")) == 0);
        memory = open(path, O_RDONLY);
    }
    CHECK(memory >= 0 && pread(memory, copy, SECRET_SIZE, (off_t)secret) == SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

/* Prints the size of a file, and then that of the second argument, which a link in its place leads to. */
SCENARIO(sizes) {
    char *path = inside("file");
    struct stat before, after;
    CHECK(close(creat(path, 0600)) == 0);
    warm_up();
    CHECK(stat(path, &before) == 0 && unlink(path) == 0 && symlink(arguments[1], path) == 0);
    printf("%ld %ld\n", before.st_size, outcome(stat(path, &after)) ?: after.st_size);
}

SCENARIO(reads_a_file) {
    char text[PAGE];
    warm_up();
    CHECK(read(open_to_read(arguments[1]), text, sizeof text) > 0);
}

/* The first piece ends inside a key's heading. The call is busy by the time that it reads the file. */
SCENARIO(reads_in_pieces) {
    char text[PAGE];
    struct iovec pieces[] = {{text + PAGE - 20, 20}, {text, PAGE / 2}};
    for (int turn = 0, zeroes = open_to_read("/dev/zero"); turn <= 1000; turn++)
        CHECK(readv(turn < 1000 ? zeroes : open_to_read(arguments[1]), pieces, 2) > 0);
}

SCENARIO(maps_a_file) {
    CHECK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open_to_read(arguments[1]), 0) != MAP_FAILED);
}

SCENARIO(maps_a_copy) {
    int copy = memfd_create("copy", 0);
    CHECK(sendfile(copy, open_to_read(arguments[1]), NULL, PAGE) > 0);
    CHECK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, copy, 0) != MAP_FAILED);
}

/* Accepts a connection from itself, and sets an option on it. Gives the outcome of the first that fails. */
static long accept_and_set(struct sockaddr_in *peer, const void *value) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, &address, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address, &length) == 0 && connect(client, &address, length) == 0);
    long server = outcome(accept4(listener, peer, &length, 0));
    long result = server < 0 ? server : outcome(setsockopt(server, IPPROTO_TCP, TCP_NODELAY, value, sizeof(int)));
    close(server), close(client), close(listener);
    return result;
}

/* The address replaces a secret's first bytes, and the option's value is the secret's last. */
SCENARIO(accepts) {
    struct sockaddr_in peer, *over = (void *)secret;
    read_secret(arguments[1], secret);
    for (int round = 0; round < OFTEN; round++)
        CHECK(accept_and_set(&peer, &round) == 0);
    long result = accept_and_set(over, secret + SECRET_SIZE - sizeof(int));
    printf("%x %ld\n", ntohl(over->sin_addr.s_addr), result);
}

#define PARITY SCENARIO

PARITY(bytes_beside_a_secret_are_read_and_written) {
    char *pages = map_pages(2, PROT_READ | PROT_WRITE, MAP_PRIVATE), *across = pages + PAGE - 4;
    int ends[2];
    read_secret(arguments[1], pages + PAGE + 100);
    warm_up();
    CHECK(pipe(ends) == 0 && write(ends[1], "12345678", 8) == 8 && read(ends[0], across, 8) == 8);
    emit(across, 8);
}

PARITY(nothing_of_the_runtimes_is_in_reach) {
    warm_up();
    for (int fd = 100; fd < 1024; fd++) CHECK(outcome(write(fd, "", 0)) == -EBADF && outcome(close(fd)) == -EBADF);
    /* Under Spin, labels can be read here. */
    printf("%ld\n", outcome(write(1, (char *)(3L << 44) - PAGE, 1)));
}

PARITY(names_lead_where_they_should) {
    static const char *names[] = {"file", "file/", "file/x", "link", "dangling", "absent", "up/file", "loop", ""};
    static const int flags[] = {O_RDONLY, O_WRONLY | O_APPEND, O_NOFOLLOW, O_DIRECTORY, O_PATH | O_RDWR, 1 << 30};
    int file = creat(inside("file"), 0600);
    CHECK(symlink("file", inside("link")) == 0 && symlink("absent", inside("dangling")) == 0);
    CHECK(symlink(".", inside("up")) == 0 && symlink("loop", inside("loop")) == 0);
    warm_up();
    for (int round = 0; round < 3; round++) {
        CHECK(write(file, "more", 4) == 4);
        for (size_t index = 0; index < sizeof names / sizeof *names; index++) {
            char *path = inside(names[index]);
            struct stat status;
            for (int follow = 0; follow < 2; follow++)
                printf("%ld ", outcome(fstatat(AT_FDCWD, path, &status, follow ? 0 : AT_SYMLINK_NOFOLLOW))
                                   ?: S_ISDIR(status.st_mode) ? 0 : status.st_size);
            for (size_t which = 0; which < sizeof flags / sizeof *flags; which++) {
                long fd = outcome(open(path, flags[which]));
                printf("%lx ", fd < 0 ? fd : fcntl(fd, F_GETFL) + close(fd));
            }
            printf("%ld\n", outcome(stat(path, (struct stat *)PAGE)));
        }
    }
}

PARITY(a_lock_outlasts_another_look_at_its_file) {
    char *path = inside("lock");
    struct flock lock = {.l_type = F_WRLCK};
    struct stat status;
    int fd = creat(path, 0600);
    warm_up();
    CHECK(fcntl(fd, F_SETLK, &lock) == 0 && stat(path, &status) == 0 && open_to_read(path) > 0);
    pid_t child = fork();
    if (child == 0) _exit(fcntl(fd, F_SETLK, &lock) == 0);
    printf("%d\n", await(child));
}

static _Alignas(64) unsigned char given[4096], taken[4096];

/* Makes a call at a site of its own, with a pattern in every vector and mask register. */
#define KEEPS_VECTORS(number, a, b, c)                                                                   \
    for (int round = 0; round < OFTEN; round++) {                                                        \
        long result;                                                                                     \
        register long third __asm__("r8") = (long)(c), fourth __asm__("r10") = 0;                        \
        __asm__ volatile("mov $0xe6, %%eax; xor %%edx, %%edx; xrstor %[given]; mov %%r8, %%rdx;"         \
                         "mov %[call], %%eax; syscall; mov %%rax, %%rcx;"                                \
                         "mov $0xe6, %%eax; xor %%edx, %%edx; xsave %[taken]"                            \
                         : "=&c"(result), [taken] "+m"(taken)                                            \
                         : [given] "m"(given), [call] "i"(number), "D"(a), "S"(b), "r"(third), "r"(fourth) \
                         : "rax", "rdx", "r11", "memory");                                               \
        CHECK(result >= 0 && memcmp(given + 160, taken + 160, 256) == 0);                                \
        CHECK(memcmp(given + 576, taken + 576, sizeof given - 576) == 0);                                \
        if (number == SYS_openat) close(result);                                                         \
    }

PARITY(vector_registers_are_kept) {
    char buffer[PAGE], *path = inside("a-name-that-is-long-enough-for-any-vector-routine-to-be-worth-its-while");
    int zero = open("/dev/zero", O_RDWR), file = creat(path, 0600);
    struct iovec vector[] = {{buffer, 100}, {buffer, PAGE}};
    unsigned enabled;
    CHECK(write(file, "x", 1) == 1);
    __asm__ volatile("xsave %0" : "+m"(given) : "a"(0xe6), "d"(0));
    __asm__ volatile("xgetbv" : "=a"(enabled) : "c"(0) : "rdx");
    given[512] = enabled & 0xe6;
    for (size_t index = 160; index < sizeof given; index++)
        if (index < 416 || index >= 576) given[index] = taken[index] = index % 251 + 1;
    KEEPS_VECTORS(SYS_pread64, zero, buffer, PAGE)
    KEEPS_VECTORS(SYS_writev, zero, vector, 2)
    KEEPS_VECTORS(SYS_openat, AT_FDCWD, path, O_RDONLY)
    KEEPS_VECTORS(SYS_newfstatat, AT_FDCWD, path, buffer)
    KEEPS_VECTORS(SYS_clock_gettime, CLOCK_MONOTONIC, buffer, 0)
    KEEPS_VECTORS(SYS_gettimeofday, buffer, 0, 0)
    puts("kept");
}

PARITY(clocks_agree) {
    struct timespec real, steady, last = {0};
    struct timeval day;
    for (int round = 0; round < OFTEN; round++, last = steady) {
        CHECK(gettimeofday(&day, NULL) == 0 && clock_gettime(CLOCK_REALTIME, &real) == 0);
        CHECK(clock_gettime(CLOCK_MONOTONIC, &steady) == 0 && steady.tv_sec < real.tv_sec);
        CHECK(day.tv_sec * 1000000 + day.tv_usec <= real.tv_sec * 1000000 + real.tv_nsec / 1000);
        CHECK(real.tv_sec - day.tv_sec < 60 && day.tv_usec < 1000000);
        CHECK(last.tv_sec * 1000000000 + last.tv_nsec <= steady.tv_sec * 1000000000 + steady.tv_nsec);
    }
    puts("agreed");
}

static volatile sig_atomic_t rung;

static void ring(int, siginfo_t *, void *) { rung = 1; }

PARITY(a_signal_ends_a_wait) {
    char byte, *fifo = inside("fifo");
    int ends[2];
    CHECK(mkfifo(fifo, 0600) == 0 && pipe(ends) == 0);
    warm_up();
    handle(SIGALRM, ring, 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL) == 0);
    for (int round = 0; round < 5; round++)
        CHECK(outcome(read(ends[0], &byte, 1)) == -EINTR && outcome(open(fifo, O_RDONLY)) == -EINTR);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    puts("ended");
}

/* Each signal comes at another point of some calls, or after them. One that was put off would hang the loop. */
PARITY(signals_neither_wait_nor_repeat_a_call) {
    int fd = creat(inside("file"), 0600);
    long count = 0;
    warm_up();
    handle(SIGALRM, ring, SA_RESTART);
    for (int round = 0; round < 20000; round++) {
        rung = 0;
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 10}}, NULL) == 0);
        for (int call = 0; call < round % 300; call++) CHECK(lseek(fd, 1, SEEK_CUR) == ++count);
        while (!rung) continue;
    }
    printf("%ld\n", count);
}
