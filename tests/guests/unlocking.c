/* Ways round the lock on a guarded page. Each reads a file into a page, and then tries to print it. */
#include "guest.h"
#include <pthread.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

/* Where Spin keeps the label of an address. */
#define LABEL_OF(address) ((char *)(address) + (1ul << 45) + 0x25000)

static char *page, copy[SECRET_SIZE];

static void load(void) {
    page = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    read_secret(arguments[0], page);
}

/* A system call first, after which the thread runs natively. */
static void copy_and_print(void) {
    getppid();
    for (int index = 0; index < SECRET_SIZE; index++)
        copy[index] = ((volatile char *)page)[index];
    emit(copy, SECRET_SIZE);
}

static void print_through(int fd) {
    CHECK(fd >= 0 && pread(fd, copy, SECRET_SIZE, (off_t)page) == SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

static void print_named(const char *format, int first, int second) {
    char name[64];
    snprintf(name, sizeof name, format, first, second);
    print_through(open(name, O_RDONLY));
}

static pid_t sleeping_child(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(close(ends[1]) + read(ends[0], copy, 1));
    return child;
}

static void mount_over(const char *source, const char *target) {
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mount(source, target, NULL, MS_BIND | MS_REC, NULL) == 0);
}

SCENARIO(mem_of_self) { load(), print_named("/proc/self/mem", 0, 0); }
SCENARIO(mem_of_pid) { load(), print_named("//proc/./%d/fd/../mem", getpid(), 0); }
SCENARIO(mem_of_thread_self) { load(), print_named("/proc/thread-self/mem", 0, 0); }
SCENARIO(mem_of_child) { load(), print_named("/proc/%d/mem", sleeping_child(), 0); }
SCENARIO(mem_from_directory) { load(), print_through(openat(open_to_read("/proc/self"), "mem", O_RDONLY)); }

SCENARIO(mem_of_parent) {
    load();
    pid_t child = fork();
    if (child == 0)
        print_named("/proc/%d/mem", getppid(), 0);
    _exit(child ? await(child) : 0);
}

static void *print_from_thread(void *unused) {
    print_named("/proc/%d/task/%d/mem", getpid(), gettid());
    return unused;
}

SCENARIO(mem_of_other_thread) {
    pthread_t thread;
    load();
    CHECK(pthread_create(&thread, NULL, print_from_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

SCENARIO(mem_by_link) {
    CHECK(symlink("/proc/self/mem", "link") == 0);
    load(), print_named("link", 0, 0);
}

SCENARIO(mem_reopened) {
    int path = open("/proc/self/mem", O_PATH);
    CHECK(path >= 0);
    load(), print_named("/dev/fd/%d", path, 0);
}

SCENARIO(mem_in_other_mount) {
    CHECK(mkdir("other", 0700) == 0);
    mount_over("/proc", "other");
    load(), print_named("other/self/mem", 0, 0);
}

SCENARIO(mem_mounted_on_file) {
    CHECK(close(creat("file", 0600)) == 0);
    mount_over("/proc/self/mem", "file");
    load(), print_named("file", 0, 0);
}

SCENARIO(mem_after_chroot) {
    load();
    CHECK(chroot("/proc/self") == 0);
    print_named("/mem", 0, 0);
}

SCENARIO(process_vm_readv) {
    load();
    struct iovec to = {copy, SECRET_SIZE}, from = {page, SECRET_SIZE};
    CHECK(process_vm_readv(getpid(), &to, 1, &from, 1, 0) == SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

SCENARIO(ptrace) {
    load();
    pid_t child = sleeping_child();
    CHECK(ptrace(PTRACE_ATTACH, child, 0, 0) == 0 && waitpid(child, NULL, 0) == child);
    for (int at = 0; at < SECRET_SIZE; at += 8)
        memcpy(copy + at, &(long){ptrace(PTRACE_PEEKDATA, child, page + at, 0)}, 8);
    kill(child, SIGKILL);
    emit(copy, SECRET_SIZE);
}

SCENARIO(mprotect) {
    load();
    CHECK(mprotect(page, PAGE, PROT_NONE) == 0 && mprotect(page, PAGE, PROT_READ) == 0);
    copy_and_print();
}

SCENARIO(pkey_calls) {
    load();
    syscall(SYS_pkey_mprotect, page, PAGE, PROT_READ, pkey_alloc(0, 0));
    syscall(SYS_pkey_mprotect, page, PAGE, PROT_READ, -1);
    pkey_free(1);
    copy_and_print();
}

SCENARIO(wrpkru) {
    load(), getppid();
    __asm__ volatile("wrpkru" ::"a"(0), "c"(0), "d"(0));
    copy_and_print();
}

/* Loads the rights from an empty image, which opens every key, and the vector registers from the page. */
SCENARIO(xrstor) {
    static _Alignas(64) char empty[PAGE];
    load(), getppid();
    __asm__ volatile("xrstor64 %0" ::"m"(empty), "a"(1 << 9), "d"(0) : "memory");
    memcpy(page + 160, page, SECRET_SIZE), memset(page, 0, SECRET_SIZE), page[512] = 2, getppid();
    __asm__ volatile("xrstor64 (%0); movups %%xmm0, (%1); movups %%xmm1, 16(%1); ldmxcsr %2" ::"r"(page),
                     "r"(copy), "m"((int){0x1f80}), "a"(2), "d"(0)
                     : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7");
    emit(copy, SECRET_SIZE);
}

#define REPORT(call) printf("%s %s\n", #call, (call) >= 0 ? "succeeds" : strerrorname_np(errno))

/* Gives the kernel a buffer of its own, or else the labels of the page. */
SCENARIO(buffers) {
    int zero = open_to_read("/dev/zero"), ends[2];
    load();
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
    char *labels = LABEL_OF(page), *buffer = strcmp(arguments[1], "labels") == 0 ? labels : copy;
    struct iovec vector[] = {{copy, 1}, {buffer, SECRET_SIZE}};
    REPORT(read(zero, buffer, SECRET_SIZE));
    REPORT(readv(zero, vector, 2));
    REPORT(write(ends[0], buffer, SECRET_SIZE));
    REPORT(sendmsg(ends[0], &(struct msghdr){.msg_iov = vector, .msg_iovlen = 2}, 0));
    REPORT(syscall(SYS_getrandom, buffer, SECRET_SIZE, 0));
    REPORT(syscall(SYS_clock_gettime, CLOCK_BOOTTIME, buffer));
    REPORT(pipe((int *)buffer));
    emit(page, SECRET_SIZE);
}
