// libcudart: what devices there are, and what they can do.
#include <stdio.h>

#include "runtime.h"

cudaError_t cudaGetDeviceCount(int *count) { return PASS(cuDeviceGetCount, count); }

cudaError_t cudaGetDevice(int *device) { return PASS(cuCtxGetDevice, device); }

cudaError_t cudaSetDevice(int device)
{
    CUcontext primary;
    return PASS(cuDevicePrimaryCtxRetain, &primary, device) ?: PASS(cuCtxSetCurrent, primary);
}

cudaError_t cudaDriverGetVersion(int *version) { return PASS(cuDriverGetVersion, version); }

cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device)
{
    return PASS(cuDeviceGetAttribute, value, (CUdevice_attribute)which, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device)
{
#define ASK(which) ({ int value; cudaDeviceGetAttribute(&value, cudaDevAttr##which, device); value; })
    *p = (struct cudaDeviceProp){
        .totalGlobalMem = MEMORY_BYTES,
        .major = ASK(ComputeCapabilityMajor),
        .multiProcessorCount = ASK(MultiProcessorCount),
        .l2CacheSize = ASK(L2CacheSize),
        .pciBusID = ASK(PciBusId),
        .warpSize = ASK(WarpSize),
        .maxThreadsPerBlock = ASK(MaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = ASK(MaxThreadsPerMultiProcessor),
        .sharedMemPerBlock = ASK(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = ASK(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = ASK(MaxSharedMemoryPerBlockOptin) + 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .maxBlocksPerMultiProcessor = 32,
        .unifiedAddressing = 1,
    };
    return PASS(cuDeviceGetName, p->name, sizeof(p->name), device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device)
{
    snprintf(text, size, "0000:%02X:00.0", ASK(PciBusId));
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    static __thread enum cudaStreamCaptureMode own;
    enum cudaStreamCaptureMode before = own;
    return own = *mode, *mode = before, cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status)
{
    *function = find_in_driver(name, flags);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status)
{
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif
