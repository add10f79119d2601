// Streams: what starts when, how long it takes, and what load it puts on its GPU.
#define _GNU_SOURCE
#include "engine.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define LAUNCH_LATENCY 4e-6
#define KERNEL_GAP 1.5e-6
#define ILLEGAL_ADDRESS 700

static const struct load LOADS[] = {
    [TENSOR_GEMM] = {1, 0.96, 0.17, 0.72, 0.22, 0.88},
    [PLAIN_GEMM] = {1, 0.97, 0.25, 0, 0.08, 0.75},
    [ELEMENTWISE] = {1, 0.93, 0.78, 0, 0.82, 0.55},
    [TIMER] = {1, 1, 0.5, 0, 0, 0.27}, // Also any kernel that loops for ever.
    [FAULTY] = {1},
};

struct machine *machine;
double device_time;
struct gpu_totals gpu_totals[MOST_GPUS];

static struct stream streams[MOST_CONTEXTS][MOST_CHANNELS];
static struct {
    double bias, drift;             // Of its kernels' times.
    struct stream *computing;       // A list of those whose kernels run.
    struct stream *hanger;          // Whose kernel never ends.
    double nccl_share;              // Of its SMs, which NCCL's kernels hold.
} gpus[MOST_GPUS];
static unsigned short random_state[3];

double uniform(void) { return 2 * erand48(random_state) - 1; }

double gaussian(void) { return uniform() + uniform() + uniform(); }

void engine_start(struct machine *shared, long seed)
{
    machine = shared;
    device_time = now();
    seed = (seed + 1) * 0x9E3779B97F4A7C15 >> 16;
    memcpy(random_state, &seed, sizeof(random_state));
    for (int gpu = 0; gpu < machine->gpu_count; gpu++)
        gpus[gpu].bias = 0.012 * uniform();
}

static bool has_reached(const struct context *context, const struct command *wait)
{
    uint64_t value = 0;
    struct iovec here = {&value, sizeof(value)}, there = {(void *)wait->value.address, sizeof(value)};
    if (context->pid == SAME_PROCESS)
        value = *(volatile uint64_t *)wait->value.address;
    else if (context->pid)
        process_vm_readv(context->pid, &here, 1, &there, 1, 0);
    return value >= wait->value.at_least;
}

static struct load on_share(struct load load, double share)
{
    return (struct load){1, load.sm * share, load.occupancy * share, load.tensor * share,
                         load.dram * share, 0.02 + load.power * share};
}

// A kernel that fills the GPU leaves room for blocks that need other units, or for a small grid.
static bool keeps_out(const struct stream *running, const struct stream *stream, const struct command *command)
{
    if (running->stuck)
        return running->stuck == FULL_GRID;
    enum profile its = running->running->kernel.profile, own = command->kernel.profile;
    bool excludes = its == own || its == TIMER || own == TIMER || running->context != stream->context;
    return excludes && running->demand == 1 && command->kernel.sm_share == 1;
}

// Kernels that together ask for more than the GPU has all slow down, for as long as they overlap.
static void share_out(struct stream *computing)
{
    double demand = 0;
    for (struct stream *s = computing; s; s = s->next_computing)
        demand += s->demand;
    for (struct stream *s = computing; s; s = s->next_computing) {
        double change = fmax(1, demand) / s->stretch;
        if (change == 1 || s->stuck || s->running->kernel.profile == TIMER)
            continue;
        s->ends = device_time + (s->ends - device_time) * change;
        s->stretch = fmax(1, demand);
        s->load.occupancy /= change, s->load.tensor /= change, s->load.dram /= change, s->load.power /= change;
    }
}

static bool start_kernel(struct stream *stream, struct command *command)
{
    const struct gpu *faults = &machine->gpus[stream->context->gpu];
    typeof(gpus[0]) *gpu = &gpus[stream->context->gpu];
    double share = command->kernel.sm_share, seconds = command->kernel.seconds;
    if (faults->stuck == IDLE_STREAM)
        return false;
    for (struct stream *other = gpu->computing; other; other = other->next_computing)
        if (keeps_out(other, stream, command))
            return false;

    if (command->kernel.profile != TIMER) {
        seconds *= 1 + gpu->bias + gpu->drift + 0.02 * gaussian();
        if (uniform() > 0.996) // Now and then one is far off.
            seconds *= 1.3;
    }
    if (share == 1) {
        share -= gpu->nccl_share;
        seconds /= share;
    }
    stream->load = on_share(LOADS[command->kernel.profile], share);
    // The same arithmetic and the same bytes, spread over a longer time.
    stream->load.tensor /= 1 + faults->slowdown;
    stream->load.dram /= 1 + faults->slowdown;
    if (faults->power_falls)
        stream->load.power /= 1 + faults->slowdown;
    // An intruder's time slices stretch the kernel, and keep the GPU as busy as it would.
    stream->ends = device_time + seconds * (1 + faults->slowdown) * (1 + faults->intruder_load);

    stream->demand = command->kernel.sm_share;
    if (faults->stuck && !gpu->hanger) {
        gpu->hanger = stream;
        stream->stuck = faults->stuck;
        stream->ends = INFINITY;
        bool fills = stream->stuck == FULL_GRID;
        stream->demand = fills;
        stream->load = on_share(LOADS[TIMER], fills ? 1 - gpu->nccl_share : 1. / MODELS[machine->model].sms);
    }
    stream->running = command, stream->stretch = 1;
    stream->next_computing = gpu->computing, gpu->computing = stream;
    share_out(gpu->computing);
    return true;
}

static void start_copy(struct stream *stream, const struct command *command)
{
    int gpu = stream->context->gpu;
    double rate = MODELS[machine->model].pcie_rate / (1 + machine->gpus[gpu].pcie_slowdown);
    stream->ends = device_time + 2e-6 + command->copy.bytes / rate * (1 + 0.02 * gaussian());
    stream->load = (struct load){.dram = 0.02, .power = 0.02};
}

// NCCL's kernel holds its SMs and polls, whether or not its peers have come.
static bool start_transfers(struct stream *stream, const struct command *first)
{
    typeof(gpus[0]) *gpu = &gpus[stream->context->gpu];
    if (gpu->hanger && gpu->hanger->stuck == FULL_GRID)
        return false;
    uint64_t bytes = 0;
    stream->parts_left = first->parts;
    for (int part = 0; part < first->parts; part++) {
        const struct command *command = &stream->channel->queue[(stream->channel->head + part) % QUEUE_LENGTH];
        bytes += command->transfer.bytes;
        fabric_post(stream, &command->transfer);
    }
    double share = fmin(16, 1 + bytes / (128 << 10)) / MODELS[machine->model].sms;
    share = fmin(share, (0.75 - gpu->nccl_share) / 2);
    stream->load = (struct load){1, share, share * 0.28, 0, 0.002, 0.02 + share * 0.25};
    stream->ends = INFINITY;
    gpu->nccl_share += share;
    return true;
}

static bool start(struct stream *stream, struct command *command)
{
    struct context *context = stream->context;
    stream->ends = device_time;
    stream->load = (struct load){};
    switch (command->kind) {
    case MARK: context->stamps[command->stamp] = device_time; return true;
    case WAIT_EVENT: return context->channels[command->event.channel].head >= command->event.position;
    case WAIT_VALUE: return has_reached(context, command);
    case KERNEL: return start_kernel(stream, command);
    case COPY: start_copy(stream, command); return true;
    case TRANSFER: return start_transfers(stream, command);
    }
    return true;
}

static void finish(struct stream *stream)
{
    struct command *command = stream->running;
    int number = stream->context->gpu;
    typeof(gpus[0]) *gpu = &gpus[number];
    for (struct stream **link = &gpu->computing; *link; link = &(*link)->next_computing)
        if (*link == stream) {
            *link = stream->next_computing;
            share_out(gpu->computing);
            break;
        }
    stream->context->traces[command->trace].end = device_time;
    if (gpu->hanger == stream)
        gpu->hanger = NULL;
    if (command->kind == TRANSFER)
        gpu->nccl_share -= stream->load.sm;
    if (command->kind == COPY)
        *(command->copy.to_host ? &gpu_totals[number].pcie_sent : &gpu_totals[number].pcie_received) +=
            command->copy.bytes;
    if (command->kind == KERNEL && command->kernel.profile == FAULTY)
        stream->context->error = ILLEGAL_ADDRESS;
    if (command->kind >= KERNEL) // Which also gives other streams their turn.
        stream->rests_until = device_time + KERNEL_GAP;
    stream->running = NULL;
    stream->stuck = NOT_STUCK;
    stream->channel->head += command->parts;
}

static bool has_ended(const struct stream *stream)
{
    if (stream->stuck)
        return machine->gpus[stream->context->gpu].stuck != stream->stuck;
    return stream->running->kind == TRANSFER ? !stream->parts_left : stream->ends <= device_time;
}

// Takes the stream as far as it can go at this instant, and lowers `next` to when it can go on.
static bool step(struct stream *stream, double *next)
{
    struct channel *channel = stream->channel;
    for (bool moved = false;; moved = true) {
        if (stream->running) {
            if (!has_ended(stream))
                return *next = fmin(*next, stream->ends), moved;
            finish(stream);
        } else {
            if (channel->head == channel->tail)
                return moved;
            struct command *command = &channel->queue[channel->head % QUEUE_LENGTH];
            double ready = fmax(command->submitted + LAUNCH_LATENCY, stream->rests_until);
            if (ready > device_time)
                return *next = fmin(*next, ready), moved;
            if (!start(stream, command))
                return moved;
            stream->running = command;
            stream->context->traces[command->trace].start = device_time;
        }
    }
}

static void add(struct load *sum, const struct load *load, double times)
{
    sum->busy += times * fmin(1, load->busy);
    sum->sm += times * fmin(1, load->sm);
    sum->occupancy += times * fmin(1, load->occupancy);
    sum->tensor += times * fmin(1, load->tensor);
    sum->dram += times * fmin(1, load->dram);
    sum->power += times * fmin(1, load->power);
}

static void run(struct stream **active, int count, double until)
{
    struct load loads[MOST_GPUS];
    memset(loads, 0, machine->gpu_count * sizeof(*loads));
    for (int i = 0; i < count; i++)
        if (active[i]->running)
            add(&loads[active[i]->context->gpu], &active[i]->load, 1);
    double seconds = until - device_time;
    device_time = until;
    fabric_run(seconds, loads);
    for (int gpu = 0; gpu < machine->gpu_count; gpu++)
        add(&gpu_totals[gpu].seconds, &loads[gpu], seconds);
}

// Each GPU's speed wanders by about half a per cent, over some ten seconds.
static void drift(double seconds)
{
    double kept = exp(-seconds / 10);
    for (int gpu = 0; gpu < machine->gpu_count; gpu++)
        gpus[gpu].drift = gpus[gpu].drift * kept + 0.004 * sqrt(1 - kept * kept) * gaussian();
}

void engine_advance(double until)
{
    static struct stream *active[MOST_CONTEXTS * MOST_CHANNELS];
    int count = 0;
    for (int c = 0; c < MOST_CONTEXTS; c++) {
        struct context *context = &machine->contexts[c];
        for (int s = 0; context->is_open && s < context->channel_count; s++)
            if (context->channels[s].head != context->channels[s].tail) {
                active[count] = &streams[c][s];
                active[count]->context = context;
                active[count++]->channel = &context->channels[s];
            }
    }
    drift(until - device_time);
    fabric_notice_aborts();
    for (;;) {
        double next;
        for (bool moved = true; moved;) {
            moved = false, next = until;
            for (int i = 0; i < count; i++)
                moved |= step(active[i], &next);
        }
        if (device_time >= until)
            return;
        run(active, count, fmin(next, fabric_plan()));
    }
}

void engine_close(struct context *context)
{
    for (int s = 0; s < context->channel_count; s++) {
        struct stream *stream = &streams[context - machine->contexts][s];
        fabric_drop(stream);
        if (stream->running)
            finish(stream);
        context->channels[s].head = context->channels[s].tail = 0;
    }
    context->channel_count = context->error = context->memory_used = context->pid = 0;
    context->network_queued = context->network_done = 0;
    context->is_open = false;
}
