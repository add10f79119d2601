// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How long watched threads spend freeing memory before they may have some.
enum { CGROUP, DIRECT, KINDS };
#define STALL_KINDS KINDS
#include "stalls.h"

INLINE int begin(u32 kind)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct watch *watch = watch_of(task);
    if (watch)
        begin_stall(task, watch, kind);
    return 0;
}

INLINE int end(void)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct stall *stall = stall_of(task);
    if (stall)
        end_stall(task, stall, bpf_ktime_get_ns());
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
