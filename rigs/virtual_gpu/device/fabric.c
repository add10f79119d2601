// Collectives and sends. Their parts meet when the devices reach them, in the order of each
// communicator, and then share the links. Parts that do not agree wait for ever.
#include <math.h>
#include <stddef.h>

#include "engine.h"

// NCCL's defaults: seven retries, each after 4.096 us * 2^20.
#define RETRY_SECONDS (7 * 4.3)
#define MOST_PARTS 8192

struct part {
    struct stream *stream;
    struct transfer transfer;
    uint32_t sequence;
    unsigned nodes;
    bool is_moving;
    // The parts of one transfer hold the same values, and so end together.
    double bytes, left, rate, pcie_slowdown, ends, stalled;
    int member_count;
};

struct port_totals port_totals[MOST_NODES];
static struct part parts[MOST_PARTS];
static int part_count;

static struct member *member_of(const struct part *part)
{
    return &machine->meetings[part->transfer.meeting].members[part->transfer.rank];
}

static void end(struct part *part)
{
    part->stream->parts_left--;
    part->stream->context->network_done += are_several(part->nodes);
    *part = parts[--part_count];
}

static bool match(const struct part *one, const struct part *other)
{
    const struct transfer *a = &one->transfer, *b = &other->transfer;
    if (a->meeting != b->meeting || one->sequence != other->sequence || a->bytes != b->bytes)
        return false;
    if (a->operation < SEND)
        return a->operation == b->operation && a->peer == b->peer;
    bool are_opposite = b->operation == SEND + RECV - a->operation;
    return one == other || (are_opposite && a->peer == b->rank && a->rank == b->peer);
}

// What passes through each link of a ring.
static double bytes_on_a_link(const struct transfer *transfer, int size)
{
    switch (transfer->operation) {
    case ALL_REDUCE: return 2.0 * transfer->bytes * (size - 1) / size;
    case BROADCAST: case REDUCE: case SEND: case RECV: return transfer->bytes;
    default: return (double)transfer->bytes * (size - 1);
    }
}

static void meet(struct part *newcomer)
{
    struct part *met[MOST_RANKS];
    int count = 0, size = machine->meetings[newcomer->transfer.meeting].size;
    int wanted = newcomer->transfer.operation < SEND ? size : 2;
    double pcie_slowdown = 0;
    for (struct part *part = parts; part < parts + part_count && count < wanted; part++)
        if (!part->is_moving && match(newcomer, part)) {
            met[count++] = part;
            pcie_slowdown = fmax(pcie_slowdown, machine->gpus[member_of(part)->gpu].pcie_slowdown);
        }
    if (count < wanted)
        return;
    const struct model *model = &MODELS[machine->model];
    bool crosses = are_several(newcomer->nodes);
    double bytes = bytes_on_a_link(&newcomer->transfer, size);
    double latency = (crosses ? 12e-6 : 4e-6) + count * (crosses ? 3e-6 : 1e-6);
    double work = bytes + latency * (crosses ? model->port_rate : model->nvlink_rate);
    work *= 1 + fabs(gaussian()) * (crosses ? 0.05 : 0.015);
    for (int i = 0; i < count; i++) {
        met[i]->is_moving = true;
        met[i]->left = work;
        met[i]->bytes = bytes / work; // For each unit of work.
        met[i]->pcie_slowdown = pcie_slowdown;
        met[i]->member_count = count;
    }
}

void fabric_post(struct stream *stream, const struct transfer *transfer)
{
    struct part *part = &parts[part_count++];
    *part = (struct part){stream, *transfer, .nodes = nodes_of(machine, transfer)};
    struct member *member = member_of(part);
    part->sequence = transfer->operation == SEND   ? member->sent[transfer->peer]++
                     : transfer->operation == RECV ? member->received[transfer->peer]++
                                                   : member->collectives++;
    if (member->has_aborted || part_count == MOST_PARTS)
        end(part);
    else
        meet(part);
}

void fabric_drop(struct stream *stream)
{
    for (int i = part_count; i--;)
        if (parts[i].stream == stream)
            end(&parts[i]);
}

// An abort ends the member's own kernels. Its peers are not told.
void fabric_notice_aborts(void)
{
    for (int i = part_count; i--;)
        if (member_of(&parts[i])->has_aborted)
            end(&parts[i]);
}

#define FOR_EACH_NODE(node, nodes) \
    for (int node = 0; node < machine->node_count; node++) \
        if ((nodes) >> node & 1)

enum { OUT = 1, IN = 2 };

// Links are full duplex. A collective uses both directions at each node, and a send only one.
static int directions(const struct part *part, int node)
{
    if (part->transfer.operation < SEND)
        return OUT | IN;
    bool is_own = machine->gpus[member_of(part)->gpu].node == node;
    return is_own == (part->transfer.operation == SEND) ? OUT : IN;
}

double fabric_plan(void)
{
    const struct model *model = &MODELS[machine->model];
    double senders[MOST_NODES] = {}, receivers[MOST_NODES] = {}, first = INFINITY;
    for (struct part *part = parts; part < parts + part_count; part++)
        if (part->is_moving && are_several(part->nodes))
            FOR_EACH_NODE(node, part->nodes) {
                senders[node] += directions(part, node) & OUT ? 1. / part->member_count : 0;
                receivers[node] += directions(part, node) & IN ? 1. / part->member_count : 0;
            }
    for (struct part *part = parts; part < parts + part_count; part++) {
        if (!part->is_moving)
            continue;
        part->rate = model->nvlink_rate;
        if (are_several(part->nodes)) {
            part->rate = model->pcie_rate / (1 + part->pcie_slowdown);
            FOR_EACH_NODE(node, part->nodes) {
                const struct node *link = &machine->nodes[node];
                int ways = directions(part, node);
                double users = fmax(ways & OUT ? senders[node] : 0, ways & IN ? receivers[node] : 0);
                double rate = model->port_rate / fmax(1, users) / (1 + link->slowdown);
                part->rate = link->is_down ? 0 : fmin(part->rate, rate);
            }
        }
        part->ends = part->rate ? device_time + part->left / part->rate : INFINITY;
        first = fmin(first, part->ends);
    }
    return first;
}

// A ring enters and leaves each node once, so the node's members share that between them.
static void count_traffic(const struct part *part, int gpu, double bytes)
{
    const struct meeting *meeting = &machine->meetings[part->transfer.meeting];
    int node = machine->gpus[gpu].node, neighbours = 0, operation = part->transfer.operation;
    for (int rank = 0; rank < meeting->size && operation < SEND; rank++)
        neighbours += machine->gpus[meeting->members[rank].gpu].node == node;
    bytes /= neighbours ?: 1;
    if (operation != RECV)
        port_totals[node].sent += bytes, gpu_totals[gpu].pcie_sent += bytes;
    if (operation != SEND)
        port_totals[node].received += bytes, gpu_totals[gpu].pcie_received += bytes;
}

void fabric_run(double seconds, struct load *loads)
{
    const struct model *model = &MODELS[machine->model];
    unsigned sending = 0, stalled = 0, lossy = 0;
    for (int i = part_count; i--;) {
        struct part *part = &parts[i];
        if (!part->is_moving)
            continue;
        int gpu = member_of(part)->gpu;
        double rate = part->rate * part->bytes;
        loads[gpu].dram += 2 * rate / model->memory_rate;
        loads[gpu].power += 0.15 * rate / model->nvlink_rate;
        if (are_several(part->nodes)) {
            count_traffic(part, gpu, rate * seconds);
            *(part->rate ? &sending : &stalled) |= part->nodes;
            FOR_EACH_NODE(node, part->nodes)
                lossy |= machine->nodes[node].is_lossy ? part->nodes : 0;
        }
        part->left = fmax(0, part->left - part->rate * seconds);
        part->stalled = part->rate ? 0 : part->stalled + seconds;
        if (part->stalled > RETRY_SECONDS)
            member_of(part)->has_timed_out = true;
        if (part->ends <= device_time && !member_of(part)->has_timed_out)
            end(part);
        else if (member_of(part)->has_timed_out)
            part->is_moving = false;
    }
    FOR_EACH_NODE(node, sending | stalled) {
        port_totals[node].sending_seconds += seconds * (sending >> node & 1);
        port_totals[node].stalled_seconds += seconds * (stalled >> node & 1);
        port_totals[node].lossy_seconds += seconds * (lossy >> node & 1);
    }
}
