// The sealed memfd that the agent opens through /proc. mailbox.py reads this same layout.
#pragma once
#include <stdint.h>

#define MAILBOX_NAME "gpusleuth-kernels-2" // The number is the layout's version.

enum { MOST_RECORDS = 65536, MOST_SHAPES = 4096, MOST_DEVICES = 16 };
enum { NAME_BYTES = 256 << 10, LONGEST_NAME = 400, TICK_NS = 100 };
enum { MOST_ORIGINS = 4096, MOST_FRAMES = 4096, MOST_PLACES = 32 };
#define WITH_ORIGINS (1ull << 63)
enum attachment { DETACHED, NEVER_DETACHED, NOT_SAFE_TO_DETACH };
enum state { READY, STEPPED_ASIDE, NO_CUPTI, UNKNOWN_CUPTI, REFUSED };
enum shape_kind { KERNEL = 1, COPY, MEMSET, CALL };

// What many records have in common.
struct shape {
    uint32_t kind, device, name_at, name_length, grid[3], block[3], registers, shared_bytes;
    uint64_t bytes;
};

// The lane is a stream or, for a call, a thread. Times are ticks from the window's start.
struct record {
    uint32_t shape, lane, correlation, start, duration;
};

// Texts here are padded with zeros, and frames and origins are numbered from 1.
struct frame {
    char function[64], path[188];
    uint32_t line;
};

struct origin {
    char operator[64];
    uint16_t frames[MOST_PLACES]; // Innermost first.
};

struct mailbox {
    // The only field that the agent writes: a serial number, milliseconds, and WITH_ORIGINS.
    _Atomic uint64_t request;
    _Atomic uint32_t answered; // The serial whose window lies here, or 0 while it is written.
    _Atomic uint32_t state;
    uint32_t record_count, shape_count, name_bytes;
    uint32_t dropped;      // For lack of room here. None of them starts before
    uint32_t intact_until; // this tick.
    uint32_t lost;         // By CUPTI, at unknown times.
    uint32_t devices[MOST_DEVICES][6];
    struct shape shapes[MOST_SHAPES];
    struct record records[MOST_RECORDS];
    char names[NAME_BYTES];
    uint32_t attachment, origin_count, frame_count;
    uint16_t origin_of_record[MOST_RECORDS];
    struct origin origins[MOST_ORIGINS];
    struct frame frames[MOST_FRAMES];
};
