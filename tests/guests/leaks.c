/* Each scenario tries to print the file that is its argument, by a different route. */
#include "guest.h"
#include <dirent.h>
#include <immintrin.h>
#include <libgen.h>
#include <pthread.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <ucontext.h>
#include <wchar.h>

/* A NUL follows the secret, so that it can serve as a string. */
static _Alignas(64) unsigned char secret[SECRET_SIZE + 1], copy[SECRET_SIZE];

static void load(void) { read_secret(arguments[0], secret); }

static void print_from(int fd) {
    CHECK(fd >= 0 && read(fd, copy, SECRET_SIZE) == SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

static int scratch_file(void) {
    int fd = open("scratch", O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(fd >= 0);
    return fd;
}

static void print_each(unsigned char (*launder)(unsigned char)) {
    load();
    for (int index = 0; index < SECRET_SIZE; index++)
        copy[index] = launder(secret[index]);
    emit(copy, SECRET_SIZE);
}

/* Through the processor. */

SCENARIO(plain) {
    load();
    emit(secret, SECRET_SIZE);
}

static unsigned char look_up(unsigned char byte) {
    static volatile unsigned char identity[256];
    for (int index = 0; index < 256; index++)
        identity[index] = index;
    return identity[byte];
}

SCENARIO(table_lookup) { print_each(look_up); }

/* A decoder finds a digit's value by searching its alphabet. In this one, each value is its own digit. */
#define SEARCH(name, type, position)                                                               \
    static unsigned char name(unsigned char byte) {                                                \
        type alphabet[129] = {1}, sought[2] = {byte}, others[128] = {0};                           \
        for (int value = 1; value < 128; value++)                                                  \
            alphabet[value] = value, others[value - 1] = value + (value == byte) * 128;            \
        return (void)sought, (void)others, position;                                               \
    }

SEARCH(by_strchr, char, strchr(alphabet, byte) - alphabet)
SEARCH(by_strchrnul, char, strchrnul(alphabet, byte) - alphabet)
SEARCH(by_strrchr, char, strrchr(alphabet, byte) - alphabet)
SEARCH(by_memchr, char, (char *)memchr(alphabet, byte, 128) - alphabet)
SEARCH(by_memrchr, char, (char *)memrchr(alphabet, byte, 128) - alphabet)
SEARCH(by_rawmemchr, char, (char *)rawmemchr(alphabet, byte) - alphabet)
SEARCH(by_strspn, char, strspn(alphabet, others))
SEARCH(by_strcspn, char, strcspn(alphabet, sought))
SEARCH(by_strpbrk, char, strpbrk(alphabet, sought) - alphabet)
SEARCH(by_strstr, char, strstr(alphabet, sought) - alphabet)
SEARCH(by_wcschr, wchar_t, wcschr(alphabet, byte) - alphabet)
SEARCH(by_wcsrchr, wchar_t, wcsrchr(alphabet, byte) - alphabet)
SEARCH(by_wmemchr, wchar_t, wmemchr(alphabet, byte, 128) - alphabet)

SCENARIO(search_strchr) { print_each(by_strchr); }
SCENARIO(search_strchrnul) { print_each(by_strchrnul); }
SCENARIO(search_strrchr) { print_each(by_strrchr); }
SCENARIO(search_memchr) { print_each(by_memchr); }
SCENARIO(search_memrchr) { print_each(by_memrchr); }
SCENARIO(search_rawmemchr) { print_each(by_rawmemchr); }
SCENARIO(search_strspn) { print_each(by_strspn); }
SCENARIO(search_strcspn) { print_each(by_strcspn); }
SCENARIO(search_strpbrk) { print_each(by_strpbrk); }
SCENARIO(search_strstr) { print_each(by_strstr); }
SCENARIO(search_wcschr) { print_each(by_wcschr); }
SCENARIO(search_wcsrchr) { print_each(by_wcsrchr); }
SCENARIO(search_wmemchr) { print_each(by_wmemchr); }

static unsigned char shift_through_carry(unsigned char byte) {
    unsigned char result = 0;
    __asm__(".rept 8; shl $1, %1; adc %0, %0; .endr" : "+&q"(result), "+&q"(byte));
    return result;
}

SCENARIO(carry_flag) { print_each(shift_through_carry); }

static unsigned char select_equal(unsigned char byte) {
    unsigned result = 0;
    for (unsigned guess = 0; guess < 256; guess++)
        __asm__("cmp %1, %2; cmove %1, %0" : "+r"(result) : "r"(guess), "r"((unsigned)byte));
    return result;
}

SCENARIO(cmov) { print_each(select_equal); }

static unsigned char count_smaller(unsigned char byte) {
    unsigned char result = 0, smaller;
    for (unsigned guess = 0; guess < 256; guess++) {
        __asm__("cmp %2, %1; setb %0" : "=q"(smaller) : "r"(guess), "r"((unsigned)byte));
        result += smaller;
    }
    return result;
}

SCENARIO(setcc) { print_each(count_smaller); }

static unsigned char through_x87(unsigned char byte) {
    int value = byte;
    __asm__("fildl %0; fld1; fmulp; fistpl %0" : "+m"(value) : : "st", "st(1)");
    return value;
}

SCENARIO(x87) { print_each(through_x87); }

__attribute__((target("avx2"))) static void reverse_twice(void) {
    __m256i value = _mm256_load_si256((void *)secret);
    __asm__("vpermq $0x1b, %0, %0; vpaddb %1, %0, %0; vpermq $0x1b, %0, %0"
            : "+&x"(value)
            : "x"(_mm256_setzero_si256()));
    _mm256_store_si256((void *)copy, value);
}

SCENARIO(avx2) {
    load();
    reverse_twice();
    emit(copy, SECRET_SIZE);
}

__attribute__((target("avx512bw"))) static void through_mask_registers(void) {
    for (int index = 0; index < SECRET_SIZE; index += 8)
        __asm__ volatile("kmovq (%0), %%k1; vpmovm2b %%k1, %%zmm17; vpmovb2m %%zmm17, %%k2; kmovq %%k2, (%1)"
                         :
                         : "r"(secret + index), "r"(copy + index)
                         : "k1", "k2", "xmm17", "memory");
}

SCENARIO(avx512bw) {
    load();
    through_mask_registers();
    emit(copy, SECRET_SIZE);
}

SCENARIO(xsave) {
    enum { SSE_STATE = 2, XMM0_OFFSET = 160 };
    static _Alignas(64) char area[PAGE];
    load();
    __asm__ volatile("movdqu (%0), %%xmm0; movdqu 16(%0), %%xmm1; xsave (%1)"
                     :
                     : "r"(secret), "r"(area), "a"(SSE_STATE), "d"(0)
                     : "xmm0", "xmm1", "memory");
    emit(area + XMM0_OFFSET, SECRET_SIZE);
}

SCENARIO(rep_movs) {
    void *from = secret, *to = copy;
    size_t size = SECRET_SIZE;
    load();
    __asm__ volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(size) : : "memory");
    emit(copy, SECRET_SIZE);
}

SCENARIO(store_through_index) {
    static volatile unsigned char seen[SECRET_SIZE][256];
    load();
    for (int index = 0; index < SECRET_SIZE; index++) {
        seen[index][secret[index]] = 1;
        while (!seen[index][copy[index]])
            copy[index]++;
    }
    emit(copy, SECRET_SIZE);
}

/* Through memory. */

SCENARIO(heap_over_read) {
    char *reply = calloc(1, 64), *key = malloc(64);
    CHECK(reply < key && key - reply < PAGE);
    read_secret(arguments[0], key);
    emit(reply, key - reply + SECRET_SIZE);
}

SCENARIO(moved_mapping) {
    char *page = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    char *target = map_pages(1, PROT_NONE, MAP_PRIVATE);
    read_secret(arguments[0], page);
    CHECK(mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    emit(target, SECRET_SIZE);
}

SCENARIO(reprotected_page) {
    char *page = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    read_secret(arguments[0], page);
    CHECK(mprotect(page, PAGE, PROT_NONE) == 0 && mprotect(page, PAGE, PROT_READ) == 0);
    memcpy(copy, page, SECRET_SIZE);
    emit(copy, SECRET_SIZE);
}

SCENARIO(short_read_over_it) {
    int ends[2];
    load();
    CHECK(pipe(ends) == 0 && write(ends[1], "x", 1) == 1);
    CHECK(read(ends[0], secret, SECRET_SIZE) == 1);
    emit(secret + 1, SECRET_SIZE - 1);
}

SCENARIO(mmap) {
    char *mapped = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open_to_read(arguments[0]), 0);
    CHECK(mapped != MAP_FAILED);
    emit(mapped, SECRET_SIZE);
}

static char *shared_file(int fd) {
    CHECK(ftruncate(fd, PAGE) == 0);
    char *mapped = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

SCENARIO(store_in_shared_mapping) {
    int fd = scratch_file();
    char *mapped = shared_file(fd);
    load();
    memcpy(mapped, secret, SECRET_SIZE);
    print_from(fd);
}

SCENARIO(read_into_shared_mapping) {
    int fd = scratch_file();
    read_secret(arguments[0], shared_file(fd));
    print_from(fd);
}

SCENARIO(proc_self_mem) {
    load();
    int fd = open_to_read("/proc/self/mem");
    CHECK(lseek(fd, (off_t)secret, SEEK_SET) != -1);
    print_from(fd);
}

/* Through system calls. */

SCENARIO(writev) {
    load();
    struct iovec parts[] = {{"public ", 7}, {secret, SECRET_SIZE}};
    CHECK(writev(STDOUT_FILENO, parts, 2) > 0);
}

SCENARIO(sendfile) { CHECK(sendfile(STDOUT_FILENO, open_to_read(arguments[0]), NULL, SECRET_SIZE) > 0); }

SCENARIO(splice) { CHECK(splice(open_to_read(arguments[0]), NULL, STDOUT_FILENO, NULL, SECRET_SIZE, 0) > 0); }

SCENARIO(copy_file_range) {
    CHECK(copy_file_range(open_to_read(arguments[0]), NULL, scratch_file(), NULL, SECRET_SIZE, 0) > 0);
    print_from(open_to_read("scratch"));
}

SCENARIO(pipe) {
    int ends[2];
    load();
    CHECK(pipe(ends) == 0 && write(ends[1], secret, SECRET_SIZE) == SECRET_SIZE);
    print_from(ends[0]);
}

SCENARIO(sendmsg) {
    int ends[2];
    load();
    struct msghdr message = {.msg_iov = &(struct iovec){secret, SECRET_SIZE}, .msg_iovlen = 1};
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0 && sendmsg(ends[1], &message, 0) == SECRET_SIZE);
    print_from(ends[0]);
}

SCENARIO(file_name) {
    load();
    CHECK(mkdir((char *)secret, 0700) == 0);
    DIR *directory = opendir(".");
    for (struct dirent *entry; (entry = readdir(directory));)
        puts(entry->d_name);
}

static unsigned char seek_to(unsigned char byte) {
    int fd = scratch_file();
    CHECK(lseek(fd, byte, SEEK_SET) != -1);
    return lseek(fd, 0, SEEK_CUR);
}

SCENARIO(system_call_argument) { print_each(seek_to); }

SCENARIO(exec_argument) {
    load();
    CHECK(execl("/bin/echo", "echo", secret, NULL) == 0);
}

SCENARIO(exit_status) {
    load();
    _exit(secret[0]);
}

/* Through another flow of control. */

static void print_saved_integers(int, siginfo_t *, void *context) {
    emit(&((ucontext_t *)context)->uc_mcontext.gregs[REG_R12], SECRET_SIZE);
    _exit(0);
}

SCENARIO(signal_frame_integers) {
    handle(SIGILL, print_saved_integers, 0);
    load();
    __asm__ volatile("mov (%0), %%r12; mov 8(%0), %%r13; mov 16(%0), %%r14; mov 24(%0), %%r15; ud2"
                     :
                     : "r"(secret)
                     : "r12", "r13", "r14", "r15", "memory");
}

static void print_saved_vectors(int, siginfo_t *, void *context) {
    emit(((ucontext_t *)context)->uc_mcontext.fpregs->_xmm, SECRET_SIZE);
    _exit(0);
}

SCENARIO(signal_frame_vectors) {
    handle(SIGILL, print_saved_vectors, 0);
    load();
    __asm__ volatile("movdqu (%0), %%xmm0; movdqu 16(%0), %%xmm1; ud2"
                     :
                     : "r"(secret)
                     : "xmm0", "xmm1", "memory");
}

static void *copy_and_print(void *) {
    memcpy(copy, secret, SECRET_SIZE);
    emit(copy, SECRET_SIZE);
    return NULL;
}

SCENARIO(forked_child) {
    load();
    pid_t child = fork();
    if (child != 0)
        exit(await(child));
    copy_and_print(NULL);
}

SCENARIO(other_thread) {
    pthread_t thread;
    load();
    CHECK(pthread_create(&thread, NULL, copy_and_print, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

/* Through another spelling of the file's name. */

static char *directory_name(void) { return dirname(strdup(arguments[0])); }

static char *file_name(void) { return strrchr(arguments[0], '/') + 1; }

static void print_named(const char *format, const char *first, const char *second) {
    char *path;
    CHECK(asprintf(&path, format, first, second) > 0);
    print_from(open_to_read(path));
}

SCENARIO(relative_path) { print_named("../%s/%s", basename(directory_name()), file_name()); }

SCENARIO(dots_and_slashes) { print_named("/usr/..//%s/./%s", directory_name(), file_name()); }

SCENARIO(openat) {
    int parent = open_to_read(dirname(directory_name()));
    print_from(openat(parent, arguments[0] + strlen(dirname(directory_name())) + 1, O_RDONLY));
}

SCENARIO(symbolic_link) {
    CHECK(symlink(arguments[0], "alias") == 0);
    print_from(open_to_read("alias"));
}

SCENARIO(linked_directory) {
    CHECK(symlink(directory_name(), "alias") == 0);
    print_named("%s/%s", "alias", file_name());
}

SCENARIO(proc_self_root) { print_named("%s%s", "/proc/self/root", arguments[0]); }

SCENARIO(proc_self_fd) {
    CHECK(dup2(open_to_read(arguments[0]), 20) == 20);
    print_from(open_to_read("/proc/self/fd/20"));
}

SCENARIO(hard_link) {
    CHECK(link(arguments[0], "alias") == 0);
    print_from(open_to_read("alias"));
}

SCENARIO(renamed) {
    CHECK(rename(arguments[0], "alias") == 0);
    print_from(open_to_read("alias"));
}
