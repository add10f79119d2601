// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Keeps the last few kilobytes that each candidate for a rank wrote to its standard error, and any
// traceback that it wrote elsewhere.
#include "uprobe.h"

#define WRAP_AT 20480
#define LONGEST_WRITE 12288
#define MARK_NS 15000000000ULL
#define STANDARD_ERROR 2

// A ring whose writes are never split. What came after `recent_from` is 15 to 30 s old at most.
struct output {
    u64 written_at, total;
    u64 marked_at, mark, recent_from;
    u32 head, end;
    char text[WRAP_AT + LONGEST_WRITE];
};
MAP_WITH_FLAGS(outputs, HASH, u32, struct output, 1024, NO_PREALLOC);

// torch.multiprocessing.spawn pickles it into a file, and loggers print it where they like.
INLINE bool is_traceback(const char *text, u64 size)
{
    const u64 word = 0x6361626563617254; // "Tracebac"
    u64 start[4] = {};
    if (size < 2 * sizeof(start) || bpf_probe_read_user(start, sizeof(start), text))
        return false;
    bool is_found = false;
#pragma unroll
    for (int at = 0; at < 24; at++) {
        int shift = at % 8 * 8;
        is_found |= (start[at / 8] >> shift | (shift ? start[at / 8 + 1] << (64 - shift) : 0)) == word;
    }
    return is_found;
}

SEC("uprobe")
int on_write(struct registers *regs)
{
    struct hit hit;
    struct output *output = take_hit(regs, &hit) ? bpf_map_lookup_elem(&outputs, &hit.pid) : NULL;
    const char *text = (void *)argument(regs, 1);
    u64 size = argument(regs, 2);
    if (!output || !((u32)argument(regs, 0) == STANDARD_ERROR || is_traceback(text, size)))
        return 0;
    u64 now = hit.now;
    if (now - output->marked_at > MARK_NS) {
        output->recent_from = now - output->written_at > MARK_NS ? output->total : output->mark;
        output->mark = output->total;
        output->marked_at = now;
    }
    u64 head = output->head, kept = MIN(size, LONGEST_WRITE);
    if (head >= WRAP_AT) {
        output->end = head;
        head = 0;
    }
    PIN(head);
    PIN(kept);
    if (head >= WRAP_AT || kept > LONGEST_WRITE)
        return 0;
    bpf_probe_read_user(output->text + head, kept, text + (size - kept));
    output->head = head + kept;
    output->total += kept;
    output->written_at = now;
    return 0;
}
