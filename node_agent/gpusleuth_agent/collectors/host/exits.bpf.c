// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The end of each watched process, with the status that its parent's wait() will return.
#include "common.h"

#define GROUP_EXIT 0x4 // SIGNAL_GROUP_EXIT
#define STOP_SIGNALS (1 << 1 | 1 << 2 | 1 << 15) // SIGHUP, SIGINT and SIGTERM
#define LONGEST_SHUTDOWN_NS 600000000000ULL

typedef struct { int counter; } KERNEL_STRUCT atomic_t;
struct signal_struct { atomic_t live; int group_exit_code; u32 flags; } KERNEL_STRUCT;
struct task_struct___exit { int exit_code; struct signal_struct *signal; } KERNEL_STRUCT;

struct exit { u64 at; u32 pid, owner, status, asked; };
// Apart, so that a storm of short-lived helpers cannot crowd a rank's own exit out.
RING(rank_exits, 1 << 16);
RING(helper_exits, 1 << 14);

// A job that is told to stop may catch the signal, and then end in any way.
struct request { u64 at, signal; };
MAP(requests, LRU_HASH, u32, struct request, 1024);

SEC("tp_btf/signal_deliver")
int on_signal(u64 *args)
{
    struct task_struct *task = bpf_get_current_task_btf();
    u32 signal = args[0], pid = pid_of(task);
    if (signal < 32 && STOP_SIGNALS >> signal & 1 && watch_of(task))
        bpf_map_update_elem(&requests, &pid, &(struct request){bpf_ktime_get_ns(), signal}, ANY);
    return 0;
}

SEC("tp_btf/sched_process_exit")
int on_exit(u64 *args)
{
    struct task_struct *task = (void *)args[0];
    struct signal_struct *signal = ((struct task_struct___exit *)task)->signal;
    if (signal->live.counter) // A process ends with its last thread, which need not be its first.
        return 0;
    struct watch *watch = watch_of(task);
    if (!watch)
        return 0;
    struct exit exit = {bpf_ktime_get_ns(), pid_of(task), watch->owner};
    exit.status = signal->flags & GROUP_EXIT
                      ? signal->group_exit_code
                      : ((struct task_struct___exit *)task->group_leader)->exit_code;
    struct request *request = bpf_map_lookup_elem(&requests, &exit.pid);
    if (request && exit.at - request->at < LONGEST_SHUTDOWN_NS)
        exit.asked = request->signal;
    bpf_map_delete_elem(&requests, &exit.pid);
    if (exit.pid == exit.owner)
        emit(&rank_exits, &exit, sizeof(exit));
    else
        emit(&helper_exits, &exit, sizeof(exit));
    return 0;
}
