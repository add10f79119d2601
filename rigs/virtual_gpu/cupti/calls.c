// libcupti: attaching, callbacks and detaching. Any call attaches it, and from then until
// cuptiFinalize every CUDA call of the job pays, whatever is enabled. What NVIDIA's header calls
// unsafe aborts the process.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "inside.h"

#define ATTACHED_SECONDS 0.4e-6 // For each call, at each level.
#define ATTACH_SECONDS 0.02     // The job's calls wait this long,
#define DETACH_SECONDS 0.01     // and this long.
enum { MOST_FUNCTIONS = 512, MOST_KERNELS = 4096, DEEPEST = 8 };

__thread uint32_t correlation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const struct tool *_Atomic *in_driver;
static _Atomic double busy_until;
static _Atomic CUpti_CallbackFunc subscriber;
static void *subscriber_data;
static _Atomic unsigned domains;
static struct function { const char *_Atomic name; char versioned[64]; } functions[MOST_FUNCTIONS];
static __thread struct call { enum api api; uint32_t function; const void *kernel; double start; } calls[DEEPEST];
static __thread int depth;
static __thread bool is_leaving;

void spend(double seconds)
{
    for (double until = now() + seconds; now() < until;)
        continue;
}

static uint32_t function_number(const char *name)
{
    for (uint32_t number = (uintptr_t)name % 509;; number++) {
        struct function *known = &functions[1 + number % (MOST_FUNCTIONS - 1)];
        if (!known->name) {
            pthread_mutex_lock(&lock);
            if (!known->name)
                snprintf(known->versioned, sizeof(known->versioned), name[2] == 'd' ? "%s_v7000" : "%s", name),
                    known->name = name;
            pthread_mutex_unlock(&lock);
        }
        if (known->name == name)
            return known - functions;
    }
}

const char *kernel_name(const void *kernel)
{
    static struct { const void *kernel; const char *name; } known[MOST_KERNELS];
    pthread_mutex_lock(&lock);
    typeof(*known) *slot = &known[(uintptr_t)kernel / 16 % MOST_KERNELS];
    if (slot->kernel != kernel || !slot->name) {
        void *runtime = dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD) ?: dlopen("libcudart.so.12", RTLD_NOW | RTLD_NOLOAD);
        const char *(*find)(const void *) = runtime ? dlsym(runtime, "virtual_kernel_name") : NULL;
        slot->kernel = kernel, slot->name = (find ? find(kernel) : NULL) ?: "kernel";
    }
    const char *name = slot->name;
    pthread_mutex_unlock(&lock);
    return name;
}

static void call_back(const struct call *call, CUpti_ApiCallbackSite site)
{
    CUpti_CallbackFunc callback = subscriber;
    if (!callback || !(domains >> call->api & 1))
        return;
    CUpti_CallbackData data = {site, functions[call->function].name, .correlationId = correlation,
                               .symbolName = call->kernel ? kernel_name(call->kernel) : NULL};
    is_leaving = site == CUPTI_API_EXIT;
    callback(subscriber_data, (CUpti_CallbackDomain)call->api, call->function, &data);
    is_leaving = false;
}

// A driver call that the runtime makes has the correlation of the runtime's.
static void enter(enum api api, const char *name, const void *kernel)
{
    static _Atomic uint32_t correlations;
    while (now() < busy_until)
        usleep(200);
    if (!depth)
        correlation = ++correlations;
    struct call *call = &calls[depth++];
    *call = (struct call){api, function_number(name), kernel, now()};
    spend(ATTACHED_SECONDS);
    call_back(call, CUPTI_API_ENTER);
}

static void leave(void)
{
    struct call *call = &calls[depth - 1];
    record_call(call->api, call->function, call->start);
    call_back(call, CUPTI_API_EXIT);
    depth--;
}

void attach_to_driver(void)
{
    static const struct tool tool = {enter, leave, record_work};
    in_driver = in_driver ?: find_in_driver("virtual_tool", STREAMS);
    if (!atomic_exchange(in_driver, &tool))
        busy_until = now() + ATTACH_SECONDS;
}

static void crash(const char *why) { fprintf(stderr, "virtual GPU: cuptiFinalize %s\n", why), abort(); }

CUptiResult cuptiFinalize(void)
{
    if (!is_leaving)
        crash("outside an exit callback");
    if (*(_Atomic int *)find_in_driver("virtual_captures", STREAMS))
        crash("during a stream's capture");
    busy_until = now() + DETACH_SECONDS;
    forget_activity();
    subscriber = NULL;
    domains = 0;
    usleep(DETACH_SECONDS * 1e6);
    *in_driver = NULL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data)
{
    attach_to_driver();
    if (subscriber)
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    subscriber_data = data, *handle = (void *)&subscriber;
    subscriber = callback;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle)
{
    attach_to_driver();
    domains = 0;
    return atomic_exchange(&subscriber, NULL) ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain)
{
    attach_to_driver();
    if (!subscriber)
        return CUPTI_ERROR_INVALID_PARAMETER;
    domains = enable ? domains | 1u << domain : domains & ~(1u << domain);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t number, const char **name)
{
    attach_to_driver();
    if (number >= MOST_FUNCTIONS || !functions[number].name)
        return CUPTI_ERROR_INVALID_PARAMETER;
    return *name = functions[number].versioned, CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version)
{
    attach_to_driver();
    return *version = CUPTI_API_VERSION, CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text)
{
    return *text = "an error of the virtual GPU", CUPTI_SUCCESS;
}
