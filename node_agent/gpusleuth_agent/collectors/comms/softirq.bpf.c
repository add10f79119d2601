// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Time spent in the NET_RX softirq: on the whole node, and while a rank's thread had the CPU.
#include "stalls.h"

#define NET_RX 3
#define LONGEST_RUN_TICKS 4
// All CPUs share the node's timeline, so each saves up this much before it touches it.
#define BATCH_NS 50000

STALL_MAPS(receiving, 1);

struct cpu { u64 entered_at, saved_at, saved_ns; };
MAP(cpus, PERCPU_ARRAY, u32, struct cpu, 1);
MAP(node, ARRAY, u32, struct timeline, 1);

SEC("tp_btf/softirq_entry")
int on_entry(u64 *args)
{
    u32 zero = 0;
    if ((u32)args[0] != NET_RX)
        return 0;
    struct cpu *cpu = bpf_map_lookup_elem(&cpus, &zero);
    if (cpu)
        cpu->entered_at = bpf_ktime_get_ns();
    return 0;
}

SEC("tp_btf/softirq_exit")
int on_exit(u64 *args)
{
    u32 zero = 0;
    if ((u32)args[0] != NET_RX)
        return 0;
    struct cpu *cpu = bpf_map_lookup_elem(&cpus, &zero);
    struct timeline *timeline = bpf_map_lookup_elem(&node, &zero);
    if (!cpu || !timeline || !cpu->entered_at)
        return 0;
    u64 start = cpu->entered_at, now = bpf_ktime_get_ns();
    cpu->entered_at = 0;

    if (cpu->saved_ns >= BATCH_NS || cpu->saved_at / TICK_NS != now / TICK_NS) {
        if (now - cpu->saved_at < LONGEST_SPAN_TICKS * TICK_NS) // Else its slot has moved on.
            timeline_add(timeline, cpu->saved_at, cpu->saved_ns);
        cpu->saved_ns = 0;
    }
    cpu->saved_at = now;
    if (now - start < BATCH_NS)
        cpu->saved_ns += now - start;
    else
        timeline_add_span(timeline, start, now, LONGEST_RUN_TICKS);

    u32 pid = pid_of(bpf_get_current_task_btf());
    struct receiving_kinds *rank = bpf_map_lookup_elem(&receiving_stalls, &pid);
    if (rank) {
        timeline_add_span(&rank->kinds[0], start, now, LONGEST_RUN_TICKS);
        count_change(&receiving_changes);
    }
    return 0;
}
