// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long watched threads sleep uninterruptibly: from leaving the CPU to being woken.
enum { RANK_IO, HELPER_IO, OTHER, KINDS };
#define STALL_KINDS KINDS
#include "stalls.h"

#define UNINTERRUPTIBLE 0x2
#define IDLING 0x400 // TASK_NOLOAD: a kernel worker with nothing to do.

struct task_struct___sleep { u32 __state; u32 in_iowait : 1; } KERNEL_STRUCT;

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
    bool preempted = args[0];
    struct task_struct *task = (void *)args[1];
    struct task_struct___sleep *sleeper = (void *)task;
    if (preempted || (sleeper->__state & (UNINTERRUPTIBLE | IDLING)) != UNINTERRUPTIBLE)
        return 0;
    struct watch *watch = watch_of(task);
    if (!watch)
        return 0;
    u32 io = watch->owner == pid_of(task) ? RANK_IO : HELPER_IO;
    begin_stall(task, watch, READ_BITS(sleeper, in_iowait) ? io : OTHER);
    return 0;
}

SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    struct stall *stall = stall_of(task);
    if (stall)
        end_stall(task, stall, bpf_ktime_get_ns());
    return 0;
}
