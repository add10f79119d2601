// Device memory is address space that is hardly touched. Only small copies move data, and they do
// so at once, which is enough for the sizes and shapes that frameworks exchange.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

#define LARGEST_REAL_COPY (64 << 10)
#define RESERVED_BYTES (1UL << 30)
#define MAPPING_RATE 1e12 // Bytes a second, in or out of the GPU's page tables.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocation { char *start; size_t bytes; enum place place; } *allocations;
static size_t count, room;

size_t memory_free(void)
{
    double taken = context ? context->memory_used + attach()->gpus[context->gpu].memory_taken : 0;
    return taken < MEMORY_BYTES - RESERVED_BYTES ? MEMORY_BYTES - RESERVED_BYTES - taken : 0;
}

static void map_or_unmap(size_t bytes)
{
    double until = now() + bytes / MAPPING_RATE;
    SPIN_UNTIL(now() >= until);
}

CUresult allocate(void *pointer, size_t bytes, enum place place)
{
    TRY(open_context());
    if (place == ON_DEVICE && bytes > memory_free())
        return CUDA_ERROR_OUT_OF_MEMORY;
    char *start = mmap(0, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    map_or_unmap(bytes);
    madvise(start, bytes, MADV_NOHUGEPAGE);
    pthread_mutex_lock(&lock);
    if (count == room)
        allocations = realloc(allocations, (room = 2 * room + 16) * sizeof(*allocations));
    allocations[count++] = (struct allocation){start, bytes ?: 1, place};
    pthread_mutex_unlock(&lock);
    context->memory_used += place == ON_DEVICE ? bytes ?: 1 : 0;
    *(void **)pointer = start;
    return sticky_error();
}

static struct allocation *find(const char *pointer)
{
    for (struct allocation *a = allocations; a < allocations + count; a++)
        if (pointer >= a->start && pointer < a->start + a->bytes)
            return a;
    return NULL;
}

CUresult release(const void *pointer)
{
    pthread_mutex_lock(&lock);
    struct allocation *found = find(pointer);
    size_t bytes = found ? found->bytes : 0;
    if (found) {
        munmap(found->start, found->bytes);
        context->memory_used -= found->place == ON_DEVICE ? found->bytes : 0;
        *found = allocations[--count];
    }
    pthread_mutex_unlock(&lock);
    map_or_unmap(bytes);
    return found || !pointer ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult release_when_idle(const void *pointer)
{
    CUresult waited = device_wait();
    return release(pointer) ?: waited;
}

enum place place_of(const void *pointer)
{
    pthread_mutex_lock(&lock);
    struct allocation *found = find(pointer);
    enum place place = found ? found->place : PAGEABLE;
    pthread_mutex_unlock(&lock);
    return place;
}

// Null pointers are allowed, and move nothing.
CUresult copy(void *to, const void *from, size_t bytes, bool to_device, bool from_device, CUstream stream,
              bool blocking)
{
    if (bytes > MEMORY_BYTES)
        return CUDA_ERROR_INVALID_VALUE;
    if (to && from && bytes <= LARGEST_REAL_COPY)
        memmove(to, from, bytes);
    struct label label = {A_COPY, .bytes = bytes, .from = ON_DEVICE, .to = ON_DEVICE};
    if (to_device && from_device)
        return stream_memory(2.0 * bytes, &label, stream);
    const void *host = to_device ? from : to;
    enum place place = *(to_device ? &label.from : &label.to) = place_of(host);
    TRY(submit(stream, &(struct command){COPY, .label = label, .copy = {bytes, !to_device}}, 1));
    // Even an "asynchronous" copy waits if the host's side is pageable, bar a small upload.
    blocking |= host && (!to_device || bytes > LARGEST_REAL_COPY) && place == PAGEABLE;
    return blocking ? stream_wait(stream) : CUDA_SUCCESS;
}

CUresult fill(void *to, int value, size_t bytes, CUstream stream)
{
    if (to && bytes <= LARGEST_REAL_COPY)
        memset(to, value, bytes);
    return stream_memory(bytes, &(struct label){A_MEMSET, .bytes = bytes}, stream);
}
