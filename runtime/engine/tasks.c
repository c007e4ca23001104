/* The passes of a user's loop on the pool. Unlike a kernel's they may allocate, fail or run long. */
#include "engine.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct Job {
    ff_frame *frame;
    pthread_t caller;
    ff_framed_task task;
    void *arguments;
    atomic_int trouble; /* status bits that end the job early */
} Job;

int task_poll(Job *job)
{
    bool is_caller = pthread_equal(job->caller, pthread_self());
    if (is_caller && !(job->trouble & FF_STOPPED) && callback_poll(job->frame, INT64_MAX))
        job->trouble |= FF_STOPPED;
    return job->trouble;
}

static void attend(void *job)
{
    task_poll(job);
}

static int run_chunk(void *argument, int64_t chunk)
{
    Job *job = argument;
    int64_t room[512];
    ff_frame frame;
    int status = job->trouble ? 0 : FF_NO_MEMORY;
    if (status && frame_open(&frame, job->frame->function, room, sizeof room)) {
        frame.job = job;
        status = job->task(&frame, job->arguments, chunk);
        frame_close(&frame, room);
    }
    if (status & (FF_FAILED | FF_NO_MEMORY))
        job->trouble |= status;
    return status;
}

int run_framed(ff_frame *frame, ff_framed_task task, void *arguments, int64_t count)
{
    Job job = {frame, pthread_self(), task, arguments, 0};
    int status = pool_run_attended(run_chunk, &job, count, attend);
    return status | job.trouble;
}
