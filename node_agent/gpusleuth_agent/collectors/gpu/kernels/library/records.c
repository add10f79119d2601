// Turns CUPTI's activity records into the mailbox's. What does not fit is dropped and counted.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

// CUPTI before CUDA 12.9 can crash if it is refused a buffer, so the window ends instead.
// The odd size tells these buffers from another profiler's.
enum { BUFFER_BYTES = (256 << 10) - 1112, MOST_BUFFERS = 64 };
enum { SLOTS = 2 * MOST_SHAPES, LONGEST_MANGLED = 4096, MOST_UNFINISHED = 256 };

struct name {
    uint64_t hash;
    uint32_t at, length;
};

atomic_uint buffers_lent, buffers_returned;

static pthread_mutex_t filing = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_open;
static uint64_t origin;
static atomic_bool is_full, has_asked, has_run, is_forcing;
// The streams on which traced work had not ended when its window did. CUPTI will not mention that
// work again, so only later work on the same stream shows that it is over.
static uint64_t unfinished[MOST_UNFINISHED];
static size_t unfinished_count;
static bool has_lost_count;
static struct name names[SLOTS];
static uint16_t shapes[SLOTS]; // Each is an index into the mailbox's, plus one.
static char *(*demangle)(const char *name, char *buffer, size_t *length, int *status);

static uint64_t hash_of(const void *data, size_t length) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const uint8_t *byte = data; length--; byte++)
        hash = (hash ^ *byte) * 0x100000001b3;
    return hash | 1ull << 63;
}

static bool name_shape(struct shape *shape, const char *text) {
    size_t length = strnlen(text, LONGEST_MANGLED);
    uint64_t hash = hash_of(text, length);
    size_t slot = hash % SLOTS;
    while (names[slot].hash && names[slot].hash != hash)
        slot = (slot + 1) % SLOTS;
    if (!names[slot].hash) {
        if (mailbox->name_bytes + LONGEST_NAME > NAME_BYTES || mailbox->shape_count == MOST_SHAPES)
            return false;
        int status;
        bool is_mangled = demangle && length < LONGEST_MANGLED && !strncmp(text, "_Z", 2);
        char *plain = is_mangled ? demangle(text, NULL, NULL, &status) : NULL;
        length = strnlen(plain ?: text, LONGEST_NAME);
        names[slot] = (struct name){hash, mailbox->name_bytes, length};
        memcpy(mailbox->names + mailbox->name_bytes, plain ?: text, length);
        mailbox->name_bytes += length;
        free(plain);
    }
    shape->name_at = names[slot].at;
    shape->name_length = names[slot].length;
    return true;
}

static int index_of(struct shape *shape, const char *name) {
    if (!name_shape(shape, name))
        return -1;
    size_t slot = hash_of(shape, sizeof *shape) % SLOTS;
    while (shapes[slot] && memcmp(&mailbox->shapes[shapes[slot] - 1], shape, sizeof *shape))
        slot = (slot + 1) % SLOTS;
    if (!shapes[slot] && mailbox->shape_count < MOST_SHAPES) {
        mailbox->shapes[mailbox->shape_count++] = *shape;
        shapes[slot] = mailbox->shape_count;
    }
    return shapes[slot] - 1;
}

static void follow_stream(uint64_t stream, bool has_ended) {
    size_t at = 0;
    while (at < unfinished_count && unfinished[at] != stream)
        at++;
    if (at < unfinished_count) {
        if (has_ended && !is_forcing)
            unfinished[at] = unfinished[--unfinished_count];
    } else if (!has_ended && is_forcing) {
        if (at < MOST_UNFINISHED)
            unfinished[unfinished_count++] = stream;
        else
            has_lost_count = true;
    }
}

static void file(struct shape shape, const char *name, uint32_t lane, uint32_t correlation,
                 uint64_t start, uint64_t end) {
    if (shape.kind != CALL)
        follow_stream((uint64_t)shape.device << 32 | lane, end != 0);
    // Work that had not finished has no times, and a late buffer holds an earlier window's.
    if (start < origin || end < start || (end - origin) / TICK_NS > INT32_MAX)
        return;
    uint32_t first = (start - origin) / TICK_NS, last = (end - origin) / TICK_NS;
    int index = mailbox->record_count < MOST_RECORDS ? index_of(&shape, name) : -1;
    if (index >= 0) {
        struct record record = {index, lane, correlation, first, last - first};
        mailbox->origin_of_record[mailbox->record_count] =
            shape.kind == CALL ? origin_of(correlation) : 0;
        mailbox->records[mailbox->record_count++] = record;
        return;
    }
    is_full = true;
    mailbox->dropped++;
    if (first < mailbox->intact_until)
        mailbox->intact_until = first;
}

static void file_kernel(const struct kernel_activity *kernel) {
    struct shape shape = {KERNEL, kernel->device, .registers = kernel->registers,
                          .shared_bytes = kernel->static_shared + kernel->dynamic_shared};
    memcpy(shape.grid, kernel->grid, sizeof shape.grid);
    memcpy(shape.block, kernel->block, sizeof shape.block);
    has_run = true;
    const char *name = kernel->name ?: "";
    file(shape, name, kernel->stream, kernel->correlation, kernel->start, kernel->end);
}

// Named as PyTorch's profiler names them, because the diagnosis reads "Pageable".
static void file_transfer(const struct transfer_activity *transfer) {
    static const char *directions[] = {"?",    "HtoD", "DtoH", "HtoA", "AtoH", "AtoA",
                                       "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"};
    static const char *memories[] = {"Unknown", "Pageable", "Pinned", "Device", "Array", "Managed"};
#define WORD(words, index) words[index < COUNT(words) ? index : 0]
    char name[64] = "Memset";
    if (transfer->kind == KIND_COPY)
        snprintf(name, sizeof name, "Memcpy %s (%s -> %s)", WORD(directions, transfer->direction),
                 WORD(memories, transfer->source), WORD(memories, transfer->destination));
    struct shape shape = {transfer->kind == KIND_COPY ? COPY : MEMSET, transfer->device,
                          .bytes = transfer->bytes};
    file(shape, name, transfer->stream, transfer->correlation, transfer->start, transfer->end);
}

// Only calls that queue work or wait for it.
bool is_wanted(const char *call) {
    static const char *wanted[] = {"Launch",      "Memcpy", "Memset",
                                   "Synchronize", "Free",   "WaitEvent"};
    for (size_t i = 0; i < COUNT(wanted); i++)
        if (strstr(call, wanted[i]))
            return true;
    return false;
}

static void file_call(const struct call_activity *call) {
    int domain = call->kind == KIND_DRIVER ? DOMAIN_DRIVER : DOMAIN_RUNTIME;
    const char *versioned = NULL;
    if (cupti.GetCallbackName(domain, call->function, &versioned) != RESULT_SUCCESS || !versioned)
        return;
    note_capture(versioned);
    has_asked = has_asked || strstr(versioned, "Launch") || strstr(versioned, "Query");
    if (!is_wanted(versioned))
        return;
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(versioned, "_"), versioned);
    file((struct shape){CALL}, name, call->thread, call->correlation, call->start, call->end);
}

void lend_buffer(uint8_t **buffer, size_t *size, size_t *most_records) {
    buffers_lent++;
    *buffer = calloc(1, BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void file_buffer(uint8_t *buffer, size_t used) {
    size_t lost = 0;
    cupti.ActivityGetNumDroppedRecords(NULL, 0, &lost);
    pthread_mutex_lock(&filing);
    if (is_open)
        mailbox->lost += lost;
    uint32_t *kind = NULL;
    while (is_open && used && cupti.ActivityGetNextRecord(buffer, used, &kind) == RESULT_SUCCESS)
        if (*kind == KIND_KERNEL)
            file_kernel((void *)kind);
        else if (*kind == KIND_COPY || *kind == KIND_MEMSET)
            file_transfer((void *)kind);
        else if (*kind == KIND_RUNTIME || *kind == KIND_DRIVER)
            file_call((void *)kind);
    pthread_mutex_unlock(&filing);
}

void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    if (size != BUFFER_BYTES) // An earlier profiler lent it, and still owns it.
        return;
    if (!is_forked_child)
        file_buffer(buffer, used);
    free(buffer);
    buffers_returned++;
}

void begin_records(uint64_t origin_ns) {
    void *demangler = (void *)demangle ?: loaded_function("libstdc++.so.6", "__cxa_demangle");
    pthread_mutex_lock(&filing);
    memset(names, 0, sizeof names);
    memset(shapes, 0, sizeof shapes);
    mailbox->record_count = mailbox->shape_count = mailbox->name_bytes = 0;
    mailbox->dropped = mailbox->lost = buffers_lent = buffers_returned = 0;
    is_full = has_asked = has_run = false;
    mailbox->intact_until = INT32_MAX;
    demangle = demangler;
    origin = origin_ns;
    is_open = true;
    pthread_mutex_unlock(&filing);
}

bool has_room(void) { return !is_full && buffers_lent < MOST_BUFFERS; }

void force_flush(void) {
    is_forcing = true;
    cupti.ActivityFlushAll(FLUSH_FORCED);
    is_forcing = false;
}

// Once the records have ended. Where no kernel ran, launches went into a capture that began before
// the window, and queries may be those of a watchdog that must stay free to end a hung job.
bool may_be_held_up(void) { return unfinished_count || has_lost_count || (has_asked && !has_run); }

void end_records(void) {
    is_open = false;
    pthread_mutex_lock(&filing); // Until a buffer that is being filed is done.
    pthread_mutex_unlock(&filing);
}

void describe_devices(void) {
    static const int limits[] = {DEVICE_MULTIPROCESSORS, DEVICE_THREADS, DEVICE_REGISTERS,
                                 DEVICE_SHARED_BYTES,    DEVICE_MAJOR,   DEVICE_MINOR};
    static int (*attribute)(uint32_t *value, int attribute, int device);
    attribute = (void *)attribute ?: loaded_function("libcuda.so.1", "cuDeviceGetAttribute");
    for (size_t i = 0; attribute && i < mailbox->shape_count; i++) {
        uint32_t device = mailbox->shapes[i].device;
        bool is_new = device < MOST_DEVICES && !*mailbox->devices[device];
        if (is_new && mailbox->shapes[i].kind == KERNEL)
            for (size_t limit = 0; limit < COUNT(limits); limit++)
                attribute(&mailbox->devices[device][limit], limits[limit], device);
    }
}
