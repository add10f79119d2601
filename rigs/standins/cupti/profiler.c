// Uses CUPTI as PyTorch's profiler does: linked to it, with a clock and buffers of its own.
#include <cupti.h>
#include <stdlib.h>

static int kernels;

static uint64_t cycles(void) { return 12345; }

static void lend(uint8_t **buffer, size_t *size, size_t *most) {
    *buffer = malloc(*size = 1 << 20), *most = 0;
}

static void take(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(buffer, used, &record);)
        kernels += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    free(buffer);
}

int start_profiler(void) {
    return cuptiActivityRegisterTimestampCallback(cycles) ||
           cuptiActivityRegisterCallbacks(lend, take) ||
           cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

int stop_profiler(void) {
    cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    return kernels;
}
