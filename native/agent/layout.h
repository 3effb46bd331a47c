/* What entry_ARCH.S knows of agent.h and threads.h. record.c checks the offsets. */
#pragma once

#define MOST_IDS (1 << 17)
#define DEEPEST (1 << 14)
#define RING_SIZE (1 << 18)
#define RETURN_STUBS (1 << 16)
#define SLOTS 4096
#define MODE_SHIFT 17
#define HASH_FACTOR 0x9e3779b97f4a7c15

#define OFFSETS(X) \
    X(config, pointer_source, 8) \
    X(settings, is_enabled, 0) X(settings, has_timeline, 8) X(settings, has_stacks, 16) \
    X(settings, shortest_ticks, 24) \
    X(slot, pointer, 0) X(slot, block, 8) X(slot, id_at, 16) X(slot, id, 24) X(slot, ignoring, 28) \
    X(block, thread, 0) X(block, busy, 8) X(block, depth, 16) X(block, announced, 24) \
    X(block, awaited, 56) X(block, head, 128) X(block, tail, 192) \
    X(block, counters, 0x1000) X(block, frames, 0x401000) X(block, ring, 0x681000) \
    X(counter, calls, 0) X(counter, total, 8) X(counter, self, 16) X(counter, open, 24) \
    X(frame, stack_pointer, 0) X(frame, start, 8) X(frame, in_children, 16) X(frame, id, 24) \
    X(frame, node, 28) \
    X(event, time, 0) X(event, id, 8) X(event, thread, 12)
