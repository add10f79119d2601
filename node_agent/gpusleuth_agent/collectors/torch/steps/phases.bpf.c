// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Cuts a process's time into steps and phases, from the regions that PyTorch names by itself.
#include "products.h"
#include "step.h"
#include "waits.h"

#define SECOND 1000000000ULL

// A C++ call in progress. One that throws is never seen to end; the stack pointer gives it away.
struct call { u64 thread, stack; };

struct progress {
    u64 worked_at; // Read by the collector.
    u32 generation;
    u32 thread; // The one that runs the loop. A prefetching thread's regions delay nothing.
    u64 accounted_until;
    u64 unnamed; // Time outside any region, which was the forward pass if a backward pass follows.
    struct step step;
    struct call backward, wait;
    u64 spun_before_wait;
    u32 depth, opened_at_depth[PHASES];
    bool is_optimizer_step, has_forwarded;
    u32 backwards, batches_without_backward;
    u64 last_optimizer_step, batches_since;
    // The last training step's size, which says when to stop expecting the next.
    u64 period, backwards_per_period;
    u32 work_group, work_generation; // Of the probes on products, which come and go by themselves.
};
MAP_WITH_FLAGS(progresses, HASH, u32, struct progress, 1024, NO_PREALLOC);

INLINE struct progress *progress_at(void *ctx, struct hit *hit)
{
    struct progress *p = take_hit(ctx, hit) ? bpf_map_lookup_elem(&progresses, &hit->pid) : NULL;
    if (p && p->generation != hit->generation) {
        u64 period = p->period, backwards_per_period = p->backwards_per_period;
        u32 kind = p->step.kind;
        __builtin_memset(&p->generation, 0, sizeof(*p) - sizeof(p->worked_at));
        p->generation = hit->generation;
        p->accounted_until = p->last_optimizer_step = hit->now;
        p->period = period;
        p->backwards_per_period = backwards_per_period;
        p->step.kind = kind;
    }
    return p;
}

INLINE void account(struct progress *p, u64 now)
{
    u64 elapsed = now > p->accounted_until ? now - p->accounted_until : 0;
    p->accounted_until = now;
    if (p->wait.thread)
        p->step.spent[WAIT] += elapsed;
    else if (p->opened_at_depth[DATA])
        p->step.spent[DATA] += elapsed;
    else if (p->backward.thread)
        p->step.spent[BACKWARD] += elapsed;
    else if (p->opened_at_depth[OPTIMIZER])
        p->step.spent[OPTIMIZER] += elapsed;
    else if (p->opened_at_depth[FORWARD])
        p->step.spent[FORWARD] += elapsed;
    else
        p->unnamed += elapsed;
}

INLINE void end_forward(struct progress *p)
{
    p->step.spent[FORWARD] += p->unnamed;
    p->unnamed = 0;
    p->has_forwarded = false;
}

INLINE void keep_work_if_whole(struct progress *p, struct hit *hit)
{
    struct gate *gate = bpf_map_lookup_elem(&gates, &(struct gate_key){hit->pid, p->work_group});
    u32 generation = gate && p->work_group ? gate->generation : 0;
    if (!generation || generation != p->work_generation)
        p->step.work = 0;
    p->work_generation = generation;
}

// A step is reported only if its start was seen and it is not the remains of another kind.
INLINE void end_step(struct progress *p, struct hit *hit, enum kind kind)
{
    keep_work_if_whole(p, hit);
    if (p->step.start && (p->step.kind == kind || p->step.kind == INFERENCE)) {
        p->step.kind = kind;
        p->step.duration = hit->now - p->step.start;
        p->step.backward_passes = kind == TRAINING && p->backwards > 1 ? p->backwards : 0;
        emit(&steps, &p->step, sizeof(p->step));
    }
    p->step = (struct step){hit->pid, kind, hit->now};
    p->unnamed = p->backwards = 0;
}

INLINE void follow_thread(struct progress *p, u32 thread)
{
    if (p->thread == thread)
        return;
    p->thread = thread;
    p->depth = 0;
    __builtin_memset(p->opened_at_depth, 0, sizeof(p->opened_at_depth));
}

// Batches with no backward pass are evaluation, once they last too long to be a step's prefetching.
INLINE void start_batch(struct progress *p, struct hit *hit)
{
    p->worked_at = hit->now;
    if (!p->batches_without_backward++)
        p->batches_since = hit->now;
    bool lasting = hit->now - p->batches_since > MAX(2 * p->period, SECOND / 2);
    bool resumed = p->step.kind == INFERENCE && !p->step.start;
    bool going_on = p->step.kind == INFERENCE && !p->backwards;
    if (resumed || going_on || (lasting && p->batches_without_backward > 3)) {
        end_forward(p);
        end_step(p, hit, INFERENCE);
    }
    p->has_forwarded = false;
}

#define STARTS_WITH(text, prefix) starts_with(text, prefix, sizeof(prefix) - 1)
INLINE bool starts_with(const char *text, const char *prefix, const int length)
{
#pragma unroll
    for (int i = 0; i < length; i++)
        if (text[i] != prefix[i])
            return false;
    return true;
}

#define OPTIMIZER_STEP (PHASES + 1)

// Global, so that the verifier walks what follows once, not once for each letter that may differ.
__attribute__((noinline)) int region_named(u64 string)
{
    char name[40] = {};
    // In both of libstdc++'s ABIs a string starts with the address of its characters.
    bpf_probe_read_user_str(name, sizeof(name), (void *)user_word(string));
    if (STARTS_WITH(name, "Optimizer.step#"))
        return OPTIMIZER_STEP;
    if (STARTS_WITH(name, "Optimizer.zero_grad#"))
        return OPTIMIZER;
    if (STARTS_WITH(name, "enumerate(DataLoader)#"))
        return DATA;
    bool is_forward = STARTS_WITH(name, "DistributedDataParallel.forward") ||
                      STARTS_WITH(name, "FullyShardedDataParallel.forward") ||
                      STARTS_WITH(name, "FSDP::root_pre_forward") ||
                      STARTS_WITH(name, "DataParallel.forward");
    return is_forward ? FORWARD : PHASES;
}

SEC("uprobe")
int on_region_start(void *ctx)
{
    struct hit hit;
    struct progress *p = progress_at(ctx, &hit);
    if (!p)
        return 0;
    int region = region_named(argument(ctx, HIDDEN_RESULT));
    bool is_optimizer_step = region == OPTIMIZER_STEP;
    u64 phase = is_optimizer_step ? OPTIMIZER : (u32)region;
    PIN(phase);

    if (!p->backward.thread && (is_optimizer_step || (!p->thread && phase < PHASES)))
        follow_thread(p, hit.thread);
    if (hit.thread != p->thread)
        return 0;
    p->depth++;
    if (phase >= PHASES || p->backward.thread || p->opened_at_depth[phase])
        return 0;
    account(p, hit.now);
    if (phase == DATA || (phase == FORWARD && p->has_forwarded))
        start_batch(p, &hit);
    if (phase == OPTIMIZER) {
        p->is_optimizer_step = is_optimizer_step;
    } else {
        p->unnamed = 0;
        p->has_forwarded = phase == FORWARD;
    }
    p->opened_at_depth[phase] = p->depth;
    return 0;
}

SEC("uprobe")
int on_region_end(void *ctx)
{
    struct hit hit;
    struct progress *p = progress_at(ctx, &hit);
    if (!p || hit.thread != p->thread || !p->depth)
        return 0;
    account(p, hit.now);
    // A second optimizer's step, with no backward pass of its own, does not start another step.
    if (p->opened_at_depth[OPTIMIZER] == p->depth && p->is_optimizer_step && p->backwards) {
        p->period = hit.now - p->last_optimizer_step;
        p->backwards_per_period = p->backwards;
        p->last_optimizer_step = hit.now;
        end_step(p, &hit, TRAINING);
    }
#pragma unroll
    for (int phase = 0; phase < PHASES; phase++)
        if (p->opened_at_depth[phase] == p->depth)
            p->opened_at_depth[phase] = 0;
    p->depth--;
    return 0;
}

INLINE bool is_outermost(struct call *call, struct hit *hit, struct registers *regs)
{
    return call->thread == hit->thread && regs->sp >= call->stack;
}

SEC("uprobe")
int on_backward_start(struct registers *regs)
{
    struct hit hit;
    struct progress *p = progress_at(regs, &hit);
    if (!p || (p->backward.thread && !is_outermost(&p->backward, &hit, regs)))
        return 0;
    follow_thread(p, hit.thread);
    account(p, hit.now);
    // Lightning runs the forward and backward passes inside the optimizer's step, as its closure.
    if (p->opened_at_depth[OPTIMIZER] && p->is_optimizer_step) {
        p->unnamed += p->step.spent[OPTIMIZER];
        p->step.spent[OPTIMIZER] = 0;
    }
    end_forward(p);
    p->backward = (struct call){hit.thread, regs->sp};
    p->wait.thread = 0;
    p->worked_at = hit.now;
    p->batches_without_backward = 0;
    return 0;
}

SEC("uprobe")
int on_backward_end(struct registers *regs)
{
    struct hit hit;
    struct progress *p = progress_at(regs, &hit);
    if (!p || !is_outermost(&p->backward, &hit, regs))
        return 0;
    account(p, hit.now);
    p->backward.thread = p->wait.thread = 0;
    p->worked_at = hit.now;
    bool too_many = ++p->backwards >= MAX(8, 4 * p->backwards_per_period);
    bool too_long = hit.now - p->last_optimizer_step > MAX(3 * SECOND, 4 * p->period);
    if (p->step.kind == GRADIENT || (too_many && too_long)) {
        end_step(p, &hit, GRADIENT);
        p->backwards = 1; // So that an optimizer's step, should one come after all, is believed.
    }
    return 0;
}

INLINE u64 spun_ns(void)
{
    struct waiting *own = bpf_task_storage_get(&thread_waits, bpf_get_current_task_btf(), NULL, 0);
    return own ? own->spun_ns : 0;
}

SEC("uprobe")
int on_wait_start(struct registers *regs)
{
    struct hit hit;
    struct progress *p = progress_at(regs, &hit);
    // On a GPU the backward pass runs on a thread of the engine's, while the loop's thread sleeps.
    if (!p || (hit.thread != p->thread && !p->backward.thread))
        return 0;
    if (!p->wait.thread || is_outermost(&p->wait, &hit, regs)) {
        account(p, hit.now);
        p->wait = (struct call){hit.thread, regs->sp};
        p->spun_before_wait = spun_ns();
    }
    return 0;
}

SEC("uprobe")
int on_wait_end(struct registers *regs)
{
    struct hit hit;
    struct progress *p = progress_at(regs, &hit);
    if (p && is_outermost(&p->wait, &hit, regs)) {
        account(p, hit.now);
        p->wait.thread = 0;
        // DDP's last calls may find the GPU's queue full. That is a wait for the device, which is
        // counted apart. A nanosecond stays, to say that the rank has peers.
        u64 spun = MIN(spun_ns() - p->spun_before_wait, MAX(p->step.spent[WAIT], 1) - 1);
        p->step.spent[WAIT] -= spun;
        p->step.spent[BACKWARD] += p->backward.thread ? spun : 0;
    }
    return 0;
}

SEC("uprobe")
int on_product(void *ctx)
{
    struct hit hit;
    struct progress *p = take_hit(ctx, &hit) ? bpf_map_lookup_elem(&progresses, &hit.pid) : NULL;
    if (p) {
        p->work_group = bpf_get_attach_cookie(ctx) >> 32;
        ADD(p->step.work, multiply_adds(ctx, &hit));
    }
    return 0;
}
