// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// A 100 Hz signal, summed in the kernel so that the agent reads it only once per window.
// Slots only ever grow and the reader (timeline.py) takes differences, so nothing races.
#pragma once
#include "common.h"

#define TICK_NS 10000000ULL
#define TIMELINE_SLOTS 512
#define LONGEST_SPAN_TICKS 128

struct timeline { u32 slots[TIMELINE_SLOTS]; };

INLINE void timeline_add(struct timeline *timeline, u64 at, u32 amount)
{
    ADD(timeline->slots[at / TICK_NS % TIMELINE_SLOTS], amount);
}

// Gives each tick the nanoseconds of [start, end) that fall in it, going back at most `ticks`.
INLINE void timeline_add_span(struct timeline *timeline, u64 start, u64 end, const int ticks)
{
    for (int i = 0; i < ticks && end > start; i++) {
        u64 from = MAX(start, (end - 1) / TICK_NS * TICK_NS);
        timeline_add(timeline, from, end - from);
        end = from;
    }
}

// Global, so that the verifier walks its loop once rather than once for each caller.
__attribute__((noinline)) int add_span(struct timeline *timeline, u64 start, u64 end)
{
    if (timeline)
        timeline_add_span(timeline, start, end, LONGEST_SPAN_TICKS);
    return 0;
}
