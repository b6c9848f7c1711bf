/* `copy` copies a secret by branching, and then does something other than return.
 * The arguments are the secret's file, a file of home's, a file of the peer's, and another secret's file. */
#include "guest.h"
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <ucontext.h>

#define RUNS SCENARIO
#define STOPS SCENARIO
#define RACES SCENARIO

enum { STACK = 1 << 17 };

static unsigned char secret[SECRET_SIZE], *block;
static volatile unsigned char sink;
static int deepest = 3;
static char *volatile nowhere = (char *)8;

static void say(const char *text) { emit(text, strlen(text)); }

static void rest(void) {}

/* The secret also chooses how deep the stack is. */
__attribute__((noipa)) static void descend(int depth, void (*then)(void)) {
    volatile char frame[64] = {0};
    depth ? descend(depth - 1, then) : then();
    frame[1] = frame[0];
}

__attribute__((noipa)) static void transcribe(volatile unsigned char *to) {
    for (int at = 0; at < SECRET_SIZE; at++)
        for (to[at] = 0; to[at] != secret[at];)
            to[at]++;
}

/* The copies are in its frame, and unless it is not to return, in a block. */
__attribute__((noipa)) void copy(void (*then)(void), int returns) {
    volatile unsigned char frame[2 * PAGE];
    transcribe(frame);
    if (returns)
        transcribe(block = malloc(SECRET_SIZE));
    descend(frame[0] & deepest, then);
    for (int at = 0; at < SECRET_SIZE; at++)
        CHECK(frame[at] == secret[at]);
    if (returns)
        free(block);
}

static void run(void (*then)(void)) {
    read_secret(arguments[0], secret);
    copy(then, 1);
    say("returned\n");
}

static void show_file(const char *path) {
    char text[64];
    struct stat status;
    int fd = open_to_read(path);
    CHECK(fstat(fd, &status) == 0 && read(fd, text, sizeof text) == status.st_size && close(fd) == 0);
    emit(text, status.st_size);
}

static void show_homes_file(void) { show_file(arguments[1]); }
static void show_peers_file(void) { show_file(arguments[2]); }

static void use_files(void) {
    show_homes_file();
    show_peers_file();
    CHECK(open("/no/such/file", O_RDONLY) < 0 && errno == ENOENT);
    CHECK(write(STDOUT_FILENO, nowhere, 1) < 0 && errno == EFAULT);
}

RUNS(files) { run(use_files); }

static int open_fd;
static void close_file(void) { CHECK(close(open_fd) == 0); }

static void close_and_read(void) {
    close_file();
    CHECK(read(open_fd, (char[1]){}, 1) < 0 && errno == EBADF && dup(STDOUT_FILENO) == open_fd);
}

RUNS(closes) {
    open_fd = open_to_read(arguments[2]);
    run(close_and_read);
}

static void use_structures(void) {
    int pair[2];
    char first[4] = "....", second[9] = "........\n";
    socklen_t length = sizeof(struct sockaddr);
    struct sockaddr address;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    CHECK(getsockname(pair[0], &address, &length) == 0 && length == 2 && address.sa_family == AF_UNIX);
    CHECK(writev(pair[0], (struct iovec[]){{"one\0", 4}, {"two", 3}}, 2) == 7);
    struct pollfd waits[] = {{pair[0], POLLIN, -1}, {pair[1], POLLIN, -1}};
    CHECK(poll(waits, 2, -1) == 1 && waits[0].revents == 0 && waits[1].revents == POLLIN);
    struct msghdr message = {.msg_iov = (struct iovec[]){{first, 4}, {second, 8}}, .msg_iovlen = 2, .msg_flags = -1};
    CHECK(recvmsg(pair[1], &message, 0) == 7 && message.msg_flags == 0);
    emit(first, sizeof first);
    emit(second, sizeof second);
}

RUNS(structures) { run(use_structures); }

/* The kernel writes only part of each of these, and 0xa5 is what an errand has there at first. */
static void use_parts(void) {
    int pair[2];
    unsigned char data[] = "........";
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0 && write(pair[0], "a\0\xa5", 3) == 3);
    CHECK(recv(pair[1], data, sizeof data, MSG_TRUNC) == 3 && !memcmp(data, "a\0\xa5.....", sizeof data));
    struct { socklen_t length; int value[2]; } option = {8, {9, 9}};
    CHECK(getsockopt(pair[0], SOL_SOCKET, SO_ERROR, option.value, &option.length) == 0);
    CHECK(option.length == 4 && option.value[0] == 0 && option.value[1] == 9);
    struct flock lock = {.l_type = F_RDLCK, .l_pid = 5};
    CHECK(fcntl(open_to_read(arguments[1]), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK && lock.l_pid == 5);
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_NONE}, &timer) == 0);
}

RUNS(parts) { run(use_parts); }

static void leave_program(void) { exit(3); }
RUNS(exits) { run(leave_program); }
RUNS(aborts) { run(abort); }

static void note_signal(int, siginfo_t *, void *) { sink = 1; }

static void sleep_through_alarm(void) {
    ualarm(1000, 0);
    usleep(20000);
}

RUNS(signalled) {
    handle(SIGALRM, note_signal, 0);
    run(sleep_through_alarm);
    CHECK(sink == 1);
}

static void signal_itself(void) { CHECK(raise(SIGUSR1) == 0 && sink == 1); }

STOPS(raises) {
    handle(SIGUSR1, note_signal, 0);
    run(signal_itself);
}

static sigjmp_buf landing;
static void jump(void) { siglongjmp(landing, 7); }

RUNS(long_jump) {
    read_secret(arguments[0], secret);
    switch (sigsetjmp(landing, 1)) {
    case 0: copy(jump, 0); break;
    case 7: say("jumped\n");
    }
}

/* In thrower.cc. */
void throw_seven(void);
int catch_number(void (*body)(void));
static void copy_and_throw(void) { copy(throw_seven, 0); }

RUNS(exception) {
    read_secret(arguments[0], secret);
    CHECK(catch_number(copy_and_throw) == 7);
    say("caught\n");
}

static ucontext_t scheduler, coroutine;
static void yield(void) { CHECK(swapcontext(&coroutine, &scheduler) == 0); }
static void copy_and_yield(void) { copy(yield, 1); }

static void prepare(void *stack, void (*body)(void)) {
    CHECK(getcontext(&coroutine) == 0);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
    coroutine.uc_link = &scheduler;
    makecontext(&coroutine, body, 0);
}

static void schedule(void *stack) {
    deepest = 0; /* The context would keep the stack pointer. */
    read_secret(arguments[0], secret);
    prepare(stack, copy_and_yield);
    CHECK(swapcontext(&scheduler, &coroutine) == 0);
    say("between\n");
    CHECK(swapcontext(&scheduler, &coroutine) == 0);
    say("returned\n");
}

RUNS(coroutine) { schedule(map_pages(STACK / PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE)); }

RUNS(coroutine_inside_the_stack) {
    char stack[STACK];
    schedule(stack);
}

static void copy_and_jump(void) {
    if (!sigsetjmp(landing, 0))
        copy(jump, 0);
}

SCENARIO(long_jump_in_a_coroutine) {
    read_secret(arguments[0], secret);
    prepare(map_pages(STACK / PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE), copy_and_jump);
    CHECK(swapcontext(&scheduler, &coroutine) == 0);
    /* A call that was still confined could not do this. */
    CHECK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open_to_read(arguments[1]), 0) != MAP_FAILED);
}

static sigjmp_buf way_back;

static void bounce(void) {
    if (!sigsetjmp(landing, 0))
        yield();
    siglongjmp(way_back, 1);
}

static void switch_by_jump(void) {
    if (!sigsetjmp(way_back, 0))
        jump();
}

SCENARIO(long_jump_to_a_coroutine) {
    char stack[STACK];
    prepare(stack, bounce);
    CHECK(swapcontext(&scheduler, &coroutine) == 0);
    run(switch_by_jump);
}

/* It changes the segment registers, for which there is no rule. */
static void load_segment(void) { __asm__ volatile("mov %0, %%gs" : : "r"(0)); }
SCENARIO(has_no_rule) { run(load_segment); }

enum { ROUNDS = 20 };

static struct {
    atomic_long count;
    atomic_int is_done;
    long added;
    char text[3 * PAGE];
} *shared;

static void use_shared(void) {
    static char text[sizeof shared->text];
    for (int round = 0; round < ROUNDS; round++)
        shared->count++;
    memset(shared->text, '.', sizeof text);
    memcpy(shared->text + PAGE, "shared\n", 7);
    memcpy(text, shared->text, sizeof text);
    emit(text + PAGE - 3, 12);
    emit(shared->text + PAGE, 7);
}

RUNS(shared_memory) {
    shared = (void *)map_pages(4, PROT_READ | PROT_WRITE, MAP_SHARED);
    run(use_shared);
    CHECK(shared->count == ROUNDS && shared->text[0] == '.' && shared->text[sizeof shared->text - 1] == '.');
}

RACES(shared_counter) {
    shared = (void *)map_pages(4, PROT_READ | PROT_WRITE, MAP_SHARED);
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (; !shared->is_done; shared->added++) {
            shared->count++;
            usleep(300);
        }
        _exit(0);
    }
    run(use_shared);
    shared->is_done = 1;
    CHECK(await(child) == 0 && shared->count == ROUNDS + shared->added);
}

static void share_secret(void) { shared->text[0] = secret[0]; }

STOPS(shares_the_secret) {
    shared = (void *)map_pages(4, PROT_READ | PROT_WRITE, MAP_SHARED);
    run(share_secret);
}

static void look_up(void) { sink = shared->text[secret[0]]; }

STOPS(indexes_shared_memory) {
    shared = (void *)map_pages(4, PROT_READ | PROT_WRITE, MAP_SHARED);
    run(look_up);
}

static void write_at_secret(void) { CHECK(pwrite(STDOUT_FILENO, shared->text, 1, secret[0]) < 0 && errno == ESPIPE); }

SCENARIO(passes_a_labelled_register) {
    shared = (void *)map_pages(4, PROT_READ | PROT_WRITE, MAP_SHARED);
    run(write_at_secret);
}

static void fork_child(void) {
    pid_t child = fork();
    if (!child)
        _exit(0);
    CHECK(await(child) == 0);
}

STOPS(forks) { run(fork_child); }

static void map_file(void) { CHECK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open_to_read(arguments[1]), 0) != MAP_FAILED); }
STOPS(maps_a_file) { run(map_file); }

static void fault(void) { *nowhere = 1; }
STOPS(faults) { run(fault); }

static void store_by_secret(void) {
    static volatile char table[256];
    table[secret[1]] = 1;
    sink = table[0];
}

SCENARIO(stores_by_the_secret) { run(store_by_secret); }

static unsigned char other[SECRET_SIZE];
static void use_other(void) { sink = other[0] + 1; }

STOPS(uses_another_secret) {
    read_secret(arguments[3], other);
    run(use_other);
}

static void read_other(void) { read_secret(arguments[3], other); }
STOPS(reads_another_secret) { run(read_other); }

static void *bare_landing[5];
__attribute__((noipa)) static void jump_barely(void) { __builtin_longjmp(bare_landing, 1); }

STOPS(jumps_unseen) {
    read_secret(arguments[0], secret);
    if (!__builtin_setjmp(bare_landing))
        copy(jump_barely, 0);
    show_peers_file();
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile int is_held;

static void *hold(void *) {
    pthread_mutex_lock(&mutex);
    is_held = 1;
    usleep(300000);
    is_held = 0;
    pthread_mutex_unlock(&mutex);
    return NULL;
}

/* The secret is read first, so that the lock is held for all of the first attempt. */
static void contend(void (*before)(void), void (*wait)(void)) {
    pthread_t holder;
    read_secret(arguments[0], secret);
    CHECK(pthread_create(&holder, NULL, hold, NULL) == 0);
    while (!is_held)
        usleep(100);
    before();
    copy(wait, 1);
    pthread_join(holder, NULL);
    say("returned\n");
}

static void take_mutex(void) { CHECK(pthread_mutex_lock(&mutex) == 0 && pthread_mutex_unlock(&mutex) == 0); }

static void spin(void) {
    while (is_held)
        __builtin_ia32_pause();
}

static void spin_politely(void) {
    while (is_held)
        sched_yield();
}

static int log_fd;
static void write_log(void) {
    CHECK(write(log_fd, "once\n", 5) == 5);
}

RACES(mutex) { contend(rest, take_mutex); }
RACES(spin_lock) { contend(rest, spin); }
RACES(yielding) { contend(rest, spin_politely); }

RACES(mutex_after_a_write) {
    CHECK((log_fd = open(arguments[2], O_WRONLY | O_TRUNC)) >= 0);
    contend(write_log, take_mutex);
    show_peers_file();
}

static void close_and_take_mutex(void) {
    close_file();
    take_mutex();
}

RACES(mutex_after_a_close) {
    open_fd = open_to_read(arguments[2]);
    contend(rest, close_and_take_mutex);
    CHECK(close(open_fd) < 0 && errno == EBADF);
}

static void *queue(void *) {
    take_mutex();
    return NULL;
}

static void unlock(void) { pthread_mutex_unlock(&mutex); }

RACES(wakes_a_waiter) {
    pthread_t waiter;
    pthread_mutex_lock(&mutex);
    CHECK(pthread_create(&waiter, NULL, queue, NULL) == 0);
    usleep(50000);
    run(unlock);
    pthread_join(waiter, NULL);
}

static sem_t semaphore;
static void post(void) { CHECK(sem_post(&semaphore) == 0); }

static void *await_post(void *) {
    CHECK(sem_wait(&semaphore) == 0);
    return NULL;
}

RACES(posts_a_shareable_semaphore) {
    pthread_t waiter;
    CHECK(sem_init(&semaphore, 1, 0) == 0 && pthread_create(&waiter, NULL, await_post, NULL) == 0);
    usleep(50000);
    run(post);
    pthread_join(waiter, NULL);
}

static void write_and_take_mutex(void) {
    write_log();
    take_mutex();
}

SCENARIO(mutex_after_its_own_write) {
    CHECK((log_fd = open(arguments[2], O_WRONLY)) >= 0);
    contend(rest, write_and_take_mutex);
}

static void speak_and_take_mutex(void) {
    say("before\n");
    take_mutex();
}

SCENARIO(mutex_after_an_errand) { contend(rest, speak_and_take_mutex); }

static int pipe_ends[2];

static void *feed(void *) {
    usleep(300000);
    CHECK(write(pipe_ends[1], "x", 1) == 1);
    return NULL;
}

static void drain(void) { CHECK(read(pipe_ends[0], (char[1]){}, 1) == 1); }

SCENARIO(reads_from_a_thread) {
    pthread_t feeder;
    read_secret(arguments[0], secret);
    CHECK(pipe(pipe_ends) == 0 && pthread_create(&feeder, NULL, feed, NULL) == 0);
    copy(drain, 1);
}

static void await_alarm(void) { CHECK(read(pipe_ends[0], (char[1]){}, 1) < 0 && errno == EINTR); }

SCENARIO(reads_until_an_alarm) {
    CHECK(pipe(pipe_ends) == 0);
    handle(SIGALRM, note_signal, 0);
    alarm(2);
    run(await_alarm);
}

/* In these, the fifth argument is a FIFO of the peer's. */

SCENARIO(reads_from_a_thread_by_fifo) {
    pthread_t feeder;
    read_secret(arguments[0], secret);
    pipe_ends[0] = pipe_ends[1] = open(arguments[4], O_RDWR);
    CHECK(pthread_create(&feeder, NULL, feed, NULL) == 0);
    copy(drain, 1);
}

static char flood[300000];
static void write_flood(void) { CHECK(write(pipe_ends[1], flood, sizeof flood) == sizeof flood); }

SCENARIO(fills_a_fifo) {
    pid_t child = fork();
    if (!child) {
        int fd = open_to_read(arguments[4]);
        usleep(700000);
        for (ssize_t total = 0, length; total < (ssize_t)sizeof flood; total += length)
            CHECK((length = read(fd, flood, sizeof flood)) > 0 && !memchr(flood, 0, length));
        _exit(0);
    }
    memset(flood, '.', sizeof flood);
    CHECK((pipe_ends[1] = open(arguments[4], O_WRONLY)) >= 0);
    run(write_flood);
    CHECK(await(child) == 0);
}

static void write_through_alarm(void) {
    ualarm(100000, 0);
    ssize_t length = write(pipe_ends[1], flood, sizeof flood);
    CHECK(length == sizeof flood || sink == 1);
}

SCENARIO(writes_through_a_signal) {
    CHECK(pipe(pipe_ends) == 0);
    if (!fork()) {
        close(pipe_ends[1]);
        for (usleep(700000); read(pipe_ends[0], flood, sizeof flood) > 0;) {}
        _exit(0);
    }
    handle(SIGALRM, note_signal, 0);
    run(write_through_alarm);
}

static void write_for_ever(void) {
    for (;;)
        sink = write(pipe_ends[1], "x", 1);
}

SCENARIO(breaks_a_fifo) {
    int reader = open(arguments[4], O_RDONLY | O_NONBLOCK);
    CHECK((pipe_ends[1] = open(arguments[4], O_WRONLY)) >= 0 && close(reader) == 0);
    run(write_for_ever);
}

SCENARIO(waits_for_ever) {
    pthread_t waiter;
    pthread_mutex_lock(&mutex);
    CHECK(pthread_create(&waiter, NULL, queue, NULL) == 0);
    run(take_mutex);
}

/* It branches on a secret that home may read, and counts how much of the stack `copy` leaves as it was. */
__attribute__((noipa)) static long paint(int is_counting) {
    volatile char below[STACK];
    long count = 0;
    for (int at = 0; at < STACK; at++)
        is_counting ? count += below[at] == 1 : (below[at] = 1);
    return count;
}

__attribute__((noipa)) void around(void) {
    if (other[0] == 'e')
        paint(0);
    copy(rest, 0);
    sink = paint(1) / 64;
}

SCENARIO(nested) {
    read_secret(arguments[0], secret);
    read_secret(arguments[3], other);
    around();
    printf("%d\n", sink);
}

/* In the rest, the secret is home's. */

SCENARIO(visits_inside) { run(show_peers_file); }

static void doze(void) {
    is_held = 1;
    usleep(300000);
}

static void *copy_and_doze(void *) {
    copy(doze, 1);
    return NULL;
}

static pthread_t start_dozer(void) {
    pthread_t dozer;
    read_secret(arguments[0], secret);
    CHECK(pthread_create(&dozer, NULL, copy_and_doze, NULL) == 0);
    while (!is_held)
        usleep(100);
    return dozer;
}

SCENARIO(another_thread_visits) {
    pthread_t dozer = start_dozer();
    show_peers_file();
    pthread_join(dozer, NULL);
}

SCENARIO(a_child_visits) {
    start_dozer();
    pid_t child = fork();
    if (!child)
        return show_peers_file();
    _exit(await(child));
}

SCENARIO(visits_after_a_jump) {
    read_secret(arguments[0], secret);
    if (!sigsetjmp(landing, 1))
        copy(jump, 0);
    show_peers_file();
}

/* The handler's frame gets a copy from the vector registers. */
static void signal_with_copy(void) {
    __asm__ volatile("movups (%0), %%xmm6; movups 16(%0), %%xmm7" : : "r"(block) : "xmm6", "xmm7");
    CHECK(kill(getpid(), SIGUSR1) == 0);
}

SCENARIO(visits_after_a_handler) {
    CHECK(sigaltstack(&(stack_t){.ss_sp = malloc(STACK), .ss_size = STACK}, NULL) == 0);
    handle(SIGUSR1, note_signal, SA_ONSTACK);
    run(signal_with_copy);
    show_peers_file();
}

static void copy_in_handler(int, siginfo_t *, void *) {
    volatile int live = 7;
    copy(rest, 0);
    CHECK(live == 7);
}

SCENARIO(calls_in_a_handler) {
    CHECK(sigaltstack(&(stack_t){.ss_sp = malloc(STACK), .ss_size = STACK, .ss_flags = 1u << 31}, NULL) == 0);
    handle(SIGUSR1, copy_in_handler, SA_ONSTACK);
    run(signal_with_copy);
    show_peers_file();
}
