// Streams, their bounded queues, events, and capture. No stream waits for another unless told to.
#include <stdlib.h>

#include "driver.h"

struct CUstream_st {
    struct channel *channel; // From its first use on.
    int priority;
    unsigned number;
    CUgraph capture;
    struct CUstream_st *next_capturing;
};

struct CUevent_st {
    struct channel *channel;
    uint64_t position;
    int stamp;
    CUgraph capture;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic int virtual_captures;

static struct CUstream_st default_stream = {.number = 7}, *capturing;
static int free_stamps[MOST_TIMED_EVENTS], free_stamp_count, stamps_made;

static CUstream resolve(CUstream stream) { return stream > CU_STREAM_PER_THREAD ? stream : &default_stream; }

// As on a real GPU, streams share channels once there are too many.
static struct channel *next_channel(void)
{
    static unsigned taken;
    if (taken < MOST_CHANNELS)
        context->channel_count = taken + 1;
    return &context->channels[taken++ % MOST_CHANNELS];
}

static bool has_room(const struct channel *channel, int count)
{
    return channel->tail + count - channel->head <= QUEUE_LENGTH;
}

static CUresult enqueue(CUstream stream, struct command *commands, int count, CUevent event)
{
    TRY(open_context());
    if (count > QUEUE_LENGTH)
        return CUDA_ERROR_INVALID_VALUE;
    commands->parts = count;
    pthread_mutex_lock(&lock);
    if (stream->capture) {
        graph_append(stream->capture, commands, count);
        pthread_mutex_unlock(&lock);
        return CUDA_SUCCESS;
    }
    struct channel *channel = stream->channel = stream->channel ?: next_channel();
    while (!has_room(channel, count)) {
        pthread_mutex_unlock(&lock);
        SPIN_UNTIL(has_room(channel, count));
        pthread_mutex_lock(&lock);
    }
    const struct tool *tool = virtual_tool;
    commands->trace = tool && commands->kind >= KERNEL ? tool->queued(context, &commands->label, stream->number) : 0;
    double time = now();
    for (int i = 0; i < count; i++) {
        struct command *place = &channel->queue[(channel->tail + i) % QUEUE_LENGTH];
        *place = commands[i], place->submitted = time;
        if (place->kind == TRANSFER && are_several(nodes_of(attach(), &place->transfer)))
            context->network_queued++;
    }
    channel->tail += count;
    if (event)
        event->channel = channel, event->position = channel->tail;
    pthread_mutex_unlock(&lock);
    return sticky_error();
}

CUresult submit(CUstream stream, struct command *commands, int count)
{
    return enqueue(resolve(stream), commands, count, NULL);
}

CUresult stream_create(CUstream *made, int priority)
{
    *made = calloc(1, sizeof(**made));
    static _Atomic unsigned numbers = 13;
    (*made)->priority = priority, (*made)->number = numbers++;
    return CUDA_SUCCESS;
}

CUresult stream_destroy(CUstream stream)
{
    if (resolve(stream) != stream || stream->capture)
        return CUDA_ERROR_INVALID_HANDLE;
    free(stream);
    return CUDA_SUCCESS;
}

int stream_priority(CUstream stream) { return resolve(stream)->priority; }

static CUresult wait_for(const struct channel *channel, uint64_t position)
{
    if (channel)
        SPIN_UNTIL(channel->head >= position);
    return sticky_error();
}

static CUresult poll_for(const struct channel *channel, uint64_t position)
{
    look_again();
    return sticky_error() ?: channel && channel->head < position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult stream_wait(CUstream stream)
{
    struct channel *channel = resolve(stream)->channel;
    if (resolve(stream)->capture)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return wait_for(channel, channel ? channel->tail : 0);
}

CUresult stream_poll(CUstream stream)
{
    struct channel *channel = resolve(stream)->channel;
    return poll_for(channel, channel ? channel->tail : 0);
}

CUresult device_wait(void)
{
    for (int number = 0; context && number < context->channel_count; number++)
        wait_for(&context->channels[number], context->channels[number].tail);
    return sticky_error();
}

CUresult event_create(CUevent *made, unsigned flags)
{
    int stamp = 0;
    if (!(flags & CU_EVENT_DISABLE_TIMING)) {
        pthread_mutex_lock(&lock);
        // Fresh ones first: a destroyed event's mark may still be queued.
        if (stamps_made < MOST_TIMED_EVENTS - 1)
            stamp = ++stamps_made;
        else if (free_stamp_count)
            stamp = free_stamps[0], free_stamps[0] = free_stamps[--free_stamp_count];
        pthread_mutex_unlock(&lock);
        if (!stamp)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *made = calloc(1, sizeof(**made));
    (*made)->stamp = stamp;
    return CUDA_SUCCESS;
}

CUresult event_destroy(CUevent event)
{
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    pthread_mutex_lock(&lock);
    if (event->stamp)
        free_stamps[free_stamp_count++] = event->stamp;
    pthread_mutex_unlock(&lock);
    free(event);
    return CUDA_SUCCESS;
}

CUresult event_record(CUevent event, CUstream stream)
{
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    if ((event->capture = resolve(stream)->capture))
        return CUDA_SUCCESS;
    return enqueue(resolve(stream), &(struct command){MARK, .stamp = event->stamp}, 1, event);
}

CUresult event_wait(CUevent event)
{
    return event ? wait_for(event->channel, event->position) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult event_poll(CUevent event)
{
    return event ? poll_for(event->channel, event->position) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult event_interval(float *milliseconds, CUevent start, CUevent end)
{
    TRY(event_poll(start));
    TRY(event_poll(end));
    if (!start->stamp || !end->stamp || !start->channel || !end->channel)
        return CUDA_ERROR_INVALID_HANDLE;
    *milliseconds = (context->stamps[end->stamp] - context->stamps[start->stamp]) * 1000;
    return CUDA_SUCCESS;
}

static void join_capture(CUstream stream, CUgraph graph)
{
    pthread_mutex_lock(&lock);
    stream->capture = graph, stream->next_capturing = capturing, capturing = stream;
    pthread_mutex_unlock(&lock);
}

CUresult stream_wait_event(CUstream stream, CUevent event)
{
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    stream = resolve(stream);
    if (event->capture && !stream->capture)
        for (CUstream other = capturing; other && !stream->capture; other = other->next_capturing)
            if (other->capture == event->capture)
                join_capture(stream, event->capture);
    if (stream->capture || event->capture || !event->channel)
        return CUDA_SUCCESS;
    struct command wait = {WAIT_EVENT, .event = {event->channel - context->channels, event->position}};
    return submit(stream, &wait, 1);
}

CUresult capture_begin(CUstream stream)
{
    if (resolve(stream) != stream || stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    join_capture(stream, graph_create());
    virtual_captures++;
    return CUDA_SUCCESS;
}

CUresult capture_end(CUstream stream, CUgraph *made)
{
    if (!(*made = resolve(stream)->capture))
        return CUDA_ERROR_ILLEGAL_STATE;
    virtual_captures--;
    pthread_mutex_lock(&lock);
    for (CUstream *link = &capturing; *link;)
        if ((*link)->capture == *made)
            (*link)->capture = NULL, *link = (*link)->next_capturing;
        else
            link = &(*link)->next_capturing;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult capture_describe(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph)
{
    CUgraph capture = resolve(stream)->capture;
    *status = capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    if (capture && id)
        *id = capture->id;
    if (capture && graph)
        *graph = capture;
    return CUDA_SUCCESS;
}
