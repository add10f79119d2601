// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Sends an event as each NCCL call begins and ends. A call is reported from its start because the
// one that matters most may never return.
#include "uprobe.h"

enum kind {
    COLLECTIVE, GROUP_START, GROUP_END, INIT_RANK, INIT_SCALABLE, INIT_ALL, SPLIT, SHRINK, GROW,
    DESTROY, RETURNED, DELIVERED, ASYNC_ERROR, LOOKUP,
};
enum { IN_PROGRESS = 7, NO_COLOR = -1 };
#define AWAITED 16
#define MOST_DEVICES 64
#define MOST_EXCLUDED 2048

union tag {
    u32 word;
    struct { u32 function : 8, kind : 4, count_at : 4, communicator_at : 4, sees_return : 1; };
};

struct event {
    u64 at;
    u64 communicator; // The one called on: for a constructor, the parent.
    u64 destination;  // Where a constructor is to put its result.
    u64 value;        // A count of elements, or a digest of a unique id or of the ranks excluded.
    u32 pid, thread, generation;
    u32 losses[2];    // How many of the process's calls, and of its lifetimes, were lost so far.
    s32 rank, size;   // -1 where unknown.
    s32 number;       // A peer, a color, a result or how many ranks were excluded.
    u32 datatype;
    u32 function, kind, padding; // Older verifiers refuse to send bytes that were never set.
};
RING(events, 1 << 21);

struct process {
    u32 losses[2], next_awaited;
    u64 awaited[AWAITED]; // Destinations that a non-blocking or grouped constructor has yet to fill.
};
MAP(processes, HASH, u32, struct process, 4096);
// Where the process's NCCL keeps a communicator's rank, with its size after it: see builds.py.
MAP(rank_offsets, HASH, u32, u64, 4096);

// The outermost call of each of the two probe groups that a thread is in.
struct call { u64 stack, destination; u32 generation, results; };
struct thread {
    struct call calls[2];
    u64 async_error; // Where the ncclCommGetAsyncError that it is in will put its answer.
    u32 poll_generation;
};
THREAD_MAP(threads, struct thread);

INLINE bool is_lifetime(union tag tag)
{
    return tag.kind >= INIT_RANK;
}

INLINE struct call *call_of(struct thread *thread, union tag tag)
{
    return is_lifetime(tag) ? &thread->calls[1] : &thread->calls[0];
}

INLINE void lose(struct process *process, bool lifetime)
{
    ADD(*(lifetime ? &process->losses[1] : &process->losses[0]), 1);
}

INLINE struct event event_of(struct hit *hit, enum kind kind)
{
    return (struct event){.at = hit->now, .pid = hit->pid, .thread = hit->thread,
                          .generation = hit->generation, .rank = -1, .size = -1,
                          .function = (union tag){hit->tag}.function, .kind = kind};
}

INLINE void send(struct process *process, struct hit *hit, struct event *event)
{
    event->losses[0] = process->losses[0];
    event->losses[1] = process->losses[1];
    if (!emit(&events, event, sizeof(*event)))
        lose(process, event->kind == DELIVERED || is_lifetime((union tag){hit->tag}));
}

// Tells of the communicator at `destination`, if there is one yet.
INLINE bool deliver(struct process *process, struct hit *hit, u64 destination)
{
    struct event event = event_of(hit, DELIVERED);
    event.destination = destination;
    event.communicator = user_word(destination);
    if (event.communicator)
        send(process, hit, &event);
    return event.communicator;
}

INLINE u64 mix(u64 word)
{
    word = (word ^ word >> 31) * 0x9E3779B97F4A7C15ULL;
    return word ^ word >> 29;
}

// The id lets anyone join the communicator, so only a digest of it leaves the kernel.
INLINE u64 digest_of_id(u64 id)
{
    u64 digest = 0;
    for (int i = 0; i < 128; i += 8)
        digest = mix(digest + user_word(id + i));
    return digest;
}

// Members may list the same ranks in different orders.
INLINE u64 digest_of_set(u64 ranks, s32 count)
{
    u64 digest = 0;
#pragma nounroll
    for (int i = 0; i < MOST_EXCLUDED && i < count; i++) {
        u32 rank = 0;
        bpf_probe_read_user(&rank, sizeof(rank), (void *)(ranks + 4 * i));
        digest += mix(mix(rank + 1));
    }
    return digest;
}

INLINE void read_collective(struct registers *regs, union tag tag, struct event *event)
{
    bool is_send_or_receive = tag.count_at == 1;
    event->value = is_send_or_receive ? argument(regs, 1) : argument(regs, 2);
    event->datatype = is_send_or_receive ? argument(regs, 2) : argument(regs, 3);
    event->number = is_send_or_receive ? argument(regs, 3) : -1;
    event->communicator = tag.communicator_at == 4   ? argument(regs, 4)
                          : tag.communicator_at == 5 ? argument(regs, 5)
                                                     : argument(regs, 6);
    u64 *offset = bpf_map_lookup_elem(&rank_offsets, &event->pid);
    if (offset) // Both fields at once. A failed read leaves a size of 0.
        bpf_probe_read_user(&event->rank, 8, (void *)(event->communicator + *offset));
}

INLINE void read_lifetime(struct registers *regs, union tag tag, struct event *event)
{
    if (tag.kind <= INIT_ALL) {
        event->destination = argument(regs, 0);
        event->size = argument(regs, 1);
    } else {
        event->communicator = argument(regs, 0);
    }
    switch (tag.kind) {
    case INIT_RANK: // The id is passed by value.
#if defined(MACHINE_x86_64)
        event->value = digest_of_id(regs->sp + 8);
        event->rank = argument(regs, 2);
#else
        event->value = digest_of_id(argument(regs, 2));
        event->rank = argument(regs, 3);
#endif
        break;
    case INIT_SCALABLE:
        event->rank = argument(regs, 2);
        event->value = digest_of_id(argument(regs, 4));
        break;
    case SPLIT:
        event->number = argument(regs, 1);
        event->destination = event->number == NO_COLOR ? 0 : argument(regs, 3);
        break;
    case SHRINK:
        event->number = argument(regs, 2);
        event->destination = argument(regs, 3);
        event->value = digest_of_set(argument(regs, 1), event->number);
        break;
    case GROW:
        event->size = argument(regs, 1);
        event->rank = argument(regs, 3);
        event->destination = argument(regs, 4);
        break;
    }
}

// Sends the event, unless NCCL made the call itself from inside another.
INLINE void begin(struct registers *regs, struct hit *hit, struct event *event)
{
    struct process *process = bpf_map_lookup_elem(&processes, &hit->pid);
    struct thread *thread = THIS_THREAD(threads);
    union tag tag = {hit->tag};
    if (!process)
        return;
    if (!thread) {
        lose(process, is_lifetime(tag));
        count_lost();
        return;
    }
    struct call *call = call_of(thread, tag);
    if (call->generation == hit->generation && regs->sp < call->stack)
        return;
    if (tag.sees_return)
        *call = (struct call){regs->sp, event->destination, hit->generation,
                              tag.kind == INIT_ALL ? event->size : 1};
    for (int i = 0; i < AWAITED; i++)
        if (process->awaited[i] && deliver(process, hit, process->awaited[i]))
            process->awaited[i] = 0;
    send(process, hit, event);
}

SEC("uprobe")
int on_call(struct registers *regs)
{
    struct hit hit;
    if (!take_hit(regs, &hit))
        return 0;
    union tag tag = {hit.tag};
    struct event event = event_of(&hit, tag.kind);
    if (tag.kind == COLLECTIVE)
        read_collective(regs, tag, &event);
    begin(regs, &hit, &event);
    return 0;
}

SEC("uprobe")
int on_lifetime(struct registers *regs)
{
    struct hit hit;
    if (!take_hit(regs, &hit))
        return 0;
    union tag tag = {hit.tag};
    struct event event = event_of(&hit, tag.kind);
    read_lifetime(regs, tag, &event);
    begin(regs, &hit, &event);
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
    struct call *call = call_of(thread, (union tag){hit.tag});
    if (call->generation != hit.generation || regs->sp < call->stack)
        return 0;
    call->generation = 0;
    struct event event = event_of(&hit, RETURNED);
    event.number = RESULT(regs);
    if (call->destination && (event.number == 0 || event.number == IN_PROGRESS)) {
        if (!deliver(process, &hit, call->destination))
            process->awaited[process->next_awaited++ % AWAITED] = call->destination;
        for (u32 i = 1; i < MOST_DEVICES && i < call->results; i++)
            deliver(process, &hit, call->destination + 8 * i);
    }
    send(process, &hit, &event);
    return 0;
}

INLINE void send_error(struct hit *hit, s32 code)
{
    struct event event = event_of(hit, (union tag){hit->tag}.kind);
    event.number = code;
    if (code && code != IN_PROGRESS)
        emit(&events, &event, sizeof(event));
}

SEC("uprobe")
int on_lookup(struct registers *regs)
{
    struct hit hit;
    if (take_hit(regs, &hit))
        send_error(&hit, argument(regs, 0));
    return 0;
}

SEC("uprobe")
int on_poll(struct registers *regs)
{
    struct hit hit;
    struct thread *thread;
    if (take_hit(regs, &hit) && (thread = THIS_THREAD(threads))) {
        thread->async_error = argument(regs, 1);
        thread->poll_generation = hit.generation;
    }
    return 0;
}

SEC("uprobe")
int on_polled(struct registers *regs)
{
    struct hit hit;
    struct thread *thread;
    if (!take_hit(regs, &hit) || !(thread = THIS_THREAD(threads)))
        return 0;
    s32 code = RESULT(regs);
    if (!code && thread->poll_generation == hit.generation)
        bpf_probe_read_user(&code, sizeof(code), (void *)thread->async_error);
    thread->poll_generation = 0;
    send_error(&hit, code);
    return 0;
}
