// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The longest that chosen interfaces' send queues get in each tick, summed over an interface's
// queues. This runs for every queued packet, so it leaves at once where nothing else is waiting.
#include "timeline.h"

struct net { struct ns_common ns; } KERNEL_STRUCT;
typedef struct { struct net *net; } KERNEL_STRUCT possible_net_t;
struct net_device { int ifindex; possible_net_t nd_net; } KERNEL_STRUCT;
struct netdev_queue { struct net_device *dev; } KERNEL_STRUCT;
struct gnet_stats_queue { u32 backlog; } KERNEL_STRUCT;
struct Qdisc { struct gnet_stats_queue qstats; } KERNEL_STRUCT;

struct interface { u32 namespace, number; };
MAP_WITH_FLAGS(interfaces, HASH, struct interface, struct timeline, 1024, NO_PREALLOC);

// By qdisc. Only one CPU at a time takes packets from each, so nothing races.
struct peak { u64 tick, bytes; };
MAP(peaks, LRU_HASH, u64, struct peak, 4096);

SEC("tp_btf/qdisc_dequeue")
int on_dequeue(u64 *args)
{
    u32 waiting = ((struct Qdisc *)args[0])->qstats.backlog;
    if (!waiting)
        return 0;
    struct net_device *device = ((struct netdev_queue *)args[1])->dev;
    struct interface interface = {device->nd_net.net->ns.inum, device->ifindex};
    struct timeline *timeline = bpf_map_lookup_elem(&interfaces, &interface);
    if (!timeline)
        return 0;
    u64 qdisc = args[0], now = bpf_ktime_get_ns();
    struct peak empty = {now / TICK_NS}, *peak = value_or(&peaks, &qdisc, &empty);
    if (!peak)
        return 0;
    if (peak->tick != empty.tick)
        *peak = empty;
    if (waiting > peak->bytes) {
        timeline_add(timeline, now, waiting - peak->bytes);
        peak->bytes = waiting;
    }
    return 0;
}
