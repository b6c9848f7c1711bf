/* A process reads a peer's secret, and forks. Its child prints what it has computed from the secret.
 * The arguments are the secret and a file of 256 bytes. */
#include "guest.h"

static volatile unsigned char secret[SECRET_SIZE], sink;

/* Returns in the child, once `meanwhile` has run in the parent. */
static void become_child(void (*meanwhile)(void)) {
    int go[2];
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    close(go[!child]);
    if (child == 0) {
        CHECK(read(go[0], &(char){0}, 1) == 0);
        return;
    }
    if (meanwhile)
        meanwhile();
    close(go[1]);
    exit(await(child));
}

static void load(void) { read_secret(arguments[0], (void *)secret); }

static void visit(void) { sink = secret[0] + 1; }

/* Prints a byte that depends on the secret, by branching. */
static void show(unsigned char value) {
    static volatile int guess;
    for (guess = 0; guess != value; guess++) {}
    printf("%d\n", guess);
}

static volatile unsigned char *map_table(int protection) {
    void *table = mmap(NULL, PAGE, protection, MAP_PRIVATE, open_to_read(arguments[1]), 0);
    CHECK(table != MAP_FAILED);
    return table;
}

SCENARIO(writes_before_and_after) {
    volatile char *early = map_pages(2, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    load();
    volatile char *late = map_pages(2, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    early[0] = 1, late[0] = 2;
    become_child(NULL);
    early[PAGE] = 4, late[PAGE] = 8;
    become_child(NULL);
    show(secret[1] + early[0] + late[0] + early[PAGE] + late[PAGE]);
}

SCENARIO(wiped_and_written_as_it_was) {
    volatile char *page = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    CHECK(madvise((void *)page, PAGE, MADV_WIPEONFORK) == 0);
    load();
    page[0] = 5, page[1] = 7;
    getppid(), visit();
    become_child(NULL);
    page[0] = 5;
    show(secret[1] + page[0] + page[1]);
}

SCENARIO(own_pid) {
    load();
    become_child(NULL);
    pid_t at_home = getpid();
    visit();
    show(getpid() == at_home && gettid() == at_home);
}

SCENARIO(unused_file) {
    load();
    become_child(NULL);
    volatile unsigned char *table = map_table(PROT_READ | PROT_WRITE);
    table[3]++;
    show(secret[1]);
    show(table[3]);
}

SCENARIO(replants_for_a_file_that_it_reads) {
    load();
    become_child(NULL);
    volatile unsigned char *table = map_table(PROT_READ);
    show(table[secret[1]]);
}

SCENARIO(replants_for_a_file_that_has_the_secret) {
    load();
    become_child(NULL);
    volatile unsigned char *table = map_table(PROT_READ | PROT_WRITE);
    table[0] = secret[1];
    visit();
    show(table[0] + table[1]);
}

SCENARIO(replants_to_open_a_file_when_it_lacks_one) {
    load();
    become_child(NULL);
    map_table(PROT_READ);
    load();
    show(secret[1]);
}

SCENARIO(replants_for_the_zeroed_data_of_a_library) {
    load();
    become_child(NULL);
    volatile char *data = map_pages(2, PROT_READ, MAP_PRIVATE);
    CHECK(mmap((void *)data, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, open_to_read(arguments[1]), 0) == data);
    CHECK(mmap((void *)data + PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0) == data + PAGE);
    show(data[PAGE + secret[1]]);
}

SCENARIO(replants_once_its_parent_has_visited_again) {
    load();
    become_child(visit);
    show(secret[1]);
}
