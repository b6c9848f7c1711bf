// delay ONE OTHER MICROSECONDS: makes two network devices, and passes each one's packets to the other that
// much later. TCP runs from end to end, so its windows and acknowledgements cost what they would on a long link.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { MTU = 1500, QUEUE = 1 << 14, SECOND = 1000000000 };

static struct packet {
    long due;
    int device, length;
    char bytes[MTU];
} queue[QUEUE];

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static struct pollfd device(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) < 0) err(1, "cannot make %s with /dev/net/tun", name);
    return (struct pollfd){fd, POLLIN};
}

int main(int argc, char **argv) {
    if (argc != 4) errx(2, "usage: delay ONE OTHER MICROSECONDS");
    struct pollfd devices[] = {device(argv[1]), device(argv[2])};
    long delay = atol(argv[3]) * 1000;
    warnx("ready");
    for (unsigned long received = 0, sent = 0;;) {
        for (int side = 0; side < 2; side++)
            for (; received - sent < QUEUE; received++) {
                struct packet *packet = &queue[received % QUEUE];
                if ((packet->length = read(devices[side].fd, packet->bytes, MTU)) <= 0) break;
                packet->due = now() + delay;
                packet->device = devices[!side].fd;
            }
        long wait = SECOND - 1;
        for (; sent < received; sent++) {
            struct packet *packet = &queue[sent % QUEUE];
            long left = packet->due - now();
            if (left > 0) {
                wait = left;
                break;
            }
            (void)!write(packet->device, packet->bytes, packet->length);  // A link may lose packets.
        }
        ppoll(devices, 2, &(struct timespec){wait / SECOND, wait % SECOND}, NULL);
    }
}
