/* schedule CALENDAR CALENDAR OUTPUT...: writes `y` for each hour of the week that both have free, else `n`.
 * A calendar has a byte an hour: zero if it is free, else the number of an appointment. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { HOURS = 7 * 24 };

/* It does not branch on a calendar, which would stop the process. */
__attribute__((noipa)) void common_hours(char *answer, const unsigned char *one, const unsigned char *other) {
    for (int hour = 0; hour < HOURS; hour++)
        answer[hour] = 'n' + (('y' - 'n') & ((one[hour] | other[hour]) - 1) >> 8);
}

int main(int count, char **names) {
    static unsigned char calendars[2][HOURS];
    static char answer[HOURS];
    int failures = 0;
    for (int index = 0; index < 2; index++)
        if (count < 3 || read(open(names[1 + index], O_RDONLY), calendars[index], HOURS) != HOURS)
            return perror("cannot read a calendar"), 2;
    common_hours(answer, calendars[0], calendars[1]);
    for (int index = 3; index < count; index++)
        if (write(open(names[index], O_WRONLY | O_CREAT, 0600), answer, HOURS) != HOURS)
            perror(names[index]), failures = 1;
    return failures;
}
