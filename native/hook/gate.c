/* The gate stands between a hooked function's callers and whatever cannot be jumped to directly.
 *
 * gate_ARCH.S saves every register that a caller may keep a value in, which is more than the ABI
 * says: GCC leaves values in scratch registers that it knows a local function spares.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <unwind.h>

#include "hook.h"

/* ORIGINAL calls on and notes the result; FALLBACK gives that result, or else calls on. */
enum kind { CALL, FAIL, RESOLVE, WATCH, ORIGINAL, FALLBACK, YIELD };
enum { RETURNS_INTEGER = 1, RETURNS_FLOAT = 4 }; /* and each next register has the next bit */
enum { GUARDED = 1, NOT_FROM_INTERPRETER = 2, NOT_FROM_GIL = 4, NOT_AFTER_VFORK = 8 };
enum { DEEPEST_NESTING = 8 };

#ifdef __x86_64__
enum { AGGREGATE_VECTORS = 2 };
#else
enum { AGGREGATE_VECTORS = 8 };
#endif

void gate_invoke(const struct registers *arguments, uint64_t target, const void *stack,
                 uint64_t stack_bytes, struct registers *results);

#define THREAD_LOCAL static __thread __attribute__((tls_model("initial-exec")))
THREAD_LOCAL struct level {
    const struct gate *gate;
    uint64_t word, vector;
    bool has_result;
    jmp_buf *catcher;
    struct _Unwind_Exception *thrown;
} entered[DEEPEST_NESTING];
THREAD_LOCAL unsigned depth, own_work;

static uintptr_t errno_offset, dlsym_return_address;

static uintptr_t thread_pointer(void) { return (uintptr_t)&depth; /* or a fixed distance from it */ }

static long process_id;

static void note_process_id(void) { process_id = system_call(SYS_getpid, 0, 0, 0, 0); }

__attribute__((constructor)) static void set_up(void)
{
    note_process_id();
    pthread_atfork(NULL, NULL, note_process_id);
    errno_offset = (uintptr_t)&errno - thread_pointer();
}

/* While this is positive, the thread's calls pass every gate: they are elfprobe's own. */
EXPORT void add_own_work(int amount) { own_work += amount; }

static void nothing(void) {}

static void (*note_dlsym(void))(void)
{
    dlsym_return_address = (uintptr_t)__builtin_return_address(0);
    return nothing;
}

/* Looking this up shows from where dlsym calls a resolver. */
EXPORT void dlsym_landmark(void) __attribute__((ifunc("note_dlsym")));

static void call(const struct gate *gate, struct registers *registers, const void *stack)
{
    struct registers results;
    gate_invoke(registers, gate->target, stack, gate->stack_bytes, &results);
    for (int index = 0; index < 2; index++)
        if (gate->returns & RETURNS_INTEGER << index)
            registers->words[index] = results.words[index];
    for (int index = 0; index < AGGREGATE_VECTORS; index++) {
        if (gate->returns & RETURNS_FLOAT << index) {
            registers->vectors[index][0] = results.vectors[index][0];
            registers->vectors[index][1] = results.vectors[index][1];
        }
    }
}

/* An exception, or a thread's cancellation, must not unwind the interpreter's frames. It is caught
 * below them, they are left by a Python exception, and it is thrown again above them. */
EXPORT struct {
    int (*raise_in_python)(unsigned long thread, void *type);
    void *type;
    void (*rethrow)(struct _Unwind_Exception *);
} unwinding;

__attribute__((used)) static _Unwind_Reason_Code catch_anything(int version, _Unwind_Action actions, uint64_t language,
                                                                struct _Unwind_Exception *exception)
{
    (void)version, (void)language;
    if (actions & _UA_SEARCH_PHASE)
        return _URC_HANDLER_FOUND;
    entered[depth - 1].thrown = exception;
    _longjmp(*entered[depth - 1].catcher, 1);
}

__attribute__((noinline)) static void call_catching(const struct gate *gate, struct registers *registers, const void *stack)
{
    __asm__(".cfi_personality 0x1b, catch_anything");
    jmp_buf catcher;
    entered[depth - 1].catcher = &catcher;
    if (!_setjmp(catcher))
        call(gate, registers, stack);
    else
        unwinding.raise_in_python(pthread_self(), unwinding.type);
    entered[depth - 1].catcher = NULL;
}

static bool is_from(const struct gate *gate, uint64_t caller)
{
    return caller >= gate->caller_start && caller < gate->caller_end;
}

static bool may_run_python(const struct gate *gate, uint64_t caller)
{
    for (unsigned index = 0; index < depth; index++)
        if (entered[index].gate == gate)
            return false;
    if (own_work || depth == DEEPEST_NESTING)
        return false;
    if (gate->policy & NOT_FROM_INTERPRETER && is_from(gate, caller))
        return false;
    /* A child of vfork runs in its parent's memory, where Python would wreck the parent's state. */
    if (gate->policy & NOT_AFTER_VFORK && system_call(SYS_getpid, 0, 0, 0, 0) != process_id)
        return false;
    /* Waiting for the GIL reads the clock with the GIL's own mutex held. */
    return !(gate->policy & NOT_FROM_GIL && is_from(gate, caller) && !gate->holds_gil());
}

static bool fails(struct gate *gate, struct registers *registers)
{
    uint64_t earlier = __atomic_fetch_add(&gate->calls, 1, __ATOMIC_RELAXED);
    if (earlier < gate->after || earlier - gate->after >= gate->times)
        return false;
    __atomic_fetch_add(&gate->failed, 1, __ATOMIC_RELAXED);
    if (gate->error != UINT64_MAX)
        *(int *)(thread_pointer() + errno_offset) = (int)gate->error;
    if (gate->returns & RETURNS_INTEGER)
        registers->words[0] = gate->value;
    if (gate->returns & RETURNS_FLOAT)
        registers->vectors[0][0] = gate->float_value;
    return true;
}

/* `value` is the gate of the replacement that asks. Doing this in Python costs a fifth of a call. */
static uint64_t call_original(const struct gate *gate, struct registers *registers, const void *stack)
{
    struct level *level = depth && (uintptr_t)entered[depth - 1].gate == gate->value ? &entered[depth - 1] : NULL;
    if (!level || (gate->kind == FALLBACK && !level->has_result))
        return gate->target;
    if (gate->kind == ORIGINAL && level->catcher) /* it is running, and has called itself */
        return gate->target;
    if (gate->kind == ORIGINAL && !level->thrown) {
        call_catching(gate, registers, stack);
        level->word = registers->words[0];
        level->vector = registers->vectors[0][0];
        level->has_result = true;
    }
    registers->words[0] = level->word;
    registers->vectors[0][0] = level->vector;
    return 0;
}

/* Returns where to jump with the saved registers, or 0 to return to the caller. */
uint64_t gate_decide(struct gate *gate, struct registers *registers, uint64_t caller, const void *stack)
{
    switch (gate->kind) {
    case FAIL:
        return !own_work && fails(gate, registers) ? 0 : gate->next;
    case RESOLVE:
        /* A symbol points here while it is hooked. The loader is given the hook and dlsym the
         * real function. Anyone else was bound while the symbol was half changed: a call. */
        if (!is_from(gate, caller) && caller != dlsym_return_address)
            return gate->next;
        registers->words[0] = is_from(gate, caller) ? gate->next : gate->target;
        return 0;
    case ORIGINAL:
    case FALLBACK:
        return call_original(gate, registers, stack);
    case YIELD:
        if (!own_work)
            yield_gil(gate);
        return gate->next;
    case WATCH:
        if (!own_work)
            watch_the_loader(gate);
        return gate->next;
    }
    if (!(gate->policy & GUARDED)) {
        call(gate, registers, stack);
        return 0;
    }
    if (!may_run_python(gate, caller))
        return gate->next;
    struct level *level = &entered[depth++];
    level->gate = gate, level->has_result = false, level->catcher = NULL, level->thrown = NULL;
    call(gate, registers, stack);
    depth--;
    if (level->thrown) {
        unwinding.rethrow(level->thrown);
        abort(); /* nothing catches it */
    }
    return 0;
}
