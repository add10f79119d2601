// Reads the calling thread's own Python frames, as faulthandler does: without the interpreter's
// lock, which could deadlock the job. They cannot change, because the thread is inside a call.
// A test holds every offset here to CPython's headers. Any other build gives no frames.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "library.h"
#include "python_abi.h"

#define AT(type, base, offset) (*(const type *)((const char *)(base) + (offset)))

static const struct python_layout *layout;
static void *(*thread_state)(void);
static int (*is_finalizing)(void), (*line_at)(const void *code, int offset);
static const void *code_type, *text_type;
uintptr_t interpreter_loop;

static void *find(const char *name) { return dlsym(RTLD_DEFAULT, name); }

// The caller holds forks.
void find_python(void) {
    const char *(*version)(void) = find("Py_GetVersion");
    int minor = 0;
    if (layout || !version || sscanf(version(), "3.%d", &minor) != 1)
        return;
    // Objects have a longer header in these builds.
    if (find("_Py_DecRefShared") || find("_Py_RefTotal") || find("_Py_ForgetReference"))
        return;
    thread_state = find("PyGILState_GetThisThreadState"), line_at = find("PyCode_Addr2Line");
    is_finalizing = find("Py_IsFinalizing") ?: find("_Py_IsFinalizing");
    code_type = find("PyCode_Type"), text_type = find("PyUnicode_Type");
    interpreter_loop = (uintptr_t)find("_PyEval_EvalFrameDefault");
    for (size_t i = 0; thread_state && line_at && is_finalizing && i < COUNT(python_layouts); i++)
        if (python_layouts[i].minor == minor)
            layout = &python_layouts[i];
}

// Innermost first. Of a deeper stack it keeps the outermost frames too.
int python_places(struct place places[MOST_PLACES]) {
    enum { OUTERMOST = 8, DEEPEST = 512 };
    const void *state = layout && !is_finalizing() ? thread_state() : NULL;
    if (!state || AT(pthread_t, state, layout->thread_id) != pthread_self())
        return 0;
    const void *frame = AT(void *, state, layout->top);
    if (frame && layout->in_top >= 0)
        frame = AT(void *, frame, layout->in_top);
    int count = 0;
    for (int left = DEEPEST; frame && left--; frame = AT(void *, frame, layout->previous)) {
        // The low bits are tags, and the interpreter's own frames have no code object.
        const char *code = (char *)(AT(uintptr_t, frame, layout->code) & ~(uintptr_t)7);
        if (!code || AT(void *, code, OBJECT_TYPE) != code_type)
            continue;
        intptr_t offset = layout->bytecode
                              ? AT(char *, frame, layout->instruction) - (code + layout->bytecode)
                              : 2 * AT(int, frame, layout->instruction);
        if (offset < 0 || offset > INT32_MAX)
            continue;
        if (count == MOST_PLACES) {
            struct place *outer = places + MOST_PLACES - OUTERMOST;
            memmove(outer, outer + 1, (OUTERMOST - 1) * sizeof *outer);
            count--;
        }
        places[count++] = (struct place){code, offset};
    }
    return count;
}

// The end of a string that is too long, with question marks for what is not ASCII.
static void copy_text(char *to, size_t room, const void *text) {
    memset(to, 0, room);
    if (!text || AT(void *, text, OBJECT_TYPE) != text_type)
        return;
    uint8_t state = AT(uint8_t, text, TEXT_STATE), width = state >> 2 & 7;
    size_t length = AT(size_t, text, TEXT_LENGTH), first = length > room ? length - room : 0;
    const char *data = (char *)text + (state & TEXT_ASCII ? layout->ascii : layout->unicode);
    for (size_t i = first; state & TEXT_COMPACT && width <= 4 && i < length; i++) {
        uint32_t letter = 0;
        memcpy(&letter, data + i * width, width);
        to[i - first] = letter < 128 ? letter : '?';
    }
}

// Only while the thread is still at that place.
void describe_place(struct place place, struct frame *frame) {
    copy_text(frame->function, sizeof frame->function, AT(void *, place.code, layout->name));
    copy_text(frame->path, sizeof frame->path, AT(void *, place.code, layout->path));
    int line = line_at(place.code, place.offset);
    frame->line = line > 0 ? line : 0;
}
