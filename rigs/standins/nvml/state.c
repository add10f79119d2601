#define _GNU_SOURCE
#include "state.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static __thread char script[32768];  // Lines end in NUL, and an empty one ends them all.
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvmlDevice_st handles[GPU_LIMIT][1 + MIG_LIMIT];

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

nvmlDevice_t handle(int gpu, int mig) {
    handles[gpu][1 + mig] = (struct nvmlDevice_st){gpu, mig};
    return &handles[gpu][1 + mig];
}

FILE *open_script(const char *name, const char *mode) {
    Dl_info self;
    char library[PATH_MAX], path[PATH_MAX + 64];
    dladdr(&library_lock, &self);
    snprintf(library, sizeof library, "%s", self.dli_fname);
    snprintf(path, sizeof path, "%s/nvml-script/%s", dirname(library), name);
    return fopen(path, mode);
}

static size_t append(size_t size, const char *name) {
    FILE *file = open_script(name, "re");
    if (!file) return size;
    size += fread(script + size, 1, sizeof script - 2 - size, file);
    fclose(file);
    return size;
}

static void read_script(int gpu) {
    char name[32] = "system";
    if (gpu != SYSTEM) snprintf(name, sizeof name, "gpu%d", gpu);
    size_t size = append(0, name);
    size = append(size, strcat(name, ".live"));
    script[size] = script[size + 1] = 0;
    for (size_t i = 0; i < size; i++)
        if (script[i] == '\n') script[i] = 0;
}

const char *text(const char *key_format, ...) {
    char key[96];
    va_list arguments;
    va_start(arguments, key_format);
    int length = vsnprintf(key, sizeof key, key_format, arguments);
    va_end(arguments);
    for (const char *line = script; *line; line += strlen(line) + 1)
        if (!strncmp(line, key, length) && line[length] == ' ') return line + length + 1;
    return NULL;
}

const char *own_text(nvmlDevice_t device, const char *key) {
    return device->mig == WHOLE_GPU ? text("%s", key) : text("mig%d.%s", device->mig, key);
}

double number(const char *value) {
    double base = 0, rate = 0, since = 0;
    sscanf(value, "%lf %lf %lf", &base, &rate, &since);
    return base + rate * (now() - since);
}

// A fault's value is the name of the function that has it, or "*" for all.
static bool has_fault(const char *fault, const char *function) {
    const char *where = text("%s", fault);
    return where && (!strcmp(where, "*") || !strcmp(where, function));
}

static void hang_while(const char *fault, int gpu, const char *function) {
    while (has_fault(fault, function)) {
        usleep(20000);
        read_script(gpu);
    }
}

nvmlReturn_t load(int gpu, const char *function) {
    read_script(gpu);
    if (has_fault("crash", function)) raise(SIGKILL);
    hang_while("hang", gpu, function);
    pthread_mutex_lock(&library_lock);
    hang_while("hang_with_lock", gpu, function);
    pthread_mutex_unlock(&library_lock);
    return text("error") ? atoi(text("error")) : NVML_SUCCESS;
}

nvmlReturn_t enter(nvmlDevice_t device, const char *function) {
    return device ? load(device->gpu, function) : NVML_ERROR_INVALID_ARGUMENT;
}
