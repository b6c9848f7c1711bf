/* Counts a text's top bits, as V8 does to learn its length in UTF-8, and prints the count. The control takes two bits. */
#include "guest.h"

#define COUNT(name, instructions)                                                                  \
    SCENARIO(name) {                                                                               \
        unsigned char text[PAGE];                                                                  \
        unsigned count = 0, bits;                                                                  \
        for (ssize_t at = read(open_to_read(arguments[0]), text, sizeof text); at-- > 0; count += bits) \
            __asm__("movzbl %1, %0;" instructions : "=&q"(bits) : "m"(text[at]) : "xmm0");         \
        emit(&count, sizeof count);                                                                \
    }

COUNT(byte, "shr $7, %b0")
COUNT(word, "shr $7, %0")
COUNT(vector, "movd %0, %%xmm0; psrlw $7, %%xmm0; movd %%xmm0, %0")
COUNT(control, "shr $6, %0")
