// An endless CUDA job with no framework. Each line of input names what its steps do from then on:
// healthy, sync (reads a value), helper (an extra kernel), rival (a concurrent kernel) or exit.
#include <cuda_runtime.h>
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

constexpr int LAYERS = 40, THREADS = 256, ROUNDS = 100000;

static void check(cudaError_t result) {
    if (result != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(result));
        exit(1);
    }
}

// Bound by arithmetic, so that it runs longer when another kernel shares its multiprocessor.
__device__ void churn(float *values, int rounds) {
    float *own = values + blockIdx.x * blockDim.x + threadIdx.x;
    float a = *own, b = a + 1, c = a + 2, d = a + 3;
    for (int round = 0; round < rounds; round++) {
        a = fmaf(a, 0.5f, 1), b = fmaf(b, 0.5f, 1);
        c = fmaf(c, 0.5f, 1), d = fmaf(d, 0.5f, 1);
    }
    *own = a + b + c + d;
}

__global__ void embed(float *values) { churn(values, ROUNDS / 10); }
__global__ void layer(float *values) { churn(values, ROUNDS); }
__global__ void relayout(float *values) { churn(values, 10 * ROUNDS); }
__global__ void background(float *values) { churn(values, 12 * ROUNDS); }

static int blocks;
static float *values, *ballast;
static cudaStream_t compute, side;

static void read_value(void) {
    float value;
    check(cudaMemcpyAsync(&value, values, sizeof value, cudaMemcpyDeviceToHost, compute));
    check(cudaStreamSynchronize(compute));
}

static void step(const char *mode) {
    embed<<<blocks, THREADS, 0, compute>>>(values);
    for (int number = 0; number < LAYERS; number++) {
        if (number == 4 && !strcmp(mode, "rival"))
            background<<<blocks, THREADS, 0, side>>>(ballast);
        if (number == 4 && !strcmp(mode, "helper"))
            relayout<<<blocks, THREADS, 0, compute>>>(values);
        if (number % 10 == 4 && !strcmp(mode, "sync")) {
            read_value();
            usleep(2000); // As if it were logged.
        }
        layer<<<blocks, THREADS, 0, compute>>>(values);
    }
    check(cudaGetLastError());
    check(cudaDeviceSynchronize());
}

int main() {
    // Two blocks on each multiprocessor keep its arithmetic busy, and leave room for a rival's.
    check(cudaDeviceGetAttribute(&blocks, cudaDevAttrMultiProcessorCount, 0));
    blocks *= 2;
    for (float **array : {&values, &ballast}) {
        check(cudaMalloc(array, blocks * THREADS * sizeof(float)));
        check(cudaMemset(*array, 0, blocks * THREADS * sizeof(float)));
    }
    check(cudaStreamCreateWithFlags(&compute, cudaStreamNonBlocking));
    check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    setvbuf(stdin, nullptr, _IONBF, 0);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    for (const char *mode : {"rival", "helper", "healthy"}) // Kernels load at their first launch.
        step(mode);
    puts("stepping");
    for (char mode[16] = "healthy"; strcmp(mode, "exit");) {
        step(mode);
        pollfd input = {STDIN_FILENO, POLLIN, 0};
        if (poll(&input, 1, 0) > 0) {
            if (scanf("%15s%*c", mode) != 1)
                break;
            puts(mode);
        }
    }
}
