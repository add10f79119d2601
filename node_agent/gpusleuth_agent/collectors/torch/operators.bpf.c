// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Counts and times calls of PyTorch's operators. The tag says which.
#include "uprobe.h"

#define MOST_OPERATORS 16

struct operators {
    struct { u64 calls, timed_calls, total_ns; } by_tag[MOST_OPERATORS];
};
MAP_WITH_FLAGS(processes, HASH, u32, struct operators, 1024, NO_PREALLOC);

// A function leaves with the stack pointer that it came in with, so that pairs nested calls. One
// that throws leaves its entry behind, to be overwritten or evicted.
struct frame { u64 stack_pointer; u32 thread, tag; };
struct start { u64 at, generation; };
MAP(starts, LRU_HASH, struct frame, struct start, 4096);

SEC("uprobe")
int on_entry(struct registers *regs)
{
    struct hit hit;
    struct operators *operators;
    if (!take_hit(regs, &hit) || !(operators = bpf_map_lookup_elem(&processes, &hit.pid)))
        return 0;
    ADD(operators->by_tag[hit.tag % MOST_OPERATORS].calls, 1);
    struct frame frame = {regs->sp, hit.thread, hit.tag};
    if (bpf_map_update_elem(&starts, &frame, &(struct start){hit.now, hit.generation}, ANY))
        count_lost();
    return 0;
}

SEC("uprobe")
int on_exit(struct registers *regs)
{
    struct hit hit;
    struct operators *operators;
    if (!take_hit(regs, &hit) || !(operators = bpf_map_lookup_elem(&processes, &hit.pid)))
        return 0;
    struct frame frame = {regs->sp, hit.thread, hit.tag};
    struct start *start = bpf_map_lookup_elem(&starts, &frame);
    if (!start)
        return 0;
    if (start->generation == hit.generation) {
        ADD(operators->by_tag[hit.tag % MOST_OPERATORS].total_ns, hit.now - start->at);
        ADD(operators->by_tag[hit.tag % MOST_OPERATORS].timed_calls, 1);
    }
    bpf_map_delete_elem(&starts, &frame);
    return 0;
}
