// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Finds the steps of any program from what it launches. While it has no marker, this notes how each
// kernel recurs. The collector then picks one, and a step begins each time that is launched.
#include "step.h"
#include "waits.h"

enum tag { FIRST_ARGUMENT, SECOND_ARGUMENT, ANY_GRAPH, COLLECTIVE, JITTED }; // As in launches.py.

struct rhythm {
    u64 marker;       // These three are the collector's.
    u32 stride, kind; // A step is `stride` markers long.
    u64 launches;
    u32 generation, thread;
    u64 markers, start, launches_at_start, slept_ns, usual_ns;
};
MAP(rhythms, HASH, u32, struct rhythm, 1024);

struct launched { u64 pid, handle; };
struct recurrence {
    u32 generation, tag;
    u64 launch, at; // Of the latest.
    u64 intervals, total_ns;
    u64 nearest, farthest; // In launches.
};
MAP(recurrences, LRU_HASH, struct launched, struct recurrence, 16384);

INLINE void learn(struct hit *hit, u64 handle, u64 launch)
{
    struct launched key = {hit->pid, handle};
    struct recurrence *seen = value_or(&recurrences, &key, &(struct recurrence){.tag = hit->tag});
    if (!seen)
        return;
    if (seen->generation == hit->generation) {
        u64 distance = launch - seen->launch;
        seen->nearest = seen->intervals++ ? MIN(seen->nearest, distance) : distance;
        seen->farthest = MAX(seen->farthest, distance);
        seen->total_ns += hit->now - seen->at;
    }
    seen->generation = hit->generation;
    seen->launch = launch;
    seen->at = hit->now;
}

INLINE void end_step(struct rhythm *rhythm, struct hit *hit, u64 slept_ns)
{
    struct step step = {hit->pid, rhythm->kind, rhythm->start, hit->now - rhythm->start};
    step.work = rhythm->launches - rhythm->launches_at_start;
    if (step.kind == INFERENCE) {
        // A thread may sleep for its GPU, so only a sleep that is unusually long was for a request.
        u64 slept = hit->thread == rhythm->thread ? slept_ns - rhythm->slept_ns : step.duration;
        slept = MIN(slept, step.duration);
        step.spent[FORWARD] = step.duration - slept;
        step.handling = step.duration > 8 * rhythm->usual_ns ? MIN(slept, rhythm->usual_ns) : slept;
    }
    emit(&steps, &step, sizeof(step));
}

SEC("uprobe")
int on_launch(void *ctx)
{
    struct hit hit;
    struct rhythm *rhythm = take_hit(ctx, &hit) ? bpf_map_lookup_elem(&rhythms, &hit.pid) : NULL;
    if (!rhythm)
        return 0;
    u64 handle = argument(ctx, 0);
    if (hit.tag == SECOND_ARGUMENT)
        handle = argument(ctx, 1);
    else if (hit.tag == ANY_GRAPH) // An engine has one for each size of batch.
        handle = 1;
    else if (hit.tag == COLLECTIVE) // Its count: buffers come and go.
        handle = argument(ctx, 2) | 1ULL << 63;
    rhythm->launches++;
    if (!rhythm->marker)
        learn(&hit, handle, rhythm->launches);
    if (handle != rhythm->marker || !handle)
        return 0;
    bool is_unbroken = rhythm->generation == hit.generation;
    if (is_unbroken && ++rhythm->markers < rhythm->stride)
        return 0;
    struct waiting *own = bpf_task_storage_get(&thread_waits, bpf_get_current_task_btf(), NULL, 0);
    u64 slept_ns = own ? own->slept_ns : 0;
    if (is_unbroken)
        end_step(rhythm, &hit, slept_ns);
    rhythm->generation = hit.generation;
    rhythm->thread = hit.thread;
    rhythm->markers = 0;
    rhythm->start = hit.now;
    rhythm->launches_at_start = rhythm->launches;
    rhythm->slept_ns = slept_ns;
    return 0;
}
