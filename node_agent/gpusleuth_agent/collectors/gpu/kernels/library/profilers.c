// Hears another profiler in the process start, before CUPTI does.
//
// CUPTI has one pair of buffer callbacks, one set of enabled kinds and one clock. The last caller
// wins, nobody is told, and recent releases of PyTorch's profiler do not subscribe, which is the
// only claim that CUPTI can be asked about. So the calls with which a profiler begins are pointed,
// in the importing library's table of addresses, at functions that step aside and then go on.
//
// Only an address that leads to this very CUPTI is changed, so the call ends where it would have.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library.h"

#ifdef __aarch64__
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, DATA_SLOT = R_AARCH64_GLOB_DAT };
#else
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, DATA_SLOT = R_X86_64_GLOB_DAT };
#endif

// None of them takes more than four arguments, or any that is not an integer or a pointer.
typedef int opening(void *, void *, void *, void *);
#define OPENINGS(X)                                                                                \
    X(cuptiSubscribe) X(cuptiSubscribe_v2) X(cuptiActivityRegisterCallbacks)                       \
    X(cuptiActivityRegisterTimestampCallback) X(cuptiActivitySetAttribute) X(cuptiActivityEnable)  \
    X(cuptiFinalize)
#define DEFINE(name)                                                                               \
    static opening *real_##name;                                                                   \
    static int before_##name(void *a, void *b, void *c, void *d) {                                 \
        step_aside();                                                                              \
        return real_##name(a, b, c, d);                                                            \
    }
#define LIST(name) {#name, &real_##name, before_##name},

OPENINGS(DEFINE)
static const struct {
    const char *name;
    opening **real, *detour;
} openings[] = {OPENINGS(LIST)};
static opening *global[COUNT(openings)]; // What the loader would bind each name to first.

struct survey {
    int copies;
    unsigned long long loads;
    char path[PATH_MAX];
};

static bool is_cupti(const char *path) {
    const char *name = basename(path);
    return !strncmp(name, "libcupti.", 9) || !strncmp(name, "libcupti-", 9);
}

static int note_cupti(struct dl_phdr_info *object, size_t size, void *data) {
    struct survey *survey = data;
    survey->loads = object->dlpi_adds;
    if (is_cupti(object->dlpi_name) && !survey->copies++)
        snprintf(survey->path, sizeof survey->path, "%s", object->dlpi_name);
    return 0;
}

void *loaded_cupti(void) {
    struct survey survey = {0};
    dl_iterate_phdr(note_cupti, &survey);
    return survey.copies ? dlopen(survey.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

const Elf64_Phdr *segment(const struct dl_phdr_info *object, uint32_t type) {
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == type)
            return &object->dlpi_phdr[i];
    return NULL;
}

static bool redirect(const struct dl_phdr_info *object, opening **slot, opening *detour) {
    const Elf64_Phdr *relro = segment(object, PT_GNU_RELRO);
    uintptr_t size = getpagesize(), page = (uintptr_t)slot & -size;
    uintptr_t start = relro ? object->dlpi_addr + relro->p_vaddr : 0;
    bool is_locked = relro && page >= (start & -size) && page < ((start + relro->p_memsz) & -size);
    if (is_locked && mprotect((void *)page, size, PROT_READ | PROT_WRITE))
        return false;
    __atomic_store_n(slot, detour, __ATOMIC_RELEASE);
    if (is_locked)
        mprotect((void *)page, size, PROT_READ);
    return true;
}

// The loader has made most objects' addresses absolute, but not those of a read-only table.
const void *address(const struct dl_phdr_info *object, uintptr_t value) {
    return (void *)(value < object->dlpi_addr ? object->dlpi_addr + value : value);
}

static bool is_inside(const struct dl_phdr_info *object, const void *place) {
    for (const Elf64_Phdr *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum;
         each++)
        if (each->p_type == PT_LOAD &&
            (uintptr_t)place - object->dlpi_addr - each->p_vaddr < each->p_memsz)
            return true;
    return false;
}

// False where the import leads to something else, such as a wrapper, which is left as it is.
static bool listen_at(const struct dl_phdr_info *object, bool needs_cupti, opening **slot,
                      size_t i) {
    opening *real = *openings[i].real, *target = *slot;
    if (!real || !target || target == openings[i].detour) // A weak import may be null.
        return true;
    if (is_inside(object, target)) // It will be bound at its first call.
        target = global[i] ?: needs_cupti ? real : NULL;
    return target == real && redirect(object, slot, openings[i].detour);
}

enum { DONE, FAILED, OVERTAKEN };

static int redirect_imports(struct dl_phdr_info *object, size_t size, void *loads) {
    const Elf64_Phdr *dynamic = segment(object, PT_DYNAMIC);
    if (object->dlpi_adds != *(unsigned long long *)loads)
        return OVERTAKEN; // By another load.
    if (!dynamic || is_cupti(object->dlpi_name))
        return DONE;
    const Elf64_Dyn *first = (void *)(object->dlpi_addr + dynamic->p_vaddr);
    uintptr_t tags[DT_JMPREL + 1] = {0}, relative = 0;
    for (const Elf64_Dyn *tag = first; tag->d_tag; tag++)
        if ((uint64_t)tag->d_tag < COUNT(tags))
            tags[tag->d_tag] = tag->d_un.d_val;
        else if (tag->d_tag == DT_RELACOUNT) // These come first, are most, and import nothing.
            relative = tag->d_un.d_val;
    const Elf64_Sym *symbols = address(object, tags[DT_SYMTAB]);
    const char *strings = address(object, tags[DT_STRTAB]);
    bool needs_cupti = false;
    for (const Elf64_Dyn *tag = first; tag->d_tag; tag++)
        needs_cupti |= tag->d_tag == DT_NEEDED && is_cupti(strings + tag->d_un.d_val);
    const uintptr_t tables[][3] = {{DT_JMPREL, DT_PLTRELSZ, 0}, {DT_RELA, DT_RELASZ, relative}};
    for (size_t table = 0; table < COUNT(tables); table++) {
        const Elf64_Rela *entries = address(object, tags[tables[table][0]]);
        for (size_t at = tables[table][2]; at < tags[tables[table][1]] / sizeof *entries; at++) {
            uint32_t type = ELF64_R_TYPE(entries[at].r_info);
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(entries[at].r_info)];
            if ((type != JUMP_SLOT && type != DATA_SLOT) || symbol->st_shndx != SHN_UNDEF)
                continue;
            opening **slot = (void *)(object->dlpi_addr + entries[at].r_offset);
            for (size_t i = 0; i < COUNT(openings); i++)
                if (!strcmp(strings + symbol->st_name, openings[i].name) &&
                    !listen_at(object, needs_cupti, slot, i))
                    return FAILED;
        }
    }
    return DONE;
}

// False where a profiler could start unheard. The caller holds forks.
bool listen_for_profilers(void) {
    static unsigned long long loads_seen;
    for (int tries = 0; tries < 100; tries++) {
        struct survey survey = {0};
        dl_iterate_phdr(note_cupti, &survey);
        if (survey.copies != 1 || survey.loads == loads_seen)
            return survey.copies <= 1;
        // This also waits for any dlopen in progress, whose tables the loader is still writing.
        void *library = dlopen(survey.path, RTLD_LAZY | RTLD_NOLOAD);
        for (size_t i = 0; library && i < COUNT(openings); i++) {
            *openings[i].real = dlsym(library, openings[i].name);
            global[i] = dlsym(RTLD_DEFAULT, openings[i].name);
        }
        int outcome = library ? dl_iterate_phdr(redirect_imports, &survey.loads) : FAILED;
        if (outcome == FAILED)
            return false;
        if (outcome == DONE)
            loads_seen = survey.loads;
    }
    return false;
}
