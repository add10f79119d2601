// The readings that follow the device, as lines of the stand-in NVML's script.
#include <math.h>
#include <stdio.h>

#include "sensors.h"

#define POWER_TICKS 20      // Power is the mean of the last second,
#define POWER_EVERY 2       // renewed ten times a second.
#define UTILIZATION_EVERY 4 // Use is that of the last period to have ended.
#define CONTEXT_BYTES (520UL << 20)

static struct sensor {
    double power_gain, idle_gain, activity_gain, coolant; // No two boards are alike.
    double watts[POWER_TICKS], power, temperature;
    double utilization, memory_utilization, period_seconds;
    struct load before, period_start, gpm;
} sensors[MOST_GPUS];

static void calibrate(struct sensor *s, const struct model *model)
{
    s->power_gain = 1 + 0.05 * uniform();
    s->idle_gain = 1 + 0.08 * uniform();
    s->activity_gain = 0.99 + 0.01 * uniform();
    s->temperature = s->coolant = 33 + 4 * uniform();
    for (int tick = 0; tick < POWER_TICKS; tick++)
        s->watts[tick] = s->power = model->idle_watts * s->idle_gain;
}

static void measure(struct sensor *s, const struct load *total, unsigned tick, double seconds)
{
    const struct model *model = &MODELS[machine->model];
    if (!s->power_gain)
        calibrate(s, model);
    double share = (total->power - s->before.power) / seconds * s->power_gain;
    double watts = model->idle_watts * s->idle_gain + share * (model->limit_watts - model->idle_watts);
    s->watts[tick % POWER_TICKS] = watts * (1 + 0.02 * gaussian());
    s->temperature += (s->coolant + 38 * watts / model->limit_watts - s->temperature) * fmin(1, seconds / 15);
    if (tick % POWER_EVERY == 0) {
        s->power = 1.5 * gaussian();
        for (int i = 0; i < POWER_TICKS; i++)
            s->power += s->watts[i] / POWER_TICKS;
    }

    s->period_seconds += seconds;
    if (tick % UTILIZATION_EVERY == 0) {
        s->utilization = round(100 * (total->busy - s->period_start.busy) / s->period_seconds);
        s->memory_utilization = round(100 * (total->dram - s->period_start.dram) / s->period_seconds);
        s->period_start = *total, s->period_seconds = 0;
    }

#define COUNT(what) \
    s->gpm.what += 100 * fmin(seconds, (total->what - s->before.what) * s->activity_gain * (1 + 0.02 * gaussian()))
    COUNT(sm), COUNT(occupancy), COUNT(tensor), COUNT(dram);
    s->before = *total;
}

static void list_processes(FILE *file, int gpu, double utilization)
{
    const struct gpu *faults = &machine->gpus[gpu];
    int count = 0, sharers = 0;
    unsigned long used = faults->memory_taken;
    double own = utilization / (1 + faults->intruder_load);
    for (struct context *c = machine->contexts; c < machine->contexts + MOST_CONTEXTS; c++)
        sharers += c->is_open && c->gpu == gpu;
    for (struct context *c = machine->contexts; c < machine->contexts + MOST_CONTEXTS; c++)
        if (c->is_open && c->gpu == gpu && c->pid) {
            unsigned long bytes = c->memory_used + CONTEXT_BYTES;
            fprintf(file, "process%d C %d %lu %.0f -1\n", count++, c->pid, bytes, own / sharers);
            used += bytes;
        }
    if (faults->intruder_pid) {
        fprintf(file, "process%d C %.0f %lu %.0f -1\n", count, faults->intruder_pid, CONTEXT_BYTES,
                utilization - own);
        used += CONTEXT_BYTES;
    }
    fprintf(file, "memory_used %.0f\n", fmin(used, MEMORY_BYTES - CONTEXT_BYTES));
}

static void publish(int gpu, const struct sensor *s)
{
    char path[128], partial[136];
    int per_node = machine->gpu_count / machine->node_count;
    sprintf(path, "node%d/usr/lib64/nvml-script/gpu%d.live", gpu / per_node, gpu % per_node);
    sprintf(partial, "%s.new", path);
    FILE *file = fopen(partial, "w");
    if (!file)
        return;
    const struct gpu_totals *totals = &gpu_totals[gpu];
    fprintf(file, "utilization %.0f\nmemory_utilization %.0f\n", s->utilization, s->memory_utilization);
    fprintf(file, "power_mw %.0f\ntemperature %.0f\n", s->power * 1000, s->temperature);
    fprintf(file, "memory_temperature %.0f\n", s->temperature + 6);
    fprintf(file, "pcie_sent %.0f\npcie_received %.0f\n", totals->pcie_sent, totals->pcie_received);
    fprintf(file, "gpm_at %f\ngpm_sm_total %f\ngpm_occupancy_total %f\n", device_time, s->gpm.sm, s->gpm.occupancy);
    fprintf(file, "gpm_tensor_total %f\ngpm_bandwidth_total %f\n", s->gpm.tensor, s->gpm.dram);
    fprintf(file, "gpm_sent_mib_total %f\ngpm_received_mib_total %f\n", totals->pcie_sent / (1 << 20),
            totals->pcie_received / (1 << 20));
    list_processes(file, gpu, s->utilization);
    fclose(file);
    rename(partial, path);
}

void publish_gpus(double seconds)
{
    static unsigned tick;
    tick++;
    for (int gpu = 0; gpu < machine->gpu_count; gpu++) {
        // GPUs do not renew their readings in step.
        measure(&sensors[gpu], &gpu_totals[gpu].seconds, tick + gpu, seconds);
        publish(gpu, &sensors[gpu]);
    }
}
