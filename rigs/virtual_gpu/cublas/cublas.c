// libcublas: each GEMM launches one kernel, whose time follows its arithmetic.
#include "gemm.h"

struct handle {
    CUstream stream;
    int math_mode, pointer_mode;
};

int cublasCreate_v2(struct handle **made) { return *made = calloc(1, sizeof(**made)), STATUS_SUCCESS; }

int cublasDestroy_v2(struct handle *h) { return free(h), STATUS_SUCCESS; }

int cublasSetStream_v2(struct handle *h, CUstream stream) { return h->stream = stream, STATUS_SUCCESS; }

int cublasGetStream_v2(struct handle *h, CUstream *stream) { return *stream = h->stream, STATUS_SUCCESS; }

int cublasSetMathMode(struct handle *h, int mode) { return h->math_mode = mode, STATUS_SUCCESS; }

int cublasGetMathMode(struct handle *h, int *mode) { return *mode = h->math_mode, STATUS_SUCCESS; }

int cublasSetPointerMode_v2(struct handle *h, int mode) { return h->pointer_mode = mode, STATUS_SUCCESS; }

int cublasGetPointerMode_v2(struct handle *h, int *mode) { return *mode = h->pointer_mode, STATUS_SUCCESS; }

#define SHAPE struct handle *h, int transpose_a, int transpose_b, int m, int n, int k, void *alpha
#define PLAIN(x) void *x, int x##_leading
#define TYPED(x) void *x, cudaDataType x##_type, int x##_leading
#define STRIDED(x) long long x##_stride

int cublasSgemm_v2(SHAPE) { return multiply(m, n, k, 1, CUDA_R_32F, h->stream); }

int cublasDgemm_v2(SHAPE) { return multiply(m, n, k, 1, CUDA_R_64F, h->stream); }

int cublasGemmEx(SHAPE, TYPED(a)) { return multiply(m, n, k, 1, a_type, h->stream); }

int cublasSgemmEx(SHAPE, TYPED(a)) { return multiply(m, n, k, 1, a_type, h->stream); }

int cublasSgemmStridedBatched(SHAPE, PLAIN(a), STRIDED(a), PLAIN(b), STRIDED(b), void *beta, PLAIN(c),
                              STRIDED(c), int batches)
{
    return multiply(m, n, k, batches, CUDA_R_32F, h->stream);
}

int cublasGemmStridedBatchedEx(SHAPE, TYPED(a), STRIDED(a), TYPED(b), STRIDED(b), void *beta, TYPED(c),
                               STRIDED(c), int batches)
{
    return multiply(m, n, k, batches, a_type, h->stream);
}

int cublasSgemv_v2(struct handle *h, int transpose, int m, int n)
{
    return multiply(m, 1, n, 1, CUDA_R_32F, h->stream);
}

int cublasSdot_v2(struct handle *h, int n) { return multiply(1, 1, n, 1, CUDA_R_32F, h->stream); }
