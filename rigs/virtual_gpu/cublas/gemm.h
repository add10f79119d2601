// cuBLAS's headers come only in a wheel of 400 MB, so its few types are spelled out as C's own.
#pragma once
#include <library_types.h>
#include <math.h>
#include <stdlib.h>

#include "../cuda/private.h"

enum { STATUS_SUCCESS = 0, STATUS_EXECUTION_FAILED = 13 };

static inline int multiply(double m, double n, double k, double batches, cudaDataType type, CUstream stream)
{
    double size = type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
    struct gemm gemm = {2 * m * n * k * batches, (m * k + k * n + m * n) * size * batches, size == 2};
    unsigned tiles = fmax(1, fmin(ceil(m / 128) * ceil(n / 128) * batches, INT32_MAX));
    CUresult result =
        DRIVER(cuLaunchKernel, BUILT_IN("gemm"), tiles, 1, 1, 384, 1, 1, 0, stream, (void *[]){&gemm}, NULL);
    return result ? STATUS_EXECUTION_FAILED : STATUS_SUCCESS;
}
