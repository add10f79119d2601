// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Says whether the running thread is in the GPU's driver or in a network library, from where it
// last left user space. That needs no probe, and so holds for whichever call it is in.
#pragma once
#include "registers.h"

#define CODE_RANGES 12
#define VDSO_BYTES 0x8000
// How far up the stack the caller of a short system function may be, in words.
#define LIBC_DEPTH 4
#define VDSO_DEPTH 16

enum code { JOB, DRIVER, NETWORK, LIBC }; // As in spin.py.

struct code_range { u64 start; u32 size, code; };
struct code_map { struct code_range ranges[CODE_RANGES]; };
MAP_WITH_FLAGS(code_maps, HASH, u32, struct code_map, 1024, NO_PREALLOC);

typedef struct { void *vdso; } KERNEL_STRUCT mm_context_t;
struct mm_struct___vdso { mm_context_t context; } KERNEL_STRUCT;
struct task_struct___vdso { struct mm_struct___vdso *mm; } KERNEL_STRUCT;

// Global, so that the verifier walks its loop once rather than once per word.
__attribute__((noinline)) int code_at(struct code_map *map, u64 address)
{
    for (int i = 0; map && i < CODE_RANGES && map->ranges[i].size; i++)
        if (address - map->ranges[i].start < map->ranges[i].size)
            return map->ranges[i].code;
    return JOB;
}

// A loop that waits spends much of its time in sched_yield and clock_gettime. Neither library keeps
// frame pointers, so their caller is the nearest word on the stack that points into known code.
__attribute__((noinline)) int running_code(struct code_map *map)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct registers *saved = bpf_task_pt_regs(task);
    u64 at = 0, stack = 0, words[VDSO_DEPTH] = {};
    bpf_probe_read_kernel(&at, sizeof(at), &INSTRUCTION(saved));
    u32 code = code_at(map, at);
    bool in_vdso = at - (u64)((struct task_struct___vdso *)task)->mm->context.vdso < VDSO_BYTES;
    if (code != LIBC && !in_vdso)
        return code;
    bpf_probe_read_kernel(&stack, sizeof(stack), &saved->sp);
    bpf_probe_read_user(words, in_vdso ? sizeof(words) : LIBC_DEPTH * 8, (void *)stack);
#if defined(MACHINE_aarch64)
    bpf_probe_read_kernel(&words[0], sizeof(words[0]), &saved->x[30]); // A leaf's caller.
#endif
#pragma unroll
    for (int i = 0; i < VDSO_DEPTH; i++) {
        if (i == LIBC_DEPTH && !in_vdso)
            break;
        code = code_at(map, words[i]);
        if (code == DRIVER || code == NETWORK)
            return code;
    }
    return JOB;
}
