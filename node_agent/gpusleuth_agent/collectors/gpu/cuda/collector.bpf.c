// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Counts and times CUDA calls. Each probe's tag says what kind of call it is.
#include "timeline.h"
#include "uprobe.h"

enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, ANY_DIRECTION, TALLIES = 16 };
enum shape { NONE, ALLOCATION, PITCHED, COPY, COPY_WITH_KIND, PEER_COPY, COPY_2D, DESCRIBED_2D };
enum { CLOCKS = 3, PARTS = 8 };
enum { OUT_OF_MEMORY = 2, NOT_READY = 600 }; // The runtime and the driver agree on these.
#define LONGEST_WINDOW_TICKS 120

union tag {
    u32 word;
    struct {
        u32 function : 8, tally : 4, shape : 4, part : 3, clock : 2, is_runtime : 1, sees_return : 1;
    };
};

struct tally { u64 calls, bytes, failures; };
struct process {
    struct tally tallies[TALLIES];
    u32 generations[PARTS]; // Of each group's latest call.
    struct timeline clocks[CLOCKS];
};
MAP_WITH_FLAGS(processes, HASH, u32, struct process, 4096, NO_PREALLOC);

// The outermost call of each group that a thread is in, or was last in.
struct call {
    u64 stack, caller, start, bytes;
    u32 generation;
    union tag tag;
};
struct thread { struct call calls[PARTS]; };
THREAD_MAP(threads, struct thread);

// Timed calls that have not returned, so that the agent can count a wait while it lasts.
struct wait { u64 start; u32 pid, thread; };
struct wait_state { u32 generation, clock; };
MAP(waits, HASH, struct wait, struct wait_state, 4096);

struct error { u64 at, bytes; u32 pid, function; s64 code; };
RING(errors, 1 << 18);

// Of two CUmemorytype values.
INLINE u32 direction_between(u32 from, u32 to)
{
    const u32 host = 1, unified = 4;
    if (from == unified || to == unified)
        return ANY_DIRECTION;
    if (from == host)
        return to == host ? HOST_TO_HOST : HOST_TO_DEVICE;
    return to == host ? DEVICE_TO_HOST : DEVICE_TO_DEVICE;
}

// Returns the call's size, and for some copies sets the direction.
INLINE u64 read_arguments(struct registers *regs, union tag *tag)
{
    switch (tag->shape) {
    case ALLOCATION: return argument(regs, 1);
    case PITCHED: return argument(regs, 2) * argument(regs, 3);
    case COPY: return argument(regs, 2);
    case PEER_COPY: return argument(regs, 4);
    case COPY_WITH_KIND:
        tag->tally = MIN((u32)argument(regs, 3), ANY_DIRECTION);
        return argument(regs, 2);
    case COPY_2D: {
        u32 kind = argument(regs, 6);
        tag->tally = MIN(kind, ANY_DIRECTION);
        return argument(regs, 4) * argument(regs, 5);
    }
    case DESCRIBED_2D: {
        u64 copy = argument(regs, 0); // A CUDA_MEMCPY2D.
        tag->tally = direction_between(user_word(copy + 16), user_word(copy + 72));
        return user_word(copy + 112) * user_word(copy + 120);
    }
    }
    return 0;
}

// The return address, where it stays on the stack for as long as the call lasts.
INLINE u64 caller_at(u64 stack)
{
#if defined(MACHINE_x86_64)
    return user_word(stack);
#else
    return 0;
#endif
}

// The runtime may or may not reach the driver through the symbols that are probed, so both are
// probed and a call made inside another is left out.
INLINE bool is_inside(struct call *outer, struct hit *hit, u64 stack)
{
    union tag tag = {hit->tag};
    if (outer->generation != hit->generation || stack >= outer->stack)
        return false;
    if (outer->tag.sees_return)
        return true;
    // With no word of its return, a runtime call is taken to make one driver call at most.
    outer->generation = 0;
    return outer->tag.is_runtime && !tag.is_runtime && caller_at(outer->stack) == outer->caller;
}

SEC("uprobe")
int on_call(struct registers *regs)
{
    struct hit hit;
    if (!take_hit(regs, &hit))
        return 0;
    struct process *process = bpf_map_lookup_elem(&processes, &hit.pid);
    struct thread *thread = THIS_THREAD(threads);
    if (!process || !thread) {
        count_lost();
        return 0;
    }
    union tag tag = {hit.tag};
    struct call *call = &thread->calls[tag.part];
    u64 stack = regs->sp;
    if (is_inside(call, &hit, stack))
        return 0;
    if (call->generation && call->tag.clock < CLOCKS) // Its return was missed.
        bpf_map_delete_elem(&waits, &(struct wait){call->start, hit.pid, hit.thread});
    u64 bytes = read_arguments(regs, &tag);
    u64 caller = tag.is_runtime && !tag.sees_return ? caller_at(stack) : 0;
    *call = (struct call){stack, caller, hit.now, bytes, hit.generation, tag};

    struct tally *tally = &process->tallies[tag.tally];
    ADD(tally->calls, 1);
    process->generations[tag.part] = hit.generation;
    if (!tag.sees_return)
        ADD(tally->bytes, bytes);
    else if (tag.clock < CLOCKS)
        value_or(&waits, &(struct wait){hit.now, hit.pid, hit.thread},
                 &(struct wait_state){hit.generation, tag.clock});
    return 0;
}

SEC("uprobe")
int on_return(struct registers *regs)
{
    struct hit hit;
    if (!take_hit(regs, &hit))
        return 0;
    struct process *process = bpf_map_lookup_elem(&processes, &hit.pid);
    struct thread *thread = THIS_THREAD(threads);
    if (!process || !thread)
        return 0;
    struct call *call = &thread->calls[(union tag){hit.tag}.part];
    if (call->generation != hit.generation || regs->sp < call->stack)
        return 0;
    call->generation = 0;
    union tag tag = call->tag;
    u64 clock = tag.clock;
    PIN(clock);
    if (clock < CLOCKS) {
        timeline_add_span(&process->clocks[clock], call->start, hit.now, LONGEST_WINDOW_TICKS);
        bpf_map_delete_elem(&waits, &(struct wait){call->start, hit.pid, hit.thread});
    }

    struct tally *tally = &process->tallies[tag.tally];
    s32 code = RESULT(regs);
    if (code == 0)
        ADD(tally->bytes, call->bytes);
    if (code == OUT_OF_MEMORY)
        ADD(tally->failures, 1);
    if (code != 0 && code != NOT_READY) {
        struct error error = {hit.now, call->bytes, hit.pid, tag.function, code};
        emit(&errors, &error, sizeof(error));
    }
    return 0;
}

SEC("uprobe")
int on_error_lookup(struct registers *regs)
{
    struct hit hit;
    s32 code = argument(regs, 0);
    if (take_hit(regs, &hit) && code != 0 && code != NOT_READY) {
        struct error error = {hit.now, 0, hit.pid, (union tag){hit.tag}.function, code};
        emit(&errors, &error, sizeof(error));
    }
    return 0;
}
