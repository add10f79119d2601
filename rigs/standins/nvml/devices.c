// Starting up, finding GPUs and MIG instances, and their plain readings.
#include <stdlib.h>
#include <strings.h>

#include "state.h"

static bool started;

nvmlReturn_t nvmlInitWithFlags(unsigned int flags) {
    TRY(load(SYSTEM, __func__));
    started = true;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count) {
    if (!started) return NVML_ERROR_UNINITIALIZED;
    TRY(load(SYSTEM, __func__));
    *count = number(text("count"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    unsigned int count;
    TRY(nvmlDeviceGetCount_v2(&count));
    if (index >= count) return NVML_ERROR_INVALID_ARGUMENT;
    *device = handle(index, WHOLE_GPU);
    return enter(*device, __func__);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device) {
    unsigned int count;
    TRY(nvmlDeviceGetCount_v2(&count));
    for (unsigned int index = 0; index < count; index++)
        if (!strcasecmp(text("bus_id%u", index), bus_id)) {
            *device = handle(index, WHOLE_GPU);
            return enter(*device, __func__);
        }
    return NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t copy(const char *value, char *place, unsigned int size) {
    if (!value) return NVML_ERROR_NOT_SUPPORTED;
    return snprintf(place, size, "%s", value) < size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int size) {
    ENTER(device);
    return copy(own_text(device, "uuid"), uuid, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned int size) {
    ENTER(device);
    return copy(text("model"), name, size);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    ENTER(device);
    sscanf(text("bus_id"), "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    return copy(text("bus_id"), pci->busId, sizeof pci->busId);
}

#define GETTER(function, key, type)                           \
    nvmlReturn_t function(nvmlDevice_t device, type *value) { \
        ENTER(device);                                        \
        READ(device, key, value);                             \
        return NVML_SUCCESS;                                  \
    }

GETTER(nvmlDeviceGetIndex, "index", unsigned int)
GETTER(nvmlDeviceGetMinorNumber, "minor", unsigned int)
GETTER(nvmlDeviceGetPowerUsage, "power_mw", unsigned int)
GETTER(nvmlDeviceGetEnforcedPowerLimit, "power_limit_mw", unsigned int)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, "pcie_width", unsigned int)
GETTER(nvmlDeviceGetMaxPcieLinkWidth, "pcie_width_max", unsigned int)
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, "pcie_generation", unsigned int)
GETTER(nvmlDeviceGetMaxPcieLinkGeneration, "pcie_generation_max", unsigned int)
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, "clock_reasons", unsigned long long)
GETTER(nvmlDeviceGetRetiredPagesPendingStatus, "pages_pending", nvmlEnableState_t)
GETTER(nvmlDeviceGetMaxMigDeviceCount, "mig_slots", unsigned int)
GETTER(nvmlDeviceGetGpuInstanceId, "gpu_instance", unsigned int)

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *bits) {
    ENTER(device);
    // What pynvml makes of a library from before this function.
    if (atoi(text("driver")) < 535) return NVML_ERROR_FUNCTION_NOT_FOUND;
    READ(device, "clock_reasons", bits);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    ENTER(device);
    READ(device, "utilization", &rates->gpu);
    READ(device, "memory_utilization", &rates->memory);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER(device);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(device, "memory_total", &memory->total);
    READ(device, "memory_reserved", &memory->reserved);
    READ(device, "memory_used", &memory->used);
    memory->free = memory->total - memory->reserved - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *mhz) {
    ENTER(device);
    READ(device, type == NVML_CLOCK_SM ? "sm_clock" : type == NVML_CLOCK_MEM ? "memory_clock" : "", mhz);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *mhz) {
    ENTER(device);
    READ(device, type == NVML_CLOCK_SM ? "sm_clock_max" : "", mhz);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor,
                                      unsigned int *celsius) {
    ENTER(device);
    READ(device, sensor == NVML_TEMPERATURE_GPU ? "temperature" : "", celsius);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned int *corrected,
                                       unsigned int *uncorrected, unsigned int *pending,
                                       unsigned int *failed) {
    ENTER(device);
    READ(device, "rows_corrected", corrected);
    READ(device, "rows_uncorrected", uncorrected);
    READ(device, "rows_pending", pending);
    READ(device, "rows_failed", failed);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *current, unsigned int *pending) {
    ENTER(device);
    READ(device, "mig_mode", current);
    *pending = *current;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned int slot,
                                                 nvmlDevice_t *instance) {
    ENTER(device);
    if (slot >= MIG_LIMIT) return NVML_ERROR_INVALID_ARGUMENT;
    if (!text("mig%u.uuid", slot)) return NVML_ERROR_NOT_FOUND;
    *instance = handle(device->gpu, slot);
    return NVML_SUCCESS;
}
