/* Visits a peer with a mapping of each kind. */
#include "guest.h"

SCENARIO(visit) {
    char secret[SECRET_SIZE];
    map_pages(1, PROT_READ | PROT_WRITE, MAP_SHARED);
    int fd = open_to_read(arguments[0]);
    CHECK(read(fd, secret, sizeof secret) == sizeof secret);
    map_pages(1, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    puts("home again");
}
