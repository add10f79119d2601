// Compiles only if the library's own declarations agree with NVIDIA's headers.
#include "cupti_abi.h"
#include "records.h"

#define EQUAL(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours);
#define SIZE(type, field) sizeof(((type *)0)->field)
#define AT(ours, field, theirs, name) EQUAL(offsetof(struct ours, field), offsetof(theirs, name))
#define SAME(ours, field, theirs, name)                                                            \
    AT(ours, field, theirs, name) EQUAL(SIZE(struct ours, field), SIZE(theirs, name))

#define KERNEL(field, name) SAME(kernel_activity, field, Kernel, name)
KERNEL(registers, registersPerThread) KERNEL(start, start) KERNEL(end, end)
KERNEL(device, deviceId) KERNEL(stream, streamId) KERNEL(correlation, correlationId)
KERNEL(grid[0], gridX) KERNEL(grid[1], gridY) KERNEL(grid[2], gridZ)
KERNEL(block[0], blockX) KERNEL(block[1], blockY) KERNEL(block[2], blockZ)
KERNEL(static_shared, staticSharedMemory) KERNEL(dynamic_shared, dynamicSharedMemory)
KERNEL(name, name)

#define COPY(field, name) SAME(transfer_activity, field, Memcpy, name)
#define TRANSFER(field, name) COPY(field, name) SAME(transfer_activity, field, Memset, name)
COPY(direction, copyKind) COPY(source, srcKind) COPY(destination, dstKind)
TRANSFER(bytes, bytes) TRANSFER(start, start) TRANSFER(end, end)
TRANSFER(device, deviceId) TRANSFER(stream, streamId) TRANSFER(correlation, correlationId)

#define CALL(field, name) SAME(call_activity, field, CUpti_ActivityAPI, name)
CALL(function, cbid) CALL(start, start) CALL(end, end)
CALL(thread, threadId) CALL(correlation, correlationId)

#define SITE(field, name) SAME(call_site, field, CUpti_CallbackData, name)
SITE(site, callbackSite) SITE(name, functionName) SITE(kernel, symbolName)
SITE(correlation, correlationId)
EQUAL(SITE_ENTER, CUPTI_API_ENTER) EQUAL(SITE_EXIT, CUPTI_API_EXIT)

EQUAL(OLDEST_CUPTI <= CUPTI_API_VERSION && CUPTI_API_VERSION < FIRST_UNKNOWN_CUPTI, 1)
EQUAL(RESULT_SUCCESS, CUPTI_SUCCESS)
EQUAL(RESULT_MULTIPLE_SUBSCRIBERS, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
EQUAL(FLUSH_FORCED, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)
EQUAL(DOMAIN_DRIVER, CUPTI_CB_DOMAIN_DRIVER_API) EQUAL(DOMAIN_RUNTIME, CUPTI_CB_DOMAIN_RUNTIME_API)
EQUAL(KIND_COPY, CUPTI_ACTIVITY_KIND_MEMCPY) EQUAL(KIND_MEMSET, CUPTI_ACTIVITY_KIND_MEMSET)
EQUAL(KIND_DRIVER, CUPTI_ACTIVITY_KIND_DRIVER) EQUAL(KIND_RUNTIME, CUPTI_ACTIVITY_KIND_RUNTIME)
EQUAL(KIND_KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
EQUAL(DEVICE_MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
EQUAL(DEVICE_THREADS, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)
EQUAL(DEVICE_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
EQUAL(DEVICE_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
EQUAL(DEVICE_SHARED_BYTES, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)
EQUAL(DEVICE_REGISTERS, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR)

// The indices of the library's tables of words.
EQUAL(1, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD) EQUAL(2, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH)
EQUAL(8, CUPTI_ACTIVITY_MEMCPY_KIND_DTOD) EQUAL(10, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP)
EQUAL(1, CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE) EQUAL(2, CUPTI_ACTIVITY_MEMORY_KIND_PINNED)
EQUAL(3, CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) EQUAL(5, CUPTI_ACTIVITY_MEMORY_KIND_MANAGED)
