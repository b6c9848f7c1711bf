/* Ordinary use of files and sockets, which a policy may pin to a peer. */
#include "guest.h"
#include <arpa/inet.h>
#include <dirent.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/time.h>

/* A name in the directory that is the first argument. */
static char *in_directory(const char *name) {
    char *path;
    CHECK(asprintf(&path, "%s/%s", arguments[0], name) > 0);
    return path;
}

SCENARIO(read_file) {
    char text[8];
    int fd = open_to_read(in_directory("poem")), copy = dup(fd);
    CHECK(read(fd, text, 4) == 4 && read(copy, text + 4, 4) == 4);
    emit(text, 8);
    CHECK(close(fd) == 0 && pread(copy, text, 8, 2) == 8);
    emit(text, 8);
    printf("\nsize %ld\n", lseek(copy, 0, SEEK_END));
    printf("at the end %zd\n", read(copy, text, 8));
    CHECK(open(in_directory("missing"), O_RDONLY) == -1 && errno == ENOENT);
}

SCENARIO(stat_files) {
    struct stat file, followed, link;
    char target[16] = "";
    CHECK(fstat(open_to_read(in_directory("poem")), &file) == 0);
    CHECK(stat(in_directory("link"), &followed) == 0 && lstat(in_directory("link"), &link) == 0);
    CHECK(readlink(in_directory("link"), target, sizeof target - 1) > 0);
    CHECK(access(in_directory("poem"), R_OK) == 0);
    printf("size %ld, mode %o, same %d\n", file.st_size, file.st_mode, file.st_ino == followed.st_ino);
    printf("link %d to %s\n", S_ISLNK(link.st_mode), target);
}

SCENARIO(list_directory) {
    struct dirent **entries;
    int count = scandir(arguments[0], &entries, NULL, alphasort);
    CHECK(count > 0);
    for (int index = 0; index < count; index++)
        puts(entries[index]->d_name);
}

SCENARIO(write_files) {
    char *draft = in_directory("new/draft");
    CHECK(mkdir(in_directory("new"), 0755) == 0);
    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL, 0644);
    CHECK(fd >= 0 && write(fd, "first draft", 11) == 11 && pwrite(fd, "F", 1, 0) == 1);
    CHECK(ftruncate(fd, 6) == 0 && fsync(fd) == 0 && close(fd) == 0);
    FILE *appended = fopen(draft, "a");
    CHECK(appended && fputs("edition\n", appended) >= 0 && fclose(appended) == 0);
    CHECK(rename(draft, in_directory("book")) == 0 && rmdir(in_directory("new")) == 0);
    CHECK(unlink(in_directory("link")) == 0);
}

/* Loopback, at the port that is the first argument. */
static struct sockaddr_in address(void) {
    return (struct sockaddr_in){AF_INET, htons(atoi(arguments[0])), {htonl(INADDR_LOOPBACK)}, {0}};
}

/* Sends a greeting, and prints all that comes back. */
static void converse(int fd) {
    char text[64];
    ssize_t size;
    CHECK(send(fd, "from the guest", 14, 0) == 14 && shutdown(fd, SHUT_WR) == 0);
    while ((size = recv(fd, text, sizeof text, 0)) > 0)
        emit(text, size);
    CHECK(size == 0 && close(fd) == 0);
}

SCENARIO(connect) {
    struct sockaddr_in server = address(), peer;
    socklen_t size = sizeof peer;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(fd, &server, sizeof server) == 0);
    CHECK(getpeername(fd, &peer, &size) == 0 && peer.sin_port == server.sin_port);
    converse(fd);
}

SCENARIO(listen) {
    struct sockaddr_in server = address(), peer;
    socklen_t size = sizeof peer;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, &server, sizeof server) == 0 && listen(listener, 1) == 0);
    int fd = accept(listener, &peer, &size);
    CHECK(fd >= 0 && peer.sin_addr.s_addr == server.sin_addr.s_addr);
    converse(fd);
}

/* Calls that block on a FIFO in the directory, until a signal comes. */

static int fifo;
static volatile sig_atomic_t alarms;

static void count_alarm(int, siginfo_t *, void *) {
    alarms++;
}

static void feed_fifo(int, siginfo_t *, void *) {
    CHECK(write(fifo, "x", 1) == 1);
}

static void open_fifo(void) {
    CHECK(mkfifo(in_directory("fifo"), 0600) == 0);
    fifo = open(in_directory("fifo"), O_RDWR);
    CHECK(fifo >= 0);
}

/* The alarm repeats, since one may come before the call has begun. */
static void start_alarms(void (*handler)(int, siginfo_t *, void *), int flags) {
    handle(SIGALRM, handler, flags);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 50000}}, NULL) == 0);
}

SCENARIO(interrupted_read) {
    char byte;
    open_fifo();
    start_alarms(count_alarm, 0);
    CHECK(read(fifo, &byte, 1) == -1 && errno == EINTR && alarms > 0);
    puts("interrupted");
}

SCENARIO(restarted_read) {
    char byte;
    open_fifo();
    start_alarms(feed_fifo, SA_RESTART);
    printf("read %zd\n", read(fifo, &byte, 1));
}

SCENARIO(interrupted_write) {
    static char bytes[1 << 20];
    open_fifo();
    start_alarms(count_alarm, SA_RESTART);
    printf("wrote %zd\n", write(fifo, bytes, sizeof bytes));
}

SCENARIO(interrupted_open) {
    CHECK(mkfifo(in_directory("fifo"), 0600) == 0);
    start_alarms(count_alarm, 0);
    CHECK(open(in_directory("fifo"), O_WRONLY) == -1 && errno == EINTR);
    puts("interrupted");
}

SCENARIO(interrupted_waits) {
    sigset_t none, alarm;
    fd_set set;
    struct epoll_event event = {.events = EPOLLIN};
    open_fifo();
    int epoll = epoll_create1(0);
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, fifo, &event) == 0);
    FD_ZERO(&set);
    FD_SET(fifo, &set);
    CHECK(sigemptyset(&none) + sigemptyset(&alarm) + sigaddset(&alarm, SIGALRM) == 0);
    CHECK(sigprocmask(SIG_BLOCK, &alarm, NULL) == 0);
    start_alarms(count_alarm, SA_RESTART);
    CHECK(ppoll(&(struct pollfd){fifo, POLLIN, 0}, 1, NULL, &none) == -1 && errno == EINTR);
    CHECK(pselect(fifo + 1, &set, NULL, NULL, NULL, &none) == -1 && errno == EINTR);
    CHECK(epoll_pwait(epoll, &event, 1, -1, &none) == -1 && errno == EINTR);
    printf("%d alarms\n", alarms);
}

/* Datagrams to loopback, with the secret in the file that is the second argument. */

SCENARIO(send_secret) {
    struct sockaddr_in server = address();
    char secret[SECRET_SIZE];
    read_secret(arguments[1], secret);
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(sendto(fd, secret, sizeof secret, 0, &server, sizeof server) == sizeof secret);
}

/* The address is also the data. */
SCENARIO(send_secret_as_address) {
    struct sockaddr_in server = address();
    char secret[SECRET_SIZE];
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(connect(fd, &server, sizeof server) == 0);
    read_secret(arguments[1], secret);
    /* The secret's first byte is 1, so this is still loopback. */
    memcpy((char *)&server.sin_addr + 3, secret, 1);
    CHECK(sendto(fd, &server, sizeof server, 0, &server, sizeof server) == sizeof server);
}
