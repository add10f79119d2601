// The proxy thread. Like NCCL's, it polls from the launch of a transfer that crosses nodes until
// its end, however long the device takes to get there, and sleeps otherwise.
#include <pthread.h>
#include <sched.h>

#include "communicator.h"

#define SPIN_SECONDS 5e-6
#define NAP_NS 20000000 // A graph's replay does not wake it.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work = PTHREAD_COND_INITIALIZER;

static void *progress(void *argument)
{
    const struct context *context = argument;
    for (;;) {
        while (context->network_queued != context->network_done) {
            for (double until = now() + SPIN_SECONDS; now() < until;)
                for (volatile int turn = 0; turn < 1000; turn++)
                    continue;
            sched_yield();
        }
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + NAP_NS) / 1000000000;
        until.tv_nsec = (until.tv_nsec + NAP_NS) % 1000000000;
        pthread_mutex_lock(&lock);
        pthread_cond_timedwait(&work, &lock, &until);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void create(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, progress, driver()->context);
}

void start_proxy(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create);
}

void wake_proxy(void)
{
    if (driver()->context->network_queued != driver()->context->network_done)
        pthread_cond_signal(&work);
}
