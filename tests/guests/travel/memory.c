/* Memory calls made abroad, generated code and libraries. */
#include "travel.h"
#include <dlfcn.h>
#include <sys/shm.h>

static unsigned char *map_abroad(size_t pages, int protection) {
    verify(secret);
    return (unsigned char *)map_pages(pages, protection, MAP_PRIVATE);
}

static void verify_on_both_sides(const unsigned char *bytes) {
    verify(bytes);
    go_home();
    verify(bytes);
}

SCENARIO(map_and_unmap) {
    load();
    for (int round = 0; round < 3; round++) {
        unsigned char *pages = map_abroad(3, READ_WRITE);
        printf("fresh %d %d\n", pages[0], pages[2 * PAGE]);
        memcpy(pages + PAGE - 9, secret, SECRET_SIZE);
        pages[0] = pages[2 * PAGE] = 7;
        verify_on_both_sides(pages + PAGE - 9);
        CHECK(munmap(pages, 3 * PAGE) == 0);
    }
}

/* Grows on each side in turn: in place if there is room, and by moving if not. */
SCENARIO(remap) {
    load();
    unsigned char *pages = map_abroad(5, READ_WRITE);
    CHECK(munmap(pages + PAGE, 4 * PAGE) == 0);
    memcpy(pages + 100, secret, SECRET_SIZE);
    for (int size = 1; size < 12; size++) {
        pages[size * PAGE - 1] = size;
        if (size % 2)
            go_home();
        pages = mremap(pages, size * PAGE, (size + 1) * PAGE, MREMAP_MAYMOVE);
        CHECK(pages != MAP_FAILED);
        verify(pages + 100);
    }
    for (int size = 1; size <= 12; size++)
        printf("%d\n", pages[size * PAGE - 1]);
    verify(pages + 100);
    CHECK(mremap(pages, 12 * PAGE, PAGE, 0) == pages);
    verify_on_both_sides(pages + 100);
}

SCENARIO(discard) {
    load();
    unsigned char *pages = map_abroad(2, READ_WRITE);
    memset(pages, 'x', 2 * PAGE);
    memcpy(pages, secret, SECRET_SIZE);
    verify_on_both_sides(pages);
    CHECK(madvise(pages, PAGE, MADV_DONTNEED) == 0);
    pages[1] = 'y';
    emit(pages, 2 * PAGE);
}

SCENARIO(move_the_break) {
    load();
    puts("the C library has its buffer");
    for (int round = 0; round < 2; round++) {
        verify(secret);
        unsigned char *added = (unsigned char *)sbrk(3 * PAGE) + PAGE;
        emit(added, SECRET_SIZE);
        memcpy(added, secret, SECRET_SIZE);
        verify_on_both_sides(added);
        CHECK(sbrk(-3 * PAGE) != (void *)-1);
    }
}

SCENARIO(large_blocks) {
    load();
    unsigned char *block = memcpy(malloc(SECRET_SIZE), secret, SECRET_SIZE);
    for (size_t size = PAGE; size <= 16 << 20; size *= 4) {
        verify(block);
        block = realloc(block, size);
        block[size - 1] = size >> 18;
        printf("%d\n", block[size - 1]);
    }
    verify(block);
}

SCENARIO(shared_memory_between_visits) {
    volatile char *shared = map_pages(1, READ_WRITE, MAP_SHARED);
    load();
    for (int round = 0; round < 3; round++) {
        verify(secret);
        ++*shared;
    }
    printf("%d\n", *shared);
}

/* Writes a function that adds `amount` to the byte that its argument points to. */
static void generate(unsigned char *code, unsigned char amount) {
    memcpy(code, (unsigned char[]){0x80, 0x07, amount, 0xc3}, 4);
}

static void run_on_both_sides(unsigned char *code, unsigned char amount) {
    unsigned char public = 1;
    ((void (*)(void *))code)(secret);
    secret[0] -= amount;
    verify(secret);
    go_home();
    ((void (*)(void *))code)(&public);
    printf("%d\n", public);
}

/* Generates code before the first visit, and then abroad and at home in turn. */
static void generate_and_run(int while_writing, int while_running) {
    unsigned char *code = (unsigned char *)map_pages(1, while_writing, MAP_PRIVATE);
    for (int amount = 0; amount < 5; amount++) {
        if (amount % 2)
            verify(secret);
        CHECK(while_writing == while_running || mprotect(code, PAGE, while_writing) == 0);
        generate(code, amount);
        CHECK(while_writing == while_running || mprotect(code, PAGE, while_running) == 0);
        if (amount == 0)
            load();
        run_on_both_sides(code, amount);
    }
}

SCENARIO(code_that_stays_writable) { generate_and_run(READ_WRITE | PROT_EXEC, READ_WRITE | PROT_EXEC); }

SCENARIO(code_that_is_sealed) { generate_and_run(READ_WRITE, PROT_READ | PROT_EXEC); }

SCENARIO(code_mapped_abroad) {
    load();
    for (int amount = 1; amount < 4; amount++) {
        unsigned char *code = map_abroad(1, READ_WRITE | PROT_EXEC);
        generate(code, amount);
        run_on_both_sides(code, amount);
        CHECK(munmap(code, PAGE) == 0);
    }
}

SCENARIO(code_beside_the_secret) {
    load();
    unsigned char *code = map_abroad(1, READ_WRITE | PROT_EXEC);
    generate(code, 9);
    memcpy(code + 4, secret, SECRET_SIZE);
    run_on_both_sides(code, 9);
    verify(code + 4);
}

static void use_zlib(void *library) {
    CHECK(library);
    unsigned long (*adler32)(unsigned long, const void *, unsigned) = dlsym(library, "adler32");
    unsigned sum = 1;
    for (int index = 0; index < SECRET_SIZE; index++)
        sum += secret[index];
    CHECK((adler32(1, secret, SECRET_SIZE) & 0xffff) == sum);
    go_home();
    printf("%lx\n", adler32(1, "public", 6));
    CHECK(dlclose(library) == 0);
}

SCENARIO(dlopen_before_and_after_the_first_visit) {
    void *library = dlopen("libz.so.1", RTLD_LAZY);
    load();
    use_zlib(library);
    verify(secret);
    use_zlib(dlopen("libz.so.1", RTLD_LAZY));
}

SCENARIO(time_never_goes_back) {
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_MONOTONIC_RAW, CLOCK_BOOTTIME};
    load();
    for (size_t index = 0; index < sizeof clocks / sizeof *clocks; index++) {
        int64_t latest = nanoseconds(clocks[index]);
        for (int round = 0; round < 40; round++) {
            round % 2 ? go_home() : verify(secret);
            int64_t now = nanoseconds(clocks[index]);
            /* The hosts' clocks are a day apart. */
            CHECK(now >= latest && now - latest < 3600 * (int64_t)1000000000);
            latest = now;
        }
    }
    puts("in order");
}

static int file_of_letters(int fd) {
    CHECK(fd >= 0 && write(fd, "letters", 7) == 7);
    return fd;
}

/* Each mapping is longer than its file. */
SCENARIO(unusual_files_travel) {
    int files[] = {file_of_letters(open(".", O_TMPFILE | O_RDWR, 0600)), file_of_letters(memfd_create("memory", 0)),
                   open("/dev/zero", O_RDWR)};
    for (size_t index = 0; index < sizeof files / sizeof *files; index++) {
        unsigned char *pages = mmap(NULL, 3 * PAGE, READ_WRITE, MAP_PRIVATE, files[index], 0);
        CHECK(pages != MAP_FAILED);
        load();
        verify(secret);
        unsigned char first = pages[0];
        memcpy(pages + 64, secret, SECRET_SIZE);
        verify_on_both_sides(pages + 64);
        printf("%d\n", first);
    }
}

SCENARIO(unusual_memory_travels) {
    unsigned char *kept_from_children = (unsigned char *)map_pages(1, READ_WRITE, MAP_PRIVATE);
    unsigned char *huge = (unsigned char *)map_pages(1024, READ_WRITE, MAP_PRIVATE);
    unsigned char *locked = (unsigned char *)map_pages(1, READ_WRITE, MAP_PRIVATE | MAP_LOCKED);
    map_pages(1 << 24, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE);
    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    CHECK(shmat(segment, NULL, 0) != (void *)-1 && shmctl(segment, IPC_RMID, NULL) == 0);
    CHECK(madvise(kept_from_children, PAGE, MADV_DONTFORK) == 0 && madvise(locked, PAGE, MADV_DONTDUMP) == 0);
    madvise(huge, 1024 * PAGE, MADV_HUGEPAGE);
    unsigned char *places[] = {kept_from_children, huge + 600 * PAGE, locked};
    for (int index = 0; index < 3; index++)
        places[index][SECRET_SIZE] = 1 + index;
    load();
    for (int index = 0; index < 3; index++) {
        verify_on_both_sides(memcpy(places[index], secret, SECRET_SIZE));
        printf("%d\n", places[index][SECRET_SIZE]);
    }
}

SCENARIO(all_memory_is_locked) {
    CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    scenario_map_and_unmap();
}

static int is_locked(const void *place) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    int is_there = 0, locked = 0;
    uintptr_t start, end;
    for (char line[512]; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_there = (uintptr_t)place - start < end - start;
        else if (is_there && !strncmp(line, "VmFlags", 7)) locked = strstr(line, " lo ") != NULL;
    fclose(maps);
    return locked;
}

SCENARIO(later_memory_is_locked) {
    char *before = map_pages(1, PROT_NONE, MAP_PRIVATE);
    load();
    CHECK(mlockall(MCL_FUTURE) == 0);
    char *at_home = map_pages(1, READ_WRITE, MAP_SHARED), *heap = sbrk(2 * PAGE);
    verify(secret);
    char *abroad = map_pages(1, READ_WRITE, MAP_PRIVATE);
    CHECK(!is_locked(before) && is_locked(at_home) && is_locked(heap + PAGE) && is_locked(abroad));
    if (fork() == 0) _exit(is_locked(map_pages(1, READ_WRITE, MAP_PRIVATE)));
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(mlockall(MCL_CURRENT) == 0 && is_locked(before) && !is_locked(map_pages(1, READ_WRITE, MAP_PRIVATE)));
    CHECK(mlockall(MCL_FUTURE) == 0 && munlockall() == 0 && !is_locked(map_pages(1, READ_WRITE, MAP_PRIVATE)));
    puts("locked");
}
