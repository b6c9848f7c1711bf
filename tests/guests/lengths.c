/* Each scenario makes a length from a secret's first byte in another way, and uses it far from there. */
#include "guest.h"

#define BOUNDARY __attribute__((noipa))

static unsigned char secret[SECRET_SIZE];
static volatile char table[256];

struct field {
    const unsigned char *text;
    size_t length;
};

BOUNDARY unsigned length_of(const unsigned char *record) { return (record[0] & 15) + 1000; }
BOUNDARY size_t padded(size_t length) { return (length + 7) & -8; }
BOUNDARY void parse(struct field *field, const unsigned char *record) { *field = (struct field){record + 1, record[0] + 1UL}; }
BOUNDARY void mark(size_t position) { table[position & 255] = 1; }
BOUNDARY void mark_first(const unsigned char *record) { mark(record[0] >> 4); }
BOUNDARY void mark_in_place(const unsigned char *record) { table[record[0]] = 1; }
BOUNDARY void greet(const unsigned char *record) { if (record[0]) puts("hello"); }

/* Its result is labelled, and has nothing to do with any stop. */
BOUNDARY unsigned checksum(const unsigned char *record) { return record[1] + record[2]; }

static void begin(void) {
    read_secret(arguments[0], secret);
    checksum(secret);
}

SCENARIO(result) {
    begin();
    size_t length = padded(length_of(secret));
    checksum(secret);
    emit("", 0); /* The length goes home and comes back as a hole. */
    free(malloc(length));
}

SCENARIO(output) {
    static struct field field;
    begin();
    parse(&field, secret);
    mark(padded(field.length));
}

SCENARIO(argument) { begin(), mark_first(secret); }
SCENARIO(store_in_place) { begin(), mark_in_place(secret); }
SCENARIO(branch_in_place) { begin(), greet(secret); }
