// A stand-in for libcupti. A flush delivers a whole script, as if it had run since kernels were
// enabled. Like the real one, it has one subscriber, one pair of callbacks and one set of kinds.
#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "records.h"

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_TimestampCallbackFunc clock_override;
static uint64_t enabled, recorded, enabled_at;
static int is_subscribed, domains;
static CUpti_CallbackFunc subscriber;
static char *functions[256];

// For the test.
char standin_script[4096];
int standin_calls, standin_version = CUPTI_API_VERSION, standin_lost, standin_refuses;
volatile int standin_version_ms, standin_flush_ms, standin_is_held; // Calls can be made to hang.
int standin_callback_us, standin_finalized, standin_unfinished_stream;
unsigned standin_corruption; // A seed. With it, records are damaged at random.
uint64_t standin_enabled(void) { return enabled; }

// As CUPTI does when a buffer is full, and when it is shut down.
void standin_turn_buffer_over(void) {
    uint8_t *buffer;
    size_t size, most;
    request(&buffer, &size, &most);
    complete(NULL, 0, buffer, size, 0);
}

// A CUDA call of the job's, as a subscriber hears it.
void standin_call(const char *name, uint32_t correlation) {
    for (int site = CUPTI_API_ENTER; site <= CUPTI_API_EXIT && domains; site++)
        subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, 1,
                   &(CUpti_CallbackData){site, name, .correlationId = correlation});
}

static void hold(int ms) {
    standin_is_held = ms;
    usleep(1000 * ms);
    standin_is_held = 0;
}

static long thread_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    standin_calls++;
    hold(standin_version_ms);
    *version = standin_version;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *ns = clock_override ? clock_override() : now.tv_sec * 1000000000ull + now.tv_nsec;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc callback) {
    clock_override = callback;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc call, void *data) {
    standin_calls++;
    if (is_subscribed++)
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    subscriber = call;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain of) {
    domains = on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize(void) {
    standin_finalized++;
    is_subscribed = domains = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    is_subscribed = domains = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed) {
    request = requested, complete = completed;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && standin_refuses)
        return CUPTI_ERROR_NOT_COMPATIBLE;
    recorded |= enabled |= 1ull << kind;
    return cuptiGetTimestamp(&enabled_at);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    enabled &= ~(1ull << kind);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *lost) {
    *lost = standin_lost, standin_lost = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    if (id >= sizeof functions / sizeof *functions)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *name = functions[id];
    return CUPTI_SUCCESS;
}

union activity {
    CUpti_Activity any;
    Kernel kernel;
    Memcpy copy;
    Memset memset;
    CUpti_ActivityAPI call;
};

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + sizeof(union activity) : buffer;
    if (next >= buffer + used)
        return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)next;
    return CUPTI_SUCCESS;
}

static uint32_t function_id(const char *name) {
    uint32_t id = 0;
    while (functions[id] && strcmp(functions[id], name))
        id++;
    functions[id] = functions[id] ?: strdup(name);
    return id;
}

// One line of a script, which support/cupti.py writes.
static int read_activity(FILE *script, union activity *record, char **name) {
    long kind, start, end, lane, correlation, n[8];
    if (fscanf(script, "%ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %m[^\n]", &kind, &start,
               &end, &lane, &correlation, n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7,
               name) != 14)
        return 0;
    start += enabled_at, end += enabled_at;
#define COMMON kind, .start = start, .end = end, .correlationId = correlation
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        record->kernel = (Kernel){COMMON, .streamId = lane, .name = *name,
                                  .gridX = n[0], .gridY = n[1], .gridZ = n[2],
                                  .blockX = n[3], .blockY = n[4], .blockZ = n[5],
                                  .registersPerThread = n[6], .dynamicSharedMemory = n[7]};
    else if (kind == CUPTI_ACTIVITY_KIND_MEMCPY)
        record->copy = (Memcpy){COMMON, .streamId = lane, .bytes = n[0], .copyKind = n[1],
                                .srcKind = n[2], .dstKind = n[3]};
    else if (kind == CUPTI_ACTIVITY_KIND_MEMSET)
        record->memset = (Memset){COMMON, .streamId = lane, .bytes = n[0]};
    else
        record->call = (CUpti_ActivityAPI){COMMON, .threadId = lane, .cbid = function_id(*name)};
    return 1;
}

// Any byte but those of a kernel's pointer to its name, which no reader could check.
static void corrupt(union activity *record, char *name) {
    unsigned *seed = &standin_corruption;
    for (int bytes = rand_r(seed) % 32; bytes--;)
        ((uint8_t *)record)[rand_r(seed) % sizeof *record] = rand_r(seed);
    if (rand_r(seed) % 8 == 0)
        record->any.kind = rand_r(seed) % 12;
    if (rand_r(seed) % 2)
        name[rand_r(seed) % strlen(name)] = rand_r(seed);
    if (record->any.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        record->kernel.name = rand_r(seed) % 16 ? name : NULL;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    hold(standin_flush_ms);
    static uint8_t *kept;
    static size_t kept_size;
    if (standin_unfinished_stream && !kept) {
        request(&kept, &kept_size, &(size_t){0});
        *(Kernel *)kept = (Kernel){CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = "unfinished",
                                   .streamId = standin_unfinished_stream};
    }
    if (kept && flags) // It is given up with no times, and never mentioned again.
        complete(NULL, 0, kept, kept_size, sizeof(union activity)), kept = NULL,
            standin_unfinished_stream = 0;
    FILE *script = fopen(standin_script, "r");
    for (int more = script && recorded; more;) {
        uint8_t *buffer;
        size_t size, most, count = 0;
        request(&buffer, &size, &most);
        union activity *records = (union activity *)buffer;
        char *names[size / sizeof *records];
        while (count < size / sizeof *records &&
               (more = read_activity(script, &records[count], &names[count])))
            // A kind that this CUPTI does not have stands for one of a later release.
            if (records[count].any.kind > 63 || recorded >> records[count].any.kind & 1)
                count++;
        for (size_t i = 0; standin_corruption && i < count; i++)
            corrupt(&records[i], names[i]);
        long before = thread_us();
        complete(NULL, 0, buffer, size, count * sizeof *records);
        standin_callback_us += thread_us() - before;
        while (count)
            free(names[--count]);
    }
    recorded = enabled;
    return script && fclose(script) ? CUPTI_ERROR_UNKNOWN : CUPTI_SUCCESS;
}
