// Calls a function whose first instruction reads a public byte on a secret's page.
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static _Alignas(4096) char page[4096] = {7};

int peek(const char *byte, int unused);
asm(".text\n.globl peek\n.type peek, @function\npeek: movzbl (%rdi), %eax\nret\n.size peek, . - peek");

int main(int count, char **arguments) {
    if (read(open(arguments[count - 1], O_RDONLY), page + 64, 64) <= 0)
        return 1;
    printf("%d\n", peek(page, 0));
}
