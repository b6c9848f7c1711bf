/* Ways in which the kernel changes pages, or the flags that say whether they were written, with no write. */
#include "travel.h"
#include <sys/personality.h>
#include <sys/prctl.h>

enum { HUGE = 2 << 20, GUARD_INSTALL = 102, DROPPABLE = 8, UNKNOWN = 1 << 25 };

/* Reads a byte wherever the secret is. */
static int abroad(const volatile char *byte) {
    verify(secret);
    int value = *byte;
    go_home();
    return value;
}

static char *map_huge(void) {
    char *room = map_pages(2 * HUGE / PAGE, READ_WRITE, MAP_PRIVATE);
    char *huge = (char *)(((uintptr_t)room + HUGE - 1) & -HUGE);
    madvise(huge, HUGE, MADV_HUGEPAGE);
    return huge;
}

static long kilobytes_in_huge_pages(void) {
    char text[PAGE] = "";
    CHECK(read(open_to_read("/proc/self/smaps_rollup"), text, sizeof text - 1) > 0);
    return atol(strchr(strstr(text, "AnonHugePages"), ':') + 1);
}

/* Says whether the kernel gave it a huge page. */
static char *fill_huge(void) {
    long before = kilobytes_in_huge_pages();
    char *huge = memset(map_huge(), 7, HUGE);
    puts(kilobytes_in_huge_pages() - before >= HUGE / 1024 ? "huge" : "small");
    return huge;
}

/* Splitting a huge page, as a shortage of memory does too, maps its zeroed parts to the zero page. */
static void zero_and_split(char *huge) {
    CHECK(abroad(huge + 5 * PAGE) == 7);
    memset(huge + 5 * PAGE, 0, PAGE);
    CHECK(madvise(huge + 100 * PAGE, PAGE, MADV_COLD) == 0);
    printf("%d\n", abroad(huge + 5 * PAGE));
    huge[5 * PAGE] = 9;
    printf("%d\n", abroad(huge + 5 * PAGE));
}

SCENARIO(huge_page_from_before_the_first_visit) {
    char *huge = fill_huge();
    load();
    zero_and_split(huge);
}

SCENARIO(huge_page_from_later) {
    load();
    zero_and_split(fill_huge());
}

/* More pages change than the runtime keeps copies of. */
SCENARIO(huge_page_among_many) {
    load();
    char *huge = fill_huge();
    CHECK(abroad(huge) == 7);
    memset(map_pages(8 * HUGE / PAGE, READ_WRITE, MAP_PRIVATE), 1, 8 * HUGE);
    zero_and_split(huge);
}

/* Prints whether the process may have huge pages, and whether it gets one, before and after it reads the secret. */
SCENARIO(huge_pages_near_a_secret) {
    for (int round = 0; round < 2; round++) {
        CHECK(prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0) == 0);
        long before = kilobytes_in_huge_pages();
        *map_huge() = 1;
        printf("%d %d\n", !prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0), kilobytes_in_huge_pages() > before);
        load();
    }
}

/* As glibc does for a thread's stack from version 2.42 on. */
SCENARIO(guard_page) {
    char *stack = map_pages(16, READ_WRITE, MAP_PRIVATE);
    load();
    if (madvise(stack, PAGE, GUARD_INSTALL) != 0)
        CHECK(mprotect(stack, PAGE, PROT_NONE) == 0);
    stack[PAGE] = 7;
    printf("%d\n", abroad(stack + PAGE));
    CHECK(write(STDOUT_FILENO, stack, 1) < 0 && errno == EFAULT);
}

/* Whatever advice is taken, both copies of the process must then see the same bytes. */
SCENARIO(every_advice) {
    load();
    for (int advice = 0; advice < 128; advice++) {
        /* They take the machine's memory out of use. */
        if (advice == MADV_HWPOISON || advice == MADV_HWPOISON + 1)
            continue;
        char *pages = map_pages(2, READ_WRITE, MAP_PRIVATE), first;
        pages[0] = pages[PAGE] = 7;
        CHECK(abroad(pages) == 7);
        madvise(pages, PAGE, advice);
        CHECK(abroad(pages + PAGE) == 7);
        int ends[2];
        CHECK(pipe(ends) == 0);
        if (write(ends[1], pages, 1) == 1)
            CHECK(read(ends[0], &first, 1) == 1 && abroad(pages) == first);
        CHECK(close(ends[0]) == 0 && close(ends[1]) == 0 && munmap(pages, 2 * PAGE) == 0);
    }
    puts("alike");
}

SCENARIO(lazy_free_of_a_files_page) {
    char *page = mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, open_to_read(program), 0);
    load();
    page[0] = 7;
    printf("%d\n", madvise(page, PAGE, MADV_FREE) == 0 ? 0 : errno);
    printf("%d\n", abroad(page));
}

static void report(const char *call, long result) { printf("%s %d\n", call, result == -1 ? errno : 0); }

static long map_with(int flags, int fd) { return (long)mmap(NULL, HUGE, READ_WRITE, flags, fd, 0); }

/* Prints the errors of calls that a kernel may accept, now or one day. */
SCENARIO(unknown) {
    char *page = map_pages(1, READ_WRITE, MAP_PRIVATE);
    int file = memfd_create("file", 0);
    report("guard", madvise(page, PAGE, GUARD_INSTALL));
    report("advice", madvise(page, PAGE, 99));
    report("droppable", map_with(DROPPABLE | MAP_ANONYMOUS, -1));
    report("hugetlb", map_with(MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1));
    report("ignored", map_with(MAP_PRIVATE | MAP_ANONYMOUS | UNKNOWN, -1));
    report("validated", map_with(MAP_SHARED_VALIDATE | UNKNOWN, file));
    report("mprotect", mprotect(page, PAGE, PROT_READ | 1 << 10));
    report("mlockall", mlockall(MCL_CURRENT | 1 << 10));
    report("personality", personality(READ_IMPLIES_EXEC));
    report("layout", personality(ADDR_NO_RANDOMIZE));
    report("query", personality(0xffffffff) == ADDR_NO_RANDOMIZE ? 0 : -1);
}

/* The second argument is a file, which it maps and then changes. */
SCENARIO(shared_file) {
    int fd = open(arguments[1], O_RDWR);
    char now, *shared = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);
    CHECK(pwrite(fd, "new", 3, 0) == 3 && pread(fd, &now, 1, 0) == 1);
    printf("%s %c\n", shared == MAP_FAILED ? "read" : "mapped", shared == MAP_FAILED ? now : shared[0]);
}

/* Pages that the program has not written follow the file. */
SCENARIO(private_file) {
    int fd = open("mapped file", O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(fd, 2 * PAGE) == 0);
    char *pages = mmap(NULL, 2 * PAGE, READ_WRITE, MAP_PRIVATE, fd, 0);
    load();
    pages[PAGE] = 9;
    for (char value = 1; value < 3; value++) {
        CHECK(pwrite(fd, &value, 1, 0) == 1 && pwrite(fd, &value, 1, PAGE) == 1);
        printf("%d %d\n", abroad(pages), abroad(pages + PAGE));
    }
}
