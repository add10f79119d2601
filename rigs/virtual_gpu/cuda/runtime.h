// The inside of libcudart, which is built against the headers of CUDA 12 or 13.
#pragma once
#include <cuda_runtime_api.h>

#include "private.h"

#pragma GCC visibility push(hidden)
cudaError_t remember(CUresult result);
CUfunction in_driver(const void *kernel);
const struct tool *attached_tool(void);
#pragma GCC visibility pop

#define PASS(name, ...) remember(TRACED(attached_tool(), RUNTIME_API, __func__, CALL_DRIVER(#name, name, __VA_ARGS__)))
#define ON_DEVICE(pointer) ((CUdeviceptr)(pointer))
