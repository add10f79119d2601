// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// What every BPF program here needs. It stands in for vmlinux.h and libbpf's headers, so that the
// package builds where neither is installed.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
typedef _Bool bool;
#define true 1
#define false 0
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline, unused))
// libbpf finds the fields of such a struct by name in the running kernel: declare only those used.
#define KERNEL_STRUCT __attribute__((preserve_access_index))
#define FIELD_EXISTS(field) __builtin_preserve_field_info(field, 2)
#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), (amount)))
// Makes the compiler use this very register from here on, and not a copy that was never checked.
#define PIN(variable) asm volatile("" : "+r"(variable))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// The kernel lets only GPL-compatible programs read its memory.
char LICENSE[] SEC("license") = "GPL";

enum { HASH = 1, ARRAY = 2, PERCPU_HASH = 5, PERCPU_ARRAY = 6, LRU_HASH = 9 };
enum { ANY = 0, NOEXIST = 1, NO_PREALLOC = 1, CREATE = 1 };

#define MAP_WITH_FLAGS(name, kind, key_type, value_type, entries, flags) \
    struct {                                                             \
        int (*type)[kind];                                               \
        int (*max_entries)[entries];                                     \
        int (*map_flags)[flags];                                         \
        key_type *key;                                                   \
        value_type *value;                                               \
    } name SEC(".maps")
#define MAP(name, kind, key, value, entries) MAP_WITH_FLAGS(name, kind, key, value, entries, 0)
// A value per thread, which the kernel frees with the thread.
#define THREAD_MAP(name, value) MAP_WITH_FLAGS(name, 29, int, value, 0, NO_PREALLOC)
#define RING(name, bytes)          \
    struct {                       \
        int (*type)[27];           \
        int (*max_entries)[bytes]; \
    } name SEC(".maps")

struct ns_common { u32 inum; } KERNEL_STRUCT;
struct pid_namespace { struct ns_common ns; } KERNEL_STRUCT;
struct upid { int nr; struct pid_namespace *ns; } KERNEL_STRUCT;
struct pid { u32 level; struct upid numbers[1]; } KERNEL_STRUCT;
// For other fields, declare a flavour such as `struct task_struct___exit` and cast.
struct task_struct {
    int pid;
    int tgid;
    u32 flags;
    char comm[16];
    struct task_struct *group_leader;
    struct pid *thread_pid;
} KERNEL_STRUCT;

#define HELPER(number, result, name, ...) \
    static result (*const name)(__VA_ARGS__) __attribute__((unused)) = (void *)number
HELPER(1, void *, bpf_map_lookup_elem, void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(8, u32, bpf_get_smp_processor_id, void);
HELPER(14, u64, bpf_get_current_pid_tgid, void);
HELPER(112, long, bpf_probe_read_user, void *to, u32 size, const void *from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 size, const void *from);
HELPER(114, long, bpf_probe_read_user_str, void *to, u32 size, const void *from);
HELPER(130, long, bpf_ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(134, u64, bpf_ringbuf_query, void *ring, u64 what);
HELPER(156, void *, bpf_task_storage_get, void *map, void *task, void *value, u64 flags);
HELPER(158, struct task_struct *, bpf_get_current_task_btf, void);
HELPER(174, u64, bpf_get_attach_cookie, void *ctx);
HELPER(175, void *, bpf_task_pt_regs, struct task_struct *task);

// Set by the agent before loading. The verifier removes the code that they rule out.
const volatile struct {
    u32 pid_namespace; // The agent's, or 0 for the host's.
    u32 parts;         // Of an object that several collectors share: a bit for each that is on.
} settings SEC(".rodata.agent");

// A task's process id as the agent's /proc shows it, or 0 if it does not show it.
INLINE u32 pid_of(struct task_struct *task)
{
    if (!settings.pid_namespace)
        return task->tgid;
    struct pid *pid = task->group_leader->thread_pid;
    for (u32 level = 1; level <= 4 && level <= pid->level; level++) {
        struct { int nr; struct pid_namespace *ns; } seen = {};
        u32 inum = 0;
        bpf_probe_read_kernel(&seen, sizeof(seen), (char *)pid->numbers + level * sizeof(seen));
        bpf_probe_read_kernel(&inum, sizeof(inum), &seen.ns->ns.inum);
        if (inum == settings.pid_namespace)
            return seen.nr;
    }
    return 0;
}

// Candidates for a rank and their helpers, by pid. All objects share this map.
struct watch {
    u32 owner; // The pid that its measurements belong to: its own, or its rank's.
    u32 job;
};
MAP(watched, HASH, u32, struct watch, 16384);

INLINE struct watch *watch_of(struct task_struct *task)
{
    u32 pid = pid_of(task);
    return bpf_map_lookup_elem(&watched, &pid);
}

MAP(lost, ARRAY, u32, u64, 1);

INLINE void count_lost(void)
{
    u32 zero = 0;
    u64 *count = bpf_map_lookup_elem(&lost, &zero);
    if (count)
        ADD(*count, 1);
}

// The map's value for a key, created from `initial` if need be. A full map counts as a loss.
INLINE void *value_or(void *map, const void *key, const void *initial)
{
    void *value = bpf_map_lookup_elem(map, key);
    if (value)
        return value;
    bpf_map_update_elem(map, key, initial, NOEXIST);
    value = bpf_map_lookup_elem(map, key);
    if (!value)
        count_lost();
    return value;
}

struct ration { u64 period, bytes; };
MAP(rations, LRU_HASH, u32, struct ration, 1024);

// Global, so that the verifier walks it once however many events a program sends.
__attribute__((noinline)) int take_ration(u64 size, u64 allowance)
{
    struct watch *watch = watch_of(bpf_get_current_task_btf());
    u32 job = watch ? watch->job : 0;
    struct ration *ration = value_or(&rations, &job, &(struct ration){});
    if (!ration)
        return false;
    u64 period = bpf_ktime_get_ns() >> 29;
    if (ration->period != period)
        *ration = (struct ration){period};
    ration->bytes += size;
    return ration->bytes <= allowance;
}

// All jobs share a ring. So that one job's flood cannot crowd the others out, the last quarter is
// rationed: the running thread's job gets a 32nd of the ring in each half second.
INLINE bool has_room(void *ring, u64 size)
{
    const u64 unread = 0, capacity = 1;
    u64 bytes = bpf_ringbuf_query(ring, capacity);
    return bpf_ringbuf_query(ring, unread) < bytes - bytes / 4 || take_ration(size, bytes / 32);
}

// Says whether it was sent. The agent drains rings once per window, so it is never woken.
INLINE bool emit(void *ring, void *event, u64 size)
{
    const u64 no_wakeup = 1;
    if (has_room(ring, size) && !bpf_ringbuf_output(ring, event, size, no_wakeup))
        return true;
    count_lost();
    return false;
}
