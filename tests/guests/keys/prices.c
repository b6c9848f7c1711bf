// A library whose secret is a table of prices, with a line such as "apples 30" for each item.
#include <stdio.h>
#include <string.h>

int quote(const char *table, size_t size, const char *item, unsigned count, unsigned long *total) {
    char name[32];
    unsigned long price;
    for (const char *line = table; line && line < table + size; line = memchr(line + 1, '\n', table + size - line - 1))
        if (sscanf(line, "%31s %lu", name, &price) == 2 && !strcmp(name, item)) {
            *total = price * count;
            return 0;
        }
    return -1;
}

// Its result is an int, but it leaves some of the table in the rest of the register.
unsigned long careless(const unsigned long *table) { return *table << 32; }

int crash(const char *table) { return *(volatile int *)(table + (1ul << 62)); }
