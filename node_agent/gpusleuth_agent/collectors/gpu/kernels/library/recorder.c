// One thread records one window for each request of an agent. Until the first request it has not
// even called CUPTI, and after each window it detaches CUPTI again.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "library.h"

enum { IDLE_MS = 100, RECORDING_MS = 10, LONGEST_MS = 20000, SETTLING_MS = 500 };
enum { DRAIN_MS = 100, LONGEST_DRAIN_MS = 10000 };

struct cupti cupti;

// Calls come first and go last, so that every kernel has its launch.
static const int kinds[] = {KIND_RUNTIME, KIND_DRIVER, KIND_COPY, KIND_MEMSET, KIND_KERNEL};
static size_t enabled;
static uint32_t version;
static atomic_int using_cupti;
static atomic_bool retired, is_wanted_back;
static atomic_bool overtaken; // What is switched on in CUPTI may be another profiler's by now.

static void retire(enum state state) {
    if (!atomic_exchange(&retired, true))
        mailbox->state = state;
}

// For good, from a thread of the job.
static void take_over(enum state state) {
    static atomic_bool gave_up;
    if (is_forked_child || gave_up)
        return;
    retire(state);
    is_wanted_back = true;
    if (!wait_until_clear(&using_cupti))
        overtaken = gave_up = true;
}

void step_aside(void) { take_over(STEPPED_ASIDE); }

void stop_at_exit(void) { take_over(READY); }

// Handlers run last first, and this one must run before those that CUPTI has just added.
static void stop_before_cupti(void) {
    static int times;
    if (times++ < 3)
        atexit(stop_at_exit);
}

static enum state load_cupti(void) {
    void *library = loaded_cupti();
    library = library ?: dlopen("libcupti.so.13", RTLD_LAZY) ?: dlopen("libcupti.so.12", RTLD_LAZY);
    if (!library)
        return NO_CUPTI;
#define FIND(name) (cupti.name = dlsym(library, "cupti" #name))
    bool known = FIND(GetVersion) && FIND(GetTimestamp) && FIND(GetCallbackName) &&
                 FIND(Subscribe) && FIND(Unsubscribe) && FIND(ActivityRegisterCallbacks) &&
                 FIND(ActivityEnable) && FIND(ActivityDisable) && FIND(ActivityFlushAll) &&
                 FIND(ActivityGetNextRecord) && FIND(ActivityGetNumDroppedRecords) &&
                 FIND(EnableDomain) && FIND(Finalize);
    if (known && cupti.GetVersion(&version) != RESULT_SUCCESS)
        return REFUSED;
    stop_before_cupti();
    return OLDEST_CUPTI <= version && version < FIRST_UNKNOWN_CUPTI ? READY : UNKNOWN_CUPTI;
}

static enum state prepare(void) {
    hold_forks();
    enum state state = cupti.GetVersion ? READY : load_cupti();
    if (state == READY && !listen_for_profilers())
        state = STEPPED_ASIDE;
    release_forks();
    return state;
}

// Finds a profiler that came unheard: it holds the one subscription, or has changed CUPTI's clock.
// The caller gives the subscription back soon, because holding it would make that profiler fail.
static enum state look_for_profiler(uint64_t *now_ns) {
    int result = subscribe();
    stop_before_cupti();
    if (result != RESULT_SUCCESS)
        return result == RESULT_MULTIPLE_SUBSCRIBERS ? STEPPED_ASIDE : REFUSED;
    int64_t before = now_ms(CLOCK_REALTIME);
    if (cupti.GetTimestamp(now_ns) != RESULT_SUCCESS)
        return REFUSED;
    int64_t ms = *now_ns / 1000000;
    return before - 1000 < ms && ms < now_ms(CLOCK_REALTIME) + 1000 ? READY : STEPPED_ASIDE;
}

static bool goes_on(enum state state) {
    if (state != READY)
        retire(state);
    return !retired;
}

static void wait_ms(int64_t ms, bool until_full) {
    int64_t end = now_ms(CLOCK_MONOTONIC) + ms;
    while (!retired && (!until_full || has_room()) && now_ms(CLOCK_MONOTONIC) < end)
        pause_ms(RECORDING_MS);
}

// Queued kernels finish meanwhile. Synchronising would stall the job.
static bool drain(void) {
    int64_t end = now_ms(CLOCK_MONOTONIC) + LONGEST_DRAIN_MS;
    for (wait_ms(DRAIN_MS, false); !retired; wait_ms(DRAIN_MS, false)) {
        cupti.ActivityFlushAll(0); // It keeps any buffer with work that has not ended.
        if (buffers_returned >= buffers_lent || now_ms(CLOCK_MONOTONIC) > end)
            return buffers_returned >= buffers_lent;
    }
    return false;
}

static void record_window(uint32_t ms, bool with_origins) {
    uint64_t now_ns;
    if (retired || !goes_on(prepare()) || !goes_on(look_for_profiler(&now_ns)))
        return;
    begin_records(now_ns);
    begin_origins(with_origins);
    forget_captures();
    if (!with_origins || !hear_calls())
        unsubscribe();
    if (retired || cupti.ActivityRegisterCallbacks(lend_buffer, take_buffer) != RESULT_SUCCESS) {
        retire(REFUSED);
        return;
    }
    while (enabled < COUNT(kinds) && !retired)
        if (cupti.ActivityEnable(kinds[enabled]) == RESULT_SUCCESS)
            enabled++;
        else
            retire(REFUSED);
    stop_before_cupti();
    wait_ms(ms < LONGEST_MS ? ms : LONGEST_MS, true);
    if (!retired && look_for_profiler(&now_ns) == STEPPED_ASIDE) {
        retire(STEPPED_ASIDE);
        overtaken = true;
    }
    // From before the records stop, so that no capture begins unheard.
    bool hears = !retired && hear_calls();
    while (enabled && !overtaken)
        cupti.ActivityDisable(kinds[--enabled]);
    end_origins();
    bool has_drained = drain();
    if (retired)
        end_records(); // The job is waiting, and nobody will read them.
    if (!overtaken && !has_drained)
        force_flush();
    end_records();
    if (retired)
        return;
    describe_devices();
    if (version < OLDEST_THAT_DETACHES || must_stay_attached)
        mailbox->attachment = NEVER_DETACHED;
    else if (hears && has_drained && !may_be_held_up() && detach(&retired))
        mailbox->attachment = DETACHED;
    else
        mailbox->attachment = NOT_SAFE_TO_DETACH;
}

// A tool that only subscribes takes no records, and the job would pay for ours for ever. While
// CUPTI asks this library for buffers, nobody else has registered for them.
static void switch_off_what_nobody_took(void) {
    pause_ms(SETTLING_MS);
    for (unsigned before = buffers_lent; !is_wanted_back && buffers_lent == before;)
        pause_ms(IDLE_MS);
    using_cupti = true;
    while (enabled && !is_wanted_back)
        cupti.ActivityDisable(kinds[--enabled]);
    using_cupti = false;
}

void *serve(void *unused) {
    pthread_setname_np(pthread_self(), "gpusleuth");
    for (uint64_t served = 0; !retired; pause_ms(IDLE_MS)) {
        uint64_t request = mailbox->request;
        if (request == served)
            continue;
        served = request;
        mailbox->answered = 0;
        using_cupti = true;
        record_window((request & ~WITH_ORIGINS) >> 32, request & WITH_ORIGINS);
        end_origins();
        unsubscribe();
        using_cupti = false;
        if (!retired)
            mailbox->answered = (uint32_t)request;
    }
    if (enabled)
        switch_off_what_nobody_took();
    return unused;
}
