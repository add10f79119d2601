// The inside of libnccl. Members find each other in the machine's shared memory.
#pragma once
#include <nccl.h>

#include "../cuda/private.h"

struct ncclComm {
    _Atomic bool in_use;
    _Atomic ncclResult_t state;
    bool blocking, connected;
    uint64_t name;
    struct meeting *meeting;
    int splits, shrinks;
    int rank, size;
};

#pragma GCC visibility push(hidden)
const struct export_table *driver(void);
// Runs now, or at the end of the group if the thread is in one.
ncclResult_t run_or_defer(ncclResult_t (*work)(void *), void *argument);
void pause_briefly(void);
void start_proxy(void);
void wake_proxy(void);
#pragma GCC visibility pop
