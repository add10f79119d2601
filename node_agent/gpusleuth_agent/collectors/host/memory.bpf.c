// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long watched threads spend freeing memory before they may have some.
#include "stalls.h"

enum { CGROUP, DIRECT, KINDS };
STALL_MAPS(reclaim, KINDS);

INLINE int begin(u32 kind)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct watch *watch = watch_of(task);
    if (watch)
        begin_stall(&reclaim_ongoing, &reclaim_changes, task,
                    (struct stall){bpf_ktime_get_ns(), watch->owner, kind});
    return 0;
}

INLINE int end(void)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct stall stall;
    if (take_stall(&reclaim_ongoing, task, &stall))
        add_stall(&reclaim_stalls, &reclaim_changes, KINDS, &stall, bpf_ktime_get_ns());
    return 0;
}

SEC("tp_btf/mm_vmscan_memcg_reclaim_begin")
int on_cgroup_begin(u64 *args) { return begin(CGROUP); }

SEC("tp_btf/mm_vmscan_memcg_reclaim_end")
int on_cgroup_end(u64 *args) { return end(); }

SEC("tp_btf/mm_vmscan_direct_reclaim_begin")
int on_direct_begin(u64 *args) { return begin(DIRECT); }

SEC("tp_btf/mm_vmscan_direct_reclaim_end")
int on_direct_end(u64 *args) { return end(); }
