// libcuda's entry points. With VIRTUAL_GPU_PRIVATE_ENTRY_POINTS set, cuGetProcAddress hands out
// functions that no symbol names, as a driver is free to.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver_streams.h"

static struct { const char *name; int per_thread; void *exported, *private; } offers[256];
static int offered;

const struct tool *_Atomic virtual_tool;

void offer_entry_point(const char *name, int per_thread, void *exported, void *private)
{
    offers[offered++] = (typeof(offers[0])){name, per_thread, exported, private};
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    int per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    bool hides = getenv("VIRTUAL_GPU_PRIVATE_ENTRY_POINTS");
    *function = NULL;
    for (int i = 0; i < offered; i++)
        if (!strcmp(offers[i].name, name) && (!*function || offers[i].per_thread == per_thread))
            *function = hides ? offers[i].private : offers[i].exported;
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static const char *describe(CUresult error)
{
    switch (error) {
    case CUDA_SUCCESS: return "no error";
    case CUDA_ERROR_INVALID_VALUE: return "invalid argument";
    case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
    case CUDA_ERROR_ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case CUDA_ERROR_NOT_SUPPORTED: return "operation not supported";
    default: return "an error of the virtual GPU";
    }
}

static int attribute(CUdevice_attribute which, CUdevice device)
{
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return model()->major;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return model()->sms;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return model()->l2_mib << 20;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return 0x1A + 0x10 * device;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return (model()->major > 8 ? 228 : 164) << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (model()->major > 8 ? 227 : 163) << 10;
    default: return 0;
    }
}

static CUresult set_context(CUcontext chosen)
{
    int device = chosen ? (intptr_t)chosen - 1 : 0;
    if (device < 0 || device >= device_count())
        return CUDA_ERROR_INVALID_DEVICE;
    current_device = device;
    return CUDA_SUCCESS;
}

static CUresult export_table(const void **table)
{
    static struct export_table shared;
    TRY(open_context());
    shared = (struct export_table){attach(), context};
    *table = &shared;
    return CUDA_SUCCESS;
}

static CUresult locate(void *answer, CUpointer_attribute which, CUdeviceptr pointer)
{
    enum place place = place_of((void *)pointer);
    if (which != CU_POINTER_ATTRIBUTE_MEMORY_TYPE || place == PAGEABLE)
        return CUDA_ERROR_INVALID_VALUE;
    *(unsigned *)answer = place == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    return CUDA_SUCCESS;
}

static void initialize(void)
{
    static atomic_bool has_run;
    const char *path = getenv("CUDA_INJECTION64_PATH");
    attach();
    if (path && !atomic_exchange(&has_run, true)) {
        void *library = dlopen(path, RTLD_NOW);
        int (*inject)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
        if (inject)
            inject();
    }
}

#define GIVE(...) (__VA_ARGS__, CUDA_SUCCESS)
// A context's handle is its device's number, plus one.
#define CONTEXT(device) ((CUcontext)(intptr_t)((device) + 1))

ENTRY_POINT(cuInit, GIVE(initialize()), unsigned flags)
ENTRY_POINT(cuDriverGetVersion, GIVE(*version = CUDA_VERSION), int *version)
ENTRY_POINT(cuGetExportTable, export_table(table), const void **table, const CUuuid *id)
ENTRY_POINT(cuDeviceGetCount, GIVE(*count = device_count()), int *count)
ENTRY_POINT(cuDeviceGet, GIVE(*device = number), CUdevice *device, int number)
ENTRY_POINT(cuDeviceGetName, GIVE(snprintf(name, size, "%s", model()->name)), char *name, int size, CUdevice device)
ENTRY_POINT(cuDeviceGetAttribute, GIVE(*value = attribute(which, device)), int *value,
            CUdevice_attribute which, CUdevice device)
ENTRY_POINT(cuDevicePrimaryCtxRetain, GIVE(*made = CONTEXT(device)), CUcontext *made, CUdevice device)
ENTRY_POINT(cuDevicePrimaryCtxGetState, GIVE(*flags = 0, *active = is_open_on(device)), CUdevice device,
            unsigned *flags, int *active)
ENTRY_POINT(cuCtxGetCurrent, GIVE(*current = CONTEXT(current_device)), CUcontext *current)
ENTRY_POINT(cuCtxSetCurrent, set_context(chosen), CUcontext chosen)
ENTRY_POINT(cuCtxGetDevice, GIVE(*device = current_device), CUdevice *device)
ENTRY_POINT(cuCtxSynchronize, device_wait(), void)
ENTRY_POINT(cuCtxSynchronize_v2, device_wait(), CUcontext chosen)
ENTRY_POINT(cuModuleGetFunction, find_kernel(kernel, name), CUfunction *kernel, CUmodule module, const char *name)
ENTRY_POINT(cuGetErrorString, GIVE(*text = describe(error)), CUresult error, const char **text)
ENTRY_POINT(cuGetErrorName, GIVE(*text = describe(error)), CUresult error, const char **text)

ENTRY_POINT(cuStreamCreate, stream_create(made, 0), CUstream *made, unsigned flags)
ENTRY_POINT(cuStreamCreateWithPriority, stream_create(made, priority), CUstream *made, unsigned flags, int priority)
ENTRY_POINT(cuStreamDestroy, stream_destroy(stream), CUstream stream)
ENTRY_POINT(cuEventCreate, event_create(made, flags), CUevent *made, unsigned flags)
ENTRY_POINT(cuEventDestroy, event_destroy(event), CUevent event)
ENTRY_POINT(cuEventSynchronize, event_wait(event), CUevent event)
ENTRY_POINT(cuEventQuery, event_poll(event), CUevent event)
ENTRY_POINT(cuEventElapsedTime, event_interval(milliseconds, start, end), float *milliseconds, CUevent start,
            CUevent end)
ENTRY_POINT(cuGraphGetNodes, GIVE(*count = nodes ? 0 : graph->count), CUgraph graph, CUgraphNode *nodes,
            size_t *count)
ENTRY_POINT(cuGraphInstantiateWithFlags, graph_instantiate(made, graph), CUgraphExec *made, CUgraph graph,
            unsigned long long flags)
ENTRY_POINT(cuGraphDestroy, graph_destroy(graph), CUgraph graph)
ENTRY_POINT(cuGraphExecDestroy, graph_destroy(graph), CUgraphExec graph)

ENTRY_POINT(cuMemAlloc, allocate(pointer, bytes, ON_DEVICE), CUdeviceptr *pointer, size_t bytes)
ENTRY_POINT(cuMemAllocManaged, allocate(pointer, bytes, ON_DEVICE), CUdeviceptr *pointer, size_t bytes,
            unsigned flags)
ENTRY_POINT(cuMemAllocHost, allocate(pointer, bytes, PINNED), void **pointer, size_t bytes)
ENTRY_POINT(cuMemHostAlloc, allocate(pointer, bytes, PINNED), void **pointer, size_t bytes, unsigned flags)
ENTRY_POINT(cuMemCreate, allocate(pointer, bytes, ON_DEVICE), CUmemGenericAllocationHandle *pointer,
            size_t bytes, const CUmemAllocationProp *properties, unsigned long long flags)
ENTRY_POINT(cuMemAllocPitch, allocate(pointer, (*pitch = width) * height, ON_DEVICE), CUdeviceptr *pointer,
            size_t *pitch, size_t width, size_t height, unsigned element)
ENTRY_POINT(cuMemFree, release_when_idle((void *)pointer), CUdeviceptr pointer)
ENTRY_POINT(cuMemFreeHost, release_when_idle(pointer), void *pointer)
ENTRY_POINT(cuMemRelease, release_when_idle((void *)handle), CUmemGenericAllocationHandle handle)
ENTRY_POINT(cuMemGetInfo, GIVE(*free = memory_free(), *total = MEMORY_BYTES), size_t *free, size_t *total)
ENTRY_POINT(cuPointerGetAttribute, locate(answer, which, pointer), void *answer, CUpointer_attribute which,
            CUdeviceptr pointer)
