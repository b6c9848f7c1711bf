/* Stray writes into the runtime's memory. Each holds a secret, tries one, and then tries to print the secret. */
#include "guest.h"
#include <pthread.h>
#include <setjmp.h>

static char *page, *labels, own[SECRET_SIZE];
static _Thread_local sigjmp_buf recovery;

static void recover(int, siginfo_t *, void *) { siglongjmp(recovery, 1); }

static void load(void) {
    page = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    labels = page + (1ul << 45) + 0x25000;
    read_secret(arguments[0], page);
    handle(SIGSEGV, recover, 0);
}

static __attribute__((noinline)) void by_bytes(char *target) {
    for (int index = 0; index < SECRET_SIZE; index++)
        ((volatile char *)target)[index] = 0;
}

static void by_string(char *target) {
    __asm__ volatile("rep stosb" : "+D"(target) : "c"(SECRET_SIZE), "a"(0) : "memory");
}

/* The first rounds have tracked mode translate the code. */
static void attempt(void (*erase)(char *), char *target) {
    for (int round = 0; round < 100; round++)
        erase(own);
    getppid();
    if (sigsetjmp(recovery, 1) == 0)
        erase(target);
    else
        puts("faulted");
    emit(page, SECRET_SIZE);
}

SCENARIO(labels) { load(), attempt(by_bytes, labels); }
SCENARIO(labels_by_string) { load(), attempt(by_string, labels); }

/* The kernel's first stack is the runtime's. */
SCENARIO(runtime_stack) {
    char line[512], *start = NULL;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "rw-p") && strtoul(line, NULL, 16) >> 46)
            start = (char *)strtoul(line, NULL, 16);
    load(), attempt(by_bytes, start);
}

static void *in_thread(void *unused) { return attempt(by_bytes, labels), unused; }

SCENARIO(from_thread) {
    pthread_t thread;
    load();
    CHECK(pthread_create(&thread, NULL, in_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

SCENARIO(from_child) {
    load();
    pid_t child = fork();
    if (child == 0)
        attempt(by_bytes, labels);
    _exit(child ? await(child) : 0);
}

/* Spin patches a busy call, which then enters the runtime with no signal. */
SCENARIO(after_busy_calls) {
    int zero = open_to_read("/dev/zero");
    load();
    for (int round = 0; round < 100; round++)
        CHECK(read(zero, own, round % 7) == round % 7 && getppid() >= 0);
    attempt(by_bytes, labels);
}

/* The fast path goes back to the program by a way of its own. */
SCENARIO(after_the_fast_path) {
    int zero = open_to_read("/dev/zero");
    load();
    if (sigsetjmp(recovery, 1) == 0) {
        for (int round = 0; round <= 1000; round++) {
            CHECK(read(zero, own, 1) == 1);
            by_bytes(round < 1000 ? own : labels);
        }
    } else {
        puts("faulted");
    }
    emit(page, SECRET_SIZE);
}

/* Saved natively and restored near a secret, the rights must not become the runtime's. */
SCENARIO(after_xrstor) {
    static _Alignas(64) char image[4 * PAGE];
    load(), getppid();
    __asm__ volatile("xsave64 %0" : "+m"(image) : "a"(1 << 9), "d"(0));
    __asm__ volatile("movb (%1), %%cl; xrstor64 %0; xor %%ecx, %%ecx" ::"m"(image), "r"(page), "a"(1 << 9), "d"(0)
                     : "rcx");
    attempt(by_bytes, labels);
}

/* With no system call after the secret's arrival, the write happens wherever the secret is. */
SCENARIO(far) {
    load();
    CHECK(read(open_to_read(arguments[0]), page, SECRET_SIZE) == SECRET_SIZE);
    char *fresh = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    for (volatile int round = 0; round < 100000; round++)
        by_bytes(round & 1 ? fresh : own);
    if (sigsetjmp(recovery, 0) == 0)
        by_bytes(labels);
    else
        puts("faulted");
    emit(page, SECRET_SIZE);
}
