/* The thread pool. It runs one job at a time; a second caller, or a nested one, works alone.
 *
 * The caller works too, and never waits for a worker that has not joined: one that is asleep, or
 * has lost its core to BLAS, only leaves its share to be stolen. */
#include "engine.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

enum {
    MOST_THREADS = 256,
    BUSY_SPINS = 400,          /* before a waiting thread starts to offer its core to others */
    AWAKE_NANOSECONDS = 300000, /* how long an idle worker waits for the next job before it sleeps */
    WORKER_STACK = 8 << 20,
};

/* `state` counts the workers inside the job in its low bits, and jobs in its high ones. */
#define WORKERS_INSIDE UINT64_C(0xFFFF)
#define OPEN (UINT64_C(1) << 16)
#define NEXT_JOB (UINT64_C(1) << 17)

/* A thread starts on the same chunks in every job, so that they stay in its cache. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} Share;

static struct {
    _Alignas(64) _Atomic uint64_t state;
    ff_task task;
    void *arguments;
    atomic_int threads, status;
    _Alignas(64) atomic_bool taken;
    atomic_int wanted, sleepers;
    int started;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    Share shares[MOST_THREADS];
} pool = {.wanted = 1, .mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static int work(int self)
{
    int status = 0, threads = pool.threads;
    for (int step = 0; step < threads; step++) {
        Share *share = &pool.shares[(self + step) % threads];
        int64_t chunk;
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end &&
               (chunk = atomic_fetch_add(&share->next, 1)) < share->end)
            status |= pool.task(pool.arguments, chunk);
    }
    return status;
}

static void relax(int spins)
{
    spins < BUSY_SPINS ? spin_pause() : (void)sched_yield();
}

static uint64_t await_job(uint64_t last_job)
{
    uint64_t state;
    int64_t deadline = nanoseconds() + AWAKE_NANOSECONDS;
    for (int spins = 0; spins < BUSY_SPINS || nanoseconds() < deadline; spins++) {
        if ((state = pool.state) / NEXT_JOB != last_job)
            return state;
        relax(spins);
    }
    pthread_mutex_lock(&pool.mutex);
    pool.sleepers++;
    while ((state = pool.state) / NEXT_JOB == last_job)
        pthread_cond_wait(&pool.wake, &pool.mutex);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.mutex);
    return state;
}

static void *worker(void *argument)
{
    int self = (int)(intptr_t)argument;
    for (uint64_t job = 0;;) {
        uint64_t state = await_job(job);
        while ((state & OPEN) && !atomic_compare_exchange_weak(&pool.state, &state, state + 1))
            ;
        job = state / NEXT_JOB;
        if (state & OPEN) {
            int status = self < pool.threads ? work(self) : 0;
            if (status)
                pool.status |= status;
            pool.state--;
        }
    }
    return NULL;
}

static void start_workers(int count)
{
    /* Signals are for Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, WORKER_STACK);
    pthread_t thread;
    while (pool.started < count &&
           !pthread_create(&thread, &attributes, worker, (void *)(intptr_t)(pool.started + 1)))
        pool.started++;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* `attend`, if not NULL, is called with the arguments while the caller waits for workers. */
int pool_run_attended(ff_task task, void *arguments, int64_t count, void (*attend)(void *))
{
    int status = 0, threads = (int)Py_MIN(count, pool.wanted);
    if (threads < 2 || pool.taken || atomic_exchange(&pool.taken, true)) {
        for (int64_t chunk = 0; chunk < count; chunk++)
            status |= task(arguments, chunk);
        return status;
    }
    if (pool.started < threads - 1)
        start_workers(threads - 1);
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&pool.shares[thread].next, count * thread / threads,
                              memory_order_relaxed);
        pool.shares[thread].end = count * (thread + 1) / threads;
    }
    pool.task = task;
    pool.arguments = arguments;
    atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
    atomic_store_explicit(&pool.status, 0, memory_order_relaxed);
    pool.state += NEXT_JOB + OPEN;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.mutex);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.mutex);
    }
    status = work(0);
    pool.state -= OPEN;
    for (int spins = 0; pool.state & WORKERS_INSIDE; spins += spins < BUSY_SPINS) {
        relax(spins);
        if (attend && spins == BUSY_SPINS)
            attend(arguments);
    }
    status |= pool.status;
    atomic_store_explicit(&pool.taken, false, memory_order_release);
    return status;
}

int pool_run(ff_task task, void *arguments, int64_t count)
{
    return pool_run_attended(task, arguments, count, NULL);
}

int pool_thread_count(void)
{
    return pool.wanted;
}

void pool_set_thread_count(int count)
{
    pool.wanted = Py_MAX(1, Py_MIN(count, MOST_THREADS));
}

/* A forked child has none of the workers, nor the thread whose job may have been running. */
static void forget_workers(void)
{
    pool.state = 0;
    pool.taken = false;
    pool.sleepers = pool.started = 0;
    pthread_mutex_init(&pool.mutex, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

int pool_init(void)
{
    return pthread_atfork(NULL, NULL, forget_workers) ? (PyErr_NoMemory(), -1) : 0;
}
