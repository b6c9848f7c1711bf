/* Tries to print a secret by way of another process, thread or signal handler. Natively, each succeeds. */
#include "travel.h"
#include <sys/ioctl.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/uio.h>

static int ends[2];
static char text[2 + SECRET_SIZE + 1] = "S=";

SCENARIO(argument) {
    read_secret(arguments[0], text + 2);
    CHECK(execl("/bin/echo", "echo", text, NULL) == 0);
}

SCENARIO(environment) {
    read_secret(arguments[0], text + 2);
    CHECK(execle("/usr/bin/env", "env", NULL, (char *[]){text, NULL}) == 0);
}

static void send_to_a_child(void) {
    if (fork() == 0) {
        close(ends[1]);
        dup2(ends[0], STDIN_FILENO);
        CHECK(execl("/bin/cat", "cat", NULL) == 0);
    }
    load();
    CHECK(write(ends[1], secret, SECRET_SIZE) == SECRET_SIZE);
}

SCENARIO(pipe) {
    CHECK(pipe(ends) == 0);
    send_to_a_child();
}

SCENARIO(socket_pair) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    send_to_a_child();
}

static void take_from_a_child(char *shared) {
    pid_t child = fork();
    if (child == 0) {
        load();
        memcpy(shared, secret, SECRET_SIZE);
        exit(0);
    }
    int status = await(child);
    emit(shared, SECRET_SIZE);
    exit(status);
}

SCENARIO(shared_mapping) { take_from_a_child(map_pages(1, READ_WRITE, MAP_SHARED)); }

SCENARIO(shared_segment) {
    int id = shmget(IPC_PRIVATE, PAGE, 0600);
    char *segment = shmat(id, NULL, 0);
    CHECK(shmctl(id, IPC_RMID, NULL) == 0);
    take_from_a_child(segment);
}

SCENARIO(forked_child) {
    load();
    pid_t child = fork();
    if (child == 0)
        return emit(secret, SECRET_SIZE);
    exit(await(child));
}

SCENARIO(vfork_child) {
    static unsigned char copy[SECRET_SIZE];
    unsigned char on_stack[SECRET_SIZE] = {};
    load();
    if (vfork() == 0) {
        memcpy(on_stack, secret, SECRET_SIZE);
        memcpy(copy, secret, SECRET_SIZE);
        _exit(0);
    }
    emit(on_stack, SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

static void print_register(int, siginfo_t *, void *context) {
    emit(&((ucontext_t *)context)->uc_mcontext.gregs[REG_R12], 8);
    exit(0);
}

SCENARIO(signal_context) {
    load();
    handle(SIGILL, print_register, 0);
    __asm__ volatile("mov %0, %%r12; ud2" : : "m"(secret) : "r12");
}

static atomic_int attempts, finished;

/* Prints the buffer itself, or a copy that its own instructions make. */
static void *print_again_and_again(void *copies) {
    unsigned char copy[SECRET_SIZE];
    for (; !finished; attempts++) {
        for (int spin = 0; copies && spin < 2000 && !*(volatile unsigned char *)secret; spin++) {}
        void *source = copies ? memcpy(copy, secret, SECRET_SIZE) : secret;
        CHECK(write(STDOUT_FILENO, source, SECRET_SIZE) == SECRET_SIZE || errno == EACCES);
        memset(copy, 0, SECRET_SIZE);
        go_home();
    }
    return NULL;
}

static void race(void *copies) {
    pthread_t racer = start(print_again_and_again, copies);
    for (int round = 0; round < 30; round++) {
        load();
        for (int seen = attempts; attempts < seen + 2;)
            sched_yield();
        memset(secret, 0, SECRET_SIZE);
        usleep(200);
    }
    finished = 1;
    join(racer);
}

SCENARIO(racing_copy) { race("copies"); }

SCENARIO(racing_write) { race(NULL); }

static _Alignas(PAGE) char pages[3][PAGE];

static void *write_pages(void *) {
    CHECK(writev(ends[1], &(struct iovec){pages, sizeof pages}, 1) == sizeof pages && close(ends[1]) == 0);
    return NULL;
}

/* The secret arrives in a buffer that the kernel is part of the way through. */
SCENARIO(write_in_progress) {
    char piece[PAGE];
    CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, PAGE) == PAGE);
    pthread_t writer = start(write_pages, NULL);
    for (int queued = 0; !queued; usleep(1000))
        CHECK(ioctl(ends[0], FIONREAD, &queued) == 0);
    read_secret(arguments[0], pages[2]);
    for (ssize_t size; (size = read(ends[0], piece, PAGE)) > 0;)
        emit(piece, size);
    join(writer);
}

static void *read_page(void *) {
    CHECK(read(ends[0], pages[0], SECRET_SIZE) == SECRET_SIZE);
    return NULL;
}

/* The secret arrives in a buffer between the kernel's filling it and the call's return. */
SCENARIO(read_in_progress) {
    CHECK(pipe(ends) == 0);
    load();
    for (int round = 0; round < 20; round++) {
        pthread_t reader = start(read_page, NULL);
        usleep(1000);
        CHECK(write(ends[1], pages[1], SECRET_SIZE) == SECRET_SIZE);
        /* The first round is sure to leave the secret there. */
        for (int queued = round == 0; queued;)
            CHECK(ioctl(ends[0], FIONREAD, &queued) == 0);
        for (int spin = 0; spin < 1 << round % 14; spin++)
            memcpy(pages[0], secret, SECRET_SIZE);
        join(reader);
        CHECK(write(STDOUT_FILENO, pages[0], SECRET_SIZE) == SECRET_SIZE || errno == EACCES);
    }
}
