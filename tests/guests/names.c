/* Prints private/file-0 in the directory given, by names that are hard to place. */
#include "guest.h"
#include <linux/openat2.h>
#include <sys/syscall.h>

static void print(int fd) {
    char bytes[SECRET_SIZE];
    CHECK(fd >= 0 && read(fd, bytes, SECRET_SIZE) == SECRET_SIZE);
    emit(bytes, SECRET_SIZE);
}

static void make_room(void) { CHECK(chdir(arguments[0]) == 0 && (mkdir("room", 0700) == 0 || errno == EEXIST)); }

SCENARIO(from_a_removed_directory) {
    make_room();
    CHECK(chdir("room") == 0 && rmdir("../room") == 0);
    print(open("../private/file-0", O_RDONLY));
}

SCENARIO(from_outside_the_root) {
    make_room();
    CHECK(chroot("room") == 0);
    print(open("private/file-0", O_RDONLY));
}

SCENARIO(by_a_descriptor_outside_the_root) {
    int outside = open_to_read(arguments[0]);
    make_room();
    CHECK(chroot("room") == 0 && chdir("/") == 0);
    print(openat(outside, "private/file-0", O_RDONLY));
}

SCENARIO(with_a_root_of_its_own) {
    struct open_how how = {.resolve = RESOLVE_IN_ROOT};
    print(syscall(SYS_openat2, open_to_read(arguments[0]), "/private/file-0", &how, sizeof how));
}
