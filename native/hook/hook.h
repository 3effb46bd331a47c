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
