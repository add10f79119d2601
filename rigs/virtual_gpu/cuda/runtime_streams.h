// The runtime's functions that have a twin for per-thread default streams. It is compiled twice,
// and cuda_runtime_api.h renames the second set.
#include "runtime.h"

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream)
{
    const void *launching = kernel;
    return PASS(cuLaunchKernel, in_driver(kernel), grid.x, grid.y, grid.z, block.x, block.y,
                  block.z, shared, stream, arguments, NULL);
}

cudaError_t cudaLaunchCooperativeKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                                        size_t shared, cudaStream_t stream)
{
    return PASS(cuLaunchCooperativeKernel, in_driver(kernel), grid.x, grid.y, grid.z, block.x,
                  block.y, block.z, shared, stream, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **values)
{
    const void *launching = kernel;
    dim3 grid = config->gridDim, block = config->blockDim;
    CUlaunchConfig same = {grid.x, grid.y, grid.z, block.x, block.y, block.z, .hStream = config->stream};
    return PASS(cuLaunchKernelEx, &same, in_driver(kernel), values, NULL);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream)
{
    return PASS(cuGraphLaunch, graph, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return PASS(cuStreamSynchronize, stream); }

cudaError_t cudaStreamQuery(cudaStream_t stream) { return PASS(cuStreamQuery, stream); }

cudaError_t cudaMallocAsync(void **pointer, size_t bytes, cudaStream_t stream)
{
    return PASS(cuMemAllocAsync, (CUdeviceptr *)pointer, bytes, stream);
}

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t s)
{
    return PASS(cuMemAllocFromPoolAsync, (CUdeviceptr *)pointer, bytes, pool, s);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind)
{
    switch (kind) {
    case cudaMemcpyHostToDevice: return PASS(cuMemcpyHtoD, ON_DEVICE(to), from, bytes);
    case cudaMemcpyDeviceToHost: return PASS(cuMemcpyDtoH, to, ON_DEVICE(from), bytes);
    default: return PASS(cuMemcpy, ON_DEVICE(to), ON_DEVICE(from), bytes);
    }
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t s)
{
    switch (kind) {
    case cudaMemcpyHostToDevice: return PASS(cuMemcpyHtoDAsync, ON_DEVICE(to), from, bytes, s);
    case cudaMemcpyDeviceToHost: return PASS(cuMemcpyDtoHAsync, to, ON_DEVICE(from), bytes, s);
    default: return PASS(cuMemcpyAsync, ON_DEVICE(to), ON_DEVICE(from), bytes, s);
    }
}

#define SIDE(is_host) ((is_host) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE)
#define AREA                                                                                         \
    &(CUDA_MEMCPY2D){.srcMemoryType = SIDE(kind == cudaMemcpyHostToDevice), .WidthInBytes = width, \
                     .dstMemoryType = SIDE(kind == cudaMemcpyDeviceToHost), .Height = height}

cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                         size_t width, size_t height, enum cudaMemcpyKind kind)
{
    return PASS(cuMemcpy2DUnaligned, AREA);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind, cudaStream_t s)
{
    return PASS(cuMemcpy2DAsync, AREA, s);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream)
{
    return PASS(cuMemsetD8Async, ON_DEVICE(to), value, bytes, stream);
}

cudaError_t cudaMemset(void *to, int value, size_t bytes)
{
    return PASS(cuMemsetD8Async, ON_DEVICE(to), value, bytes, NULL);
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream)
{
    return PASS(cuMemFreeAsync, ON_DEVICE(pointer), stream);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return PASS(cuEventRecord, event, stream); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    return PASS(cuEventRecord, event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    return PASS(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority)
{
    return PASS(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    return PASS(cuStreamBeginCapture, stream, (CUstreamCaptureMode)mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *made)
{
    return PASS(cuStreamEndCapture, stream, made);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    return PASS(cuStreamIsCapturing, stream, (CUstreamCaptureStatus *)status);
}

#if CUDART_VERSION >= 13000
#define AND_EDGES(edges) , edges
#else
#define AND_EDGES(edges)
#endif

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes AND_EDGES(const cudaGraphEdgeData **edges),
                                     size_t *count)
{
    if (count)
        *count = 0;
    return PASS(cuStreamGetCaptureInfo, stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id, graph,
                NULL AND_EDGES(NULL), NULL);
}
