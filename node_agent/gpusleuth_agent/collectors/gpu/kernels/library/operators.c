// Finds the PyTorch operator that the calling thread is in. Every operator is entered through an
// exported function, at::_ops::NAME::call, so it is the outermost of those on the native stack.
#define _GNU_SOURCE
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

enum { MOST_OPERATORS = 8192, DEEPEST = 128, GO_ON = 0, STOP = 5 };
#ifdef __x86_64__
enum { CAN_READ_TRAMPOLINES = 1 };
#else
enum { CAN_READ_TRAMPOLINES = 0 };
#endif
#define PREFIX "_ZN2at4_ops"

static struct entry {
    uintptr_t address;
    const char *symbol;
} operators[MOST_OPERATORS];
static size_t count;
static int (*unwind)(int (*visit)(void *context, void *data), void *data);
static uintptr_t (*function_of)(void *context);

static int by_address(const void *one, const void *other) {
    uintptr_t a = *(const uintptr_t *)one, b = *(const uintptr_t *)other;
    return (a > b) - (a < b);
}

// Only the hash table says which symbols an object defines.
static int list_operators(struct dl_phdr_info *object, size_t size, void *unused) {
    const Elf64_Phdr *dynamic = segment(object, PT_DYNAMIC);
    if (!dynamic || strncmp(basename(object->dlpi_name), "libtorch_cpu", 12))
        return 0;
    const uint32_t *table = NULL;
    const Elf64_Sym *symbols = NULL;
    const char *strings = NULL;
    for (const Elf64_Dyn *tag = (void *)(object->dlpi_addr + dynamic->p_vaddr); tag->d_tag; tag++) {
        const void *at = address(object, tag->d_un.d_ptr);
        table = tag->d_tag == DT_GNU_HASH ? at : table;
        symbols = tag->d_tag == DT_SYMTAB ? at : symbols;
        strings = tag->d_tag == DT_STRTAB ? at : strings;
    }
    if (!table || !symbols || !strings)
        return 1;
    const uint32_t *buckets = table + 4 + 2 * table[2], *chains = buckets + table[0] - table[1];
    for (uint32_t bucket = 0; bucket < table[0]; bucket++)
        for (uint32_t at = buckets[bucket]; at; at = chains[at] & 1 ? 0 : at + 1) {
            const char *name = strings + symbols[at].st_name;
            if (count < MOST_OPERATORS && !strncmp(name, PREFIX, strlen(PREFIX)) &&
                strstr(name, "4callE"))
                operators[count++] = (struct entry){object->dlpi_addr + symbols[at].st_value, name};
        }
    return 1;
}

// The unwinder is the one that the job's own exceptions use. It reads the code at a return probe's
// trampoline, which on AArch64 may be executable only.
void find_operators(void) {
    if (count || !CAN_READ_TRAMPOLINES)
        return;
    unwind = loaded_function("libgcc_s.so.1", "_Unwind_Backtrace");
    function_of = loaded_function("libgcc_s.so.1", "_Unwind_GetRegionStart");
    hold_forks();
    if (unwind && function_of)
        dl_iterate_phdr(list_operators, NULL);
    release_forks();
    qsort(operators, count, sizeof *operators, by_address);
}

struct search {
    int depth;
    const char *symbol;
};

// It stops at Python, because an operator further out has only called that Python code.
static int visit(void *context, void *data) {
    struct search *search = data;
    uintptr_t function = function_of(context);
    const struct entry *found = bsearch(&function, operators, count, sizeof *found, by_address);
    search->symbol = found ? found->symbol : search->symbol;
    return function == interpreter_loop || ++search->depth == DEEPEST ? STOP : GO_ON;
}

// Leaves the name empty where there is none.
void name_operator(char *name, size_t room) {
    struct search search = {0};
    memset(name, 0, room);
    if (count && try_to_hold_forks()) { // The unwinder may take the loader's lock.
        unwind(visit, &search);
        release_forks();
    }
    char *text;
    size_t length = search.symbol ? strtoul(search.symbol + strlen(PREFIX), &text, 10) : 0;
    if (length)
        strncpy(name, text, length < room ? length : room);
}
