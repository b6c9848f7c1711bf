/* Has a bit of a secret released, many times over. The argument is the secret's file. */
#include "guest.h"

enum { ROUNDS = 20 };

__attribute__((noipa)) int lowest_bit(const char *bytes) { return '0' + (bytes[0] & 1); }

static void ask(int times) {
    char bits[2], *secret = map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    read_secret(arguments[0], secret);
    for (int round = 0; round < ROUNDS; round++) {
        getppid();
        bits[0] = lowest_bit(secret);
        if (times == 2) bits[1] = lowest_bit(secret + 1);
        emit(bits, times);
    }
}

SCENARIO(once) { ask(1); }
SCENARIO(twice) { ask(2); }
