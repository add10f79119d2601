// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// What threads.bpf.c notes on each thread of a rank or a helper. All objects share this map.
#pragma once
#include "common.h"

struct waiting {
    u64 since; // It has been ready to run, on `cpu`.
    u64 asleep_since;
    u64 slept_ns; // Of its own accord, so not for storage, memory or a CPU.
    u64 unsampled_ns; // On a CPU, since a timer last found it there.
    u64 spun_ns; // In the GPU's driver, on a CPU or ready for one.
    u64 gil_since;
    u64 refill_at, refill_period; // When the cgroup that ran out gets its next quota, and how often.
    u32 cpu;
    bool is_blocked, is_held; // It has a stall of io_wait.h, or of throttling.h.
    u8 seen_in, spins_in; // An enum code: at the last look, and at both of the last two.
};
THREAD_MAP(thread_waits, struct waiting);
