// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Counts the packets that netfilter or a tc filter drops, by interface. No counter shows them.
#include "common.h"

struct net { struct ns_common ns; } KERNEL_STRUCT;
typedef struct { struct net *net; } KERNEL_STRUCT possible_net_t;
struct net_device { int ifindex; possible_net_t nd_net; } KERNEL_STRUCT;
struct dst_entry { struct net_device *dev; } KERNEL_STRUCT;
struct sk_buff { struct net_device *dev; unsigned long _skb_refdst; } KERNEL_STRUCT;

// libbpf looks the numbers up in the running kernel.
enum skb_drop_reason {
    SKB_DROP_REASON_NETFILTER_DROP = 1,
    SKB_DROP_REASON_TC_INGRESS,
    SKB_DROP_REASON_TC_EGRESS,
};
#define LOOK_UP(name, what) __builtin_preserve_enum_value(*(enum skb_drop_reason *)name, what)
#define IS_REASON(name) (LOOK_UP(name, 0) && (u32)args[2] == LOOK_UP(name, 1))
#define READ(field) ({ __typeof__(field) value = 0; bpf_probe_read_kernel(&value, sizeof(value), &(field)); value; })

struct interface { u32 namespace, number; };
MAP(dropped, LRU_HASH, struct interface, u64, 1024);

SEC("tp_btf/kfree_skb")
int on_drop(u64 *args)
{
    if (!IS_REASON(SKB_DROP_REASON_NETFILTER_DROP) && !IS_REASON(SKB_DROP_REASON_TC_INGRESS) &&
        !IS_REASON(SKB_DROP_REASON_TC_EGRESS))
        return 0;
    struct sk_buff *packet = (void *)args[0];
    struct net_device *device = READ(packet->dev);
    if (!device) { // It was made here, and has a route but no interface yet.
        struct dst_entry *route = (void *)(READ(packet->_skb_refdst) & ~1UL);
        device = READ(route->dev);
    }
    struct net *net = READ(device->nd_net.net);
    struct interface interface = {READ(net->ns.inum), READ(device->ifindex)};
    u64 none = 0, *count = value_or(&dropped, &interface, &none);
    if (count)
        ADD(*count, 1);
    return 0;
}
