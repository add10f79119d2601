// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long a CPU limit holds watched threads back. The scheduler has no tracepoint for that, but a
// run queue counts the throttled cgroups at and above its own.
#define STALL_KINDS 1
#include "stalls.h"

#define DEEPEST_CGROUP 8
#define NO_QUOTA (~0ULL)

struct hrtimer { s64 _softexpires; } KERNEL_STRUCT;
struct cfs_bandwidth { s64 period; u64 quota, runtime; struct hrtimer period_timer; } KERNEL_STRUCT;
struct task_group { struct task_group *parent; struct cfs_bandwidth cfs_bandwidth; } KERNEL_STRUCT;
struct cfs_rq { int throttle_count; } KERNEL_STRUCT;
struct sched_entity { struct cfs_rq *cfs_rq; } KERNEL_STRUCT;
struct task_struct___limit {
    u32 __state;
    int on_cpu;
    struct sched_entity se;
    struct task_group *sched_task_group;
} KERNEL_STRUCT;

// When the cgroup that ran out gets its next quota, and how often after that.
struct refill { u64 at, period; };
THREAD_MAP(refills, struct refill);

INLINE bool is_throttled(struct task_struct *task)
{
    struct task_struct___limit *limited = (void *)task;
    // A kernel built without CPU limits throttles nothing.
    return FIELD_EXISTS(((struct cfs_rq *)0)->throttle_count) && limited->se.cfs_rq->throttle_count;
}

INLINE void hold(struct task_struct *task)
{
    struct watch *watch = watch_of(task);
    if (!watch)
        return;
    begin_stall(task, watch, 0);
    struct refill *refill = bpf_task_storage_get(&refills, task, NULL, CREATE);
    if (!refill)
        return;
    refill->period = 0;
    struct task_group *group = ((struct task_struct___limit *)task)->sched_task_group;
    for (int i = 0; i < DEEPEST_CGROUP && group; i++, group = group->parent) {
        if (group->cfs_bandwidth.quota != NO_QUOTA && !group->cfs_bandwidth.runtime) {
            refill->at = group->cfs_bandwidth.period_timer._softexpires;
            refill->period = group->cfs_bandwidth.period;
            return;
        }
    }
}

// What a thread waited after the last refill, it waited for a busy CPU and not for its limit.
INLINE u64 released_at(struct task_struct *task, struct stall *stall)
{
    u64 now = bpf_ktime_get_ns();
    struct refill *refill = bpf_task_storage_get(&refills, task, NULL, 0);
    if (!refill || !refill->period || now < refill->at)
        return now;
    return MAX(stall->since, now - (now - refill->at) % refill->period);
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
    bool preempted = args[0];
    struct task_struct *previous = (void *)args[1], *next = (void *)args[2];
    if (is_throttled(previous) && (preempted || !((struct task_struct___limit *)previous)->__state))
        hold(previous);
    struct stall *stall = stall_of(next);
    if (stall)
        end_stall(next, stall, released_at(next, stall));
    return 0;
}

SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    // One that was woken before it had left its CPU is not waiting for anything.
    if (is_throttled(task) && !READ_BITS((struct task_struct___limit *)task, on_cpu))
        hold(task);
    return 0;
}
