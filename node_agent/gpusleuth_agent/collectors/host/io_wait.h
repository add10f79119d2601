// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long watched threads sleep uninterruptibly: from leaving the CPU to being woken.
#pragma once
#include "stalls.h"
#include "threads.h"

enum { RANK_IO, HELPER_IO, OTHER_SLEEP, SLEEP_KINDS };
STALL_MAPS(sleep, SLEEP_KINDS);

struct task_struct___sleep { u32 in_iowait : 1; } KERNEL_STRUCT;

INLINE void io_wait_leave(struct thread *thread, u32 state)
{
    if ((state & (UNINTERRUPTIBLE | IDLING)) != UNINTERRUPTIBLE)
        return;
    u32 kind = is_ranks(thread) ? RANK_IO : HELPER_IO;
    if (!READ_BITS((struct task_struct___sleep *)thread->task, in_iowait))
        kind = OTHER_SLEEP;
    struct stall stall = {thread->now, thread->owner, kind};
    thread->waiting->is_blocked = begin_stall(&sleep_ongoing, &sleep_changes, thread->task, stall);
}

INLINE void io_wait_end(struct thread *thread)
{
    struct stall stall;
    if (!thread->waiting->is_blocked)
        return;
    thread->waiting->is_blocked = false;
    if (take_stall(&sleep_ongoing, thread->task, &stall))
        add_stall(&sleep_stalls, &sleep_changes, SLEEP_KINDS, &stall, thread->now);
}
