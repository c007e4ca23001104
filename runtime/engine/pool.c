/* The thread pool. It runs one job at a time; a second caller, or a nested one, works alone.
 *
 * The caller works too, and never waits for a worker that has not joined: one that is asleep, or
 * has lost its core to BLAS, only leaves its share to be stolen.
 *
 * Between torch's own calls, jobs go to torch's OpenMP team instead. Its threads spin for
 * milliseconds after each call, on the cores that the workers here would need. */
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

typedef struct {
    ff_task task;
    void *arguments;
    Share *shares;
    atomic_int threads, status;
} Assignment;

static struct {
    _Alignas(64) _Atomic uint64_t state;
    Assignment job;
    _Alignas(64) atomic_bool taken;
    atomic_int wanted, sleepers;
    int started;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    Share shares[MOST_THREADS];
} pool = {.wanted = 1, .mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static Team team;
static _Thread_local bool is_on_team;

static void assign(Assignment *job, Share *shares, int threads, ff_task task, void *arguments,
                   int64_t count)
{
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&shares[thread].next, count * thread / threads, memory_order_relaxed);
        shares[thread].end = count * (thread + 1) / threads;
    }
    job->task = task;
    job->arguments = arguments;
    job->shares = shares;
    atomic_store_explicit(&job->threads, threads, memory_order_relaxed);
    atomic_store_explicit(&job->status, 0, memory_order_relaxed);
}

static void work(Assignment *job, int self)
{
    int status = 0, threads = job->threads;
    for (int step = 0; step < threads && self < threads; step++) {
        Share *share = &job->shares[(self + step) % threads];
        int64_t chunk;
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end &&
               (chunk = atomic_fetch_add(&share->next, 1)) < share->end)
            status |= job->task(job->arguments, chunk);
    }
    if (status)
        job->status |= status;
}

static void work_on_team(void *job)
{
    work(job, team.member_number());
}

/* The whole team is always called, since OpenMP ends the threads that a smaller one leaves out. */
static int run_on_team(int threads, ff_task task, void *arguments, int64_t count)
{
    Share shares[threads];
    Assignment job;
    assign(&job, shares, threads, task, arguments, count);
    team.run(work_on_team, &job, 0, 0);
    return job.status;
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
            work(&pool.job, self);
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
    int status = 0, threads = (int)Py_MIN(count, pool_thread_count());
    if (threads > 1 && is_on_team && team.run && !attend)
        return run_on_team(threads, task, arguments, count);
    if (threads < 2 || pool.taken || atomic_exchange(&pool.taken, true)) {
        for (int64_t chunk = 0; chunk < count; chunk++)
            status |= task(arguments, chunk);
        return status;
    }
    if (pool.started < threads - 1)
        start_workers(threads - 1);
    assign(&pool.job, pool.shares, threads, task, arguments, count);
    pool.state += NEXT_JOB + OPEN;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.mutex);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.mutex);
    }
    work(&pool.job, 0);
    pool.state -= OPEN;
    for (int spins = 0; pool.state & WORKERS_INSIDE; spins += spins < BUSY_SPINS) {
        relax(spins);
        if (attend && spins == BUSY_SPINS)
            attend(arguments);
    }
    status = pool.job.status;
    atomic_store_explicit(&pool.taken, false, memory_order_release);
    return status;
}

int pool_run(ff_task task, void *arguments, int64_t count)
{
    return pool_run_attended(task, arguments, count, NULL);
}

int pool_thread_count(void)
{
    int wanted = pool.wanted;
    return is_on_team && team.size ? Py_MIN(wanted, team.size()) : wanted;
}

void pool_know_team(Team known)
{
    team = known;
}

bool pool_use_team(bool uses)
{
    bool before = is_on_team;
    is_on_team = uses;
    return before;
}

void pool_set_thread_count(int count)
{
    pool.wanted = Py_MAX(1, Py_MIN(count, MOST_THREADS));
}

/* A forked child has none of the workers, nor the thread whose job may have been running. OpenMP
 * would wait for ever for its own. */
static void forget_workers(void)
{
    team.run = NULL;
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
