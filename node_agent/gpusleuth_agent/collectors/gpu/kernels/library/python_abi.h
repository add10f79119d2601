// Where each release of CPython keeps a thread's frames, in its usual 64-bit build.
#pragma once

enum { OBJECT_TYPE = 8, TEXT_LENGTH = 16, TEXT_STATE = 32, TEXT_COMPACT = 32, TEXT_ASCII = 64 };

static const struct python_layout {
    int minor;
    int thread_id, top;              // In a thread's state.
    int in_top;                      // The innermost frame, or -1 if `top` is that frame.
    int previous, code, instruction; // In a frame.
    int path, name, bytecode;        // In a code object. With no bytecode, instructions are counted.
    int ascii, unicode;              // The letters, in each kind of string.
} python_layouts[] = {
    {10, 176, 24, -1, 24, 32, 96, 104, 112, 0, 48, 72},
    {11, 152, 56, 8, 48, 32, 56, 112, 120, 184, 48, 72},
    {12, 136, 56, 0, 8, 0, 56, 112, 120, 192, 40, 56},
    {13, 152, 72, -1, 8, 0, 56, 112, 120, 200, 40, 56},
    {14, 152, 72, -1, 8, 0, 56, 112, 120, 208, 40, 56},
};
