// What the driver offers NVIDIA's other libraries beyond cuda.h.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include "../device/machine.h"

// cuModuleGetFunction knows these kernels by name. Any other is the job's own, and is taken to
// stream memory, so that its time follows the size of its grid.
//   "gemm"   takes a struct gemm
//   "nccl"   takes an array of struct transfer, and its length as an int
//   "timer"  runs for a microsecond for each block past the first
//   "cycles" takes a count of clock cycles as an int64_t, like torch.cuda._sleep
struct gemm {
    double flops, bytes;
    bool on_tensor_cores;
};

// What cuGetExportTable gives.
struct export_table {
    struct machine *machine;
    struct context *context;
};

enum place { PAGEABLE, PINNED, ON_DEVICE };

// How CUPTI attaches: it points the driver's `virtual_tool` at one of these.
enum api { DRIVER_API = 1, RUNTIME_API };
struct tool {
    void (*enter)(enum api api, const char *function, const void *kernel);
    void (*leave)(void);
    // Gives the command's number among the context's traces, or 0.
    int (*queued)(struct context *context, const struct label *label, unsigned stream);
};

// The call, within sight of a tool if one is attached.
#define TRACED(attached, api, function, call)       \
    ({                                              \
        const struct tool *tool_ = (attached);      \
        if (tool_)                                  \
            tool_->enter(api, function, launching); \
        CUresult traced_ = (call);                  \
        if (tool_)                                  \
            tool_->leave();                         \
        traced_;                                    \
    })
static const void *const launching __attribute__((unused)); // A launch has one of its own.

// Like the real libraries, these load the driver on first use and are not linked to it.
static inline void *find_in_driver(const char *name, cuuint64_t flags)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function = NULL;
    typeof(cuGetProcAddress) *find = dlsym(driver, "cuGetProcAddress_v2");
    find(name, &function, CUDA_VERSION, flags, NULL);
    return function ?: dlsym(driver, name);
}

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define STREAMS CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
#else
#define STREAMS CU_GET_PROC_ADDRESS_LEGACY_STREAM
#endif

// The name comes as text too, because cuda.h turns many into versioned ones.
#define CALL_DRIVER(text, name, ...)                  \
    ({                                                \
        static typeof(name) *function;                \
        if (!function)                                \
            function = find_in_driver(text, STREAMS); \
        function(__VA_ARGS__);                        \
    })
#define DRIVER(name, ...) CALL_DRIVER(#name, name, __VA_ARGS__)

#define BUILT_IN(name)                                        \
    ({                                                        \
        static CUfunction kernel;                             \
        if (!kernel)                                          \
            DRIVER(cuModuleGetFunction, &kernel, NULL, name); \
        kernel;                                               \
    })
