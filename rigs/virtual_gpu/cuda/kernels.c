// How long a kernel takes on a nominal GPU. None computes anything.
#include <math.h>
#include <string.h>

#include "driver.h"

#define SHORTEST 2e-6
#define BYTES_PER_THREAD 48 // Two vectors of 16 bytes read, and one written.
#define CYCLES_PER_SECOND 1.7e9

enum { GEMM, NCCL, TIMED, CYCLES, BUILT_INS };
static const char *const NAMES[BUILT_INS] = {"gemm", "nccl", "timer", "cycles"};

CUresult find_kernel(CUfunction *kernel, const char *name)
{
    for (int i = 0; i < BUILT_INS; i++)
        if (!strcmp(name, NAMES[i]))
            return *kernel = (CUfunction)&NAMES[i], CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

static CUresult run(enum profile profile, double seconds, double blocks, const struct label *label, CUstream stream)
{
    struct command command = {KERNEL, .label = *label,
                              .kernel = {profile, SHORTEST + seconds, fmin(1, blocks / model()->sms)}};
    return submit(stream, &command, 1);
}

CUresult stream_memory(double bytes, const struct label *label, CUstream stream)
{
    return run(ELEMENTWISE, bytes / model()->memory_rate, 1 + bytes / (128 * BYTES_PER_THREAD), label, stream);
}

// All GEMMs of a precision share one name, as they may in cuBLAS.
static CUresult multiply(const struct gemm *gemm, double blocks, struct label *label, CUstream stream)
{
    double flops = gemm->on_tensor_cores ? model()->tensor_flops : model()->plain_flops;
    double seconds = gemm->flops / flops / fmin(1, blocks / model()->sms);
    label->name = gemm->on_tensor_cores ? "xmma_gemm_bf16bf16_bf16f32_tilesize128x128x64" : "sgemm_128x128_nn";
    label->shared_bytes = 144 << 10;
    if (gemm->bytes / model()->memory_rate > seconds)
        return stream_memory(gemm->bytes, label, stream);
    return run(gemm->on_tensor_cores ? TENSOR_GEMM : PLAIN_GEMM, seconds, blocks, label, stream);
}

static CUresult communicate(const struct transfer *transfers, int count, struct label *label, CUstream stream)
{
    static const char *const KERNELS[RECV + 1] = {
        [ALL_REDUCE] = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL", [ALL_GATHER] = "ncclDevKernel_AllGather_RING_LL",
        [REDUCE_SCATTER] = "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL",
        [BROADCAST] = "ncclDevKernel_Broadcast_RING_LL", [REDUCE] = "ncclDevKernel_Reduce_Sum_bf16_RING_LL"};
    struct command commands[count];
    label->name = KERNELS[transfers->operation] ?: "ncclDevKernel_SendRecv";
    for (int i = 0; i < count; i++)
        commands[i] = (struct command){TRANSFER, .label = *label, .transfer = transfers[i]};
    return submit(stream, commands, count);
}

CUresult launch(struct label label, CUstream stream, void **arguments)
{
    double blocks = 1.0 * label.grid[0] * label.grid[1] * label.grid[2];
    double bytes = blocks * label.block[0] * label.block[1] * label.block[2] * BYTES_PER_THREAD;
    if (!blocks)
        return CUDA_ERROR_INVALID_VALUE;
    if (!label.kernel) // As on a real device, the fault shows only later, and then in every call.
        return run(FAULTY, 0, blocks, &label, stream);
    switch (((uintptr_t)label.kernel - (uintptr_t)NAMES) / sizeof(*NAMES)) {
    case GEMM: return multiply(arguments[0], blocks, &label, stream);
    case NCCL: return communicate(arguments[0], *(int *)arguments[1], &label, stream);
    case TIMED: return label.name = "timer", run(TIMER, (blocks - 1) * 1e-6, blocks, &label, stream);
    case CYCLES:
        label.name = "spin_kernel";
        return run(TIMER, *(int64_t *)arguments[0] / CYCLES_PER_SECOND, blocks, &label, stream);
    default: return run(ELEMENTWISE, bytes / model()->memory_rate, blocks, &label, stream);
    }
}
