/* A library to preload, under which every clock stands still. */
#include <sys/time.h>
#include <time.h>

enum { NOW = 1000000000 };

time_t time(time_t *now) { return now ? *now = NOW : NOW; }

int gettimeofday(struct timeval *restrict now, void *restrict) {
    *now = (struct timeval){.tv_sec = NOW};
    return 0;
}

int clock_gettime(clockid_t, struct timespec *now) {
    *now = (struct timespec){.tv_sec = NOW};
    return 0;
}
