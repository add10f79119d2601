// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// A finished step, as both ways of finding steps report it.
#pragma once
#include "uprobe.h"

enum kind { TRAINING = 1, INFERENCE, GRADIENT }; // Step.Kind in features.proto
enum phase { DATA, FORWARD, BACKWARD, WAIT, OPTIMIZER, PHASES };

struct step {
    u32 pid, kind;
    u64 start, duration;
    u64 spent[PHASES];
    u64 handling, work, backward_passes;
};
RING(steps, 1 << 20);
