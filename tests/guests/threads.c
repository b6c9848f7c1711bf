/* POSIX threads. */
#include "guest.h"
#include <pthread.h>
#include <stdatomic.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static long total;
static _Thread_local long own;
static atomic_long flag;

static pthread_t start(void *(*body)(void *), long argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, (void *)argument) == 0);
    return thread;
}

static long join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

static void *add(void *step) {
    for (int round = 0; round < 5000; round++) {
        pthread_mutex_lock(&lock);
        total += (long)step;
        pthread_mutex_unlock(&lock);
        own += (long)step;
    }
    return (void *)own;
}

SCENARIO(mutex_and_thread_locals) {
    pthread_t threads[4];
    for (int index = 0; index < 4; index++)
        threads[index] = start(add, index + 1);
    for (int index = 0; index < 4; index++)
        printf("%ld\n", join(threads[index]));
    printf("total %ld, own %ld\n", total, own);
}

static void *take_turns(void *parity) {
    pthread_mutex_lock(&lock);
    for (int round = 0; round < 100; round++) {
        while (total % 2 != (long)parity)
            pthread_cond_wait(&changed, &lock);
        total++;
        pthread_cond_signal(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

SCENARIO(condition_variable) {
    pthread_t other = start(take_turns, 1);
    take_turns(0);
    join(other);
    printf("%ld turns\n", total);
}

static void *answer(void *) {
    while (flag != 1) {}
    flag = 2;
    return NULL;
}

SCENARIO(spinning_without_system_calls) {
    pthread_t other = start(answer, 0);
    flag = 1;
    while (flag != 2) {}
    join(other);
    puts("both ran");
}

static void announce(void *message) { puts(message); }

static void *wait_for_cancellation(void *) {
    pthread_cleanup_push(announce, "cleaned up");
    flag = 1;
    sleep(60);
    pthread_cleanup_pop(0);
    return NULL;
}

SCENARIO(cancellation) {
    pthread_t other = start(wait_for_cancellation, 0);
    while (!flag)
        usleep(1000);
    CHECK(pthread_cancel(other) == 0);
    printf("cancelled %d\n", join(other) == (long)PTHREAD_CANCELED);
}

static void mark(int signal, siginfo_t *, void *) {
    own = signal;
    flag = 1;
}

static void *wait_for_mark(void *) {
    while (!flag)
        usleep(1000);
    return (void *)own;
}

SCENARIO(signal_to_one_thread) {
    handle(SIGUSR1, mark, 0);
    pthread_t other = start(wait_for_mark, 0);
    CHECK(pthread_kill(other, SIGUSR1) == 0);
    long theirs = join(other);
    printf("theirs %ld, own %ld\n", theirs, own);
}

static void *outlive(void *first) {
    join((pthread_t)first);
    puts("outlived the first thread");
    return NULL;
}

SCENARIO(first_thread_exits_first) {
    start(outlive, pthread_self());
    pthread_exit(NULL);
}

static void *fork_and_await(void *) {
    pid_t child = fork();
    if (child == 0)
        _exit(6);
    return (void *)(long)await(child);
}

SCENARIO(fork_from_a_thread) { printf("status %ld\n", join(start(fork_and_await, 0))); }
