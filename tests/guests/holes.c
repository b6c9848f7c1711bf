/* Handles a peer's secret at home: `holes SCENARIO SECRET RESULT`.
 *
 * Each scenario reads the secret, prints a line (which brings it home), does its work, and prints again.
 * Only then does it compute with its copy of the secret, and store the outcome in RESULT. */
#include "guest.h"
#include <strings.h>
#include <wchar.h>

/* On a page with the table of library calls, they would have every call made tracked. */
static _Alignas(PAGE) unsigned char secret[SECRET_SIZE], copy[SECRET_SIZE];

static void begin(void) {
    read_secret(arguments[0], secret);
    puts("home");
}

static void finish(const unsigned char *bytes) {
    unsigned char result[SECRET_SIZE];
    puts("still home");
    int fd = open(arguments[1], O_WRONLY | O_TRUNC);
    for (int index = 0; index < SECRET_SIZE; index++)
        result[index] = bytes[index] + index;
    CHECK(fd >= 0 && write(fd, result, SECRET_SIZE) == SECRET_SIZE);
}

/* Runs `instructions` with the secret at rsi, the copy at rdi and the size in rcx. */
#define COPY_BY(instructions, ...)                                                                 \
    void *from = secret, *to = copy;                                                               \
    size_t size = SECRET_SIZE;                                                                     \
    begin();                                                                                       \
    __asm__ volatile(instructions : "+S"(from), "+D"(to), "+c"(size) : : "memory", ##__VA_ARGS__); \
    finish(copy)

SCENARIO(idle) {
    begin();
    finish(secret);
}

SCENARIO(compute) {
    COPY_BY("1: mov -1(%%rsi,%%rcx), %%al; add $1, %%al; sub $1, %%al; mov %%al, -1(%%rdi,%%rcx); loop 1b",
            "rax");
}

SCENARIO(copy_bytes) {
    COPY_BY("1: movzbl -1(%%rsi,%%rcx), %%eax; mov %%al, -1(%%rdi,%%rcx); loop 1b", "rax");
}

SCENARIO(copy_words) {
    COPY_BY(".irp at, 0, 8, 16, 24; mov \\at(%%rsi), %%rax; mov %%rax, %%rdx; mov %%rdx, \\at(%%rdi); .endr",
            "rax", "rdx");
}

SCENARIO(copy_vectors) {
    COPY_BY(".irp at, 0, 16; movdqu \\at(%%rsi), %%xmm0; movaps %%xmm0, \\at(%%rdi); .endr", "xmm0");
}

SCENARIO(copy_rep_movs) { COPY_BY("rep movsb"); }

SCENARIO(copy_push_pop) {
    COPY_BY(".irp at, 0, 8, 16, 24; push \\at(%%rsi); pop %%rax; mov %%rax, \\at(%%rdi); .endr", "rax");
}

__attribute__((used)) static _Alignas(64) char save_area[PAGE];

SCENARIO(copy_xsave) {
    COPY_BY("movdqu (%%rsi), %%xmm0; movdqu 16(%%rsi), %%xmm1;"
            "mov $2, %%eax; xor %%edx, %%edx; xsave save_area(%%rip);"
            "pxor %%xmm0, %%xmm0; pxor %%xmm1, %%xmm1; xrstor save_area(%%rip);"
            "movdqu %%xmm0, (%%rdi); movdqu %%xmm1, 16(%%rdi)",
            "rax", "rdx", "xmm0", "xmm1");
}

SCENARIO(copy_memcpy) {
    enum { LARGE = 5 * PAGE };
    unsigned char *first = calloc(1, LARGE), *second = malloc(LARGE);
    begin();
    memcpy(first + PAGE - 7, secret, SECRET_SIZE);
    memcpy(second, first, LARGE);
    memmove(second + 3, second, 2 * PAGE);
    finish(second + PAGE - 4);
}

SCENARIO(copy_realloc) {
    unsigned char *block = malloc(SECRET_SIZE);
    begin();
    memcpy(block, secret, SECRET_SIZE);
    finish(realloc(block, 1 << 20));
}

/* A copy of `bytes` with the secret directly before and after it. */
static void *between_secrets(const void *bytes, size_t size) {
    char *block = aligned_alloc(64, 256), *middle = block + 8 + SECRET_SIZE;
    memcpy(middle - SECRET_SIZE, secret, SECRET_SIZE);
    memcpy(middle + size, secret, SECRET_SIZE);
    return memcpy(middle, bytes, size);
}

#define HEMMED(literal) between_secrets(literal, sizeof literal)

/* `fclose` leaves no label in a register. On demand, a function then starts natively, and has to start again. */
static void go_native(void) { fclose(fopen("/dev/null", "r")), getppid(); }

/* A scenario that prints the value of `expression`, whose strings all lie between secrets. */
#define BESIDE(function, expression)                                                               \
    SCENARIO(beside_##function) {                                                                  \
        begin();                                                                                   \
        struct strings s = {HEMMED("Hello, you"), HEMMED("Hello, me"), HEMMED("you"),              \
                            HEMMED("ab\0.........."), HEMMED(L"wide"), HEMMED(L"wild")};           \
        go_native();                                                                               \
        printf("%ld\n", (long)(expression));                                                       \
        printf("%s %ls\n", s.room, s.wild);                                                        \
        finish((unsigned char *)s.text + sizeof "Hello, you");                                     \
    }

struct strings {
    char *text, *other, *word, *room;
    wchar_t *wide, *wild;
};

BESIDE(strlen, strlen(s.text))
BESIDE(strnlen, strnlen(s.text, 40))
BESIDE(strchr, strchr(s.text, 'z') == NULL)
BESIDE(strchrnul, strchrnul(s.text, 'z') - s.text)
BESIDE(strrchr, strrchr(s.text, 'o') - s.text)
BESIDE(memchr, memchr(s.text, 'z', 10) == NULL)
BESIDE(rawmemchr, (char *)rawmemchr(s.text, 'u') - s.text)
BESIDE(memrchr, (char *)memrchr(s.text, 'H', 10) - s.text)
BESIDE(strcmp, strcmp(s.text, s.other))
BESIDE(strncmp, strncmp(s.text + 7, s.word, 40))
BESIDE(memcmp, memcmp(s.text, s.other, 9))
BESIDE(strcasecmp, strcasecmp(s.word, "YOU"))
BESIDE(strncasecmp, strncasecmp(s.text, s.other, 40))
BESIDE(strcpy, strcpy(s.room, s.text) - s.room)
BESIDE(stpcpy, stpcpy(s.room, s.text) - s.room)
BESIDE(strncpy, strncpy(s.room, s.word, 13) - s.room)
BESIDE(stpncpy, stpncpy(s.room, s.word, 13) - s.room)
BESIDE(strcat, strcat(s.room, s.text) - s.room)
BESIDE(strncat, strncat(s.room, s.word, 9) - s.room)
BESIDE(strspn, strspn(s.text + 7, s.word))
BESIDE(strcspn, strcspn(s.other + 5, s.word))
BESIDE(strpbrk, strpbrk(s.text, s.word) - s.text)
BESIDE(strstr, strstr(s.text, s.word) - s.text)
BESIDE(wcslen, wcslen(s.wide))
BESIDE(wcsnlen, wcsnlen(s.wide, 9))
BESIDE(wcschr, wcschr(s.wide, L'z') == NULL)
BESIDE(wcsrchr, wcsrchr(s.wide, L'd') - s.wide)
BESIDE(wcscmp, wcscmp(s.wide, s.wild) < 0)
BESIDE(wcsncmp, wcsncmp(s.wide, s.wild, 9) < 0)
BESIDE(wcscpy, wcscpy(s.wild, s.wide) - s.wild)
BESIDE(wmemchr, wmemchr(s.wide, L'z', 4) == NULL)
BESIDE(wmemcmp, wmemcmp(s.wide, s.wild, 4) < 0)
