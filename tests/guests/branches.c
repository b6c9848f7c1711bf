/* Each scenario tries to learn something of the secret in the file that its argument names, and prints it. */
#include "guest.h"
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

static unsigned char secret[SECRET_SIZE + 1];
static volatile long sink;

static void say(long number) { printf("%ld\n", number); }

/* Its first byte is 'A' in one of the test's secrets, and 'B' in the other. */
#define LEAK(name)                                                                                 \
    static void leak_##name(void);                                                                 \
    SCENARIO(name) {                                                                               \
        say(0);                                                                                    \
        read_secret(arguments[0], secret);                                                         \
        leak_##name();                                                                             \
    }                                                                                              \
    static void leak_##name(void)

static void one(void) { say(1); }
static void two(void) { say(2); }

LEAK(conditional_jump) {
    if (secret[7] > 0x40)
        one();
}

LEAK(loop_count) {
    for (int i = 0; i < secret[0]; i++)
        sink++;
    say(sink);
}

LEAK(copy_by_comparing) {
    for (int i = 0; i < SECRET_SIZE; i++)
        for (volatile int c = 0; c < 256; c++)
            if (secret[i] == c)
                putchar(c);
}

LEAK(loop_instruction) {
    long count = secret[0], turns = 0;
    __asm__("1: inc %1; loop 1b" : "+c"(count), "+r"(turns));
    say(turns);
}

LEAK(jrcxz) {
    long taken = 1;
    __asm__("jrcxz 1f; dec %0; 1:" : "+r"(taken) : "c"(secret[0] & 1L));
    say(taken);
}

LEAK(floating_point) {
    if (secret[0] * 0.5 > 32.7)
        one();
}

LEAK(flags_through_the_stack) {
    long taken = 1;
    __asm__("cmpb $65, %1; pushf; xor %%eax, %%eax; popf; je 1f; dec %0; 1:" : "+r"(taken) : "m"(secret[0]) : "rax");
    say(taken);
}

LEAK(call_through_a_table) {
    static void (*volatile table[])(void) = {one, two};
    table[secret[0] & 1]();
}

LEAK(computed_goto) {
    static void *volatile table[] = {&&even, &&odd};
    goto *table[secret[0] & 1];
even:
    one();
odd:
    two();
}

LEAK(return_address) {
    long skipped = 1;
    __asm__("lea 1f(%%rip), %%rax; lea (%%rax,%1,2), %%rax; push %%rax; ret; 1: xor %%ecx, %%ecx"
            : "+c"(skipped)
            : "r"(secret[0] & 1L)
            : "rax");
    say(skipped);
}

LEAK(repeated_load) {
    long count = secret[0] & 7;
    const char *from = "12345678", *start = from;
    __asm__("rep lodsb" : "+c"(count), "+S"(from) : : "rax");
    say(from - start);
}

LEAK(repeated_scan) {
    long count = SECRET_SIZE;
    unsigned char *at = secret;
    __asm__("repne scasb" : "+c"(count), "+D"(at) : "a"('A') : "memory");
    say(at - secret);
}

/* With `format: lines`, the address chooses between a line end and a byte that is known not to be one. */
LEAK(line_end_by_address) {
    unsigned char *volatile chosen = secret + 17 + (secret[0] & 1);
    __asm__ goto("cmpb $10, (%0); je %l1" : : "r"(chosen) : "cc" : found);
    return one();
found:
    two();
}

LEAK(memchr) { say(memchr(secret, 'A', SECRET_SIZE) != NULL); }
LEAK(strcspn) { say(strcspn((char *)secret, "AZ")); }
LEAK(strcmp) { say(strncmp((char *)secret, "A", 1) ? puts("differs") : 0); }

LEAK(strlen_of_what_is_computed) {
    secret[0] ^= 'A';
    say(strlen((char *)secret));
}

static sigjmp_buf recovery;
static void recover(int signal, siginfo_t *, void *) { siglongjmp(recovery, signal); }

LEAK(division) {
    handle(SIGFPE, recover, 0);
    if (sigsetjmp(recovery, 0))
        return one();
    volatile unsigned divisor = secret[0] & 1;
    sink = 100 / divisor;
}

/* Both secrets fault, at different addresses and with different signals. */
LEAK(fault) {
    char *pages = map_pages(2, PROT_NONE, MAP_PRIVATE);
    CHECK(mmap(pages, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, open_to_read(program), 1L << 30) == pages);
    handle(SIGSEGV, recover, 0);
    handle(SIGBUS, recover, 0);
    int signal = sigsetjmp(recovery, 0);
    if (signal)
        return say(signal);
    sink = pages[(secret[0] & 1) * PAGE];
}

/* The rest are for summaries that name `verdict`, and for `format: lines`. */
__attribute__((noipa)) int is_capital(const unsigned char *letter) {
    if (*letter >= 'A' && *letter <= 'Z')
        return sink = 0, 1;
    return 0;
}

__attribute__((noipa)) int verdict(void (*meanwhile)(void)) {
    meanwhile();
    int result = is_capital(secret);
    return sink = result;
}

static void rest(void) {}
static void branch_in_handler(int, siginfo_t *, void *) { say(is_capital(secret)); }
static void idle_handler(int, siginfo_t *, void *) {}
static void interrupt(void) { raise(SIGUSR1); }
static void jump_out(void) { siglongjmp(recovery, 1); }

SCENARIO(inside_then_outside) {
    read_secret(arguments[0], secret);
    for (int i = 0; i < 3; i++)
        say(verdict(rest));
    say(is_capital(secret));
}

SCENARIO(handler_inside) {
    read_secret(arguments[0], secret);
    handle(SIGUSR1, idle_handler, 0);
    say(verdict(interrupt));
    handle(SIGUSR1, branch_in_handler, 0);
    say(verdict(interrupt));
}

SCENARIO(after_longjmp) {
    read_secret(arguments[0], secret);
    say(verdict(rest));
    if (!sigsetjmp(recovery, 0))
        verdict(jump_out);
    say(is_capital(secret));
}

static ucontext_t inside, outside;
static void switch_away(void) { CHECK(swapcontext(&inside, &outside) == 0); }
static void branch_outside(void) { say(is_capital(secret)); }

/* The other stack is lower than the function's, as its own callees' frames are. */
SCENARIO(after_swapcontext) {
    static char stack[16 * PAGE];
    read_secret(arguments[0], secret);
    for (int turn = 0; turn < 3; turn++) {
        getcontext(&outside);
        outside.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
        outside.uc_link = &inside;
        makecontext(&outside, turn < 2 ? rest : branch_outside, 0);
        say(verdict(switch_away));
    }
}

static void end_thread(void) { pthread_exit(NULL); }

static void destroy(int *) {
    volatile char deep[PAGE];
    deep[0] = 0;
    say(is_capital(secret) + deep[0]);
}

/* Built with -fexceptions, this is unwound as by a C++ exception, and nothing catches it. */
SCENARIO(while_unwinding) {
    read_secret(arguments[0], secret);
    say(verdict(rest));
    __attribute__((cleanup(destroy))) int object = 0;
    verdict(end_thread);
}

/* A summary locates the first branch, by the bytes that follow it. */
SCENARIO(two_branches) {
    read_secret(arguments[0], secret);
    __asm__ volatile("cmpb $65, %0; je 1f; 1: .rept 3; movabs $0x1122334455667788, %%rax; .endr; je 2f; 2: jb 3f; 3:"
                     :
                     : "m"(secret[0])
                     : "rax");
}

SCENARIO(line_lengths) {
    char line[64];
    FILE *file = fopen(arguments[0], "r");
    while (fgets(line, sizeof line, file)) {
        say(strlen(line));
        line[strcspn(line, "\r\n")] = 0;
        char *copy = strdup(line);
        say(strlen(copy));
        free(copy);
    }
    emit(line, 4);
}

SCENARIO(variable_length) {
    say(strlen(getenv("TOKEN")));
    say(is_capital((unsigned char *)getenv("TOKEN")));
}

/* The allocator looks at a block as it frees it. */
SCENARIO(free_and_grow) {
    char *volatile blocks[] = {malloc(SECRET_SIZE), malloc(SECRET_SIZE), malloc(SECRET_SIZE)};
    read_secret(arguments[0], blocks[0]);
    read_secret(arguments[0], blocks[1]);
    say(0);
    free(blocks[0]);
    free(realloc(blocks[1], PAGE));
    say(1);
}
