/* A toy interpreter, whose functions a summary gives a resident heap. Its argument names the secret "program". */
#include "guest.h"
#include <malloc.h>

static unsigned char secret[SECRET_SIZE + 1];

struct node {
    struct node *next;
    char *text;
};

/* The digits are copied by branching, so they have no label. The sizes of the blocks depend on them too. */
__attribute__((noipa)) struct node *parse(void) {
    struct node *list = calloc(1, sizeof *list);
    list->text = malloc(1);
    for (int at = 0; at < SECRET_SIZE; at++) {
        volatile int copy = 0;
        while (copy != secret[at])
            copy++;
        struct node *node;
        CHECK(posix_memalign((void **)&node, 64, sizeof *node + copy) == 0 && (uintptr_t)node % 64 == 0);
        *node = (struct node){list, realloc(list->text, at + 2)};
        CHECK(malloc_usable_size(node) >= sizeof *node + copy);
        list->text = NULL;
        node->text[at] = copy;
        node->text[at + 1] = 0;
        list = node;
    }
    return list;
}

__attribute__((noipa)) int count(struct node *list) {
    int length = 0;
    for (; list; list = list->next)
        length++;
    return length;
}

__attribute__((noipa)) int prune(struct node *list) {
    struct node *second = list->next;
    list->next = second->next;
    free(second);
    return 0;
}

/* The file is home's. */
__attribute__((noipa)) int load(struct node *list, const char *path) {
    char *text = calloc(1, PAGE);
    volatile size_t huge = (size_t)1 << 60;
    CHECK((errno = 0, !malloc(huge)) && errno == ENOMEM);
    CHECK((errno = 0, !calloc(huge, 2)) && errno == ENOMEM);
    CHECK((errno = 0, !memalign(64, huge)) && errno == ENOMEM);
    CHECK((errno = 0, !realloc(calloc(1, 1), huge)) && errno == ENOMEM);
    int fd = open_to_read(path);
    CHECK(read(fd, text, PAGE) > 0);
    return list ? atoi(text) : 0;
}

static struct node *volatile tree;

static void start(void) {
    read_secret(arguments[0], secret);
    tree = parse();
    puts("parsed");
}

SCENARIO(walk) {
    start();
    printf("%d\n", count(tree));
    pid_t child = fork();
    if (!child)
        exit(count(tree));
    printf("%d\n", await(child));
}

SCENARIO(postpone) {
    start();
    for (int turn = 0; turn < 3; turn++)
        printf("%d\n", prune(tree));
    count(tree);
    printf("%d\n", count(tree));
}

SCENARIO(read_at_home) {
    start();
    printf("%d\n", load(tree, arguments[1]));
}

/* After a system call, these are entered natively. */
SCENARIO(free_outside) {
    start();
    struct node *list = tree, *second = list->next, *third = second->next;
    list->next = third;
    getpid();
    free(second);
    getpid();
    list = realloc(list, PAGE);
    printf("%d\n", count(list));
}

SCENARIO(print) {
    start();
    emit(tree->text, SECRET_SIZE);
}

SCENARIO(protect) {
    start();
    CHECK(mprotect((void *)((uintptr_t)tree & -PAGE), PAGE, PROT_READ | PROT_WRITE) == 0);
}

/* The second file is a secret too. */
SCENARIO(two_owners) {
    start();
    read_secret(arguments[1], secret);
    printf("%d\n", count(parse()));
}

/* A labelled byte lands on the end of a pointer into the heap. */
SCENARIO(overwritten_pointer) {
    static volatile union { struct node *pointer; unsigned char byte; } word;
    read_secret(arguments[0], secret);
    word.pointer = parse();
    word.byte = secret[0] + 1;
    getppid();
    secret[0] = word.byte - 1;
    printf("%d\n", count(parse()));
}
