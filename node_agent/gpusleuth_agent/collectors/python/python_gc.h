// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Looks at the interpreter's `collecting` flag whenever a timer interrupts one of a rank's threads.
// The scheduler's tick is such a timer, so that is at least every 10 ms while any of them runs.
#pragma once
#include "threads.h"
#include "timeline.h"

#define GENERATIONS 3
#define LONGEST_TICK_NS 10000000ULL // CONFIG_HZ=100

// As CPython has them.
struct statistics {
    struct { u64 collections, collected, uncollectable; } generations[GENERATIONS];
    u32 collecting;
};

struct pauses {
    struct timeline paused;
    u64 statistics_address;
    u64 collections[GENERATIONS];
    u64 paused_ns;
    u64 sampled_at;
    u64 pause_so_far; // 0 outside a collection.
    u64 pause_number; // How many collections had ended when this one began.
};
MAP_WITH_FLAGS(garbage, HASH, u32, struct pauses, 1024, NO_PREALLOC);
MAP(longest_pauses, HASH, u32, u64, 1024);

INLINE void end_pause(struct pauses *rank, u32 pid)
{
    u64 zero = 0, *longest = value_or(&longest_pauses, &pid, &zero);
    if (longest)
        *longest = MAX(*longest, rank->pause_so_far);
    rank->pause_so_far = 0;
}

INLINE void gc_sample(struct thread *thread, u64 previous_timer)
{
    u64 now = thread->now;
    struct pauses *rank = bpf_map_lookup_elem(&garbage, &thread->pid);
    struct statistics seen;
    if (!rank || bpf_probe_read_user(&seen, sizeof(seen), (void *)rank->statistics_address))
        return;
    // A rank's threads are interrupted on several CPUs at once, and each moment is one's to count.
    u64 since = rank->sampled_at;
    if (since >= now || __sync_val_compare_and_swap(&rank->sampled_at, since, now) != since)
        return;

    u64 ended = 0;
    for (int i = 0; i < GENERATIONS; i++)
        ended += rank->collections[i] = seen.generations[i].collections;
    if (rank->pause_so_far && (!seen.collecting || ended != rank->pause_number))
        end_pause(rank, thread->pid);
    if (!seen.collecting)
        return;
    // A sample stands for the time since this CPU's last timer, which is right on average.
    since = MAX(since, MAX(previous_timer, now - LONGEST_TICK_NS));
    rank->pause_number = ended;
    rank->pause_so_far += now - since;
    ADD(rank->paused_ns, now - since);
    timeline_add_span(&rank->paused, since, now, 2);
}
