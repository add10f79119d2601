// The library that CUDA_INJECTION64_PATH loads into a job: its start, and what a fork does to it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/memfd.h>

#include "library.h"

enum { ADD_SEALS = 1033, SEALED_SIZE = 7 }; // Older C libraries lack the names.

struct mailbox *mailbox;
bool is_forked_child, must_stay_attached;

static int descriptor;
static struct stat identity;
static atomic_int in_loader, forks;

// A child that is forked while another thread is in the dynamic loader inherits its lock, and
// hangs in its first dlopen. DataLoader workers are such children.
bool try_to_hold_forks(void) {
    in_loader++;
    if (!forks)
        return true;
    in_loader--;
    return false;
}

void hold_forks(void) {
    while (!try_to_hold_forks())
        pause_ms(1);
}

void release_forks(void) { in_loader--; }

void *loaded_function(const char *library, const char *name) {
    hold_forks();
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void *function = handle ? dlsym(handle, name) : NULL;
    release_forks();
    return function;
}

static void before_fork(void) {
    forks++;
    wait_until_clear(&in_loader);
}

static void after_fork(void) { forks--; }

// A forked child has neither the thread nor the mapping, and must not pass for its parent.
static void leave_child(void) {
    struct stat now;
    is_forked_child = true;
    in_loader = 0;
    if (!fstat(descriptor, &now) && now.st_dev == identity.st_dev && now.st_ino == identity.st_ino)
        close(descriptor);
}

// Only the mapping is used afterwards, because the job may close the descriptor and reuse it.
static bool open_mailbox(void) {
    struct rlimit files; // Growing a file past this limit raises a fatal SIGXFSZ.
    if (getrlimit(RLIMIT_FSIZE, &files) || files.rlim_cur < sizeof *mailbox)
        return false;
    descriptor = syscall(SYS_memfd_create, MAILBOX_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0)
        return false;
    void *memory = MAP_FAILED;
    if (!ftruncate(descriptor, sizeof *mailbox) && !fcntl(descriptor, ADD_SEALS, SEALED_SIZE) &&
        !fstat(descriptor, &identity))
        memory = mmap(NULL, sizeof *mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) {
        close(descriptor);
        return false;
    }
    madvise(memory, sizeof *mailbox, MADV_DONTFORK);
    mailbox = memory;
    return true;
}

// The driver calls this from cuInit. Whatever goes wrong, the job starts as it would have.
__attribute__((visibility("default"))) int InitializeInjection(void) {
    static atomic_bool has_run;
    if (atomic_exchange(&has_run, true) || !open_mailbox())
        return 1;
    must_stay_attached = !strcmp(getenv("TEARDOWN_CUPTI") ?: "", "0"); // PyTorch's own switch.
    pthread_atfork(before_fork, after_fork, leave_child);
    atexit(stop_at_exit);
    hold_forks();
    if (!listen_for_profilers())
        step_aside();
    release_forks();
    dlerror(); // Or the job would take a symbol that was not found for an error of its own.
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, NULL) == 0)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return 1;
}
