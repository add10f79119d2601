// A call launches a kernel that meets its peers on the device, and returns. As in NCCL, only a
// communicator's first collective waits for them on the host, to connect.
#include <string.h>
#include <unistd.h>

#include "communicator.h"

#define MOST_IN_A_GROUP 1024
#define LARGEST_REAL_COPY (64 << 10)

static const int ELEMENT_BYTES[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

static __thread struct { ncclResult_t (*work)(void *); void *argument; } deferred[MOST_IN_A_GROUP];
static __thread struct transfer transfers[MOST_IN_A_GROUP];
static __thread cudaStream_t streams[MOST_IN_A_GROUP];
static __thread int depth, deferred_count, transfer_count;

void pause_briefly(void) { usleep(500); }

ncclResult_t run_or_defer(ncclResult_t (*work)(void *), void *argument)
{
    if (!depth)
        return work(argument);
    if (deferred_count == MOST_IN_A_GROUP)
        return ncclInvalidUsage;
    deferred[deferred_count++] = (typeof(deferred[0])){work, argument};
    return ncclSuccess;
}

// Transfers that follow each other on one stream are one kernel, and so cannot block each other.
static ncclResult_t launch_transfers(void)
{
    CUresult failure = CUDA_SUCCESS;
    for (int first = 0, count; first < transfer_count; first += count) {
        for (count = 1; first + count < transfer_count && streams[first + count] == streams[first];)
            count++;
        CUlaunchConfig config = {16, 1, 1, 640, 1, 1, .hStream = streams[first]};
        void *arguments[] = {&transfers[first], &count};
        failure = DRIVER(cuLaunchKernelEx, &config, BUILT_IN("nccl"), arguments, NULL) ?: failure;
        wake_proxy();
    }
    transfer_count = 0;
    return failure ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclGroupStart(void)
{
    depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    if (!depth)
        return ncclInvalidUsage;
    if (--depth)
        return ncclSuccess;
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < deferred_count; i++)
        result = deferred[i].work(deferred[i].argument) ?: result;
    deferred_count = 0;
    if (result)
        transfer_count = 0;
    return result ?: launch_transfers();
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *estimate)
{
    if (--depth == 0)
        deferred_count = transfer_count = 0;
    return ncclSuccess;
}

static ncclResult_t connect_to_peers(void *argument)
{
    ncclComm_t communicator = argument;
    for (int rank = 0; rank < communicator->size; rank++)
        for (; !communicator->meeting->members[rank].is_connecting; pause_briefly())
            if (communicator->state != ncclSuccess)
                return ncclRemoteError;
    communicator->connected = true;
    return ncclSuccess;
}

// No data passes between ranks. A small result is what it would be if every peer had sent the same
// as this rank, and a reduction gives this rank's own values.
static void imitate_result(enum operation operation, const char *from, char *to, size_t bytes, int size)
{
    int copies = operation == ALL_GATHER || operation == GATHER || operation == ALL_TO_ALL ? size : 1;
    if (from && to && bytes <= LARGEST_REAL_COPY)
        for (int i = 0; i < copies; i++)
            memmove(to + i * bytes, operation == ALL_TO_ALL ? from + i * bytes : from, bytes);
}

static ncclResult_t enqueue(enum operation operation, const void *from, void *to, size_t count,
                            ncclDataType_t type, int peer, ncclComm_t communicator, cudaStream_t stream)
{
    if (!communicator || (unsigned)type >= ncclNumTypes || peer < 0 || peer >= communicator->size)
        return ncclInvalidArgument;
    if (communicator->state != ncclSuccess || transfer_count == MOST_IN_A_GROUP)
        return ncclInvalidUsage;
    if (operation < SEND && !communicator->connected) {
        communicator->meeting->members[communicator->rank].is_connecting = true;
        ncclResult_t result = run_or_defer(connect_to_peers, communicator);
        if (result)
            return result;
    }
    size_t bytes = count * ELEMENT_BYTES[type];
    imitate_result(operation, from, to, bytes, communicator->size);
    int meeting = communicator->meeting - driver()->machine->meetings;
    streams[transfer_count] = stream;
    transfers[transfer_count++] = (struct transfer){meeting, communicator->rank, operation, peer, bytes};
    return depth ? ncclSuccess : launch_transfers();
}

#define COLLECTIVE(name, operation, root, ...)                                               \
    ncclResult_t name(const void *from, void *to, size_t count, ncclDataType_t type,         \
                      ##__VA_ARGS__, ncclComm_t communicator, cudaStream_t stream)           \
    {                                                                                        \
        return enqueue(operation, from, to, count, type, root, communicator, stream);        \
    }                                                                                        \
    ncclResult_t name##Config(const void *from, void *to, size_t count, ncclDataType_t type, \
                              ##__VA_ARGS__, ncclComm_t communicator, cudaStream_t stream,   \
                              const ncclCollConfig_t *config)                                \
    {                                                                                        \
        return enqueue(operation, from, to, count, type, root, communicator, stream);        \
    }

COLLECTIVE(ncclAllReduce, ALL_REDUCE, 0, ncclRedOp_t reduction)
COLLECTIVE(ncclReduceScatter, REDUCE_SCATTER, 0, ncclRedOp_t reduction)
COLLECTIVE(ncclReduce, REDUCE, root, ncclRedOp_t reduction, int root)
COLLECTIVE(ncclBroadcast, BROADCAST, root, int root)
COLLECTIVE(ncclGather, GATHER, root, int root)
COLLECTIVE(ncclScatter, SCATTER, root, int root)
COLLECTIVE(ncclAllGather, ALL_GATHER, 0)
COLLECTIVE(ncclAlltoAll, ALL_TO_ALL, 0)

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root,
                       ncclComm_t communicator, cudaStream_t stream)
{
    return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

// Older releases put a group of their own around a send or a receive, as these do.
static ncclResult_t exchange(enum operation operation, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t communicator, cudaStream_t stream)
{
    if (!communicator || peer < 0 || peer >= communicator->size)
        return ncclInvalidArgument;
    ncclGroupStart();
    ncclResult_t result = enqueue(operation, NULL, NULL, count, type, peer, communicator, stream);
    return ncclGroupEnd() ?: result;
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream)
{
    return exchange(SEND, count, type, peer, communicator, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream)
{
    return exchange(RECV, count, type, peer, communicator, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *made, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t communicator)
{
    *made = ncclNumOps;
    return ncclSuccess;
}
