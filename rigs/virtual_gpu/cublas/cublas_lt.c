// libcublasLt, which PyTorch uses for a GEMM with a bias.
#include <string.h>

#include "gemm.h"

enum { LAYOUT_BATCH_COUNT = 5, HEURISTIC_RESULT_BYTES = 96 };

struct layout {
    cudaDataType type;
    double rows, columns, batches;
};

size_t cublasLtGetVersion(void) { return CUDA_VERSION * 10; }

static int make_empty(void **made) { return *made = malloc(1), STATUS_SUCCESS; }

int cublasLtCreate(void **made) { return make_empty(made); }

int cublasLtMatmulDescCreate(void **made) { return make_empty(made); }

int cublasLtMatmulPreferenceCreate(void **made) { return make_empty(made); }

int cublasLtDestroy(void *handle) { return free(handle), STATUS_SUCCESS; }

int cublasLtMatmulDescDestroy(void *description) { return free(description), STATUS_SUCCESS; }

int cublasLtMatmulPreferenceDestroy(void *preference) { return free(preference), STATUS_SUCCESS; }

int cublasLtMatrixLayoutDestroy(struct layout *layout) { return free(layout), STATUS_SUCCESS; }

int cublasLtMatrixLayoutCreate(struct layout **made, cudaDataType type, uint64_t rows, uint64_t columns)
{
    *made = malloc(sizeof(**made));
    **made = (struct layout){type, rows, columns, 1};
    return STATUS_SUCCESS;
}

int cublasLtMatrixLayoutSetAttribute(struct layout *layout, int which, const int32_t *value)
{
    if (which == LAYOUT_BATCH_COUNT)
        layout->batches = *value;
    return STATUS_SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *description, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count)
{
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    return *count = 1, STATUS_SUCCESS;
}

#define MATRIX(x) void *x##_data, const struct layout *x

int cublasLtMatmul(void *handle, void *description, void *alpha, MATRIX(a), MATRIX(b), void *beta, MATRIX(c),
                   MATRIX(d), void *algorithm, void *workspace, size_t workspace_bytes, CUstream stream)
{
    return multiply(d->rows, d->columns, a->rows * a->columns / d->rows, d->batches, a->type, stream);
}
