// Processes on a GPU, and Xid events.
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "state.h"

// "process<N> KINDS PID BYTES PERCENT SLOT", where KINDS has C (compute), G (graphics) or M (MPS).
struct process {
    char kinds[8];
    unsigned int pid;
    unsigned long long memory;
    unsigned int utilization;
    int mig;
};

static bool read_process(int index, struct process *p) {
    const char *line = text("process%d", index);
    return line && sscanf(line, "%7s %u %llu %u %d", p->kinds, &p->pid, &p->memory, &p->utilization, &p->mig) == 5;
}

static nvmlReturn_t list(nvmlDevice_t device, char kind, unsigned int *count, nvmlProcessInfo_t *infos) {
    unsigned int room = *count;
    struct process p;
    *count = 0;
    for (int i = 0; read_process(i, &p); i++) {
        if (!strchr(p.kinds, kind) || (device->mig != WHOLE_GPU && device->mig != p.mig)) continue;
        if (*count < room) {
            bool whole = p.mig == WHOLE_GPU;
            infos[*count] = (nvmlProcessInfo_t){
                .pid = p.pid,
                .usedGpuMemory = p.memory,
                .gpuInstanceId = whole ? 0xFFFFFFFF : number(text("mig%d.gpu_instance", p.mig)),
                .computeInstanceId = whole ? 0xFFFFFFFF : 0,
            };
        }
        ++*count;
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

#define LISTER(function, kind)                                                                  \
    nvmlReturn_t function(nvmlDevice_t device, unsigned int *count, nvmlProcessInfo_t *infos) { \
        ENTER(device);                                                                          \
        return list(device, kind, count, infos);                                                \
    }

LISTER(nvmlDeviceGetComputeRunningProcesses_v3, 'C')
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v3, 'G')
LISTER(nvmlDeviceGetMPSComputeRunningProcesses_v3, 'M')

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned int *count, unsigned long long last_seen) {
    ENTER(device);
    if (!own_text(device, "utilization")) return NVML_ERROR_NOT_SUPPORTED;
    if (!samples) {
        *count = 100;  // The size of the driver's buffer, however little it holds.
        return NVML_ERROR_INSUFFICIENT_SIZE;
    }
    struct timeval time;
    gettimeofday(&time, NULL);
    unsigned int room = *count;
    struct process p;
    *count = 0;
    for (int i = 0; read_process(i, &p) && *count < room; i++)
        if (p.utilization)
            samples[(*count)++] = (nvmlProcessUtilizationSample_t){
                .pid = p.pid, .timeStamp = time.tv_sec * 1000000ULL + time.tv_usec, .smUtil = p.utilization};
    return *count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

// It follows the file "xids", whose lines are "GPU XID GPU_INSTANCE".
struct nvmlEventSet_st {
    FILE *xids;
    bool registered[GPU_LIMIT];
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = calloc(1, sizeof **set);
    (*set)->xids = open_script("xids", "re");
    fseek((*set)->xids, 0, SEEK_END);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    ENTER(device);
    set->registered[device->gpu] = types & nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned int timeout_ms) {
    int gpu;
    clearerr(set->xids);
    while (fscanf(set->xids, "%d %llu %u", &gpu, &event->eventData, &event->gpuInstanceId) == 3)
        if (set->registered[gpu]) {
            event->device = handle(gpu, WHOLE_GPU);
            event->eventType = nvmlEventTypeXidCriticalError;
            return NVML_SUCCESS;
        }
    usleep(timeout_ms * 1000);
    return NVML_ERROR_TIMEOUT;
}
