// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Counts retransmitted segments by socket. Most leave from a timer or a softirq, where the running
// thread says nothing about whose they are.
#include "common.h"

enum { SYN_SENT = 2, CLOSED = 7 };

struct net { struct ns_common ns; } KERNEL_STRUCT;
typedef struct { struct net *net; } KERNEL_STRUCT possible_net_t;
struct inode { unsigned long i_ino; } KERNEL_STRUCT;
struct file { struct inode *f_inode; } KERNEL_STRUCT;
struct socket { struct file *file; } KERNEL_STRUCT;
struct sock_common { possible_net_t skc_net; } KERNEL_STRUCT;
struct sock { struct sock_common __sk_common; struct socket *sk_socket; } KERNEL_STRUCT;
struct sk_buff { char cb[48]; } KERNEL_STRUCT;
struct tcp_skb_cb { u16 tcp_gso_segs; } KERNEL_STRUCT;
struct trace_event_raw_tcp_retransmit_skb { int err; } KERNEL_STRUCT;

// The rank that connected a socket. The agent finds the owners of other sockets by their inodes.
MAP(connected_by, LRU_HASH, u64, u32, 8192);
MAP(rank_namespaces, HASH, u32, u32, 1024);

// The agent starts a new round before it empties the last one, so that no count is lost.
MAP(round, ARRAY, u32, u32, 1);
struct source { u32 round, owner, namespace, inode; };
MAP(segments, HASH, struct source, u64, 1024);
MAP(node_segments, ARRAY, u32, u64, 1);

SEC("tp_btf/inet_sock_set_state")
int on_state(u64 *args)
{
    u64 socket = args[0];
    int state = args[2];
    if (state == SYN_SENT) {
        struct watch *watch = watch_of(bpf_get_current_task_btf());
        if (watch)
            bpf_map_update_elem(&connected_by, &socket, &watch->owner, ANY);
    } else if (state == CLOSED && bpf_map_lookup_elem(&connected_by, &socket)) {
        bpf_map_delete_elem(&connected_by, &socket);
    }
    return 0;
}

SEC("tp_btf/tcp_retransmit_skb")
int on_retransmit(u64 *args)
{
    // Newer kernels trace attempts that failed, too.
    if (FIELD_EXISTS(((struct trace_event_raw_tcp_retransmit_skb *)0)->err) && (int)args[2])
        return 0;
    u64 address = args[0];
    struct sock *socket = (void *)args[0];
    struct sk_buff *packet = (void *)args[1];
    u16 count = 0;
    bpf_probe_read_kernel(&count, sizeof(count), &((struct tcp_skb_cb *)packet->cb)->tcp_gso_segs);
    count = MAX(count, 1);

    u32 zero = 0, *current = bpf_map_lookup_elem(&round, &zero);
    u64 none = 0, *total = bpf_map_lookup_elem(&node_segments, &zero);
    if (!current || !total)
        return 0;
    ADD(*total, count);

    struct source source = {*current};
    u32 *owner = bpf_map_lookup_elem(&connected_by, &address);
    if (owner) {
        source.owner = *owner;
    } else {
        source.namespace = socket->__sk_common.skc_net.net->ns.inum;
        source.inode = socket->sk_socket->file->f_inode->i_ino;
        if (!source.inode || !bpf_map_lookup_elem(&rank_namespaces, &source.namespace))
            return 0;
    }
    total = value_or(&segments, &source, &none);
    if (total)
        ADD(*total, count);
    return 0;
}
