// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// What threads.bpf.c hands to each of its parts.
#pragma once
#include "waits.h"

enum { INTERRUPTIBLE = 0x1, UNINTERRUPTIBLE = 0x2, IDLING = 0x400 }; // Of a task's state.
struct task_struct___state { u32 __state; } KERNEL_STRUCT;

// A thread of a rank or of a helper, as it leaves a CPU, is woken or meets a timer.
struct thread {
    struct task_struct *task;
    struct waiting *waiting;
    u64 now;
    u32 pid, owner;
};

INLINE bool is_ranks(struct thread *thread)
{
    return thread->pid == thread->owner;
}
