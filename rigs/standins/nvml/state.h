// The stand-in's script: files of "key value" lines beside the library, read anew by every call.
// A key that is not there is something that the GPU does not support. support/nvml.py writes them.
// A virtual GPU adds its readings in a second file, for the keys that the first leaves out.
#pragma once
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdbool.h>
#include <stdio.h>

enum { GPU_LIMIT = 16, MIG_LIMIT = 7, WHOLE_GPU = -1, SYSTEM = -1 };

struct nvmlDevice_st {
    int gpu;
    int mig;  // A slot, or WHOLE_GPU.
};

FILE *open_script(const char *name, const char *mode);

// Each loads the script for this thread's lookups, and acts out any fault that it holds.
nvmlReturn_t load(int gpu, const char *function);
nvmlReturn_t enter(nvmlDevice_t device, const char *function);

__attribute__((format(printf, 1, 2))) const char *text(const char *key_format, ...);
// A MIG instance has only its own keys, which start with "mig<slot>.".
const char *own_text(nvmlDevice_t device, const char *key);
// A value, "BASE", or one that grows, "BASE PER_SECOND SINCE" on CLOCK_MONOTONIC.
double number(const char *value);

nvmlDevice_t handle(int gpu, int mig);
double now(void);

#define TRY(call)                                  \
    do {                                           \
        nvmlReturn_t result_ = (call);             \
        if (result_ != NVML_SUCCESS) return result_; \
    } while (0)
#define ENTER(device) TRY(enter(device, __func__))
#define READ(device, key, place)                        \
    do {                                                \
        const char *value_ = own_text(device, key);     \
        if (!value_) return NVML_ERROR_NOT_SUPPORTED;   \
        *(place) = number(value_);                      \
    } while (0)
