// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Follows each call of c10d::ProcessGroupGloo from the thread that makes it to its completion.
#include "tensors.h"

enum { SCATTER = 8, SEND = 12, RECV = 13, BARRIER = 15, CREATION = 255 }; // c10d::OpType, and ours.
enum signature { PLAIN, WITH_CONTEXT, WITH_TIMEOUT }; // Of AsyncWork's constructor.
#define NO_PEER (-1)
#define COUNTER_SEARCH_START 128
#define COUNTER_SEARCH_WORDS 64

// How c10d::Backend begins in every release from 2.6 to 2.16. The agent checks what it reads here.
struct backend {
    u64 virtual_table, references;
    s32 rank, size;
    u32 debug_level;
    const char *name; // A std::string starts with this pointer in both of libstdc++'s ABIs.
};

struct call {
    u64 group;
    u64 arrival, completion;
    u64 sequence;
    s64 bytes;
    u64 counter_places; // Which of the group's words held its count of collectives.
    u32 pid, generation;
    s32 rank, size, peer;
    u8 operation, is_absolute, failed, debug_level;
    char name[48];
};
RING(calls, 1 << 20);

// Least recently used, because a send that nobody waits for never completes.
struct object { u64 pid, address; };
MAP(open_calls, LRU_HASH, struct object, struct call, 4096);

struct thread { struct call call; u32 peer_generation; };
THREAD_MAP(threads, struct thread);

// PyTorch does not number sends and receives by peer, so they are counted here.
struct birth { u64 at, generation; };
MAP(births, LRU_HASH, struct object, struct birth, 4096);
struct channel { struct object group; u64 born_at; s32 peer; u32 operation; };
MAP(channels, LRU_HASH, struct channel, u64, 8192);

// ProcessGroupGloo(store, rank, size, options)
SEC("uprobe")
int on_creation(void *ctx)
{
    struct hit hit;
    if (!take_hit(ctx, &hit))
        return 0;
    struct call call = {.group = argument(ctx, 0), .pid = hit.pid, .operation = CREATION,
                        .rank = argument(ctx, 2), .size = argument(ctx, 3)};
    struct birth birth = {hit.now, hit.generation};
    bpf_map_update_elem(&births, &(struct object){hit.pid, call.group}, &birth, ANY);
    emit(&calls, &call, sizeof(call));
    return 0;
}

// send(tensors, peer, tag), recv(tensors, peer, tag) and, with a tag of 1, recvAnysource.
SEC("uprobe")
int on_peer(void *ctx)
{
    struct hit hit;
    struct thread *thread;
    if (!take_hit(ctx, &hit) || !(thread = THIS_THREAD(threads)))
        return 0;
    thread->call.peer = hit.tag ? NO_PEER : argument(ctx, HIDDEN_RESULT + 2);
    thread->peer_generation = hit.generation;
    return 0;
}

__attribute__((noinline)) u64 places_holding(u64 group, u32 value)
{
    u32 words[COUNTER_SEARCH_WORDS];
    u64 places = 0;
    if (bpf_probe_read_user(words, sizeof(words), (void *)group + COUNTER_SEARCH_START))
        return 0;
    for (int i = 0; i < COUNTER_SEARCH_WORDS; i++) {
        u64 difference = words[i] ^ value;
        asm volatile("" : "+r"(difference)); // Without branches, the verifier has one path.
        places |= (difference - 1) >> 63 << i;
    }
    return places;
}

// getContext(tag): every call starts here. A collective's tag is how Gloo matches it among
// members. The work's own `seq` is no use: it also counts this member's sends and receives.
SEC("uprobe")
int on_arrival(void *ctx)
{
    struct hit hit;
    struct thread *thread;
    if (!take_hit(ctx, &hit) || !(thread = THIS_THREAD(threads)))
        return 0;
    u64 group = argument(ctx, HIDDEN_RESULT);
    u32 entered = argument(ctx, HIDDEN_RESULT + 1) + 1;
    struct backend backend = {};
    bpf_probe_read_user(&backend, sizeof(backend), (void *)group);
    thread->call = (struct call){
        .group = group, .arrival = hit.now, .sequence = entered, .pid = hit.pid,
        .generation = hit.generation, .rank = backend.rank, .size = backend.size,
        .peer = thread->call.peer, .debug_level = MIN(backend.debug_level, 255),
        .is_absolute = true};
    thread->call.counter_places = places_holding(group, entered);
    bpf_probe_read_user_str(thread->call.name, sizeof(thread->call.name), backend.name);
    return 0;
}

INLINE struct thread *arrived_thread(void *ctx, struct hit *hit)
{
    struct thread *thread = take_hit(ctx, hit) ? THIS_THREAD(threads) : NULL;
    return thread && thread->call.generation == hit->generation ? thread : NULL;
}

INLINE void open_call(struct thread *thread, u64 work)
{
    struct object key = {thread->call.pid, work};
    if (bpf_map_update_elem(&open_calls, &key, &thread->call, ANY))
        count_lost();
    thread->call.generation = thread->peer_generation = 0;
}

// AsyncWork([context,] outputs, operation, seq, [timeout,] title, inputs)
SEC("uprobe")
int on_collective(void *ctx)
{
    struct hit hit;
    struct thread *thread = arrived_thread(ctx, &hit);
    if (!thread)
        return 0;
    u64 outputs = hit.tag == PLAIN ? argument(ctx, 1) : argument(ctx, 2);
    u8 operation = hit.tag == PLAIN ? argument(ctx, 2) : argument(ctx, 3);
    u64 inputs = hit.tag == PLAIN          ? argument(ctx, 5)
                 : hit.tag == WITH_CONTEXT ? argument(ctx, 6)
                                           : argument(ctx, 7);
    // An optional vector is the vector, then whether it is there. Only a scatter's root has inputs.
    bool has_inputs = (u8)user_word(inputs + 24) && operation != SCATTER;
    u64 tensors = has_inputs ? inputs : user_word(outputs);
    thread->call.operation = operation;
    thread->call.peer = NO_PEER;
    thread->call.bytes = operation == BARRIER ? 0 : list_bytes(tensors);
    open_call(thread, argument(ctx, 0));
    return 0;
}

// SendWork(tensor, ...) and RecvWork(tensor, ...), with the operation as the tag.
SEC("uprobe")
int on_exchange(void *ctx)
{
    struct hit hit;
    struct thread *thread = arrived_thread(ctx, &hit);
    if (!thread || thread->peer_generation != hit.generation)
        return 0;
    struct call *call = &thread->call;
    struct channel channel = {{hit.pid, call->group}, 0, call->peer, hit.tag};
    struct birth *birth = bpf_map_lookup_elem(&births, &channel.group);
    if (birth) {
        channel.born_at = birth->at;
        if (call->peer == NO_PEER) // From now on, some channel's count is short.
            birth->generation = 0;
    }
    u64 zero = 0, *count = value_or(&channels, &channel, &zero);
    if (!count)
        return 0;
    call->sequence = __sync_add_and_fetch(count, 1);
    call->is_absolute = birth && birth->generation == hit.generation;
    call->operation = hit.tag;
    call->bytes = tensor_bytes(argument(ctx, 1));
    open_call(thread, argument(ctx, 0));
    return 0;
}

// A method of the work. With a tag of 1, its argument is a std::exception_ptr.
SEC("uprobe")
int on_completion(void *ctx)
{
    struct hit hit;
    if (!take_hit(ctx, &hit))
        return 0;
    struct object work = {hit.pid, argument(ctx, 0)};
    struct call *open = bpf_map_lookup_elem(&open_calls, &work);
    if (!open)
        return 0;
    struct call call = *open;
    // After a gap, the address may be another work's.
    if (bpf_map_delete_elem(&open_calls, &work) || call.generation != hit.generation)
        return 0;
    call.completion = hit.now;
    call.failed = hit.tag && user_word(argument(ctx, 1));
    emit(&calls, &call, sizeof(call));
    return 0;
}
