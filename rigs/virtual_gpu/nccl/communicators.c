// The constructors. As in NCCL, they wait for every member unless non-blocking, a split or a
// shrink gives its result only when complete, and a destroyed communicator's address is reused.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "communicator.h"

struct construction {
    ncclComm_t made, parent, *destination;
    int split, color, key;
};

static struct ncclComm pool[256];

const struct export_table *driver(void)
{
    static const void *table;
    if (!table && DRIVER(cuGetExportTable, &table, NULL))
        abort();
    return table;
}

static uint64_t derive(uint64_t name, uint64_t how)
{
    name = (name ^ name >> 31) * 0x9E3779B97F4A7C15 + how;
    return (name ^ name >> 29) * 0xBF58476D1CE4E5B9 ?: 1;
}

// Whoever comes first takes a free one. They are not reused.
static struct meeting *find_meeting(uint64_t name)
{
    for (int i = 0; i < MOST_MEETINGS; i++) {
        struct meeting *meeting = &driver()->machine->meetings[(name + i) % MOST_MEETINGS];
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&meeting->name, &found, name) || found == name)
            return meeting;
    }
    abort();
}

static void gather(struct meeting *meeting, int size)
{
    meeting->size = size;
    for (meeting->joined++; meeting->joined < size;)
        pause_briefly();
}

static ncclComm_t allocate(int rank, int size, const ncclConfig_t *config)
{
    ncclComm_t made = pool;
    while (atomic_exchange(&made->in_use, true))
        made++;
    *made = (struct ncclComm){true, ncclInProgress, !config || config->blocking, .rank = rank, size};
    return made;
}

static void find_place_in_split(struct construction *c)
{
    struct meeting *split = find_meeting(derive(c->parent->name, c->split));
    int own = c->parent->rank;
    split->members[own].color = c->color, split->members[own].key = c->key;
    gather(split, c->parent->size);
    for (int other = 0; c->made && other < c->parent->size; other++) {
        const struct member *wish = &split->members[other];
        if (wish->color == c->color) {
            c->made->size++;
            c->made->rank += wish->key < c->key || (wish->key == c->key && other < own);
        }
    }
}

static void *complete(void *argument)
{
    struct construction *c = argument;
    if (c->parent)
        find_place_in_split(c);
    if (c->made) {
        struct meeting *meeting = c->made->meeting = find_meeting(c->made->name);
        meeting->members[c->made->rank].gpu = driver()->context->gpu;
        gather(meeting, c->made->size);
        if (are_several(nodes_of(driver()->machine, &(struct transfer){meeting - driver()->machine->meetings})))
            start_proxy();
        *c->destination = c->made;
        c->made->state = ncclSuccess;
    }
    free(c);
    return NULL;
}

static ncclResult_t await(void *thread)
{
    pthread_join((pthread_t)thread, NULL);
    return ncclSuccess;
}

static ncclResult_t construct(struct construction plan)
{
    pthread_t thread;
    driver(); // On the caller's thread, which has chosen the device.
    pthread_create(&thread, NULL, complete, memcpy(malloc(sizeof(plan)), &plan, sizeof(plan)));
    if (!plan.made || plan.made->blocking)
        return run_or_defer(await, (void *)thread);
    pthread_detach(thread);
    return ncclInProgress;
}

static ncclResult_t join(ncclComm_t *result, int size, const ncclUniqueId *id, int rank,
                         const ncclConfig_t *config)
{
    if (rank < 0 || rank >= size || size > MOST_RANKS)
        return ncclInvalidArgument;
    *result = allocate(rank, size, config);
    memcpy(&(*result)->name, id, sizeof(uint64_t));
    return construct((struct construction){.made = *result, .destination = result});
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    return getrandom(id, sizeof(*id), 0) == sizeof(*id) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int size, ncclUniqueId id, int rank)
{
    return join(result, size, &id, rank, NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return join(result, size, &id, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *result, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    return join(result, size, ids, rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t *results, int size, const int *devices)
{
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclGroupStart();
    for (int rank = 0; rank < size; rank++)
        join(&results[rank], size, &id, rank, NULL);
    return ncclGroupEnd();
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *result,
                           ncclConfig_t *config)
{
    ncclComm_t made = color == NCCL_SPLIT_NOCOLOR ? NULL : allocate(0, 0, config);
    if (made)
        made->name = derive(derive(parent->name, parent->splits), color);
    *result = NULL;
    return construct((struct construction){made, parent, result, parent->splits++, color, key});
}

ncclResult_t ncclCommShrink(ncclComm_t parent, int *excluded, int count, ncclComm_t *result,
                            ncclConfig_t *config, int flags)
{
    ncclComm_t made = allocate(parent->rank, parent->size - count, config);
    unsigned set = 0;
    for (int i = 0; i < count; i++) {
        made->rank -= excluded[i] < parent->rank;
        set |= 1 << excluded[i];
    }
    made->name = derive(derive(parent->name, --parent->shrinks), set);
    *result = NULL;
    return construct((struct construction){.made = made, .destination = result});
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t parent, ncclUniqueId *id)
{
    *id = (ncclUniqueId){};
    memcpy(id, &(uint64_t){~parent->name}, sizeof(uint64_t));
    return ncclSuccess;
}

// Old members need not hold the id, and keep their ranks.
ncclResult_t ncclCommGrow(ncclComm_t parent, int size, const ncclUniqueId *id, int rank,
                          ncclComm_t *result, ncclConfig_t *config)
{
    ncclUniqueId derived;
    if (parent)
        ncclCommGetUniqueId(parent, &derived);
    return join(result, size, parent ? &derived : id, parent ? parent->rank : rank, config);
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator)
{
    communicator->in_use = false;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator)
{
    if (communicator->meeting)
        communicator->meeting->members[communicator->rank].has_aborted = true;
    communicator->state = ncclInvalidUsage;
    communicator->in_use = false;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error)
{
    *error = communicator->state;
    if (!*error && communicator->meeting->members[communicator->rank].has_timed_out)
        *error = ncclRemoteError;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t error)
{
    switch (error) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    default: return "internal error";
    }
}

const char *ncclGetLastError(ncclComm_t communicator) { return ""; }

#ifndef VERSION
#define VERSION NCCL_VERSION_CODE
#endif

ncclResult_t ncclGetVersion(int *version)
{
    *version = VERSION;
    return ncclSuccess;
}

#ifndef WITHOUT_ACCESSORS
ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int *rank)
{
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int *size)
{
    *size = communicator->size;
    return ncclSuccess;
}
#endif
