/* Mappings, the heap and generated code. */
#include "guest.h"
#include <sys/auxv.h>

enum { READ_WRITE = PROT_READ | PROT_WRITE };

SCENARIO(map_and_unmap) {
    char *pages = map_pages(3, READ_WRITE, MAP_PRIVATE), *middle = pages + PAGE;
    memset(pages, 'a', 3 * PAGE);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(middle, PAGE, READ_WRITE, flags, -1, 0) == MAP_FAILED && errno == EEXIST);
    CHECK(munmap(middle, PAGE) == 0);
    CHECK(mprotect(pages, 3 * PAGE, PROT_READ) == -1 && errno == ENOMEM);
    CHECK(mmap(middle, PAGE, READ_WRITE, flags, -1, 0) == middle);
    CHECK(munmap(pages + 1, PAGE) == -1 && errno == EINVAL);
    printf("%d %d %d\n", pages[0], middle[0], middle[PAGE]);
}

SCENARIO(remap) {
    char *pages = map_pages(2, READ_WRITE, MAP_PRIVATE);
    strcpy(pages, "carried along");
    CHECK(mprotect(pages + PAGE, PAGE, PROT_NONE) == 0);
    CHECK(mremap(pages, PAGE, 2 * PAGE, 0) == MAP_FAILED && errno == ENOMEM);
    char *grown = mremap(pages, PAGE, 500 * PAGE, MREMAP_MAYMOVE);
    CHECK(grown != MAP_FAILED && grown[499 * PAGE] == 0);
    CHECK(mremap(grown, 500 * PAGE, PAGE, 0) == grown);
    char *target = map_pages(1, PROT_NONE, MAP_PRIVATE);
    CHECK(mremap(grown, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    puts(target);
}

SCENARIO(program_break) {
    char *start = sbrk(16 * PAGE);
    CHECK(start != (void *)-1);
    memset(start, 1, 16 * PAGE);
    CHECK(brk(start) == 0 && sbrk(16 * PAGE) == start);
    printf("regrown heap holds %d\n", start[8 * PAGE]);
}

SCENARIO(advice) {
    char *private = map_pages(2, READ_WRITE, MAP_PRIVATE), *shared = map_pages(1, READ_WRITE, MAP_SHARED);
    private[0] = private[PAGE] = shared[0] = 7;
    CHECK(madvise(private, PAGE, MADV_DONTNEED) == 0 && madvise(shared, PAGE, MADV_DONTNEED) == 0);
    printf("%d %d %d\n", private[0], private[PAGE], shared[0]);
}

SCENARIO(mapped_file) {
    int fd = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(fd >= 0 && write(fd, "abc", 3) == 3);
    char *shared = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0);
    char *private = mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, fd, 0);
    CHECK(shared != MAP_FAILED && private != MAP_FAILED);
    shared[0] = 'S';
    private[1] = 'P';
    char stored[4] = "";
    CHECK(msync(shared, PAGE, MS_SYNC) == 0 && pread(fd, stored, 3, 0) == 3);
    printf("%s %s %s\n", shared, private, stored);
}

SCENARIO(bad_pointers) {
    char *closed = map_pages(1, PROT_NONE, MAP_PRIVATE);
    CHECK(open(closed, O_RDONLY) == -1 && errno == EFAULT);
    CHECK(read(open_to_read("/dev/zero"), closed, 1) == -1 && errno == EFAULT);
    CHECK(stat("/", (struct stat *)closed) == -1 && errno == EFAULT);
    puts("each gave EFAULT");
}

static long descend(int depth) {
    volatile char frame[1024];
    frame[0] = depth;
    return depth ? descend(depth - 1) + frame[0] : 0;
}

SCENARIO(deep_stack) { printf("%ld\n", descend(4000)); }

SCENARIO(auxiliary_vector) {
    CHECK(getauxval(AT_RANDOM) && getauxval(AT_PHDR));
    printf("%lu %lu %s\n", getauxval(AT_PAGESZ), getauxval(AT_PHNUM), (char *)getauxval(AT_EXECFN));
}

/* Writes `mov eax, value; ret`. */
static void generate(char *code, int value) {
    code[0] = 0xb8;
    memcpy(code + 1, &value, 4);
    code[5] = 0xc3;
}

static void run(char *code) { printf("%d\n", ((int (*)(void))code)()); }

SCENARIO(jit_rewritten_in_place) {
    char *code = map_pages(1, READ_WRITE | PROT_EXEC, MAP_PRIVATE);
    for (int value = 1; value <= 3; value++) {
        generate(code, value);
        run(code);
    }
}

SCENARIO(jit_never_writable_and_executable) {
    char *code = map_pages(1, PROT_NONE, MAP_PRIVATE);
    for (int value = 1; value <= 3; value++) {
        CHECK(mprotect(code, PAGE, READ_WRITE) == 0);
        generate(code, value);
        CHECK(mprotect(code, PAGE, PROT_READ | PROT_EXEC) == 0);
        run(code);
    }
}

SCENARIO(jit_through_a_second_mapping) {
    int fd = memfd_create("code", 0);
    CHECK(fd >= 0 && ftruncate(fd, PAGE) == 0);
    char *data = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0);
    char *code = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, fd, 0);
    CHECK(data != MAP_FAILED && code != MAP_FAILED);
    for (int value = 1; value <= 3; value++) {
        generate(data, value);
        run(code);
    }
}
