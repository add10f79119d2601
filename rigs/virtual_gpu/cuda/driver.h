// The inside of libcuda. A process has one context, on the GPU that it first puts to work.
#pragma once
#include <pthread.h>

#include "private.h"

extern const struct tool *_Atomic virtual_tool;
extern _Atomic int virtual_captures; // How many are open.

#pragma GCC visibility push(hidden)

extern __thread int current_device;
extern struct context *context; // Null until the first use.

// context.c
struct machine *attach(void);
const struct model *model(void);
int device_count(void);
CUresult open_context(void);
bool is_open_on(int device);
CUresult sticky_error(void);
void look_again(void);
void relax(void);
#define SPIN_UNTIL(condition) \
    for (look_again(); !(condition); look_again()) \
    relax()

// streams.c
CUresult submit(CUstream stream, struct command *commands, int count);
CUresult stream_create(CUstream *made, int priority);
CUresult stream_destroy(CUstream stream);
int stream_priority(CUstream stream);
CUresult stream_wait(CUstream stream);
CUresult stream_poll(CUstream stream);
CUresult stream_wait_event(CUstream stream, CUevent event);
CUresult device_wait(void);
CUresult event_create(CUevent *made, unsigned flags);
CUresult event_destroy(CUevent event);
CUresult event_record(CUevent event, CUstream stream);
CUresult event_wait(CUevent event);
CUresult event_poll(CUevent event);
CUresult event_interval(float *milliseconds, CUevent start, CUevent end);
CUresult capture_begin(CUstream stream);
CUresult capture_end(CUstream stream, CUgraph *made);
CUresult capture_describe(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph);

// graphs.c
struct CUgraph_st {
    cuuint64_t id;
    int count, room;
    struct command *commands;
};
CUgraph graph_create(void);
void graph_append(CUgraph graph, const struct command *commands, int count);
CUresult graph_instantiate(CUgraphExec *made, CUgraph graph);
CUresult graph_launch(CUgraphExec graph, CUstream stream);
CUresult graph_destroy(void *graph);

// kernels.c
CUresult find_kernel(CUfunction *kernel, const char *name);
CUresult launch(struct label label, CUstream stream, void **arguments);
CUresult stream_memory(double bytes, const struct label *label, CUstream stream);

// memory.c
CUresult allocate(void *pointer, size_t bytes, enum place place);
CUresult release(const void *pointer);
CUresult release_when_idle(const void *pointer);
enum place place_of(const void *pointer);
size_t memory_free(void);
CUresult copy(void *to, const void *from, size_t bytes, bool to_device, bool from_device, CUstream stream,
              bool blocking);
CUresult fill(void *to, int value, size_t bytes, CUstream stream);

void offer_entry_point(const char *name, int per_thread, void *exported, void *private);

#pragma GCC visibility pop

#define TRY(call)                    \
    do {                             \
        CUresult result_ = (call);   \
        if (result_ != CUDA_SUCCESS) \
            return result_;          \
    } while (0)

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define PER_THREAD 1
#else
#define PER_THREAD 0
#endif

// Defines a function of cuda.h, and a private twin that cuGetProcAddress can hand out instead.
#define ENTRY_POINT(name, result, ...)                                                                      \
    CUresult name(__VA_ARGS__) { return TRACED(virtual_tool, DRIVER_API, #name, result); }                  \
    static CUresult private_##name(__VA_ARGS__) { return TRACED(virtual_tool, DRIVER_API, #name, result); } \
    __attribute__((constructor)) static void offer_##name(void)                                             \
    {                                                                                                       \
        offer_entry_point(#name, PER_THREAD, name, private_##name);                                         \
    }
