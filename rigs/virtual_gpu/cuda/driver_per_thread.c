#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "driver_streams.h"
