// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long a CPU limit holds watched threads back. The scheduler has no tracepoint for that, but a
// run queue counts the throttled cgroups at and above its own.
#pragma once
#include "stalls.h"
#include "threads.h"

#define DEEPEST_CGROUP 8
#define NO_QUOTA (~0ULL)

struct hrtimer { s64 _softexpires; } KERNEL_STRUCT;
struct cfs_bandwidth { s64 period; u64 quota, runtime; struct hrtimer period_timer; } KERNEL_STRUCT;
struct task_group { struct task_group *parent; struct cfs_bandwidth cfs_bandwidth; } KERNEL_STRUCT;
struct cfs_rq { int throttle_count; } KERNEL_STRUCT;
struct sched_entity { struct cfs_rq *cfs_rq; } KERNEL_STRUCT;
struct task_struct___limit {
    int on_cpu;
    struct sched_entity se;
    struct task_group *sched_task_group;
} KERNEL_STRUCT;

STALL_MAPS(limit, 1);

INLINE bool is_throttled(struct task_struct *task)
{
    struct task_struct___limit *limited = (void *)task;
    // A kernel built without CPU limits throttles nothing.
    return FIELD_EXISTS(((struct cfs_rq *)0)->throttle_count) && limited->se.cfs_rq->throttle_count;
}

INLINE void hold(struct thread *thread, u32 owner)
{
    struct waiting *waiting = thread->waiting;
    struct stall stall = {thread->now, owner};
    waiting->is_held |= begin_stall(&limit_ongoing, &limit_changes, thread->task, stall);
    waiting->refill_period = 0;
    struct task_group *group = ((struct task_struct___limit *)thread->task)->sched_task_group;
    for (int i = 0; i < DEEPEST_CGROUP && group; i++, group = group->parent) {
        if (group->cfs_bandwidth.quota != NO_QUOTA && !group->cfs_bandwidth.runtime) {
            waiting->refill_at = group->cfs_bandwidth.period_timer._softexpires;
            waiting->refill_period = group->cfs_bandwidth.period;
            return;
        }
    }
}

INLINE void throttling_leave(struct thread *thread, u32 state)
{
    if (!state && is_throttled(thread->task))
        hold(thread, thread->owner);
}

INLINE void throttling_wake(struct thread *thread)
{
    struct task_struct *task = thread->task;
    // One that was woken before it had left its CPU is not waiting for anything.
    if (!is_throttled(task) || READ_BITS((struct task_struct___limit *)task, on_cpu))
        return;
    struct watch *watch = bpf_map_lookup_elem(&watched, &thread->pid);
    if (watch)
        hold(thread, watch->owner);
}

// What a thread waited after the last refill, it waited for a busy CPU and not for its limit.
INLINE void throttling_end(struct thread *thread)
{
    struct waiting *waiting = thread->waiting;
    struct stall stall;
    if (!waiting->is_held)
        return;
    waiting->is_held = false;
    if (!take_stall(&limit_ongoing, thread->task, &stall))
        return;
    u64 end = thread->now, period = waiting->refill_period;
    if (period && end >= waiting->refill_at)
        end = MAX(stall.since, end - (end - waiting->refill_at) % period);
    add_stall(&limit_stalls, &limit_changes, 1, &stall, end);
}
