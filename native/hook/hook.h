#pragma once
#include "../common/system.h"

/* One aligned store if it fits a word. `protection` is what its pages have, and get back. */
struct write {
    uint8_t *address;
    const uint8_t *old, *new;
    uint64_t size, protection;
};

/* A thread that is stopped at `from`, inside a patch, goes on at `to`. */
struct move {
    uint64_t from, to;
};

/* Returns 0, or the id of a thread that would not stop, or -1. Always follow with resume_threads. */
long park_threads(const struct move *moves, uint64_t count);
void resume_threads(const struct move *moves, uint64_t count);

/* The registers that return values come first in both arrays. */
struct registers {
    uint64_t words[20];
    uint64_t vectors[32][2];
};

struct gate {
    uint64_t kind, next; /* `next` is what a call that is let through goes on to */
    uint64_t target, stack_bytes, returns, policy;
    uint64_t caller_start, caller_end; /* the interpreter's code, or for RESOLVE the loader's */
    int (*holds_gil)(void);
    uint64_t value, float_value, error, after, times;
    uint64_t calls, failed;
};

/* loader.c */
void watch_the_loader(struct gate *gate);
void yield_gil(const struct gate *gate);
