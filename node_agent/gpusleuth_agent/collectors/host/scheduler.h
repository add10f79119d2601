// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long watched threads wait for a CPU, who held it meanwhile, and how busy each CPU is. A thread
// that spins for a GPU or a network does no work, so it loses nothing by waiting for a CPU.
#pragma once
#include "spin.h"
#include "threads.h"
#include "timeline.h"

#define KERNEL_THREAD 0x00200000 // PF_KTHREAD
#define TURNS 16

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
    u32 thread, pid, owner, job; // What runs on it. The last two are 0 unless that is watched.
    u64 timer_at;
    u64 tick, tick_end; // In which it last switched.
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

INLINE struct cpu *this_cpu(void)
{
    u32 here = bpf_get_smp_processor_id();
    return bpf_map_lookup_elem(&cpus, &here);
}

INLINE void note_running(struct cpu *cpu, struct task_struct *task)
{
    u32 pid = task->pid ? pid_of(task) : 0;
    struct watch *watch = pid ? bpf_map_lookup_elem(&watched, &pid) : NULL;
    cpu->thread = task->pid;
    cpu->pid = pid;
    cpu->owner = watch ? watch->owner : 0;
    cpu->job = watch ? watch->job : 0;
}

// Helpers' waits are not the rank's: a loader worker that queues for a CPU may delay nothing.
INLINE struct rank *rank_of(struct thread *thread)
{
    return thread->owner && is_ranks(thread) ? bpf_map_lookup_elem(&ranks, &thread->pid) : NULL;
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

// Global, so that the verifier walks it once rather than once per turn.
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

// Global, so that the verifier walks its loop once.
__attribute__((noinline)) int blame_holders(struct rank *rank, struct watch *victim, u32 number,
                                            u64 since, u64 now)
{
    struct cpu *cpu = bpf_map_lookup_elem(&cpus, &number);
    if (!cpu)
        return 0;
    u64 latest = cpu->latest;
    if (cpu->turns[latest % TURNS].start <= since) // As in most waits.
        return blame(rank, victim, &cpu->turns[latest % TURNS], since, now);
    for (u64 i = 1; i <= TURNS; i++) { // Oldest first.
        struct turn *turn = &cpu->turns[(latest + i) % TURNS];
        u64 end = i == TURNS ? now : cpu->turns[(latest + i + 1) % TURNS].start;
        if (end > since)
            blame(rank, victim, turn, MAX(since, turn->start), end);
    }
    return 0;
}

INLINE void finish_waiting(struct waiting *waiting, struct rank *rank, struct watch watch, u64 now)
{
    u64 since = waiting->since;
    if (!since)
        return;
    waiting->since = 0;
    if (waiting->spins_in == DRIVER)
        add_device_wait(rank, waiting, now - since);
    if (waiting->spins_in != JOB)
        return;
    add_span(&rank->delay, MAX(since, rank->delay_until), now);
    rank->delay_until = now;
    blame_holders(rank, &watch, waiting->cpu, since, now);
}

// Only this CPU writes its timeline, and most turns end in the tick in which they began.
INLINE void count_busy(struct cpu *cpu, bool was_busy, u64 now)
{
    if (now < cpu->tick_end) {
        cpu->busy.slots[cpu->tick % TIMELINE_SLOTS] += was_busy ? now - cpu->switched_at : 0;
        return;
    }
    if (was_busy)
        add_span(&cpu->busy, cpu->switched_at ?: now, now);
    cpu->tick = now / TICK_NS;
    cpu->tick_end = (cpu->tick + 1) * TICK_NS;
}

INLINE void start_turn(struct cpu *cpu, struct task_struct *task, u64 now)
{
    u32 holder = !task->pid ? IDLE : task->flags & KERNEL_THREAD ? KERNEL : PROCESS;
    struct turn *turn = &cpu->turns[cpu->latest % TURNS];
    if (turn->holder == holder && turn->watch.job == cpu->job &&
        (holder != PROCESS || turn->pid == cpu->pid))
        return;
    turn = &cpu->turns[(cpu->latest + 1) % TURNS];
    *turn = (struct turn){now, holder, cpu->pid, {cpu->owner, cpu->job}};
    if (holder == PROCESS && !cpu->job) {
        u64 *from = (u64 *)task->group_leader->comm, *to = (u64 *)turn->name;
        to[0] = from[0];
        to[1] = from[1];
    }
    cpu->latest++;
}

// `thread->waiting` may be missing: every thread comes here, since any may hold a rank's CPU.
INLINE void scheduler_arrive(struct thread *thread, struct cpu *cpu)
{
    struct rank *rank = rank_of(thread);
    if (rank) {
        if (thread->waiting)
            finish_waiting(thread->waiting, rank, (struct watch){cpu->owner, cpu->job}, thread->now);
        cpu->rank_ran_at = thread->now;
    } else if (thread->waiting) {
        thread->waiting->since = 0;
    }
    start_turn(cpu, thread->task, thread->now);
}

INLINE void scheduler_wake(struct thread *thread)
{
    struct task_struct___cpu *modern = (void *)thread->task;
    u32 cpu = FIELD_EXISTS(modern->thread_info.cpu)
                  ? modern->thread_info.cpu
                  : ((struct task_struct___before_5_16 *)thread->task)->cpu;
    start_waiting(thread->waiting, cpu, thread->now);
}

// Where a thread is as it leaves its CPU would be no fair sample of its time, because it leaves when
// it begins to wait. A timer's is.
INLINE void scheduler_sample(struct thread *thread, struct cpu *cpu)
{
    struct waiting *waiting = thread->waiting;
    struct code_map *map = bpf_map_lookup_elem(&code_maps, &thread->pid);
    struct rank *rank = map ? rank_of(thread) : NULL;
    if (!rank)
        return;
    u64 ran = waiting->unsampled_ns + count_cpu_time(cpu, rank, thread->now);
    waiting->unsampled_ns = 0;
    look(waiting, map);
    if (waiting->seen_in != JOB)
        ADD(rank->spin_ns, ran);
    if (waiting->seen_in == DRIVER)
        add_device_wait(rank, waiting, ran);
}

INLINE void scheduler_leave(struct thread *thread, struct cpu *cpu, u32 state)
{
    struct waiting *waiting = thread->waiting;
    struct rank *rank = rank_of(thread);
    if (!rank)
        return;
    u64 ran = count_cpu_time(cpu, rank, thread->now);
    struct code_map *map = bpf_map_lookup_elem(&code_maps, &thread->pid);
    if (map) {
        waiting->unsampled_ns += ran;
        look(waiting, map);
    }
    if (!state) {
        start_waiting(waiting, bpf_get_smp_processor_id(), thread->now);
    } else { // It may have been woken while it still ran.
        waiting->since = 0;
        waiting->asleep_since = state & INTERRUPTIBLE ? thread->now : 0;
    }
}
