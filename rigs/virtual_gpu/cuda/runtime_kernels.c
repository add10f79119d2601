// libcudart: what the code that nvcc writes for <<<…>>> calls.
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

static __thread struct { dim3 grid, block; size_t shared; cudaStream_t stream; } configuration;
static const void *sleep_kernel;
static struct { const void *kernel; const char *name; } *registered;
static size_t count, room;

void **__cudaRegisterFatBinary(void *binary)
{
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const char *kernel, char *device_function, const char *name)
{
    if (strstr(name, "spin_kernel")) // Of torch.cuda._sleep.
        sleep_kernel = kernel;
    if (count == room)
        registered = realloc(registered, (room = 2 * room + 1024) * sizeof(*registered));
    registered[count++] = (typeof(*registered)){kernel, name};
}

// For CUPTI.
const char *virtual_kernel_name(const void *kernel)
{
    for (size_t i = 0; i < count; i++)
        if (registered[i].kernel == kernel)
            return registered[i].name;
    return NULL;
}

CUfunction in_driver(const void *kernel)
{
    return kernel && kernel == sleep_kernel ? BUILT_IN("cycles") : (CUfunction)kernel;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream)
{
    configuration = (typeof(configuration)){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream)
{
    *grid = configuration.grid, *block = configuration.block;
    *shared = configuration.shared, *stream = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **handle, const void *kernel) { return *handle = kernel, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                               cudaStream_t stream)
{
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel)
{
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    // Only the fields that every release has.
    found->sharedSizeBytes = found->constSizeBytes = found->localSizeBytes = 0;
    found->maxThreadsPerBlock = 1024, found->numRegs = 32;
    found->ptxVersion = found->binaryVersion = major * 10;
    found->maxDynamicSharedSizeBytes = 48 << 10;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads,
                                                          size_t shared)
{
    return *blocks = threads > 64 ? 2048 / threads : 32, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags)
{
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}
