// Field values and GPM.
#include <stdlib.h>

#include "state.h"

static const struct {
    unsigned int id;
    const char *key;  // With the scope in place of %u.
    nvmlValueType_t type;
} fields[] = {
    {NVML_FI_DEV_ECC_SBE_VOL_TOTAL, "ecc_corrected", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_ECC_DBE_VOL_TOTAL, "ecc_uncorrected", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_PERF_POLICY_POWER, "power_throttle_ns", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_PERF_POLICY_THERMAL, "heat_throttle_ns", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_MEMORY_TEMP, "memory_temperature", NVML_VALUE_TYPE_UNSIGNED_INT},
    {NVML_FI_DEV_PCIE_REPLAY_COUNTER, "pcie_replays", NVML_VALUE_TYPE_UNSIGNED_INT},
    {NVML_FI_DEV_PCIE_COUNT_TX_BYTES, "pcie_sent", NVML_VALUE_TYPE_UNSIGNED_INT},
    {NVML_FI_DEV_PCIE_COUNT_RX_BYTES, "pcie_received", NVML_VALUE_TYPE_UNSIGNED_INT},
    {NVML_FI_DEV_NVLINK_LINK_COUNT, "nvlinks", NVML_VALUE_TYPE_UNSIGNED_INT},
    {NVML_FI_DEV_NVLINK_GET_STATE, "nvlink%u_state", NVML_VALUE_TYPE_UNSIGNED_INT},
    {NVML_FI_DEV_NVLINK_ERROR_DL_CRC, "nvlink%u_crc", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, "nvlink%u_replays", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY, "nvlink%u_recoveries", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
    {NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS, "nvlink%u_receive_errors", NVML_VALUE_TYPE_UNSIGNED_LONG_LONG},
};

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    ENTER(device);
    for (nvmlFieldValue_t *field = values; field < values + count; field++) {
        field->nvmlReturn = NVML_ERROR_NOT_SUPPORTED;
        for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
            const char *value = fields[i].id == field->fieldId ? text(fields[i].key, field->scopeId) : NULL;
            if (!value) continue;
            field->nvmlReturn = NVML_SUCCESS;
            field->valueType = fields[i].type;
            field->value.ullVal = -1;  // Only the member that the type names is defined.
            if (fields[i].type == NVML_VALUE_TYPE_UNSIGNED_INT)
                field->value.uiVal = (unsigned long long)number(value);  // It wraps, as they do.
            else
                field->value.ullVal = number(value);
        }
    }
    return NVML_SUCCESS;
}

// A metric is either set outright, or is the growth of "<key>_total" between two samples.
static const struct {
    unsigned int id;
    const char *key;
} metrics[] = {
    {NVML_GPM_METRIC_SM_UTIL, "gpm_sm"},
    {NVML_GPM_METRIC_SM_OCCUPANCY, "gpm_occupancy"},
    {NVML_GPM_METRIC_ANY_TENSOR_UTIL, "gpm_tensor"},
    {NVML_GPM_METRIC_DRAM_BW_UTIL, "gpm_bandwidth"},
    {NVML_GPM_METRIC_PCIE_TX_PER_SEC, "gpm_sent_mib"},
    {NVML_GPM_METRIC_PCIE_RX_PER_SEC, "gpm_received_mib"},
};
enum { METRICS = sizeof metrics / sizeof *metrics };

struct nvmlGpmSample_st {
    nvmlDevice_t device;
    double at, totals[METRICS];
};

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    ENTER(device);
    if (support->version != NVML_GPM_SUPPORT_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    support->isSupportedDevice = text("gpm") != NULL;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    ENTER(device);
    if (!text("gpm")) return NVML_ERROR_NOT_SUPPORTED;
    *sample = (struct nvmlGpmSample_st){device, text("gpm_at") ? number(text("gpm_at")) : now()};
    for (int m = 0; m < METRICS; m++) sample->totals[m] = number(text("%s_total", metrics[m].key) ?: "0");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned int instance, nvmlGpmSample_t sample) {
    TRY(nvmlGpmSampleGet(device, sample));
    for (int slot = 0; slot < MIG_LIMIT; slot++) {
        const char *id = text("mig%d.gpu_instance", slot);
        if (id && number(id) == instance) {
            sample->device = handle(device->gpu, slot);
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_INVALID_ARGUMENT;
}

static nvmlReturn_t measure(nvmlGpmSample_t first, nvmlGpmSample_t last, unsigned int id, double *value) {
    for (int m = 0; m < METRICS; m++) {
        if (metrics[m].id != id) continue;
        if (text("%s_total", metrics[m].key))
            *value = (last->totals[m] - first->totals[m]) / (last->at - first->at);
        else
            READ(first->device, metrics[m].key, value);
        return NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *query) {
    if (query->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlDevice_t device = query->sample1->device;
    if (device != query->sample2->device || query->sample2->at <= query->sample1->at)
        return NVML_ERROR_INVALID_ARGUMENT;
    ENTER(device);
    for (unsigned int i = 0; i < query->numMetrics; i++) {
        nvmlGpmMetric_t *metric = &query->metrics[i];
        metric->value = 0;
        metric->nvmlReturn = measure(query->sample1, query->sample2, metric->metricId, &metric->value);
    }
    return NVML_SUCCESS;
}
