// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Time that watched threads spend in some state, at 100 Hz, summed per rank. stalls.py reads it.
#pragma once
#include "timeline.h"

struct stall { u64 since; u32 owner, kind; };

// The second map has the stalls that have yet to end, by thread. The agent reads these too, or a
// thread that is stuck for a minute would look healthy for that minute. The third counts changes, so
// that the agent reads the others only when there has been one.
#define STALL_MAPS(name, count)                                                        \
    struct name##_kinds { struct timeline kinds[count]; };                             \
    MAP_WITH_FLAGS(name##_stalls, HASH, u32, struct name##_kinds, 1024, NO_PREALLOC); \
    MAP(name##_ongoing, HASH, u32, struct stall, 4096);                              \
    MAP(name##_changes, ARRAY, u32, u64, 1)

INLINE void count_change(void *changes)
{
    u32 zero = 0;
    u64 *count = bpf_map_lookup_elem(changes, &zero);
    if (count)
        ADD(*count, 1);
}

// Says whether it was noted.
INLINE bool begin_stall(void *ongoing, void *changes, struct task_struct *task, struct stall stall)
{
    u32 thread = task->pid;
    bool is_noted = !bpf_map_update_elem(ongoing, &thread, &stall, ANY);
    if (is_noted)
        count_change(changes);
    else
        count_lost();
    return is_noted;
}

// Removes the thread's stall, and says whether it had one.
INLINE bool take_stall(void *ongoing, struct task_struct *task, struct stall *taken)
{
    u32 thread = task->pid;
    struct stall *stall = bpf_map_lookup_elem(ongoing, &thread);
    if (!stall)
        return false;
    *taken = *stall;
    bpf_map_delete_elem(ongoing, &thread);
    return true;
}

// The reader has counted the older part of a long one already.
INLINE void add_stall(void *stalls, void *changes, const u32 kinds, struct stall *stall, u64 end)
{
    struct timeline *timelines = bpf_map_lookup_elem(stalls, &stall->owner);
    u64 kind = stall->kind;
    PIN(kind);
    if (timelines && kind < kinds)
        add_span(timelines + kind, stall->since, end);
    count_change(changes);
}

// Reads a bit field, or an integer whose width differs between kernels. Little-endian only.
#define READ_BITS(base, field)                                                              \
    ({                                                                                      \
        u64 bits = 0;                                                                       \
        bpf_probe_read_kernel(&bits, __builtin_preserve_field_info((base)->field, 1),       \
                              (char *)(base) + __builtin_preserve_field_info((base)->field, 0)); \
        bits << __builtin_preserve_field_info((base)->field, 4) >>                          \
            __builtin_preserve_field_info((base)->field, 5);                                \
    })
