// The device process: every GPU and link of a machine, which go on whatever the ranks are doing.
// Usage, in the machine's folder: device MODEL NODES GPUS_PER_NODE SEED
// It takes lines of "FAULT NUMBER VALUE", answers each once it holds, and ends with its input.
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "sensors.h"

// How late a host may learn of what the device did. Device times do not depend on it.
#define TICK_NS 500000

#define FAULT(part, name) {#part "." #name, offsetof(struct machine, part##s[0].name), sizeof(struct part)}
static const struct { const char *name; size_t offset, stride; } FAULTS[] = {
    FAULT(gpu, slowdown), FAULT(gpu, power_falls), FAULT(gpu, stuck), FAULT(gpu, pcie_slowdown),
    FAULT(gpu, intruder_pid), FAULT(gpu, intruder_load), FAULT(gpu, memory_taken),
    FAULT(node, slowdown), FAULT(node, is_down), FAULT(node, is_congested), FAULT(node, is_lossy),
    FAULT(node, stray_errors),
};

static const char *obey(const char *line)
{
    char name[32];
    unsigned number;
    double value;
    if (sscanf(line, "%31s %u %lf", name, &number, &value) != 3)
        return "bad line";
    for (size_t i = 0; i < sizeof(FAULTS) / sizeof(*FAULTS); i++)
        if (!strcmp(FAULTS[i].name, name) && number < (*name == 'g' ? machine->gpu_count : machine->node_count)) {
            *(double *)((char *)machine + FAULTS[i].offset + number * FAULTS[i].stride) = value;
            return "ok";
        }
    return "no such fault";
}

// The lock tells whether a context's process lives, and its pid as this process's peers see it.
static void check_contexts(int file)
{
    for (int number = 0; number < MOST_CONTEXTS; number++) {
        struct context *context = &machine->contexts[number];
        struct flock lock = {F_WRLCK, SEEK_SET, number, 1};
        if (!context->is_open || fcntl(file, F_GETLK, &lock))
            continue;
        if (lock.l_type == F_UNLCK)
            engine_close(context);
        else
            context->pid = lock.l_pid;
    }
}

int main(int count, char **arguments)
{
    int file = open("machine", O_RDWR | O_CREAT | O_EXCL, 0666);
    if (count != 5 || file < 0 || ftruncate(file, sizeof(struct machine)))
        return perror("virtual GPU"), 1;
    struct machine *shared = mmap(0, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int per_node = atoi(arguments[3]);
    shared->model = atoi(arguments[1]);
    shared->node_count = atoi(arguments[2]);
    shared->gpu_count = shared->node_count * per_node;
    if (shared->node_count > MOST_NODES || shared->gpu_count > MOST_GPUS)
        return fputs("virtual GPU: too many nodes or GPUs\n", stderr), 1;
    for (int gpu = 0; gpu < shared->gpu_count; gpu++)
        shared->gpus[gpu].node = gpu / per_node;
    engine_start(shared, atol(arguments[4]));
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}); // Where it may.

    publish_gpus(SENSOR_PERIOD), publish_ports(SENSOR_PERIOD);
    setlinebuf(stdout);
    puts("ready");
    for (double published = device_time;;) {
        char line[128];
        bool is_asked = ppoll(&(struct pollfd){0, POLLIN}, 1, &(struct timespec){0, TICK_NS}, NULL) > 0;
        engine_advance(now());
        if (is_asked && !fgets(line, sizeof(line), stdin))
            return 0;
        if (is_asked)
            puts(obey(line));
        if (device_time - published >= SENSOR_PERIOD) {
            check_contexts(file);
            publish_gpus(device_time - published), publish_ports(device_time - published);
            published = device_time;
        }
    }
}
