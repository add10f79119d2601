// Ends with 0 only if the library's layout of this release of CPython agrees with its headers.
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <stdio.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#include "python_abi.h"

#define STATE(field) offsetof(PyThreadState, field)
#define CODE(field) offsetof(PyCodeObject, field)
#define FRAME(field) offsetof(_PyInterpreterFrame, field)

int main(void) {
    struct python_layout theirs = {
        PY_MINOR_VERSION, STATE(thread_id),
#if PY_MINOR_VERSION == 10
        STATE(frame), -1, offsetof(PyFrameObject, f_back), offsetof(PyFrameObject, f_code),
        offsetof(PyFrameObject, f_lasti), CODE(co_filename), CODE(co_name), 0,
#elif PY_MINOR_VERSION <= 12
        STATE(cframe), offsetof(_PyCFrame, current_frame), FRAME(previous), FRAME(f_code),
        FRAME(prev_instr), CODE(co_filename), CODE(co_name), CODE(co_code_adaptive),
#else
        STATE(current_frame), -1, FRAME(previous), FRAME(f_executable), FRAME(instr_ptr),
        CODE(co_filename), CODE(co_name), CODE(co_code_adaptive),
#endif
        sizeof(PyASCIIObject), sizeof(PyCompactUnicodeObject)};
    PyASCIIObject text = {.state = {.kind = 1, .compact = 1, .ascii = 1}};
    for (size_t i = 0; i < sizeof theirs / sizeof(int); i++)
        printf("%d, ", ((int *)&theirs)[i]);
    return memcmp(&theirs, &python_layouts[PY_MINOR_VERSION - 10], sizeof theirs) ||
           OBJECT_TYPE != offsetof(PyObject, ob_type) ||
           TEXT_LENGTH != offsetof(PyASCIIObject, length) ||
           ((char *)&text)[TEXT_STATE] != (1 << 2 | TEXT_COMPACT | TEXT_ASCII);
}
