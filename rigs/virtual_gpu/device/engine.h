// The devices, as a simulation of discrete events. It runs in the device process, or inside a
// driver that has a GPU to itself.
#pragma once
#include "machine.h"

#pragma GCC visibility push(hidden)

// What a GPU is doing, as shares of what it can. Power is the share of the range above idle.
struct load {
    double busy, sm, occupancy, tensor, dram, power;
};

// Running totals, which the sensors read.
struct gpu_totals {
    struct load seconds;
    double pcie_sent, pcie_received;
};

struct port_totals {
    double sent, received;
    double sending_seconds;
    double stalled_seconds; // With packets that nobody acknowledges.
    double lossy_seconds;   // Sending through a lossy link, its own or a peer's.
};

// The device's side of a channel.
struct stream {
    struct context *context;
    struct channel *channel;
    struct command *running;
    double ends, rests_until;
    struct load load;
    enum stuck stuck;
    int parts_left;
    // Of a kernel: how much of the GPU it asks for, and how much longer its neighbours make it.
    double demand, stretch;
    struct stream *next_computing;
};

extern struct machine *machine;
extern double device_time;
extern struct gpu_totals gpu_totals[MOST_GPUS];
extern struct port_totals port_totals[MOST_NODES];

void engine_start(struct machine *shared, long seed);
// Plays everything that happens up to that time. How often it is called changes no outcome.
void engine_advance(double until);
void engine_close(struct context *context);

void fabric_post(struct stream *stream, const struct transfer *transfer);
void fabric_drop(struct stream *stream);
void fabric_notice_aborts(void);
// Sets each transfer's rate, and gives the time at which the first will end.
double fabric_plan(void);
void fabric_run(double seconds, struct load *loads);

double uniform(void); // From -1 to 1.
double gaussian(void);

#pragma GCC visibility pop
