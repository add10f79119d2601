// The memory that the ranks' drivers share with the device process. Times are seconds on
// CLOCK_MONOTONIC. Nothing here is locked, so that a stopped rank cannot hold the devices up.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum {
    MOST_NODES = 8,
    MOST_GPUS = 16,
    MOST_CONTEXTS = 32,
    MOST_CHANNELS = 32,
    MOST_RANKS = 16,
    MOST_MEETINGS = 4096,
    MOST_TIMED_EVENTS = 1 << 16,
    MOST_TRACES = 1 << 16,
    QUEUE_LENGTH = 1024,
};

struct model {
    const char *name;
    int major, sms, l2_mib;
    double tensor_flops, plain_flops;                   // A second, as large GEMMs reach.
    double memory_rate, nvlink_rate, pcie_rate, port_rate; // Bytes a second.
    double idle_watts, limit_watts;
};

static const struct model MODELS[] = {
    {"Virtual H100", 9, 132, 50, 620e12, 50e12, 2.8e12, 360e9, 52e9, 46e9, 115, 700},
    {"Virtual A100", 8, 108, 40, 250e12, 18e12, 1.7e12, 230e9, 25e9, 23e9, 72, 400},
};
#define MEMORY_BYTES (80UL << 30)

enum kind { MARK, WAIT_EVENT, WAIT_VALUE, KERNEL, COPY, TRANSFER };
enum profile { TENSOR_GEMM, PLAIN_GEMM, ELEMENTWISE, TIMER, FAULTY };
enum operation {
    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_TO_ALL, GATHER, SCATTER, SEND, RECV
};

// One rank's part in a collective, or one end of a send.
struct transfer {
    int meeting, rank, operation;
    int peer; // Or the root.
    uint64_t bytes;
};

// What a tool is told of a command. The device does not read it.
struct label {
    enum { A_KERNEL, A_COPY, A_MEMSET } kind;
    const void *kernel; // The job's own, where there is no name.
    const char *name;
    unsigned grid[3], block[3], shared_bytes;
    uint64_t bytes;
    uint8_t from, to; // Places of memory.
};

struct command {
    enum kind kind;
    int parts; // A group's transfers are one kernel: this many commands, from the first on.
    double submitted;
    int trace; // Where it leaves its times for a tool. Nobody reads number 0.
    struct label label;
    union {
        int stamp; // Where a mark leaves its time. 0 is for events without timing.
        struct { int channel; uint64_t position; } event;
        struct { uint64_t address, at_least; } value;
        struct { enum profile profile; double seconds, sm_share; } kernel;
        struct { uint64_t bytes; bool to_host; } copy;
        struct transfer transfer;
    };
};

// A stream's launch queue. The host moves the tail, and the device moves the head past what is done.
struct channel {
    _Atomic uint64_t head, tail;
    struct command queue[QUEUE_LENGTH];
};

enum { SAME_PROCESS = -1 }; // The pid of a driver that has a GPU to itself.

// One process on one GPU. The process holds a lock on the file's byte of the same number.
struct context {
    _Atomic bool is_open;
    int gpu, device; // Its number in the machine, and on its node.
    int pid; // 0 until the device process has found it.
    _Atomic int channel_count, error;
    _Atomic uint64_t memory_used;
    _Atomic uint32_t network_queued, network_done; // Transfers that need NCCL's proxy.
    double stamps[MOST_TIMED_EVENTS];
    struct { _Atomic double start, end; } traces[MOST_TRACES];
    struct channel channels[MOST_CHANNELS];
};

// Where the members of a communicator, or of a split, find each other.
struct meeting {
    _Atomic uint64_t name;
    _Atomic int size, joined;
    struct member {
        int gpu, color, key;
        _Atomic bool is_connecting, has_aborted, has_timed_out;
        uint32_t collectives, sent[MOST_RANKS], received[MOST_RANKS]; // The device counts these.
    } members[MOST_RANKS];
};

enum stuck { NOT_STUCK, FULL_GRID, ONE_BLOCK, IDLE_STREAM };

// The faults are all doubles, and 0 on healthy hardware.
struct gpu {
    int node;
    double slowdown, power_falls, stuck, pcie_slowdown, intruder_pid, intruder_load, memory_taken;
};

struct node {
    double slowdown, is_down, is_congested, is_lossy, stray_errors;
};

struct machine {
    int model, node_count, gpu_count;
    struct gpu gpus[MOST_GPUS];
    struct node nodes[MOST_NODES];
    struct meeting meetings[MOST_MEETINGS];
    struct context contexts[MOST_CONTEXTS];
};

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The nodes that a transfer touches, a bit for each.
static inline unsigned nodes_of(const struct machine *machine, const struct transfer *transfer)
{
    const struct meeting *meeting = &machine->meetings[transfer->meeting];
    unsigned nodes = 0;
    for (int rank = 0; rank < meeting->size; rank++)
        if (transfer->operation < SEND || rank == transfer->rank || rank == transfer->peer)
            nodes |= 1u << machine->gpus[meeting->members[rank].gpu].node;
    return nodes;
}

static inline bool are_several(unsigned nodes) { return nodes & (nodes - 1); }
