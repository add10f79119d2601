// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// A thread that waits for the GIL sleeps on a futex inside _PyRuntime. Python's other locks are on
// the heap or on a stack.
#include "timeline.h"
#include "uprobe.h"

#define INTERRUPTIBLE 1
#define LONGEST_SPAN_TICKS 128

HELPER(175, void *, bpf_task_pt_regs, struct task_struct *task);
struct task_struct___state { u32 __state; } KERNEL_STRUCT;

struct rank {
    struct timeline main_waits;
    u64 runtime_address, runtime_size;
    u64 main_ns, others_ns;
};
MAP_WITH_FLAGS(ranks, HASH, u32, struct rank, 1024, NO_PREALLOC);
THREAD_MAP(asleep_since, u64);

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

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
    bool preempted = args[0];
    struct task_struct *task = (void *)args[1];
    if (preempted || !(((struct task_struct___state *)task)->__state & INTERRUPTIBLE))
        return 0;
    u32 pid = pid_of(task);
    struct rank *rank = bpf_map_lookup_elem(&ranks, &pid);
    if (!rank || futex_of(task) - rank->runtime_address >= rank->runtime_size)
        return 0;
    u64 *since = bpf_task_storage_get(&asleep_since, task, NULL, CREATE);
    if (since)
        *since = bpf_ktime_get_ns();
    else
        count_lost();
    return 0;
}

// The wait ends here and not when the thread runs: a wait for a CPU is not the GIL's doing.
SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    u64 *since = bpf_task_storage_get(&asleep_since, task, NULL, 0);
    if (!since || !*since)
        return 0;
    u64 start = *since, now = bpf_ktime_get_ns();
    *since = 0;
    u32 pid = pid_of(task);
    struct rank *rank = bpf_map_lookup_elem(&ranks, &pid);
    if (!rank || now <= start)
        return 0;
    if (task->pid != task->tgid) {
        ADD(rank->others_ns, now - start);
        return 0;
    }
    ADD(rank->main_ns, now - start);
    timeline_add_span(&rank->main_waits, start, now, LONGEST_SPAN_TICKS);
    return 0;
}
