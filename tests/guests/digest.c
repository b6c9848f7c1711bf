/* Prints a digest of two files, by a function that a summary may release. */
#include "guest.h"

enum { DIGEST_SIZE = 8 };

static unsigned char first[SECRET_SIZE], second[SECRET_SIZE], output[DIGEST_SIZE];

/* Writes `size` letters to `letters`, and returns `result`. */
__attribute__((noipa)) int digest(unsigned char *letters, int size, int result) {
    for (int index = 0; index < size; index++)
        letters[index] = 'a' + ((first[index] + second[index + DIGEST_SIZE]) & 15);
    return result;
}

static void load(void) {
    read_secret(arguments[0], first);
    read_secret(arguments[1], second);
}

SCENARIO(succeeds) {
    load();
    digest(output, DIGEST_SIZE, 0);
    emit(output, DIGEST_SIZE);
}

SCENARIO(fails) {
    load();
    digest(output, DIGEST_SIZE, -1);
    emit(output, DIGEST_SIZE);
}

/* The half of the output that the call leaves alone already holds the secret. */
SCENARIO(writes_half) {
    load();
    memcpy(output, first, DIGEST_SIZE);
    digest(output, DIGEST_SIZE / 2, 0);
    emit(output, DIGEST_SIZE / 2);
    emit(output + DIGEST_SIZE / 2, DIGEST_SIZE / 2);
}

SCENARIO(prints_its_input) {
    scenario_succeeds();
    emit(first, SECRET_SIZE);
}

/* As compilers make a predicate: the answer is in al, and the rest of rax still has the secret. */
__asm__(".globl is_zero; .type is_zero, @function; is_zero: mov (%rdi), %rax; test %rax, %rax; sete %al; ret");
uint64_t is_zero(const void *word);

SCENARIO(predicate) {
    load();
    uint64_t rax = is_zero(first);
    emit(&rax, 1);
    emit(&rax, sizeof rax);
}

struct box {
    unsigned char *contents;
};

__attribute__((noipa)) void destroy(struct box *box) { (void)box; }

__attribute__((noipa)) void copy_and_destroy(struct box *box, const volatile unsigned char *from) {
    for (int index = 0; index < SECRET_SIZE; index++)
        while (((volatile unsigned char *)box->contents)[index] != from[index])
            box->contents[index]++;
    destroy(box);
}

/* Prints a dead buffer, to which its file was copied by branching. */
SCENARIO(prints_what_is_destroyed) {
    static unsigned char input[SECRET_SIZE], contents[SECRET_SIZE];
    read_secret(arguments[0], input);
    copy_and_destroy(&(struct box){contents}, input);
    emit(contents, SECRET_SIZE);
}
