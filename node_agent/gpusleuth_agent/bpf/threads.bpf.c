// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The hooks that fire for every context switch, wake-up and timer on the node. Each has one program,
// which lets a bystander go after a lookup or two, and hands watched threads to the collectors' parts.
#include "../collectors/host/io_wait.h"
#include "../collectors/host/scheduler.h"
#include "../collectors/host/throttling.h"
#include "../collectors/python/python_gc.h"
#include "../collectors/python/python_gil.h"

enum part { SCHEDULER, IO_WAIT, THROTTLING, PYTHON_GIL, PYTHON_GC }; // As in threads.py.
#define IS_ON(part) (settings.parts & 1 << (part))

struct bpf_local_storage {};
struct task_struct___storage { struct bpf_local_storage *bpf_storage; } KERNEL_STRUCT;

INLINE struct waiting *notes_on(struct task_struct *task)
{
    if (!((struct task_struct___storage *)task)->bpf_storage) // As for most bystanders.
        return NULL;
    return bpf_task_storage_get(&thread_waits, task, NULL, 0);
}

INLINE struct waiting *new_notes_on(struct task_struct *task)
{
    struct waiting *waiting = bpf_task_storage_get(&thread_waits, task, NULL, CREATE);
    if (!waiting)
        count_lost();
    return waiting;
}

INLINE void leave(struct cpu *cpu, struct task_struct *task, bool preempted, u64 now)
{
    struct thread thread = {task, new_notes_on(task), now, cpu->pid, cpu->owner};
    if (!thread.waiting)
        return;
    u32 state = preempted ? 0 : ((struct task_struct___state *)task)->__state;
    if (IS_ON(SCHEDULER))
        scheduler_leave(&thread, cpu, state);
    if (IS_ON(IO_WAIT))
        io_wait_leave(&thread, state);
    if (IS_ON(THROTTLING))
        throttling_leave(&thread, state);
    if (IS_ON(PYTHON_GIL))
        gil_leave(&thread, state);
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
    struct task_struct *previous = (void *)args[1], *next = (void *)args[2];
    struct cpu *cpu = this_cpu();
    if (!cpu)
        return 0;
    u64 now = bpf_ktime_get_ns();
    // Nothing is known of it at first, and a CPU with no tick may run it from before it was watched.
    if (cpu->thread != previous->pid || now - cpu->switched_at > TICK_NS)
        note_running(cpu, previous);
    if (cpu->owner)
        leave(cpu, previous, args[0], now);
    if (IS_ON(SCHEDULER))
        count_busy(cpu, previous->pid, now);
    cpu->switched_at = cpu->counted_until = now;

    note_running(cpu, next);
    // Notes outlast a watch, so a stall ends even if its process is no longer watched.
    struct thread thread = {next, notes_on(next), now, cpu->pid, cpu->owner};
    if (thread.waiting) {
        if (IS_ON(IO_WAIT))
            io_wait_end(&thread); // In case its wake-up was missed.
        if (IS_ON(THROTTLING))
            throttling_end(&thread);
    }
    if (IS_ON(SCHEDULER))
        scheduler_arrive(&thread, cpu);
    return 0;
}

SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    struct waiting *waiting = notes_on(task);
    if (!waiting)
        return 0;
    struct thread thread = {task, waiting, bpf_ktime_get_ns(), pid_of(task)};
    if (IS_ON(IO_WAIT))
        io_wait_end(&thread);
    if (IS_ON(PYTHON_GIL))
        gil_wake(&thread);
    if (IS_ON(SCHEDULER))
        scheduler_wake(&thread);
    if (IS_ON(THROTTLING))
        throttling_wake(&thread);
    return 0;
}

// The scheduler's tick is one such timer, so it fires at least every 10 ms on a busy CPU.
SEC("tp_btf/hrtimer_expire_entry")
int on_timer(u64 *args)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct cpu *cpu = this_cpu();
    if (!cpu)
        return 0;
    u64 now = bpf_ktime_get_ns(), previous_timer = cpu->timer_at;
    cpu->timer_at = now;
    if (!task->pid)
        return 0;
    note_running(cpu, task);
    struct thread thread = {task, NULL, now, cpu->pid, cpu->owner};
    if (!thread.owner || !is_ranks(&thread))
        return 0;
    if (IS_ON(PYTHON_GC))
        gc_sample(&thread, previous_timer);
    if (IS_ON(SCHEDULER) && (thread.waiting = new_notes_on(task)))
        scheduler_sample(&thread, cpu);
    return 0;
}
