// libcupti's records. Work gets its place in a buffer when it is queued, and its times when the
// device has run it. A buffer goes back once it is full or flushed, and complete; a forced flush
// gives unfinished work with times of zero. The device's clock is a little off the host's.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "inside.h"

#define RECORD_SECONDS 0.5e-6
#define CLOCK_ERROR -3e-6
#define KIND(name) CUPTI_ACTIVITY_KIND_##name

struct header {
    uint32_t size, trace;
};

struct buffer {
    uint8_t *bytes;
    size_t size, used;
    struct buffer *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, delivering = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_TimestampCallbackFunc own_clock;
static _Atomic uint64_t enabled;
static struct buffer *oldest, *filling;
static struct context *traced;
static size_t dropped;
static unsigned traces; // The driver holds a lock as it adds one.
static __thread struct { uint64_t ids[64]; int count; } external[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];
static struct { double at, rate; uint64_t reading; } epoch;

static void set_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    epoch = (typeof(epoch)){now(), 1e9, own_clock ? own_clock() : time.tv_sec * 1000000000ull + time.tv_nsec};
    if (own_clock)
        spend(0.01), epoch.rate = (own_clock() - epoch.reading) / (now() - epoch.at);
}

uint64_t timestamp(double at) { return epoch.reading + (int64_t)((at - epoch.at) * epoch.rate); }

static bool is_on(CUpti_ActivityKind kind) { return enabled >> kind & 1; }

static bool set_times(struct buffer *buffer, bool forced)
{
    for (size_t at = 0; at < buffer->used; at += ((struct header *)(buffer->bytes + at))->size) {
        struct header *header = (void *)(buffer->bytes + at);
        if (!header->trace || !traced->traces[header->trace].end) {
            if (header->trace && !forced)
                return false;
            continue;
        }
        CUpti_ActivityMemcpy7 *copy = (void *)(header + 1); // Every kind of work has its times there.
        copy->start = timestamp(traced->traces[header->trace].start + CLOCK_ERROR);
        copy->end = timestamp(traced->traces[header->trace].end + CLOCK_ERROR);
        header->trace = 0;
    }
    return true;
}

static void deliver(bool partial, bool forced)
{
    pthread_mutex_lock(&delivering);
    for (struct buffer **link = &oldest;;) {
        pthread_mutex_lock(&lock);
        while (*link && !((partial || *link != filling) && set_times(*link, forced)))
            link = &(*link)->next;
        struct buffer *ready = *link;
        if (ready)
            *link = ready->next, filling = ready == filling ? NULL : filling;
        pthread_mutex_unlock(&lock);
        if (!ready)
            break;
        complete(NULL, 0, ready->bytes, ready->size, ready->used);
        free(ready);
    }
    pthread_mutex_unlock(&delivering);
}

static void *work(void *unused)
{
    for (; enabled; usleep(50000))
        deliver(false, false);
    return unused;
}

static void add(const void *record, size_t size, int trace)
{
    struct header header = {sizeof(header) + (size + 7) / 8 * 8, trace};
    spend(RECORD_SECONDS);
    pthread_mutex_lock(&lock);
    if (request && (!filling || filling->used + header.size > filling->size)) {
        struct buffer **link = &oldest;
        size_t most;
        while (*link)
            link = &(*link)->next;
        filling = *link = calloc(1, sizeof(*filling));
        request(&filling->bytes, &filling->size, &most);
    }
    bool fits = filling && filling->used + header.size <= filling->size;
    if (fits) {
        memcpy(filling->bytes + filling->used, &header, sizeof(header));
        memcpy(filling->bytes + filling->used + sizeof(header), record, size);
        filling->used += header.size;
    }
    dropped += !fits;
    pthread_mutex_unlock(&lock);
}

#define ADD(type, trace, ...) add(&(type){__VA_ARGS__, .correlationId = correlation}, sizeof(type), trace)

void record_call(enum api api, uint32_t function, double start)
{
    static __thread pid_t thread;
    CUpti_ActivityKind kind = api == DRIVER_API ? KIND(DRIVER) : KIND(RUNTIME);
    if (!is_on(kind))
        return;
    for (int of = 0; is_on(KIND(EXTERNAL_CORRELATION)) && of < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; of++)
        if (external[of].count)
            ADD(CUpti_ActivityExternalCorrelation, 0, KIND(EXTERNAL_CORRELATION), of,
                external[of].ids[(external[of].count - 1) % 64]);
    thread = thread ?: (uint32_t)pthread_self();
    ADD(CUpti_ActivityAPI, 0, kind, function, timestamp(start), timestamp(now()), .threadId = thread);
}

int record_work(struct context *context, const struct label *label, unsigned stream)
{
    static const CUpti_ActivityKind kinds[] = {KIND(CONCURRENT_KERNEL), KIND(MEMCPY), KIND(MEMSET)};
    if (!is_on(kinds[label->kind]))
        return 0;
    int trace = 1 + traces++ % (MOST_TRACES - 1);
    traced = context, context->traces[trace].end = 0;
#define WORK kinds[label->kind], .deviceId = context->device, .contextId = 1, .streamId = stream
    const unsigned *grid = label->grid, *block = label->block;
    if (label->kind == A_MEMSET)
        ADD(CUpti_ActivityMemset5, trace, WORK, .bytes = label->bytes);
    if (label->kind == A_KERNEL)
        ADD(CUpti_ActivityKernel13, trace, WORK, .name = label->name ?: kernel_name(label->kernel),
            .gridX = grid[0], .gridY = grid[1], .gridZ = grid[2], .blockX = block[0], .blockY = block[1],
            .blockZ = block[2], .registersPerThread = label->name ? 96 : 32,
            .dynamicSharedMemory = label->shared_bytes);
    int direction = label->from != ON_DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                    : label->to != ON_DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                             : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    if (label->kind == A_COPY)
        ADD(CUpti_ActivityMemcpy7, trace, WORK, .bytes = label->bytes, .copyKind = direction,
            .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE + label->from,
            .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE + label->to);
    return trace;
}

// It waits for all the work that it has traced, however long that takes.
void forget_activity(void)
{
    enabled = 0;
    for (unsigned trace = 1; trace <= traces && trace < MOST_TRACES; trace++)
        while (!traced->traces[trace].end)
            usleep(200);
    for (deliver(true, false); oldest; deliver(true, false))
        usleep(200);
    request = NULL, own_clock = NULL;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed)
{
    attach_to_driver();
    return request = requested, complete = completed, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind)
{
    pthread_t worker;
    attach_to_driver();
    if (!enabled)
        set_clock();
    if (!atomic_fetch_or(&enabled, 1ull << kind % 64) && !pthread_create(&worker, NULL, work, NULL))
        pthread_detach(worker);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind)
{
    attach_to_driver();
    enabled &= ~(1ull << kind % 64);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags)
{
    attach_to_driver();
    return deliver(true, flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record)
{
    struct header *last = *record ? (struct header *)*record - 1 : NULL;
    uint8_t *next = last ? (uint8_t *)last + last->size : buffer;
    if (next >= buffer + used)
        return CUPTI_ERROR_MAX_LIMIT_REACHED;
    return *record = (void *)(next + sizeof(*last)), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count)
{
    return *count = dropped, dropped = 0, CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *time)
{
    attach_to_driver();
    if (!enabled)
        set_clock();
    return *time = timestamp(now()), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock)
{
    attach_to_driver();
    return own_clock = clock, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind of, uint64_t id)
{
    return external[of].ids[external[of].count++ % 64] = id, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind of, uint64_t *id)
{
    return external[of].count ? external[of].count--, CUPTI_SUCCESS : CUPTI_ERROR_QUEUE_EMPTY;
}
