// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Owns the maps that all objects share.
#include "uprobe.h"
#include "waits.h"

// A loader worker is its rank's from its first instruction, not from when the agent notices it.
SEC("tp_btf/sched_process_fork")
int on_fork(u64 *args)
{
    struct task_struct *parent = (void *)args[0], *child = (void *)args[1];
    if (child->pid != child->tgid)
        return 0;
    u32 pid = pid_of(child);
    struct watch *inherited = watch_of(parent);
    if (inherited)
        bpf_map_update_elem(&watched, &pid, inherited, ANY);
    else
        bpf_map_delete_elem(&watched, &pid); // A reused pid inherits nothing from its last owner.
    return 0;
}

// Attached to a throwaway child, to learn what a hit costs and whether return probes are safe.
SEC("uprobe")
int on_trial(void *ctx)
{
    struct hit hit;
    take_hit(ctx, &hit);
    return 0;
}
