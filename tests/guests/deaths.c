/* Ways to end, other than by returning from main. */
#include "guest.h"

SCENARIO(status) { exit(42); }

SCENARIO(aborts) { abort(); }

SCENARIO(terminated) { raise(SIGTERM); }

SCENARIO(killed) { raise(SIGKILL); }

SCENARIO(bad_system_call) { raise(SIGSYS); }

SCENARIO(illegal_instruction) { __builtin_trap(); }

SCENARIO(fault) { *(volatile char *)map_pages(1, PROT_NONE, MAP_PRIVATE) = 1; }

SCENARIO(fault_while_ignored) {
    signal(SIGSEGV, SIG_IGN);
    scenario_fault();
}

SCENARIO(broken_pipe) {
    int ends[2];
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0);
    CHECK(write(ends[1], "x", 1) == 1);
}
