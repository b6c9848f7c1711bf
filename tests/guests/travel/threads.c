/* Threads that compute with a secret, beside others that wait. */
#include "travel.h"
#include <sys/epoll.h>
#include <sys/uio.h>

enum { ROUNDS = 30 };

/* All on one page, so that every wait is beside labelled bytes. */
static _Alignas(PAGE) struct {
    unsigned char before[SECRET_SIZE];
    pthread_mutex_t lock;
    pthread_cond_t changed;
    long turns, verified;
    struct epoll_event event;
    struct timespec nap;
    char letter;
    unsigned char after[SECRET_SIZE];
} shared = {.nap.tv_nsec = 1000000};

static int to_reader[2], to_poller[2];
static atomic_int flag;

static void *compute(void *) {
    unsigned char own[SECRET_SIZE];
    for (int round = 0; round < ROUNDS; round++) {
        memcpy(own, round % 2 ? shared.before : shared.after, SECRET_SIZE);
        pthread_mutex_lock(&shared.lock);
        verify(own);
        shared.verified++;
        pthread_mutex_unlock(&shared.lock);
        sched_yield();
    }
    return NULL;
}

static void *take_turns(void *parity) {
    pthread_mutex_lock(&shared.lock);
    for (int round = 0; round < ROUNDS; round++) {
        while (shared.turns % 2 != (long)parity)
            pthread_cond_wait(&shared.changed, &shared.lock);
        if (parity)
            verify(shared.before);
        shared.turns++;
        pthread_cond_signal(&shared.changed);
    }
    pthread_mutex_unlock(&shared.lock);
    return NULL;
}

static void *sleep_and_feed(void *) {
    for (char round = 0; round < ROUNDS; round++) {
        int64_t before = nanoseconds(CLOCK_MONOTONIC);
        CHECK(nanosleep(&shared.nap, NULL) == 0);
        CHECK(nanoseconds(CLOCK_MONOTONIC) - before >= shared.nap.tv_nsec);
        CHECK(write(to_reader[1], &round, 1) == 1 && write(to_poller[1], &round, 1) == 1);
    }
    return NULL;
}

static void *read_letters(void *) {
    for (char round = 0; round < ROUNDS; round++)
        CHECK(read(to_reader[0], &shared.letter, 1) == 1 && shared.letter == round);
    return NULL;
}

static void *poll_letters(void *) {
    int poller = epoll_create1(0);
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, to_poller[0], &(struct epoll_event){EPOLLIN, {.u64 = 7}}) == 0);
    for (char round = 0, letter; round < ROUNDS; round++) {
        shared.event.data.u64 = 0;
        CHECK(epoll_wait(poller, &shared.event, 1, -1) == 1 && shared.event.data.u64 == 7);
        CHECK(read(to_poller[0], &letter, 1) == 1 && letter == round);
    }
    return NULL;
}

SCENARIO(crowd) {
    CHECK(pipe(to_reader) == 0 && pipe(to_poller) == 0);
    pthread_t waiters[] = {start(read_letters, NULL), start(poll_letters, NULL), start(take_turns, NULL)};
    read_secret(arguments[0], shared.before);
    memcpy(shared.after, shared.before, SECRET_SIZE);
    pthread_t workers[] = {start(compute, NULL), start(compute, NULL), start(compute, NULL),
                           start(take_turns, (void *)1), start(sleep_and_feed, NULL)};
    for (size_t index = 0; index < sizeof waiters / sizeof *waiters; index++)
        join(waiters[index]);
    for (size_t index = 0; index < sizeof workers / sizeof *workers; index++)
        join(workers[index]);
    printf("%ld turns, %ld verified\n", shared.turns, shared.verified);
}

static void *raise_flag(void *) {
    usleep(20000);
    flag = 1;
    return NULL;
}

SCENARIO(a_long_visit_gives_way) {
    load();
    pthread_t other = start(raise_flag, NULL);
    while (!flag)
        verify(secret);
    join(other);
    puts("both ran");
}

/* Each read lands on bytes of the secret, and leaves them public. */
static void *read_over_the_secret(void *) {
    unsigned char buffer[SECRET_SIZE];
    for (int round = 0; round < ROUNDS; round++) {
        memcpy(buffer, secret, SECRET_SIZE);
        CHECK(readv(to_reader[0], (struct iovec[]){{buffer, 2}, {buffer + 2, 9}}, 2) == 4);
        emit(buffer, 4);
        memcpy(buffer, secret, 4);
        verify(buffer);
        CHECK(write(to_poller[1], "", 1) == 1);
    }
    return NULL;
}

SCENARIO(reads_into_a_labelled_buffer) {
    CHECK(pipe(to_reader) == 0 && pipe(to_poller) == 0);
    load();
    pthread_t reader = start(read_over_the_secret, NULL);
    for (char round = 0, done; round < ROUNDS; round++) {
        CHECK(write(to_reader[1], "abc\n", 4) == 4);
        verify(secret);
        CHECK(read(to_poller[0], &done, 1) == 1);
    }
    join(reader);
}

static void *keep_in_registers(void *) {
    unsigned char copy[SECRET_SIZE];
    for (int round = 0; round < ROUNDS; round++) {
        long call = SYS_nanosleep;
        __asm__ volatile("mov (%1), %%r12; mov 8(%1), %%r13; movdqu 16(%1), %%xmm5; syscall;"
                         "mov %%r12, (%2); mov %%r13, 8(%2); movdqu %%xmm5, 16(%2)"
                         : "+a"(call)
                         : "r"(secret), "r"(copy), "D"(&shared.nap), "S"(NULL)
                         : "rcx", "r11", "r12", "r13", "xmm5", "memory");
        CHECK(call == 0);
        verify(copy);
    }
    return NULL;
}

SCENARIO(sleep_with_labelled_registers) {
    load();
    pthread_t other = start(keep_in_registers, NULL);
    keep_in_registers(NULL);
    join(other);
    puts("kept");
}

static _Thread_local unsigned char own_copy[SECRET_SIZE];

static void *live_briefly(void *) {
    memcpy(own_copy, secret, SECRET_SIZE);
    verify(own_copy);
    return NULL;
}

SCENARIO(come_and_go) {
    load();
    for (int round = 0; round < ROUNDS; round++) {
        pthread_t first = start(live_briefly, NULL), second = start(live_briefly, NULL);
        join(first);
        join(second);
    }
    puts("all joined");
}

static void *die_holding(void *lock) {
    live_briefly(NULL);
    pthread_mutex_lock(lock);
    return NULL;
}

SCENARIO(owner_of_a_robust_mutex_dies) {
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&shared.lock, &robust);
    load();
    memcpy(shared.before, secret, SECRET_SIZE);
    join(start(die_holding, &shared.lock));
    printf("%s\n", strerror(pthread_mutex_trylock(&shared.lock)));
}

SCENARIO(priority_inheritance) {
    pthread_mutexattr_t inheriting;
    pthread_mutexattr_init(&inheriting);
    pthread_mutexattr_setprotocol(&inheriting, PTHREAD_PRIO_INHERIT);
    pthread_mutex_init(&shared.lock, &inheriting);
    read_secret(arguments[0], shared.before);
    memcpy(shared.after, shared.before, SECRET_SIZE);
    pthread_t first = start(compute, NULL), second = start(compute, NULL);
    compute(NULL);
    join(first);
    join(second);
    printf("%ld verified\n", shared.verified);
}

static void *outlive(void *first) {
    join((pthread_t)first);
    load();
    verify(secret);
    puts("verified");
    return NULL;
}

SCENARIO(first_visit_after_the_first_thread_exits) {
    start(outlive, (void *)pthread_self());
    pthread_exit(NULL);
}

static void *fork_and_verify(void *) {
    pid_t child = fork();
    if (child == 0) {
        join(start(live_briefly, NULL));
        _exit(3);
    }
    printf("status %d\n", await(child));
    flag = 1;
    return NULL;
}

SCENARIO(fork_while_another_computes) {
    load();
    pthread_t other = start(fork_and_verify, NULL);
    while (!flag)
        verify(secret);
    join(other);
}

static void *replace_program(void *) {
    execl("/bin/echo", "echo", "replaced", NULL);
    return NULL;
}

SCENARIO(exec_while_another_computes) {
    load();
    start(replace_program, NULL);
    for (;;)
        verify(secret);
}

static pthread_barrier_t barrier;

static void *meet_and_verify(void *) {
    pthread_barrier_wait(&barrier);
    return live_briefly(NULL);
}

SCENARIO(two_hundred) {
    pthread_t threads[200];
    pthread_barrier_init(&barrier, NULL, 201);
    for (int index = 0; index < 200; index++)
        threads[index] = start(meet_and_verify, NULL);
    load();
    meet_and_verify(NULL);
    for (int index = 0; index < 200; index++)
        join(threads[index]);
    puts("all joined");
}

static void *compute_until_told(void *) {
    while (!flag)
        verify(secret);
    return NULL;
}

/* The C library has each thread change its own user, in a signal handler. */
SCENARIO(setuid_while_another_computes) {
    load();
    pthread_t other = start(compute_until_told, NULL);
    usleep(20000);
    CHECK(setuid(33) == 0);
    flag = 1;
    join(other);
    printf("user %d\n", getuid());
}

static void *compute_until_cancelled(void *) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    return compute_until_told(NULL);
}

SCENARIO(cancelled_while_abroad) {
    load();
    pthread_t other = start(compute_until_cancelled, NULL);
    usleep(20000);
    CHECK(pthread_cancel(other) == 0);
    join(other);
    puts("cancelled");
}
