// The counters of each node's two RDMA ports. mlx5_0 carries the job; mlx5_1 carries only storage.
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "sensors.h"

#define ACK_TIMEOUT 4.3
#define QUEUE_PAIRS 4

enum counter {
    SENT, RECEIVED, SEND_WAIT, CNP_SENT, CNP_HANDLED, SYMBOL_ERRORS, RECEIVE_ERRORS, DISCARDS,
    ACK_TIMEOUTS, SEQUENCE_ERRORS, COUNTERS
};

static const struct { const char *file; double most; } FILES[COUNTERS] = {
    {"counters/port_xmit_data", 0x1p63},
    {"counters/port_rcv_data", 0x1p63},
    {"counters/port_xmit_wait", 0x1p63},
    {"hw_counters/np_cnp_sent", 0x1p63},
    {"hw_counters/rp_cnp_handled", 0x1p63},
    {"counters/symbol_error", 65535},
    {"counters/port_rcv_errors", 65535},
    {"counters/port_xmit_discards", 65535},
    {"hw_counters/local_ack_timeout_err", 0x1p63},
    {"hw_counters/packet_seq_err", 0x1p63},
};

static struct port {
    double counts[COUNTERS], shown[COUNTERS];
    int files[COUNTERS];
} ports[MOST_NODES][2];

static double roughly(double value) { return value * (1 + 0.5 * uniform()); }

static void count_the_job(int node, double seconds)
{
    static struct port_totals befores[MOST_NODES];
    static double stalled_for[MOST_NODES];
    const struct port_totals *total = &port_totals[node], before = befores[node];
    const struct node *link = &machine->nodes[node];
    double *counts = ports[node][0].counts;
    double sending = total->sending_seconds - before.sending_seconds;
    double stalled = total->stalled_seconds - before.stalled_seconds;
    double lossy = total->lossy_seconds - before.lossy_seconds;
    double lost_share = link->slowdown / (1 + link->slowdown);
    befores[node] = *total;

    // Four-byte words, with the packets' headers.
    counts[SENT] = total->sent * 1.015 / 4, counts[RECEIVED] = total->received * 1.015 / 4;
    // A healthy port that sends flat out also waits for credit, and meets some congestion.
    double held = sending * (0.01 + (link->is_congested ? lost_share : 0));
    counts[SEND_WAIT] += roughly(held * 2.5e8);
    counts[CNP_HANDLED] += roughly(held * 5e4);
    counts[CNP_SENT] += roughly(held * 5e4);
    // The bad link counts the damage, and every sender across it the retransmissions.
    if (link->is_lossy) {
        counts[SYMBOL_ERRORS] += roughly(seconds * 150 * lost_share);
        counts[RECEIVE_ERRORS] += roughly(sending * 100 * lost_share);
    }
    counts[SEQUENCE_ERRORS] += roughly(lossy * 60);
    double timeouts = floor(stalled_for[node] / ACK_TIMEOUT);
    stalled_for[node] = stalled ? stalled_for[node] + stalled : 0;
    if (floor(stalled_for[node] / ACK_TIMEOUT) > timeouts)
        counts[ACK_TIMEOUTS] += QUEUE_PAIRS;
    if (link->is_down && stalled && stalled_for[node] == stalled) // What it had queued.
        counts[DISCARDS] += roughly(40);
}

static void count_storage(int node, double seconds)
{
    double *counts = ports[node][1].counts;
    counts[SENT] += roughly(seconds * 2e6 / 4), counts[RECEIVED] += roughly(seconds * 60e6 / 4);
    double errors = machine->nodes[node].stray_errors * seconds;
    counts[RECEIVE_ERRORS] += errors, counts[ACK_TIMEOUTS] += errors;
}

// In place, because readers keep these files open. No counter falls, so none gets shorter.
static void show(int node, int device)
{
    struct port *port = &ports[node][device];
    for (int counter = 0; counter < COUNTERS; counter++) {
        char text[128];
        double value = fmin(floor(port->counts[counter]), FILES[counter].most);
        if (port->files[counter] && value == port->shown[counter])
            continue;
        if (!port->files[counter]) {
            sprintf(text, "node%d/sys/class/infiniband/mlx5_%d/ports/1/%s", node, device, FILES[counter].file);
            port->files[counter] = open(text, O_WRONLY | O_CREAT, 0644);
        }
        if (pwrite(port->files[counter], text, sprintf(text, "%.0f\n", value), 0) > 0)
            port->shown[counter] = value;
    }
}

void publish_ports(double seconds)
{
    for (int node = 0; node < machine->node_count; node++) {
        count_the_job(node, seconds);
        count_storage(node, seconds);
        show(node, 0), show(node, 1);
    }
}
