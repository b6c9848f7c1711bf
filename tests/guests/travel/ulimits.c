/* Resource limits bind the program, and not the runtime inside it. */
#include "travel.h"
#include <sys/resource.h>

enum { MIB = 1 << 20, NOBODY = 65534 };

static void limit(int resource, rlim_t value) {
    CHECK(setrlimit(resource, &(struct rlimit){value, value}) == 0);
}

static void *try_map(size_t megabytes, int protection) {
    void *pages = mmap(NULL, megabytes * MIB, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

/* Asks for more and for less than 64 MiB in each way, first wherever the secret is and then at home. */
static void probe(void) {
    for (int round = 0; round < 2; round++) {
        round == 0 ? verify(secret) : go_home();
        char *small = try_map(40, READ_WRITE), *second = try_map(40, READ_WRITE), *none = try_map(80, PROT_NONE);
        CHECK(small);
        int opened = none && mprotect(none, 80 * MIB, READ_WRITE) == 0;
        int too_far = mremap(small, 40 * MIB, 80 * MIB, MREMAP_MAYMOVE) != MAP_FAILED;
        CHECK((small = mremap(small, 40 * MIB, 50 * MIB, MREMAP_MAYMOVE)) != MAP_FAILED);
        int heap = sbrk(40 * MIB) != (void *)-1;
        CHECK(munmap(small, 50 * MIB) == 0 && (!none || munmap(none, 80 * MIB) == 0));
        printf("%d %d %d %d %d\n", !!second, !!none, opened, too_far, heap);
    }
}

static void run(const char *scenario) {
    CHECK(execl(program, program, scenario, arguments[0], arguments[1], NULL));
}

SCENARIO(after_exec) {
    for (int resource = 0; resource < RLIM_NLIMITS; resource++) {
        struct rlimit value;
        CHECK(getrlimit(resource, &value) == 0);
        printf("%d %lu %lu\n", resource, value.rlim_cur, value.rlim_max);
    }
    load();
    verify(secret);
}

SCENARIO(probe_after_exec) {
    load();
    probe();
}

SCENARIO(address_space) {
    load();
    limit(RLIMIT_AS, 64 * MIB);
    probe();
    run("probe_after_exec");
}

SCENARIO(data) {
    load();
    limit(RLIMIT_DATA, 64 * MIB);
    probe();
    run("probe_after_exec");
}

SCENARIO(small_stack) {
    limit(RLIMIT_STACK, 64 << 10);
    run("after_exec");
}

SCENARIO(no_file_size) {
    limit(RLIMIT_FSIZE, 0);
    signal(SIGXFSZ, SIG_IGN);
    if (fork() == 0)
        run("after_exec");
    CHECK(wait(NULL) > 0 && write(memfd_create("file", 0), "x", 1) < 0 && errno == EFBIG);
}

/* As a server confines a child. */
SCENARIO(no_processes) {
    int fd = open_to_read(arguments[0]);
    CHECK(setuid(NOBODY) == 0);
    limit(RLIMIT_NPROC, 0);
    /* A new mapping of a file makes the next visit a first one. */
    CHECK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open_to_read("/bin/sh"), 0) != MAP_FAILED);
    CHECK(read(fd, secret, SECRET_SIZE) == SECRET_SIZE);
    verify(secret);
    printf("%d\n", fork() < 0 ? errno : 0);
}

SCENARIO(raising) {
    load();
    for (int round = 0; round < 2; round++) {
        for (const int *it = (int[]){RLIMIT_AS, RLIMIT_DATA, RLIMIT_STACK, RLIMIT_FSIZE, RLIMIT_NPROC, -1}; *it >= 0; it++) {
            rlim_t most = *it == RLIMIT_NPROC ? 2000 : 1L << 40;
            struct rlimit old, low = {most / 2, most}, high = {most / 2, most + 1};
            CHECK(prlimit(getpid(), *it, &low, NULL) == 0);
            printf("%d ", setrlimit(*it, &(struct rlimit){2, 1}) == 0 ? 0 : errno);
            printf("%d ", prlimit(0, *it, &high, &old) == 0 ? 0 : errno);
            CHECK(getrlimit(*it, &old) == 0);
            printf("%lu %lu\n", old.rlim_cur, old.rlim_max);
        }
        CHECK(setuid(NOBODY) == 0);
    }
}

/* Another process sets the kernel's own limit, and `execve` then has large arguments to copy. */
SCENARIO(starved) {
    static char word[100000], *words[16];
    memset(word, 'x', sizeof word - 1);
    for (int index = 0; index < 15; index++)
        words[index] = word;
    pid_t child = fork();
    if (child == 0)
        _exit(prlimit(getppid(), RLIMIT_AS, &(struct rlimit){MIB, MIB}, NULL));
    CHECK(await(child) == 0 && execv("/bin/true", words));
}
