// The driver's functions that have a twin for per-thread default streams. It is compiled twice,
// and cuda.h renames the second set.
#include "driver.h"

#define GRID unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c, unsigned shared
#define LAUNCH launch((struct label){A_KERNEL, kernel, NULL, {x, y, z}, {a, b, c}, shared}, stream, arguments)

ENTRY_POINT(cuLaunchKernel, LAUNCH, CUfunction kernel, GRID, CUstream stream, void **arguments, void **extra)
ENTRY_POINT(cuLaunchCooperativeKernel, LAUNCH, CUfunction kernel, GRID, CUstream stream, void **arguments)
ENTRY_POINT(cuLaunchKernelEx,
            launch((struct label){A_KERNEL, kernel, NULL, {c->gridDimX, c->gridDimY, c->gridDimZ},
                                  {c->blockDimX, c->blockDimY, c->blockDimZ}, c->sharedMemBytes},
                   c->hStream, arguments),
            const CUlaunchConfig *c, CUfunction kernel, void **arguments, void **extra)
ENTRY_POINT(cuGraphLaunch, graph_launch(graph, stream), CUgraphExec graph, CUstream stream)

ENTRY_POINT(cuStreamSynchronize, stream_wait(stream), CUstream stream)
ENTRY_POINT(cuStreamQuery, stream_poll(stream), CUstream stream)
ENTRY_POINT(cuStreamGetPriority, (*priority = stream_priority(stream), CUDA_SUCCESS), CUstream stream,
            int *priority)
ENTRY_POINT(cuStreamWaitEvent, stream_wait_event(stream, event), CUstream stream, CUevent event, unsigned flags)
ENTRY_POINT(cuStreamWaitValue64, submit(stream, &(struct command){WAIT_VALUE, .value = {word, value}}, 1),
            CUstream stream, CUdeviceptr word, cuuint64_t value, unsigned flags)
ENTRY_POINT(cuEventRecord, event_record(event, stream), CUevent event, CUstream stream)
ENTRY_POINT(cuStreamBeginCapture, capture_begin(stream), CUstream stream, CUstreamCaptureMode mode)
ENTRY_POINT(cuStreamEndCapture, capture_end(stream, made), CUstream stream, CUgraph *made)
ENTRY_POINT(cuStreamIsCapturing, capture_describe(stream, status, NULL, NULL), CUstream stream,
            CUstreamCaptureStatus *status)
ENTRY_POINT(cuStreamGetCaptureInfo, capture_describe(stream, status, id, graph), CUstream stream,
            CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **nodes,
            const CUgraphEdgeData **edges, size_t *count)

ENTRY_POINT(cuMemAllocAsync, allocate(pointer, bytes, ON_DEVICE), CUdeviceptr *pointer, size_t bytes,
            CUstream stream)
ENTRY_POINT(cuMemAllocFromPoolAsync, allocate(pointer, bytes, ON_DEVICE), CUdeviceptr *pointer,
            size_t bytes, CUmemoryPool pool, CUstream stream)
ENTRY_POINT(cuMemFreeAsync, release((void *)pointer), CUdeviceptr pointer, CUstream stream)
ENTRY_POINT(cuMemsetD8Async, fill((void *)to, value, bytes, stream), CUdeviceptr to, unsigned char value,
            size_t bytes, CUstream stream)

#define BLOCKING(to_device, from_device) copy((void *)to, (void *)from, bytes, to_device, from_device, NULL, true)
#define QUEUED(to_device, from_device) copy((void *)to, (void *)from, bytes, to_device, from_device, s, false)
#define IS_ON_DEVICE(pointer) (place_of((void *)pointer) == ON_DEVICE)
#define PEERS CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context
#define AREA(stream, blocking)                                                               \
    copy(NULL, NULL, plan->WidthInBytes * plan->Height, plan->dstMemoryType != CU_MEMORYTYPE_HOST, \
         plan->srcMemoryType != CU_MEMORYTYPE_HOST, stream, blocking)

ENTRY_POINT(cuMemcpy, BLOCKING(IS_ON_DEVICE(to), IS_ON_DEVICE(from)), CUdeviceptr to, CUdeviceptr from,
            size_t bytes)
ENTRY_POINT(cuMemcpyHtoD, BLOCKING(true, false), CUdeviceptr to, const void *from, size_t bytes)
ENTRY_POINT(cuMemcpyDtoH, BLOCKING(false, true), void *to, CUdeviceptr from, size_t bytes)
ENTRY_POINT(cuMemcpyDtoD, BLOCKING(true, true), CUdeviceptr to, CUdeviceptr from, size_t bytes)
ENTRY_POINT(cuMemcpyPeer, BLOCKING(true, true), PEERS, size_t bytes)
ENTRY_POINT(cuMemcpy2D, AREA(NULL, true), const CUDA_MEMCPY2D *plan)
ENTRY_POINT(cuMemcpy2DUnaligned, AREA(NULL, true), const CUDA_MEMCPY2D *plan)
ENTRY_POINT(cuMemcpyAsync, QUEUED(IS_ON_DEVICE(to), IS_ON_DEVICE(from)), CUdeviceptr to, CUdeviceptr from,
            size_t bytes, CUstream s)
ENTRY_POINT(cuMemcpyHtoDAsync, QUEUED(true, false), CUdeviceptr to, const void *from, size_t bytes, CUstream s)
ENTRY_POINT(cuMemcpyDtoHAsync, QUEUED(false, true), void *to, CUdeviceptr from, size_t bytes, CUstream s)
ENTRY_POINT(cuMemcpyDtoDAsync, QUEUED(true, true), CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream s)
ENTRY_POINT(cuMemcpyPeerAsync, QUEUED(true, true), PEERS, size_t bytes, CUstream s)
ENTRY_POINT(cuMemcpy2DAsync, AREA(s, false), const CUDA_MEMCPY2D *plan, CUstream s)
