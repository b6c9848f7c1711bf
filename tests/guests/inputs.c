// Takes a value from $TOKEN or from standard input, and then does what each argument says.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LENGTH = 32 };

static char buffer[LENGTH], entry[LENGTH + 7];

// Exits with the error of the first step that fails.
static long must(long result) {
    if (result < 0) _exit(errno);
    return result;
}

static char *await_and_read(int fd) {
    if (must(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 20000)) == 0) _exit(ETIMEDOUT);
    must(read(fd, buffer, LENGTH));
    return buffer;
}

static char **environment_with(const char *name, const char *value) {
    static char *list[] = {entry, NULL};
    memcpy(entry, name, 6);
    memcpy(entry + 6, value, LENGTH);
    return list;
}

static void fork_and_exec(char **arguments) {
    int status;
    if (must(fork()) == 0) must(execv(arguments[0], arguments));
    must(wait(&status));
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 255);
}

int main(int, char **word) {
    char *self = *word, *value = NULL;
    while (*++word) {
#define IS(step) (strcmp(*word, step) == 0)
        if (IS("env")) value = getenv("TOKEN");
        else if (IS("stdin")) value = await_and_read(must(dup(0)));
        else if (IS("map")) value = (char *)must((long)mmap(NULL, LENGTH, PROT_READ, MAP_PRIVATE, 0, 0));
        else if (IS("splice")) must(splice(0, NULL, 1, NULL, LENGTH, 0));
        else if (IS("sendfile")) must(sendfile(1, 0, NULL, LENGTH));
        else if (IS("prompt")) must(write(2, "?\n", 2));
        else if (IS("print")) must(write(1, value, LENGTH));
        else if (IS("reply")) must(write(0, value, LENGTH));
        else if (IS("save")) must(write(must(open(*++word, O_WRONLY)), value, LENGTH));
        else if (IS("visit")) must(open(*++word, O_RDONLY));
        else if (IS("child")) *word = self, fork_and_exec(word);
        else if (IS("exec")) *word = self, must(execv(self, word));
        else if (IS("as-argument")) must(execl("/bin/echo", "echo", value, NULL));
        else if (IS("as-other")) must(execle("/usr/bin/env", "env", NULL, environment_with("OTHER=", value)));
        else if (IS("as-token")) must(execle("/usr/bin/env", "env", NULL, environment_with("TOKEN=", value)));
        else abort();
    }
    return 0;
}
