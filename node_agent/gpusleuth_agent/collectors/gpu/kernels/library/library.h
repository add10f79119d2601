#pragma once
#include <link.h>
#include <stdbool.h>
#include <time.h>

#include "cupti_abi.h"
#include "mailbox.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline void pause_ms(long ms) {
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL);
}

static inline int64_t now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t now_ms(clockid_t clock) { return now_ns(clock) / 1000000; }

// The only way in which a thread of the job ever waits for the library. False if it gave up.
static inline bool wait_until_clear(_Atomic int *flag) {
    enum { PATIENCE_MS = 2000 };
    for (int64_t end = now_ms(CLOCK_MONOTONIC) + PATIENCE_MS; *flag; pause_ms(1))
        if (now_ms(CLOCK_MONOTONIC) > end)
            return false;
    return true;
}

// injection.c
extern struct mailbox *mailbox;
extern bool is_forked_child, must_stay_attached;
void hold_forks(void);
bool try_to_hold_forks(void);
void release_forks(void);
void *loaded_function(const char *library, const char *name);

// recorder.c
extern struct cupti cupti;
void *serve(void *unused);
void step_aside(void);
void stop_at_exit(void);

// records.c
extern _Atomic unsigned buffers_lent, buffers_returned;
bool is_wanted(const char *call);
bool may_be_held_up(void);
void force_flush(void);
void begin_records(uint64_t origin_ns);
bool has_room(void);
void end_records(void);
void describe_devices(void);
buffer_requested lend_buffer;
buffer_completed take_buffer;

// subscription.c
int subscribe(void);
bool hear_calls(void);
void unsubscribe(void);
void note_capture(const char *call);
void forget_captures(void);
bool detach(_Atomic bool *is_called_off);

// origins.c
void begin_origins(bool are_wanted);
void note_origin(const struct call_site *call);
uint16_t origin_of(uint32_t correlation);
void end_origins(void);

// python.c
struct place {
    const void *code;
    int offset;
};
extern uintptr_t interpreter_loop;
void find_python(void);
int python_places(struct place places[MOST_PLACES]);
void describe_place(struct place place, struct frame *frame);

// operators.c
void find_operators(void);
void name_operator(char *name, size_t room);

// profilers.c
const Elf64_Phdr *segment(const struct dl_phdr_info *object, uint32_t type);
const void *address(const struct dl_phdr_info *object, uintptr_t value);
void *loaded_cupti(void);
bool listen_for_profilers(void);
