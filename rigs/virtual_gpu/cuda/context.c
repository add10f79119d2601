// Joins the machine that $VIRTUAL_GPU names, on the node $VIRTUAL_GPU_NODE. Without one, the
// process gets a GPU to itself, which it brings up to date whenever it looks.
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "../device/engine.h"
#include "driver.h"

#define SPIN_SECONDS 10e-6

__thread int current_device;
struct context *context;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int file = -1, first_gpu;

static void map_machine(void)
{
    const char *path = getenv("VIRTUAL_GPU");
    if (path && (file = open(path, O_RDWR | O_CLOEXEC)) < 0)
        perror(path), abort();
    int sharing = path ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    machine = mmap(0, sizeof(*machine), PROT_READ | PROT_WRITE, sharing, file, 0);
    if (path) {
        first_gpu = atoi(getenv("VIRTUAL_GPU_NODE") ?: "0") * (machine->gpu_count / machine->node_count);
    } else {
        machine->node_count = machine->gpu_count = 1;
        engine_start(machine, 0);
    }
}

struct machine *attach(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_machine);
    return machine;
}

const struct model *model(void) { return &MODELS[attach()->model]; }

int device_count(void) { return attach()->gpu_count / attach()->node_count; }

bool is_open_on(int device) { return context && context->gpu == first_gpu + device; }

static struct context *claim(void)
{
    for (int number = 0; number < MOST_CONTEXTS; number++) {
        struct context *free = &machine->contexts[number];
        struct flock byte = {F_WRLCK, SEEK_SET, number, 1};
        if (!free->is_open && (file < 0 || !fcntl(file, F_SETLK, &byte))) {
            free->gpu = first_gpu + current_device, free->device = current_device;
            free->pid = file < 0 ? SAME_PROCESS : 0;
            free->is_open = true;
            return free;
        }
    }
    return NULL;
}

CUresult open_context(void)
{
    if (!context) {
        attach();
        pthread_mutex_lock(&lock);
        context = context ?: claim();
        pthread_mutex_unlock(&lock);
    }
    return context ? CUDA_SUCCESS : CUDA_ERROR_DEVICE_UNAVAILABLE;
}

CUresult sticky_error(void) { return context ? context->error : CUDA_SUCCESS; }

void look_again(void)
{
    if (file >= 0 || !context)
        return;
    pthread_mutex_lock(&lock);
    engine_advance(now());
    pthread_mutex_unlock(&lock);
}

// The real driver spins like this, but yields less often: it can count on a core to itself.
void relax(void)
{
    for (double until = now() + SPIN_SECONDS; now() < until;)
        for (volatile int turn = 0; turn < 1000; turn++)
            continue;
    sched_yield();
}
