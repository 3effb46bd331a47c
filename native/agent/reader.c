/* What the tracer calls, on its own mapping of the shared memory. The traced program could have
 * scribbled there, so no index is trusted. */
#include "agent.h"

static uint64_t blocks_in(const struct shared *shared)
{
    uint64_t used = LOAD(shared->blocks_used);
    return used < MOST_THREADS ? used : MOST_THREADS;
}

EXPORT uint64_t shared_size(void) { return sizeof(struct shared); }
EXPORT uint64_t read_clock(void) { return ticks(); }

/* Ends the open calls of a thread that is gone, and frees its block. An id of 0 means any. */
EXPORT void retire(struct shared *shared, int32_t process, int32_t thread, uint64_t now)
{
    for (uint64_t index = 0; index < blocks_in(shared); index++) {
        struct block *block = &shared->blocks[index];
        if (block->thread && (!thread || block->thread == thread) && (!process || block->process == process)) {
            block->announced %= DEEPEST + 1;
            while (block->depth)
                close_frame(shared, block, now);
            block->busy = block->announced = block->awaited.stack_pointer = block->process = 0;
            STORE(block->thread, 0);
        }
    }
}

/* For a tracer that gets no word of exits. */
EXPORT void retire_the_dead(struct shared *shared)
{
    for (uint64_t index = 0; index < blocks_in(shared); index++) {
        int32_t thread = LOAD(shared->blocks[index].thread), process = shared->blocks[index].process;
        if (thread && process && system_call(SYS_tgkill, process, thread, 0, 0) == -3 /* ESRCH */)
            retire(shared, process, thread, ticks());
    }
}

/* Moves waiting events to `out`. Returns how many. */
EXPORT uint64_t drain(struct shared *shared, volatile struct event *out, uint64_t capacity)
{
    uint64_t count = 0;
    for (uint64_t index = 0; index < blocks_in(shared); index++) {
        struct block *block = &shared->blocks[index];
        uint64_t tail = block->tail, head = LOAD(block->head);
        for (tail = head - tail > RING_SIZE ? head : tail; tail != head && count < capacity; tail++, count++) {
            struct event event = block->ring[tail % RING_SIZE];
            out[count].time = event.time, out[count].id = event.id, out[count].thread = event.thread;
        }
        STORE(block->tail, tail);
    }
    return count;
}

/* Adds each id's calls, total and self ticks to `sums`, and the untimed and dropped calls to `lost`. */
EXPORT void add_up(const struct shared *shared, uint64_t first, uint64_t count, uint64_t (*sums)[3], uint64_t *lost)
{
    for (uint64_t at = 0; at < count; at++) {
        sums[at][0] = shared->blockless_calls[first + at];
        lost[0] += sums[at][0];
    }
    for (uint64_t index = 0; index < blocks_in(shared); index++) {
        const struct block *block = &shared->blocks[index];
        for (uint64_t at = 0; at < count; at++) {
            sums[at][0] += block->counters[first + at].calls;
            sums[at][1] += block->counters[first + at].total;
            sums[at][2] += block->counters[first + at].self;
        }
        lost[0] += first ? 0 : block->untimed;
        lost[1] += first ? 0 : block->dropped;
    }
}

/* MOST_NODES of them, or NULL past the last block. */
EXPORT const struct node *nodes_of(const struct shared *shared, uint64_t index)
{
    return index < blocks_in(shared) ? shared->blocks[index].nodes : NULL;
}

/* NULL past the last kernel. The blocks that follow the names begin with zeros or small numbers. */
EXPORT const char *kernel_name(const struct shared *shared, uint64_t kernel)
{
    bool exists = kernel < MOST_KERNELS && kernel < FIRST_NAMED_KERNEL + shared->kernel_count;
    return exists ? shared->names + shared->name_offsets[kernel] % NAMES_SIZE : NULL;
}
