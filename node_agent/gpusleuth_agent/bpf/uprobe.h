// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// For programs in SEC("uprobe"): a function's arguments, and the gate that every hit goes through.
#pragma once
#include "registers.h"

// The word at an address in the job, or 0 if it cannot be read.
INLINE u64 user_word(u64 address)
{
    u64 word = 0;
    bpf_probe_read_user(&word, sizeof(word), (void *)address);
    return word;
}

// Integer argument n, from 0, at a function's entry. n must be a constant.
INLINE u64 argument(volatile struct registers *regs, const int n)
{
#if defined(MACHINE_x86_64)
    switch (n) {
    case 0: return regs->di;
    case 1: return regs->si;
    case 2: return regs->dx;
    case 3: return regs->cx;
    case 4: return regs->r8;
    case 5: return regs->r9;
    }
    return user_word(regs->sp + 8 * (n - 5));
#else
    return n < 8 ? regs->x[n] : user_word(regs->sp + 8 * (n - 8));
#endif
}

struct gate_key { u32 pid, group; };
struct gate {
    u64 hits;       // What the group costs this process; the agent detaches it to keep its budget.
    u64 generation; // 0 while probes come and go, then a new number for each unbroken stretch.
    u64 alarm;      // The count at which the budget is spent, so that a burst wakes the agent.
    u64 called;     // A bit for each of the group's functions that has ever been hit.
    u64 stepped;    // The hits on instructions that the kernel must single-step.
};
MAP(gates, HASH, struct gate_key, struct gate, 16384);
RING(alarms, 1 << 16);

struct hit {
    u64 now;
    u32 pid;
    u32 thread;
    u32 tag;        // The Probe's tag.
    u32 generation; // State kept from another generation may have missed hits: discard it.
};

// Every uprobe program starts with this, and returns at once if it says no.
INLINE bool take_hit(void *ctx, struct hit *hit)
{
    u64 cookie = bpf_get_attach_cookie(ctx);
    struct gate_key key = {pid_of(bpf_get_current_task_btf()), cookie >> 32};
    struct gate *gate = bpf_map_lookup_elem(&gates, &key);
    if (!gate)
        return false;
    ADD(gate->hits, 1);
    if (cookie >> 30 & 1)
        ADD(gate->stepped, 1);
    // Functions that were never called keep their probes while the gate is shut, until they are.
    u64 function = 1ULL << (cookie >> 24 & 63);
    bool is_new = !(gate->called & function);
    if (is_new)
        gate->called |= function;
    if ((is_new && !gate->generation) || (gate->alarm && gate->hits >= gate->alarm)) {
        const u64 force_wakeup = 2;
        gate->alarm = 0;
        bpf_ringbuf_output(&alarms, &key.group, sizeof(key.group), force_wakeup);
    }
    *hit = (struct hit){bpf_ktime_get_ns(), key.pid, bpf_get_current_pid_tgid(),
                        cookie & 0xFFFFFF, gate->generation};
    return hit->generation != 0;
}

#define THIS_THREAD(map) bpf_task_storage_get(&(map), bpf_get_current_task_btf(), NULL, CREATE)
