/* Random memory calls, copies of three secrets, forks and moves; prints a hash of the public memory.
 * The arguments are the secrets and a seed. Its low bits add a second thread and a timer. */
#include "guest.h"
#include <pthread.h>
#include <sys/time.h>

enum { AREAS = 12, STEPS = 1200, HEADER = 64, READ_WRITE = PROT_READ | PROT_WRITE };

/* `copy_of` is the secret in the first bytes, counting from 1. */
static struct area { unsigned char *at; size_t size; int protection, copy_of; } areas[AREAS];
static unsigned char secrets[3][SECRET_SIZE];
static volatile unsigned char sink;
static uint64_t seed, hash;

static unsigned roll(unsigned sides) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed >> 33) % sides;
}

static void protect(struct area *area, int protection) {
    CHECK(mprotect(area->at, area->size, area->protection = protection) == 0);
}

static void inspect(struct area *area) {
    if (!area->at)
        return;
    protect(area, area->protection | PROT_READ);
    for (size_t at = HEADER; at < area->size; at += area->size > 50 * PAGE ? 488 : 8)
        hash = hash * 31 + *(uint64_t *)(area->at + at);
    for (int index = 0; area->copy_of && index < SECRET_SIZE; index++)
        CHECK(((volatile unsigned char *)area->at)[index] == secrets[area->copy_of - 1][index]);
}

static void report(void) {
    for (int index = 0; index < AREAS; index++)
        inspect(&areas[index]);
    printf("%lx\n", hash);
}

static void change(struct area *area, size_t size) {
    size_t page = roll(area->size / PAGE);
    int action = roll(13);
    if (action >= 4 && action <= 7 && area->protection != READ_WRITE)
        return;
    switch (action) {
    case 0: CHECK(munmap(area->at, area->size) == 0), area->at = NULL; break;
    case 1:
        CHECK((area->at = mremap(area->at, area->size, size, MREMAP_MAYMOVE)) != MAP_FAILED);
        area->size = size;
        break;
    case 2: protect(area, (int[]){PROT_NONE, PROT_READ, READ_WRITE, READ_WRITE}[roll(4)]); break;
    case 3:
        CHECK(madvise(area->at + page * PAGE, PAGE, MADV_DONTNEED) == 0);
        area->copy_of *= page != 0;
        break;
    case 4: case 5: area->at[HEADER + roll(area->size - HEADER)] = action - page % 5; break;
    case 6: memset(area->at + HEADER, roll(3), area->size - HEADER); break;
    case 7: memcpy(area->at, secrets[(area->copy_of = 1 + roll(3)) - 1], SECRET_SIZE); break;
    case 8: case 9: sink = secrets[roll(3)][0] + 1; break;
    case 10: getppid(); break;
    case 11:
        /* With 8 in the seed, children often take over. */
        if (atoi(arguments[3]) & 8 && roll(3) == 0) {
            pid_t child = fork();
            if (child != 0)
                _exit(await(child));
        } else if (roll(60) == 0) {
            pid_t child = fork();
            if (child == 0)
                report(), _exit(0);
            CHECK(await(child) == 0);
        }
        break;
    default: inspect(area);
    }
}

static void *chatter(void *unused) {
    int ends[2];
    char word[8];
    CHECK(pipe(ends) == 0);
    while (write(ends[1], "12345678", 8) == 8 && read(ends[0], word, 8) == 8 && !memcmp(word, "12345678", 8))
        usleep(500);
    CHECK(unused);
    return unused;
}

static void ignore(int signal, siginfo_t *info, void *context) { (void)signal, (void)info, (void)context; }

SCENARIO(churn) {
    pthread_t thread;
    seed = atoi(arguments[3]);
    for (int index = 0; index < 3; index++)
        read_secret(arguments[index], secrets[index]);
    handle(SIGALRM, ignore, SA_RESTART);
    CHECK(!(seed & 1) || pthread_create(&thread, NULL, chatter, NULL) == 0);
    CHECK(!(seed & 2) || setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL) == 0);
    for (int step = 0; step < STEPS; step++) {
        struct area *area = &areas[roll(AREAS)];
        size_t pages = 1 + roll(roll(12) ? 6 : 1500);
        if (area->at)
            change(area, pages * PAGE);
        else
            *area = (struct area){(void *)map_pages(pages, READ_WRITE, MAP_PRIVATE), pages * PAGE, READ_WRITE, 0};
    }
    report();
}
