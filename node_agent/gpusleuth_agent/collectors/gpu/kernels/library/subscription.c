// CUPTI's one subscription, which the library holds as briefly as it can, and what it is for:
// hearing the job's calls, and detaching CUPTI, which otherwise slows every call for good.
//
// NVIDIA's way to detach is that each thread which leaves a CUDA call enters cuptiFinalize. That
// may wait for traced work and hold up launches. So it is asked for only when all traced work has
// ended, and never after a window in which a graph was captured, since a wait would spoil that.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <string.h>

#include "library.h"

enum { PATIENCE_MS = 1000, NUDGE_AFTER_MS = 50 };

static void *subscriber;
static atomic_bool is_subscribed, is_detaching, has_detached, has_captured;
static atomic_int finalizers;

// The end of one capture proves nothing: they nest, overlap and come in series.
void note_capture(const char *call) {
    if (strstr(call, "BeginCapture") || strstr(call, "EndCapture"))
        has_captured = true;
}

void forget_captures(void) { has_captured = false; }

static void hear(void *unused, int domain, uint32_t function, const struct call_site *call) {
    if (is_forked_child || (domain != DOMAIN_DRIVER && domain != DOMAIN_RUNTIME) || !call->name)
        return;
    note_capture(call->name);
    if (call->site == SITE_ENTER) {
        note_origin(call);
    } else if (is_detaching && (finalizers || !has_captured)) {
        finalizers++;
        if (is_detaching && cupti.Finalize() == RESULT_SUCCESS)
            has_detached = true;
        is_detaching = false;
        finalizers--;
    }
}

int subscribe(void) {
    int result = is_subscribed ? RESULT_SUCCESS : cupti.Subscribe(&subscriber, hear, NULL);
    is_subscribed = result == RESULT_SUCCESS;
    return result;
}

bool hear_calls(void) {
    return is_subscribed && cupti.EnableDomain(1, subscriber, DOMAIN_RUNTIME) == RESULT_SUCCESS &&
           cupti.EnableDomain(1, subscriber, DOMAIN_DRIVER) == RESULT_SUCCESS;
}

void unsubscribe(void) {
    if (atomic_exchange(&is_subscribed, false))
        cupti.Unsubscribe(subscriber);
}

// Once it is true, any call of CUPTI would attach it again.
bool detach(_Atomic bool *is_called_off) {
    int (*harmless_call)(uint32_t *, int, int) =
        loaded_function("libcuda.so.1", "cuDeviceGetAttribute");
    has_detached = false;
    is_detaching = true;
    for (int ms = 0; is_detaching && !*is_called_off && !has_captured && ms < PATIENCE_MS; ms++) {
        if (ms % NUDGE_AFTER_MS == NUDGE_AFTER_MS - 1 && harmless_call) // An idle job makes none.
            harmless_call(&(uint32_t){0}, DEVICE_MAJOR, 0);
        else
            pause_ms(1);
    }
    while (is_detaching && finalizers) // CUPTI needs the other threads to follow the first.
        pause_ms(1);
    for (is_detaching = false; finalizers;)
        pause_ms(1);
    is_subscribed = is_subscribed && !has_detached;
    return has_detached;
}
