// libcudart: errors, streams, events, memory and graphs, each passed on to the driver.
#include "runtime_streams.h"

static __thread cudaError_t last_error;

cudaError_t remember(CUresult result)
{
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        last_error = (cudaError_t)result;
    return (cudaError_t)result;
}

// The runtime's first call initialises the driver.
const struct tool *attached_tool(void)
{
    static const struct tool *_Atomic none, *_Atomic *tool;
    if (!tool) {
        DRIVER(cuInit, 0);
        tool = find_in_driver("virtual_tool", STREAMS) ?: &none;
    }
    return *tool;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    const char *text;
    PASS(cuGetErrorString, (CUresult)error, &text);
    return text;
}

const char *cudaGetErrorName(cudaError_t error)
{
    const char *text;
    PASS(cuGetErrorName, (CUresult)error, &text);
    return text;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

#if CUDART_VERSION >= 13000
cudaError_t cudaDeviceSynchronize(void) { return PASS(cuCtxSynchronize_v2, NULL); }
#else
cudaError_t cudaDeviceSynchronize(void) { return PASS(cuCtxSynchronize); }
#endif

cudaError_t cudaStreamCreate(cudaStream_t *made) { return PASS(cuStreamCreate, made, 0); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *made, unsigned flags) { return PASS(cuStreamCreate, made, flags); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *made, unsigned flags, int priority)
{
    return PASS(cuStreamCreateWithPriority, made, flags, priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return PASS(cuStreamDestroy, stream); }

cudaError_t cudaEventCreate(cudaEvent_t *made) { return PASS(cuEventCreate, made, 0); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *made, unsigned flags) { return PASS(cuEventCreate, made, flags); }

cudaError_t cudaEventDestroy(cudaEvent_t event) { return PASS(cuEventDestroy, event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    return PASS(cuEventElapsedTime, milliseconds, start, end);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return PASS(cuEventSynchronize, event); }

cudaError_t cudaEventQuery(cudaEvent_t event) { return PASS(cuEventQuery, event); }

cudaError_t cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t bytes)
{
    return PASS(cuMemcpyPeer, ON_DEVICE(to), NULL, ON_DEVICE(from), NULL, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t bytes, cudaStream_t stream)
{
    return PASS(cuMemcpyPeerAsync, ON_DEVICE(to), NULL, ON_DEVICE(from), NULL, bytes, stream);
}

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
    return PASS(cuMemAlloc, (CUdeviceptr *)pointer, bytes);
}

cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height)
{
    return PASS(cuMemAllocPitch, (CUdeviceptr *)pointer, pitch, width, height, 4);
}

cudaError_t cudaMallocManaged(void **pointer, size_t bytes, unsigned flags)
{
    return PASS(cuMemAllocManaged, (CUdeviceptr *)pointer, bytes, flags);
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes)
{
    return PASS(cuMemHostAlloc, pointer, bytes, 0);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags)
{
    return PASS(cuMemHostAlloc, pointer, bytes, flags);
}

cudaError_t cudaFree(void *pointer) { return PASS(cuMemFree, ON_DEVICE(pointer)); }

cudaError_t cudaFreeHost(void *pointer) { return PASS(cuMemFreeHost, pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return PASS(cuMemGetInfo, free, total); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer)
{
    unsigned type = cudaMemoryTypeUnregistered;
    DRIVER(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ON_DEVICE(pointer));
    *found = (struct cudaPointerAttributes){type, .devicePointer = (void *)pointer, .hostPointer = (void *)pointer};
    return PASS(cuCtxGetDevice, &found->device);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    return PASS(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags)
{
    return PASS(cuGraphInstantiateWithFlags, made, graph, flags);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags)
{
    return PASS(cuGraphInstantiateWithFlags, made, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return PASS(cuGraphDestroy, graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return PASS(cuGraphExecDestroy, graph); }
