#pragma once
#include <stdbool.h>
#include <time.h>

#include "cupti_abi.h"
#include "mailbox.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline void pause_ms(long ms) {
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL);
}

static inline int64_t now_ms(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// The only way in which a thread of the job ever waits for the library. False if it gave up.
static inline bool wait_until_clear(_Atomic bool *flag) {
    enum { PATIENCE_MS = 2000 };
    for (int64_t end = now_ms(CLOCK_MONOTONIC) + PATIENCE_MS; *flag; pause_ms(1))
        if (now_ms(CLOCK_MONOTONIC) > end)
            return false;
    return true;
}

// injection.c
extern struct mailbox *mailbox;
extern bool is_forked_child;
void hold_forks(void);
void release_forks(void);

// recorder.c
extern struct cupti cupti;
void *serve(void *unused);
void step_aside(void);
void stop_at_exit(void);

// records.c
extern _Atomic unsigned buffers_lent;
void begin_records(uint64_t origin_ns);
bool has_room(void);
void end_records(void);
void describe_devices(void);
buffer_requested lend_buffer;
buffer_completed take_buffer;

// profilers.c
void *loaded_cupti(void);
bool listen_for_profilers(void);
