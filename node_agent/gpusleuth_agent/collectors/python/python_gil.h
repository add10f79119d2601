// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// A thread that waits for the GIL sleeps on a futex inside _PyRuntime. Python's other locks are on
// the heap or on a stack.
#pragma once
#include "registers.h"
#include "threads.h"
#include "timeline.h"

struct gil {
    struct timeline main_waits;
    u64 runtime_address, runtime_size;
    u64 main_ns, others_ns;
};
MAP_WITH_FLAGS(gils, HASH, u32, struct gil, 1024, NO_PREALLOC);

// The address that a task's futex call was given, or 0 if it is not in that call.
INLINE u64 futex_of(struct task_struct *task)
{
#if defined(MACHINE_x86_64)
    const u64 futex = 202, unfinished = -38; // The result is -ENOSYS until a call ends.
    struct registers saved;
    bpf_probe_read_kernel(&saved, sizeof(saved), bpf_task_pt_regs(task));
    return saved.orig_ax == futex && saved.ax == unfinished ? saved.di : 0;
#else
    const s32 futex = 98;
    struct { struct registers user; u64 state, first_argument; s32 call; } saved;
    bpf_probe_read_kernel(&saved, sizeof(saved), bpf_task_pt_regs(task));
    return saved.call == futex ? saved.first_argument : 0;
#endif
}

INLINE void gil_leave(struct thread *thread, u32 state)
{
    thread->waiting->gil_since = 0;
    if (!(state & INTERRUPTIBLE) || !is_ranks(thread))
        return;
    u64 futex = futex_of(thread->task);
    struct gil *gil = futex ? bpf_map_lookup_elem(&gils, &thread->pid) : NULL;
    if (gil && futex - gil->runtime_address < gil->runtime_size)
        thread->waiting->gil_since = thread->now;
}

// The wait ends here and not when the thread runs: a wait for a CPU is not the GIL's doing.
INLINE void gil_wake(struct thread *thread)
{
    u64 start = thread->waiting->gil_since, now = thread->now;
    if (!start)
        return;
    thread->waiting->gil_since = 0;
    struct gil *gil = bpf_map_lookup_elem(&gils, &thread->pid);
    if (!gil || now <= start)
        return;
    if (thread->task->pid != thread->task->tgid) {
        ADD(gil->others_ns, now - start);
        return;
    }
    ADD(gil->main_ns, now - start);
    add_span(&gil->main_waits, start, now);
}
