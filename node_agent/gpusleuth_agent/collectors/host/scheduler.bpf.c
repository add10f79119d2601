// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long watched threads wait for a CPU, who held it meanwhile, and how busy each CPU is. A thread
// that spins for a GPU or a network does no work, so it loses nothing by waiting for a CPU.
#include "spin.h"
#include "timeline.h"
#include "waits.h"

#define KERNEL_THREAD 0x00200000 // PF_KTHREAD
#define INTERRUPTIBLE 1 // TASK_INTERRUPTIBLE
#define TURNS 16
#define LONGEST_SPAN_TICKS 128

struct task_struct___state { u32 __state; } KERNEL_STRUCT;
struct thread_info___cpu { u32 cpu; } KERNEL_STRUCT;
struct task_struct___cpu { struct thread_info___cpu thread_info; } KERNEL_STRUCT;
struct task_struct___before_5_16 { u32 cpu; } KERNEL_STRUCT;

enum holder { IDLE, KERNEL, PROCESS, OWN_JOB, OWN_HELPER };

// One process's unbroken stretch on a CPU. It lasts until the next turn starts.
struct turn {
    u64 start;
    u32 holder;
    u32 pid;
    struct watch watch;
    char name[16];
};

struct cpu {
    struct timeline busy;
    u64 switched_at;
    u64 is_busy;
    u64 rank_ran_at;
    u64 counted_until; // The running rank's CPU time.
    u64 latest;
    struct turn turns[TURNS];
};
MAP(cpus, ARRAY, u32, struct cpu, 1);

// A rank's threads often wait together; `until` keeps such a moment from counting twice.
struct rank {
    struct timeline delay, neighbour_delay;
    u64 delay_until, neighbour_until, taken_until;
    u64 cpu_ns;
    u64 spin_ns; // The part of that in the driver or a network library.
    u64 device_wait_ns; // In the driver, on a CPU or ready for one.
};
MAP_WITH_FLAGS(ranks, HASH, u32, struct rank, 1024, NO_PREALLOC);

struct taker { u32 rank, holder, pid; char name[16]; };
MAP(taken, HASH, struct taker, u64, 4096);

// Helpers' waits are not the rank's: a loader worker that queues for a CPU may delay nothing.
INLINE struct rank *rank_of(u32 pid, struct watch *watch)
{
    return watch && watch->owner == pid ? bpf_map_lookup_elem(&ranks, &pid) : NULL;
}

INLINE struct waiting *waits_of(struct task_struct *task)
{
    struct waiting *waiting = bpf_task_storage_get(&thread_waits, task, NULL, CREATE);
    if (!waiting)
        count_lost();
    return waiting;
}

INLINE void start_waiting(struct waiting *waiting, u32 cpu, u64 now)
{
    if (waiting->asleep_since && now > waiting->asleep_since)
        waiting->slept_ns += now - waiting->asleep_since;
    waiting->asleep_since = 0;
    waiting->since = now;
    waiting->cpu = cpu;
}

// For the running thread. One look may fall in a short call, so it takes two to say that it spins.
INLINE void look(struct waiting *waiting, struct code_map *map)
{
    u32 code = running_code(map);
    waiting->spins_in = code == waiting->seen_in ? code : JOB;
    waiting->seen_in = code;
}

INLINE u64 count_cpu_time(struct cpu *cpu, struct rank *rank, u64 now)
{
    u64 ran = now - (cpu->counted_until ?: now);
    cpu->counted_until = cpu->rank_ran_at = now;
    ADD(rank->cpu_ns, ran);
    return ran;
}

INLINE void add_device_wait(struct rank *rank, struct waiting *waiting, u64 amount)
{
    ADD(rank->device_wait_ns, amount);
    waiting->spun_ns += amount;
}

// Global, so that the verifier walks its loop once rather than once per turn.
__attribute__((noinline)) int add_span(struct timeline *timeline, u64 start, u64 end)
{
    if (timeline)
        timeline_add_span(timeline, start, end, LONGEST_SPAN_TICKS);
    return 0;
}

__attribute__((noinline)) int blame(struct rank *rank, struct watch *victim, struct turn *turn,
                                    u64 start, u64 end)
{
    if (!rank || !victim || !turn || turn->holder == IDLE)
        return 0;
    struct taker taker = {victim->owner, turn->watch.job == victim->job ? OWN_JOB : turn->holder};
    if (turn->watch.owner == victim->owner && turn->pid != victim->owner)
        taker.holder = OWN_HELPER;
    u64 *until = &rank->taken_until;
    if (taker.holder == PROCESS) {
        until = &rank->neighbour_until;
        taker.pid = turn->pid;
        __builtin_memcpy(taker.name, turn->name, sizeof(taker.name));
    }
    start = MAX(start, *until);
    if (start >= end)
        return 0;
    *until = end;
    if (taker.holder == PROCESS)
        add_span(&rank->neighbour_delay, start, end);
    u64 zero = 0, *total = value_or(&taken, &taker, &zero);
    if (total)
        ADD(*total, end - start);
    return 0;
}

INLINE void finish_waiting(struct task_struct *task, struct rank *rank, struct watch *watch, u64 now)
{
    struct waiting *waiting = bpf_task_storage_get(&thread_waits, task, NULL, 0);
    if (!waiting || !waiting->since)
        return;
    u64 since = waiting->since;
    waiting->since = 0;
    if (waiting->spins_in == DRIVER)
        add_device_wait(rank, waiting, now - since);
    if (waiting->spins_in != JOB)
        return;
    add_span(&rank->delay, MAX(since, rank->delay_until), now);
    rank->delay_until = now;

    struct cpu *cpu = bpf_map_lookup_elem(&cpus, &waiting->cpu);
    if (!cpu)
        return;
    u64 latest = cpu->latest;
    for (u64 i = 1; i <= TURNS; i++) { // Oldest first.
        struct turn *turn = &cpu->turns[(latest + i) % TURNS];
        u64 end = i == TURNS ? now : cpu->turns[(latest + i + 1) % TURNS].start;
        if (end > since)
            blame(rank, watch, turn, MAX(since, turn->start), end);
    }
}

INLINE void start_turn(struct cpu *cpu, struct task_struct *task, u32 pid, struct watch watch,
                       u64 now)
{
    u32 holder = !task->pid ? IDLE : task->flags & KERNEL_THREAD ? KERNEL : PROCESS;
    struct turn *turn = &cpu->turns[cpu->latest % TURNS];
    if (turn->holder == holder && turn->watch.job == watch.job &&
        (holder != PROCESS || turn->pid == pid))
        return;
    turn = &cpu->turns[(cpu->latest + 1) % TURNS];
    *turn = (struct turn){now, holder, pid, watch};
    if (holder == PROCESS && !watch.job)
        bpf_probe_read_kernel(turn->name, sizeof(turn->name), task->group_leader->comm);
    cpu->latest++;
}

SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    u32 pid = pid_of(task);
    if (!rank_of(pid, bpf_map_lookup_elem(&watched, &pid)))
        return 0;
    struct task_struct___cpu *modern = (void *)task;
    u32 cpu = FIELD_EXISTS(modern->thread_info.cpu)
                  ? modern->thread_info.cpu
                  : ((struct task_struct___before_5_16 *)task)->cpu;
    struct waiting *waiting = waits_of(task);
    if (waiting)
        start_waiting(waiting, cpu, bpf_ktime_get_ns());
    return 0;
}

// The scheduler's tick is one such timer. Where a thread is as it leaves its CPU would be no fair
// sample of its time, because it leaves when it begins to wait.
SEC("tp_btf/hrtimer_expire_entry")
int on_timer(u64 *args)
{
    struct task_struct *task = bpf_get_current_task_btf();
    u32 pid = pid_of(task), here = bpf_get_smp_processor_id();
    struct code_map *map = bpf_map_lookup_elem(&code_maps, &pid);
    if (!map)
        return 0;
    struct rank *rank = rank_of(pid, bpf_map_lookup_elem(&watched, &pid));
    struct cpu *cpu = bpf_map_lookup_elem(&cpus, &here);
    struct waiting *waiting = waits_of(task);
    if (!rank || !cpu || !waiting)
        return 0;
    u64 ran = waiting->unsampled_ns + count_cpu_time(cpu, rank, bpf_ktime_get_ns());
    waiting->unsampled_ns = 0;
    look(waiting, map);
    if (waiting->seen_in != JOB)
        ADD(rank->spin_ns, ran);
    if (waiting->seen_in == DRIVER)
        add_device_wait(rank, waiting, ran);
    return 0;
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
    bool preempted = args[0];
    struct task_struct *previous = (void *)args[1], *next = (void *)args[2];
    u32 here = bpf_get_smp_processor_id();
    struct cpu *cpu = bpf_map_lookup_elem(&cpus, &here);
    if (!cpu)
        return 0;
    u64 now = bpf_ktime_get_ns(), since = cpu->switched_at ?: now;
    if (previous->pid)
        add_span(&cpu->busy, since, now);
    cpu->switched_at = now;
    cpu->is_busy = next->pid != 0;

    u32 pid = pid_of(previous);
    struct rank *rank = rank_of(pid, bpf_map_lookup_elem(&watched, &pid));
    struct waiting *waiting = rank ? waits_of(previous) : NULL;
    if (rank && waiting) {
        u64 ran = count_cpu_time(cpu, rank, now);
        struct code_map *map = bpf_map_lookup_elem(&code_maps, &pid);
        if (map) {
            waiting->unsampled_ns += ran;
            look(waiting, map);
        }
        u32 state = ((struct task_struct___state *)previous)->__state;
        if (preempted || !state) {
            start_waiting(waiting, here, now);
        } else { // It may have been woken while it still ran.
            waiting->since = 0;
            waiting->asleep_since = state & INTERRUPTIBLE ? now : 0;
        }
    }
    cpu->counted_until = now;

    pid = pid_of(next);
    struct watch *watch = bpf_map_lookup_elem(&watched, &pid);
    rank = rank_of(pid, watch);
    if (rank && watch) {
        finish_waiting(next, rank, watch, now);
        cpu->rank_ran_at = now;
    }
    start_turn(cpu, next, pid, watch ? *watch : (struct watch){}, now);
    return 0;
}
