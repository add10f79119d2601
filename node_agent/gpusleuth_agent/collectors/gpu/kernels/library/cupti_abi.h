// The little of CUPTI that the library uses, so that one build serves CUDA 12 and 13 and needs no
// toolkit. CUPTI only ever appends to a record, and these are the leading fields. A test holds
// every number and offset here to NVIDIA's headers.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { OLDEST_CUPTI = 18, FIRST_UNKNOWN_CUPTI = 140000 }; // CUDA 12.0 and 14.0.
// Before CUDA 12.6, attaching again has crashed jobs that use graphs.
enum { OLDEST_THAT_DETACHES = 24 };
enum { SITE_ENTER, SITE_EXIT };
enum { RESULT_SUCCESS = 0, RESULT_MULTIPLE_SUBSCRIBERS = 39 };
enum { FLUSH_FORCED = 1 };
enum { DOMAIN_DRIVER = 1, DOMAIN_RUNTIME = 2 };
enum { KIND_COPY = 1, KIND_MEMSET = 2, KIND_DRIVER = 4, KIND_RUNTIME = 5, KIND_KERNEL = 10 };
enum {
    DEVICE_MULTIPROCESSORS = 16,
    DEVICE_THREADS = 39,
    DEVICE_MAJOR = 75,
    DEVICE_MINOR = 76,
    DEVICE_SHARED_BYTES = 81,
    DEVICE_REGISTERS = 82,
};

struct kernel_activity {
    uint32_t kind;
    uint16_t cache_configuration, registers;
    uint32_t partitioned_cache[2];
    uint64_t start, end, completed;
    uint32_t device, context, stream;
    uint32_t grid[3], block[3], static_shared, dynamic_shared;
    uint32_t local_memory[2], correlation;
    int64_t grid_id;
    const char *name;
};

// A memset has its value where a copy has its direction and kinds of memory.
struct transfer_activity {
    uint32_t kind;
    uint8_t direction, source, destination, flags;
    uint64_t bytes, start, end;
    uint32_t device, context, stream, correlation;
};

struct call_activity {
    uint32_t kind, function;
    uint64_t start, end;
    uint32_t process, thread, correlation;
};

// What a subscriber is told of a call.
struct call_site {
    int site;
    const char *name;
    const void *parameters, *result, *kernel, *context;
    uint32_t context_number;
    uint64_t *shared;
    uint32_t correlation;
};

typedef void callback(void *data, int domain, uint32_t function, const struct call_site *);
typedef void buffer_requested(uint8_t **buffer, size_t *size, size_t *most_records);
typedef void buffer_completed(void *context, uint32_t stream, uint8_t *buffer, size_t size,
                              size_t used);

struct cupti {
    int (*GetVersion)(uint32_t *version);
    int (*GetTimestamp)(uint64_t *ns);
    int (*GetCallbackName)(int domain, uint32_t function, const char **name);
    int (*Subscribe)(void **subscriber, callback *, void *data);
    int (*EnableDomain)(uint32_t enable, void *subscriber, int domain);
    int (*Finalize)(void);
    int (*Unsubscribe)(void *subscriber);
    int (*ActivityRegisterCallbacks)(buffer_requested *, buffer_completed *);
    int (*ActivityEnable)(int kind);
    int (*ActivityDisable)(int kind);
    int (*ActivityFlushAll)(uint32_t flags);
    int (*ActivityGetNextRecord)(uint8_t *buffer, size_t used, uint32_t **record);
    int (*ActivityGetNumDroppedRecords)(void *context, uint32_t stream, size_t *dropped);
};
