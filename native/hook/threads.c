/* Parks the other threads in a signal handler, so that none is inside a patch as it is written.
 *
 * Only x86-64 needs this: elsewhere a patch is one instruction, and one store.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <ucontext.h>

#include "hook.h"

#ifndef __x86_64__
long park_threads(const struct move *moves, uint64_t count) { return (void)moves, (void)count, -1; }
void resume_threads(const struct move *moves, uint64_t count) { (void)moves, (void)count; }
#else

enum { MOST_THREADS = 16384, PATIENCE_SECONDS = 2, PASS_NANOSECONDS = 1000000 };

struct thread {
    long id;
    uint64_t state; /* the round's number once it is signalled, then its context's address */
};

static struct thread threads[MOST_THREADS];
static uint32_t thread_count, earlier_count, round_number, arrivals;
static int park_signal;

static void park(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info;
    uint32_t round = LOAD(round_number);
    long id = system_call(SYS_gettid, 0, 0, 0, 0);
    for (uint32_t index = 0; index < LOAD(thread_count); index++) {
        uint64_t expected = round; /* a signal that comes after its round has ended finds none */
        if (threads[index].id == id &&
            __atomic_compare_exchange_n(&threads[index].state, &expected, (uint64_t)context, false,
                                        __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
            __atomic_add_fetch(&arrivals, 1, __ATOMIC_SEQ_CST);
            system_call(SYS_futex, (long)&arrivals, FUTEX_WAKE_PRIVATE, 1, 0);
            while (LOAD(round_number) == round)
                system_call(SYS_futex, (long)&round_number, FUTEX_WAIT_PRIVATE, round, 0);
            return;
        }
    }
}

/* Takes a real-time signal that the program does not use. It is kept, for late deliveries. */
static bool claim_signal(void)
{
    struct sigaction action;
    if (park_signal && !sigaction(park_signal, NULL, &action) && action.sa_sigaction == park)
        return true;
    for (park_signal = SIGRTMAX - 4; park_signal > SIGRTMIN; park_signal--) {
        if (!sigaction(park_signal, NULL, &action) && action.sa_handler == SIG_DFL) {
            action.sa_sigaction = park;
            action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
            sigfillset(&action.sa_mask);
            return !sigaction(park_signal, &action, NULL);
        }
    }
    return false;
}

static uint64_t number_at(const char *text, unsigned base)
{
    uint64_t value = 0;
    for (; (*text >= '0' && *text <= '9') || (base == 16 && *text >= 'a' && *text <= 'f'); text++)
        value = value * base + (*text <= '9' ? *text - '0' : *text - 'a' + 10);
    return value;
}

/* What follows the last `marker` in the text, or "". */
static const char *after(const char *text, const char *marker)
{
    const char *found = "";
    for (; *text; text++) {
        int at = 0;
        while (marker[at] && text[at] == marker[at])
            at++;
        if (!marker[at])
            found = text + at;
    }
    return found;
}

static void read_text(long folder, const char *name, char *text, long capacity)
{
    long file = system_call(SYS_openat, folder, (long)name, O_RDONLY | O_CLOEXEC, 0);
    long size = system_call(SYS_read, file, (long)text, capacity - 1, 0);
    system_call(SYS_close, file, 0, 0, 0);
    text[size > 0 ? size : 0] = 0;
}

enum condition { HARMLESS, TAKES_SIGNAL, DEAF };

/* A thread that blocks the signal is harmless while it sleeps in the kernel, outside the patch. */
static enum condition examine(long tasks, const char *name, const struct move *moves, uint64_t count)
{
    static char status[16384], call[256];
    long folder = system_call(SYS_openat, tasks, (long)name, O_RDONLY | O_CLOEXEC, 0);
    read_text(folder, "status", status, sizeof status);
    read_text(folder, "syscall", call, sizeof call);
    system_call(SYS_close, folder, 0, 0, 0);

    char state = *after(status, "\nState:\t");
    if (!state || state == 'Z' || state == 'X')
        return HARMLESS;
    bool is_asleep = call[0] >= '0' && call[0] <= '9';
    bool would_swallow_it = is_asleep && number_at(call, 10) == SYS_rt_sigtimedwait;
    if (!would_swallow_it && !(number_at(after(status, "\nSigBlk:\t"), 16) >> (park_signal - 1) & 1))
        return TAKES_SIGNAL;
    uint64_t pc = number_at(after(call, " 0x"), 16);
    for (uint64_t index = 0; index < count; index++)
        if (moves[index].from == pc || moves[index].from == pc - 2) /* where a restart resumes */
            return DEAF;
    return is_asleep ? HARMLESS : DEAF;
}

static struct thread *listed(long id, uint32_t count)
{
    for (uint32_t index = 0; index < count; index++)
        if (threads[index].id == id)
            return &threads[index];
    return NULL;
}

static bool is_parked(const struct thread *thread) { return LOAD(thread->state) > UINT32_MAX; }

static void ask_to_park(long id)
{
    threads[thread_count] = (struct thread){id, round_number};
    STORE(thread_count, thread_count + 1);
    system_call(SYS_tgkill, system_call(SYS_getpid, 0, 0, 0, 0), id, park_signal, 0);
}

/* One look at every thread. Returns one that is not yet out of the way, or 0. */
static long sweep(const struct move *moves, uint64_t count, bool is_first)
{
    struct { uint64_t inode, offset; uint16_t size; uint8_t type; char name[]; } *entry;
    static char listing[8192] __attribute__((aligned(8)));
    long tasks = system_call(SYS_openat, AT_FDCWD, (long)"/proc/self/task", O_RDONLY | O_CLOEXEC, 0);
    long self = system_call(SYS_gettid, 0, 0, 0, 0), straggler = tasks < 0 ? -1 : 0;
    for (long size; (size = system_call(SYS_getdents64, tasks, (long)listing, sizeof listing, 0)) > 0;) {
        for (long at = 0; at < size; at += entry->size) {
            entry = (void *)(listing + at);
            long id = (long)number_at(entry->name, 10);
            struct thread *known = listed(id, thread_count);
            if (!id || id == self || (known && is_parked(known)))
                continue;
            enum condition condition = examine(tasks, entry->name, moves, count);
            if (condition == HARMLESS)
                continue;
            straggler = id;
            /* One that parked last time may block the signal only because it is still leaving. */
            bool is_willing = condition == TAKES_SIGNAL || (is_first && listed(id, earlier_count));
            if (!known && is_willing && thread_count < MOST_THREADS)
                ask_to_park(id);
        }
    }
    system_call(SYS_close, tasks, 0, 0, 0);
    return straggler;
}

static long seconds_now(void)
{
    long now[2] = {0};
    system_call(SYS_clock_gettime, 1, (long)now, 0, 0);
    return now[0];
}

long park_threads(const struct move *moves, uint64_t count)
{
    if (!claim_signal())
        return -1;
    STORE(round_number, round_number + 1);
    STORE(arrivals, 0);
    long deadline = seconds_now() + PATIENCE_SECONDS, straggler;
    for (bool is_first = true; (straggler = sweep(moves, count, is_first)) && seconds_now() <= deadline;
         is_first = false) {
        long timeout[2] = {0, PASS_NANOSECONDS};
        uint32_t arrived;
        do
            arrived = LOAD(arrivals);
        while (arrived < thread_count &&
               system_call(SYS_futex, (long)&arrivals, FUTEX_WAIT_PRIVATE, arrived, (long)timeout) != -ETIMEDOUT);
        if (!is_first && arrived == thread_count)
            sleep_for(PASS_NANOSECONDS / 10);
    }
    return straggler;
}

void resume_threads(const struct move *moves, uint64_t count)
{
    for (uint32_t index = 0; index < thread_count; index++) {
        uint64_t state = __atomic_exchange_n(&threads[index].state, 0, __ATOMIC_SEQ_CST);
        greg_t *pc = state > UINT32_MAX ? &((ucontext_t *)state)->uc_mcontext.gregs[REG_RIP] : NULL;
        for (uint64_t move = 0; pc && move < count; move++)
            if (moves[move].from == (uint64_t)*pc)
                *pc = moves[move].to;
    }
    earlier_count = thread_count;
    STORE(thread_count, 0);
    STORE(round_number, round_number + 1);
    system_call(SYS_futex, (long)&round_number, FUTEX_WAKE_PRIVATE, INT32_MAX, 0);
}
#endif
