// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Finds the steps of a model that only runs forward and names no region: a step begins each time
// the same weights are multiplied again, and its forward pass ends with the last product before that.
#include "products.h"
#include "step.h"
#include "waits.h"

#define MOST_PRODUCTS_PER_STEP 4096
#define STORAGE_IN_TENSOR 16 // Views of one weight share this word, which is only ever compared.

struct cycle {
    u32 generation, products;
    u64 first_weights, start, last_product, slept_ns;
    u64 longest_rest, weights_after_rest;
    u64 work;
};
THREAD_MAP(cycles, struct cycle);
// By pid. Where each request has a thread of its own, the next goes on from one that has ended.
MAP(handed_on, LRU_HASH, u32, struct cycle, 1024);

SEC("tp_btf/sched_process_exit")
int on_thread_exit(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    struct cycle *cycle = bpf_task_storage_get(&cycles, task, NULL, 0);
    u32 pid = pid_of(task);
    if (cycle)
        bpf_map_update_elem(&handed_on, &pid, cycle, ANY);
    return 0;
}

INLINE struct waiting *own_waits(void)
{
    return bpf_task_storage_get(&thread_waits, bpf_get_current_task_btf(), NULL, 0);
}

INLINE void restart(struct cycle *cycle, struct hit *hit, u64 weights, u64 start)
{
    *cycle = (struct cycle){hit->generation, 0, weights, start};
}

INLINE void note_product(struct cycle *cycle, struct hit *hit, struct waiting *waiting)
{
    cycle->last_product = hit->now;
    cycle->slept_ns = waiting ? waiting->slept_ns : 0;
}

SEC("uprobe")
int on_product_start(void *ctx)
{
    struct hit hit;
    struct cycle *cycle = take_hit(ctx, &hit) ? THIS_THREAD(cycles) : NULL;
    if (!cycle)
        return 0;
    u64 weights = user_word(user_word(operand(ctx, &hit, 0)) + STORAGE_IN_TENSOR);
    struct waiting *waiting = own_waits();
    struct cycle *earlier = cycle->generation ? NULL : bpf_map_lookup_elem(&handed_on, &hit.pid);
    if (earlier) {
        *cycle = *earlier;
        bpf_map_delete_elem(&handed_on, &hit.pid);
    }
    u64 pause = hit.now - cycle->last_product;
    // A stall is no rest, but only the scheduler's probes can tell the two apart.
    u64 rest = waiting && !earlier ? MIN(waiting->slept_ns - cycle->slept_ns, pause) : pause;
    if (cycle->generation != hit.generation || ++cycle->products > MOST_PRODUCTS_PER_STEP) {
        restart(cycle, &hit, weights, hit.now);
    } else if (weights != cycle->first_weights) {
        if (rest > cycle->longest_rest) {
            cycle->longest_rest = rest;
            cycle->weights_after_rest = weights;
        }
    } else if (!cycle->start) {
        restart(cycle, &hit, weights, hit.now);
    } else if (cycle->longest_rest > MAX(rest, (hit.now - cycle->start) / 2)) {
        // The model waits for its next request elsewhere, so that is where its steps begin.
        restart(cycle, &hit, cycle->weights_after_rest, 0);
    } else {
        struct step step = {hit.pid, INFERENCE, cycle->start, hit.now - cycle->start};
        step.spent[FORWARD] = step.duration - pause;
        step.handling = pause - rest;
        step.work = cycle->work;
        emit(&steps, &step, sizeof(step));
        restart(cycle, &hit, weights, hit.now);
    }
    cycle->work += multiply_adds(ctx, &hit);
    note_product(cycle, &hit, waiting);
    return 0;
}

SEC("uprobe")
int on_product_end(void *ctx)
{
    struct hit hit;
    struct cycle *cycle = take_hit(ctx, &hit) ? THIS_THREAD(cycles) : NULL;
    if (cycle)
        note_product(cycle, &hit, own_waits());
    return 0;
}
