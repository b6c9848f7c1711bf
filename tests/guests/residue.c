/* Ways in which the runtime, rather than the program, could let a secret out.
 * The arguments are the secret, and a public file of the peer's. */
#include "guest.h"
#include <pthread.h>
#include <stdatomic.h>
#include <sys/time.h>

static unsigned char key[SECRET_SIZE];
static volatile unsigned char sink;
static atomic_int is_done;

static void visit(void) {
    struct stat status;
    CHECK(stat(arguments[1], &status) == 0);
}

static void in_thread(void *(*work)(void *), void (*meanwhile)(void)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    meanwhile();
    CHECK(pthread_join(thread, NULL) == 0);
}

static void pause_briefly(void) { usleep(100000); }

static void pause_and_visit(void) {
    pause_briefly();
    visit();
}

/* Before a first visit: the checkpoint must not have the secret. */

static void *fill_registers(void *unused) {
    static char far[2 * PAGE];
    char near[SECRET_SIZE];
    read_secret(arguments[0], far + PAGE);
    read_secret(arguments[0], near);
    __asm__ volatile("movdqu %0, %%xmm9; movdqu %1, %%xmm10" ::"m"(near), "m"(far[PAGE]) : "xmm9", "xmm10");
    return unused;
}

static void *fill_registers_and_sleep(void *unused) {
    fill_registers(unused);
    usleep(1000000);
    return unused;
}

static void fill_in_handler(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, fill_registers(context);
}

SCENARIO(image_registers) {
    fill_registers(NULL);
    visit();
}

SCENARIO(image_ended_thread) {
    in_thread(fill_registers, pause_briefly);
    pause_and_visit();
}

SCENARIO(image_sleeping_thread) { in_thread(fill_registers_and_sleep, pause_and_visit); }

SCENARIO(image_signal_frames) {
    handle(SIGUSR1, fill_in_handler, 0);
    fill_registers(NULL);
    raise(SIGUSR1);
    visit();
}

SCENARIO(image_vfork_child) {
    fill_registers(NULL);
    pid_t child = vfork();
    if (child == 0) {
        visit();
        _exit(0);
    }
    CHECK(await(child) == 0);
}

/* The kernel fills a buffer that held the secret, while the process is away. */

static int ends[2];

static void *read_over_key(void *unused) {
    CHECK(read(ends[0], key, SECRET_SIZE / 2) == SECRET_SIZE / 2);
    return unused;
}

SCENARIO(busy_buffer) {
    read_secret(arguments[0], key);
    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        usleep(110000);
        _exit(write(ends[1], "nothing to hide.", SECRET_SIZE / 2) < 0);
    }
    in_thread(read_over_key, pause_and_visit);
    emit(key, SECRET_SIZE / 2);
}

/* Prints the byte that chose the pages which are resident at home. */
SCENARIO(sparse_table) {
    volatile char *table = map_pages(256, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    unsigned char resident[256];
    read_secret(arguments[0], key);
    sink = table[*(volatile unsigned char *)key * PAGE];
    CHECK(mincore((void *)table, 256 * PAGE, resident) == 0);
    for (unsigned char index = 1; index != 0; index++)
        if (resident[index] & 1)
            emit(&index, 1);
}

/* A signal handler or a thread looks into the frame of a call that has copied the secret by branching. */

static unsigned char *volatile frame;
static unsigned char seen[SECRET_SIZE];

static void look(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    if (frame)
        memcpy(seen, frame, SECRET_SIZE);
}

__attribute__((noipa)) void copy_by_branching(void) {
    volatile unsigned char copy[SECRET_SIZE], *secret = key;
    for (int index = 0; index < SECRET_SIZE; index++)
        for (int guess = 0; guess < 256; guess++) {
            int opaque = guess;
            __asm__ volatile("" : "+r"(opaque));
            if (secret[index] == opaque)
                copy[index] = guess;
        }
    frame = (unsigned char *)copy;
    for (long turn = 0; turn < 100000000; turn++)
        sink += secret[0];
    frame = NULL;
}

SCENARIO(interrupted_call) {
    read_secret(arguments[0], key);
    visit();
    handle(SIGALRM, look, SA_RESTART);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 30000}, {0, 30000}}, NULL) == 0);
    copy_by_branching();
    emit(seen, SECRET_SIZE);
}

static void *look_all_the_while(void *) {
    for (; !is_done; usleep(1000))
        look(0, NULL, NULL);
    return NULL;
}

static void copy_and_finish(void) {
    copy_by_branching();
    is_done = 1;
}

SCENARIO(watched_call) {
    read_secret(arguments[0], key);
    visit();
    in_thread(look_all_the_while, copy_and_finish);
    emit(seen, SECRET_SIZE);
}

static pthread_spinlock_t spin_lock;
static atomic_flag is_taken = ATOMIC_FLAG_INIT;

/* The first wait only reads its lock, the second writes its own all the while, and the third makes calls. */
__attribute__((noipa)) void spin_for_locks(void) {
    sink = key[0] + 1;
    pthread_spin_lock(&spin_lock);
    while (atomic_flag_test_and_set(&is_taken))
        ;
    while (pthread_spin_trylock(&spin_lock))
        ;
}

static void *give_up_locks(void *) {
    pause_briefly();
    pthread_spin_unlock(&spin_lock);
    pause_briefly();
    atomic_flag_clear(&is_taken);
    pause_briefly();
    pthread_spin_unlock(&spin_lock);
    return NULL;
}

SCENARIO(spinning_call) {
    read_secret(arguments[0], key);
    pthread_spin_init(&spin_lock, 0);
    pthread_spin_lock(&spin_lock);
    atomic_flag_test_and_set(&is_taken);
    in_thread(give_up_locks, spin_for_locks);
    puts("locked");
}

SCENARIO(touch_now_and_then) {
    unsigned char *page = (unsigned char *)map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    read_secret(arguments[0], page);
    for (int turn = 0; turn < 100; turn++) {
        __asm__ volatile("movzbl %0, %%eax; xor %%eax, %%eax" ::"m"(*page) : "rax");
        getppid();
    }
}
