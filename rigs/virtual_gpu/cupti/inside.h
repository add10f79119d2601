// The inside of libcupti.
#pragma once
#include <cupti.h>
#include <pthread.h>

#include "../cuda/private.h"

#pragma GCC visibility push(hidden)

// calls.c
extern __thread uint32_t correlation;
void attach_to_driver(void);
const char *kernel_name(const void *kernel);
void spend(double seconds);

// activity.c
uint64_t timestamp(double at);
void record_call(enum api api, uint32_t function, double start);
int record_work(struct context *context, const struct label *label, unsigned stream);
void forget_activity(void);

#pragma GCC visibility pop
