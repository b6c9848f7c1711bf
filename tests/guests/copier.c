// Copies a credential and some public text with strdup, and says where each copy is. With a second argument, prints the first.
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *place(void *block) {
    return (uintptr_t)block % 4096 == 0 && malloc_usable_size(block) >= 4096 ? "alone" : "shared";
}

int main(int count, char **arguments) {
    char line[256];
    FILE *file = fopen(arguments[1], "r");
    if (!file || !fgets(line, sizeof line, file))
        return 1;
    char *whole = strdup(line), *next = malloc(8), *part = strndup(whole, 8), *other = strdup("public");
    if (count > 2)
        return puts(whole) < 0 || fflush(stdout);
    if (strcmp(whole, line) || strncmp(part, line, 8) || part[8])
        return 1;
    printf("%s %s %s %s\n", place(whole), place(next), place(part), place(other));
    free(whole), free(next), free(part), free(other);
}
