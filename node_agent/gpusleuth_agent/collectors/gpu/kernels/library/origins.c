// Notes where each call came from: its operator and its Python frames. It runs on the job's threads,
// so it never waits. A step makes the same calls as the last, and only a new one is looked into.
//
// A return probe, such as the agent puts on waits and copies, hides the native stack above it. Such
// a call gets its operator a step later, from a call just before it at the same place in Python:
// every operator first asks for the current device.
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>

#include "library.h"

// More calls than fit in the buffers of one window.
enum { CALLS = 1 << 19, SLOTS = 2 * MOST_ORIGINS, MOST_UNWINDINGS = 64 };
_Static_assert(MOST_FRAMES <= MOST_ORIGINS, "one size of table serves both");

struct known {
    uint64_t key;
    uint16_t number; // From 1.
};

static pthread_mutex_t noting = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_noting, has_noted, lacks_operators;
static struct known origins[SLOTS], frames[SLOTS];
static struct known unwindings[SLOTS]; // By place that lacks an operator: 1 more than are left.
static uint16_t by_call[CALLS];
static uint64_t latest_place;
static char latest_operator[sizeof mailbox->origins->operator];

static uint64_t mixed(uint64_t key, uint64_t word) {
    key = (key ^ word) * 0x9e3779b97f4a7c15;
    return key ^ key >> 29;
}

static uint64_t with_place(uint64_t key, struct place place) {
    return mixed(mixed(key, (uintptr_t)place.code), place.offset);
}

static struct known *slot_of(struct known *table, uint64_t key) {
    size_t slot = key % SLOTS;
    while (table[slot].number && table[slot].key != key)
        slot = (slot + 1) % SLOTS;
    table[slot].key = key;
    return &table[slot];
}

// 0 where there is no room, since a stack with a frame left out could name the wrong line.
static uint16_t new_origin(const struct place *places, int count) {
    if (mailbox->origin_count >= MOST_ORIGINS || mailbox->frame_count + count > MOST_FRAMES)
        return 0;
    struct origin *origin = &mailbox->origins[mailbox->origin_count++];
    memset(origin, 0, sizeof *origin);
    for (int i = 0; i < count; i++) {
        struct known *frame = slot_of(frames, with_place(0, places[i]));
        if (!frame->number) {
            describe_place(places[i], &mailbox->frames[mailbox->frame_count]);
            frame->number = ++mailbox->frame_count;
        }
        origin->frames[i] = frame->number;
    }
    name_operator(origin->operator, sizeof origin->operator);
    return mailbox->origin_count;
}

static void look_ahead(uint64_t place) {
    struct known *left = slot_of(unwindings, place);
    if (left->number <= 1) {
        latest_place = 0;
        return;
    }
    char operator[sizeof latest_operator];
    left->number--;
    name_operator(operator, sizeof operator);
    if (*operator) {
        memcpy(latest_operator, operator, sizeof operator);
        latest_place = place;
    }
}

static void find_hidden_operator(struct origin *origin, uint64_t place) {
    struct known *left = slot_of(unwindings, place);
    if (latest_place == place)
        memcpy(origin->operator, latest_operator, sizeof latest_operator);
    left->number = left->number ?: 1 + MOST_UNWINDINGS;
    lacks_operators = true;
}

void note_origin(const struct call_site *call) {
    uint16_t *number = &by_call[call->correlation % CALLS];
    if (!is_noting || *number)
        return;
    bool is_recorded = is_wanted(call->name);
    if (!(is_recorded || lacks_operators) || pthread_mutex_trylock(&noting))
        return;
    struct place places[MOST_PLACES];
    int count = is_noting ? python_places(places) : 0;
    uint64_t place = 1;
    for (int i = 0; i < count; i++)
        place = with_place(place, places[i]);
    if (is_noting && is_recorded) {
        // The depth of the native stack tells apart the operators of one line, and of autograd.
        uint64_t key = mixed(mixed(place, (uintptr_t)places), (uintptr_t)call->name);
        key = mixed(key, strstr(call->name, "Launch") ? (uintptr_t)call->kernel : 0);
        struct known *known = slot_of(origins, key);
        *number = known->number = known->number ?: new_origin(places, count);
        if (count && *number && !*mailbox->origins[*number - 1].operator)
            find_hidden_operator(&mailbox->origins[*number - 1], place);
    } else if (count) {
        look_ahead(place);
    }
    pthread_mutex_unlock(&noting);
}

uint16_t origin_of(uint32_t correlation) { return has_noted ? by_call[correlation % CALLS] : 0; }

void begin_origins(bool are_wanted) {
    mailbox->origin_count = mailbox->frame_count = 0;
    if (!(has_noted = are_wanted))
        return;
    hold_forks();
    find_python();
    release_forks();
    find_operators();
    memset(origins, 0, sizeof origins);
    memset(frames, 0, sizeof frames);
    memset(unwindings, 0, sizeof unwindings);
    memset(by_call, 0, sizeof by_call);
    latest_place = lacks_operators = false;
    is_noting = true;
}

void end_origins(void) {
    is_noting = false;
    pthread_mutex_lock(&noting); // Until a call that is being noted is done.
    pthread_mutex_unlock(&noting);
}
