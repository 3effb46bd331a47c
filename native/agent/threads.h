/* Finds the calling thread's block, by hashing its thread pointer. */
#pragma once
#include "agent.h"

enum { LONGEST_PROBE = 64 };
enum { WIPE_ON_FORK = 18, GET_TID_ADDRESS = 40, GET_FS_BASE = 0x1003 };

struct slot {
    uint64_t pointer;
    struct block *block;
    /* Where libc keeps the thread's id. A new thread can get a dead one's pointer, not its id. */
    const volatile int32_t *id_at;
    int32_t id, ignoring;
};

INTERNAL struct slot slots[SLOTS] __attribute__((aligned(65536)));

static inline uint64_t thread_pointer(void)
{
    uint64_t pointer = 0;
#ifdef __x86_64__
    /* A static program runs for a while before it has a thread control block. */
    if (__builtin_expect(config.pointer_source == FROM_TCB, 1))
        __asm__ volatile("mov %%fs:0, %0" : "=r"(pointer));
    else if (config.pointer_source == FROM_REGISTER)
        __asm__ volatile("rdfsbase %0" : "=r"(pointer));
    else
        system_call(SYS_arch_prctl, GET_FS_BASE, (long)&pointer, 0, 0);
#else
    __asm__ volatile("mrs %0, tpidr_el0" : "=r"(pointer));
#endif
    return pointer | 1;
}

static struct slot *slot_for(uint64_t pointer)
{
    for (int takes_another = 0; takes_another < 2; takes_another++) {
        for (uint64_t step = 0; step < LONGEST_PROBE; step++) {
            struct slot *slot = &slots[(hash(pointer) + step) % SLOTS];
            uint64_t holder = LOAD(slot->pointer);
            if (holder == pointer)
                return slot;
            struct block *block = LOAD(slot->block);
            bool is_free = takes_another ? block && block->thread != slot->id && !slot->ignoring : !holder;
            if (is_free && __sync_bool_compare_and_swap(&slot->pointer, holder, pointer)) {
                STORE(slot->block, NULL);
                return slot;
            }
        }
    }
    return NULL;
}

static void bind_slot(struct slot *slot, struct block *block, int32_t id)
{
    const volatile int32_t *id_at = NULL;
    bool is_kept = !system_call(SYS_prctl, GET_TID_ADDRESS, (long)&id_at, 0, 0) && id_at && *id_at == id;
    slot->id = id;
    slot->id_at = is_kept ? id_at : &slot->id;
    STORE(slot->block, block);
}

/* The lowest free block, so that memory follows the threads that are alive. */
__attribute__((noinline, cold)) static struct block *claim_block(struct shared *shared)
{
    struct slot *slot = slot_for(thread_pointer());
    if (!slot)
        return NULL;
    system_call(SYS_madvise, (long)slots, sizeof slots, WIPE_ON_FORK, 0);
    int32_t id = (int32_t)system_call(SYS_gettid, 0, 0, 0, 0);
    for (uint64_t index = 0; index < MOST_THREADS; index++) {
        struct block *block = &shared->blocks[index];
        if (LOAD(block->thread) || !__sync_bool_compare_and_swap(&block->thread, 0, id))
            continue;
        for (uint64_t used; (used = LOAD(shared->blocks_used)) <= index;)
            __sync_bool_compare_and_swap(&shared->blocks_used, used, index + 1);
        block->process = (int32_t)system_call(SYS_getpid, 0, 0, 0, 0);
        if (shared->settings.has_timeline && block->head - LOAD(block->tail) < RING_SIZE)
            put_event(block, block->process, EVENT_THREAD);
        bind_slot(slot, block, id);
        return block;
    }
    return NULL;
}

static inline struct slot *known_slot(void)
{
    uint64_t pointer = thread_pointer();
    for (uint64_t step = 0; step < LONGEST_PROBE; step++) {
        struct slot *slot = &slots[(hash(pointer) + step) % SLOTS];
        if (slot->pointer == pointer)
            return slot;
        if (!slot->pointer)
            break;
    }
    return NULL;
}

static inline struct block *block_in(const struct slot *slot)
{
    /* The tracer frees a dead thread's block: check that before reading where its id was. */
    bool is_ours = slot && slot->block && slot->block->thread == slot->id && *slot->id_at == slot->id;
    return is_ours ? slot->block : NULL;
}
