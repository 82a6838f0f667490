/* Preloaded, it sets one process's wall clock ahead by the seconds in the file that STANDIN_CLOCK names.
   As when NTP steps the clock, the monotonic clock and the boot clock do not move. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    const char *path = getenv("STANDIN_CLOCK");
    FILE *file = !failed && clock == CLOCK_REALTIME && path ? fopen(path, "r") : NULL;
    long ahead;
    if (file) {
        if (fscanf(file, "%ld", &ahead) == 1) now->tv_sec += ahead;
        fclose(file);
    }
    return failed;
}
