/* System calls that are made often enough for Spin to patch them. */
#include "guest.h"
#include <asm/prctl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { OFTEN = 200, FLAGS = 0xcd5 };

/* Each has a page to itself. The last two loads end in the bytes of one that can be patched. */
#define FUNCTION(name, body) __asm__(".text; .balign 4096, 0x90; nop; " #name ": " body "; ret; .balign 4096")
FUNCTION(own_parent, "mov $110, %eax; syscall");
FUNCTION(own_read, "xor %eax, %eax; syscall; cmp $0, %rax");
FUNCTION(own_write, "mov $1, %eax; syscall");
FUNCTION(read_after_mov, "xor %eax, %eax; mov $0, %r8d; syscall; mov %r8, %rax");
FUNCTION(read_after_xor, "xor %eax, %eax; xor %r8d, %r8d; syscall; mov %r8, %rax");
long own_parent(void), own_read(int, void *, size_t), own_write(int, const void *, size_t);
long read_after_mov(int, void *, size_t, long, long), read_after_xor(int, void *, size_t, long, long);

static void *ask_often(void *unused) {
    for (int round = 0; round < OFTEN; round++) CHECK(own_parent() == getppid());
    return unused;
}

/* Prints the first byte of each site, which is 0xe9 once it is patched. */
SCENARIO(first_bytes) {
    ask_often(NULL);
    for (int round = 0; round < OFTEN; round++) CHECK(own_read(-1, NULL, 0) == -EBADF);
    printf("%x %x\n", *(volatile unsigned char *)own_parent, *(volatile unsigned char *)own_read);
}

SCENARIO(writes_a_secret) {
    static char secret[SECRET_SIZE];
    read_secret(arguments[0], secret);
    for (int round = 0; round < OFTEN; round++) CHECK(own_write(1, ".", 1) == 1);
    printf("%x %ld\n", *(volatile unsigned char *)own_write, own_write(1, secret, SECRET_SIZE));
}

#define PARITY SCENARIO

PARITY(registers_and_flags_are_kept) {
    for (uint64_t round = 0; round < OFTEN; round++) {
        uint64_t flags = round * 0x9e3779b9 & FLAGS, after, next, expected, copy;
        register uint64_t r8 __asm__("r8") = ~round, r11 __asm__("r11");
        unsigned control = 0x1f80 | (round & 3) << 13, control_after, usual = 0x1f80;
        __asm__ volatile("ldmxcsr %[control]; movq %%r8, %%xmm0; push %[flags]; popf; nop;"
                         "mov $110, %%eax; syscall; 1: pushf; pop %[after]; cld; lea 1b(%%rip), %[expected];"
                         "movq %%xmm0, %[copy]; stmxcsr %[control_after]; ldmxcsr %[usual]"
                         : "=&c"(next), "=&r"(r11), "+r"(r8), [after] "=&r"(after), [expected] "=&r"(expected),
                           [copy] "=&r"(copy), [control_after] "=m"(control_after)
                         : [flags] "r"(flags), [control] "m"(control), [usual] "m"(usual)
                         : "rax", "xmm0", "cc");
        CHECK((after & FLAGS) == flags && (r11 & FLAGS) == flags && next == expected);
        CHECK(r8 == ~round && copy == ~round && control_after == control);
    }
    puts("kept");
}

PARITY(other_instructions_are_left_alone) {
    for (int round = 0; round < OFTEN; round++)
        CHECK(read_after_mov(-1, NULL, 0, 0, 7) == 0 && read_after_xor(-1, NULL, 0, 0, 7) == 0);
    puts("left");
}

PARITY(gs_is_the_programs_when_it_wants_it) {
    static long cell = 1815;
    long value;
    ask_often(NULL);
    CHECK(syscall(SYS_arch_prctl, ARCH_GET_GS, &value) == 0 && value == 0);
    __asm__ volatile("wrgsbase %0" : : "r"(&cell));
    ask_often(NULL);
    __asm__ volatile("mov %%gs:0, %0" : "=r"(value));
    printf("%ld\n", value);
}

PARITY(code_may_be_rewritten) {
    unsigned char *code = (unsigned char *)own_parent;
    ask_often(NULL);
    CHECK(mprotect(code - 1, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    printf("%x %d\n", code[0], code[1]);
    code[1] = SYS_getpid;
    for (int round = 0; round < OFTEN; round++) CHECK(own_parent() == getpid());
}

static int bytes[2];

static void send_a_byte(int, siginfo_t *, void *) { CHECK(write(bytes[1], "x", 1) == 1); }

/* Each `read` ends only when a signal has interrupted it and it has started again. */
PARITY(signals_restart_calls_among_threads) {
    pthread_t threads[3];
    char byte;
    CHECK(pipe(bytes) == 0);
    handle(SIGALRM, send_a_byte, SA_RESTART);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL) == 0);
    for (int round = 0; round < OFTEN / 4; round++) {
        for (int index = 0; index < 3; index++) CHECK(pthread_create(&threads[index], NULL, ask_often, NULL) == 0);
        CHECK(own_read(bytes[0], &byte, 1) == 1 && byte == 'x');
        for (int index = 0; index < 3; index++) CHECK(pthread_join(threads[index], NULL) == 0);
    }
    puts("restarted");
}
