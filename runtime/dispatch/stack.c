/* Room for deep recursion.
 *
 * A plain Python function may recurse as far as sys.setrecursionlimit allows, since the interpreter
 * keeps its frames on the heap. Through a compiled function or the hook, each level takes C stack.
 * So when the thread's stack runs low, the call goes on in a fresh one. */
#include "dispatch.h"

#ifdef __GLIBC__
#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

enum {
    RESERVE = 1 << 20,   /* bytes that are free whenever Python code starts */
    C_CALLS = 800,       /* as many of CPython's own recursive calls as surely fit in them */
    SEGMENT = 16 << 20,  /* bytes of a fresh stack */
    MARGIN = 64 << 10,   /* its guard zone, and the distance between CPython's two limits */
};

typedef struct {
    Body body;
    void *context;
    PyObject *result;
} Task;

static _Thread_local Task *starting; /* makecontext can pass only ints */

static void run_task(void)
{
    Task *task = starting;
    task->result = task->body(task->context);
}

static char *floor_of_thread_stack(void)
{
    pthread_attr_t attributes;
    void *floor = (void *)1; /* if unknown, never low */
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &floor, &size);
        pthread_attr_destroy(&attributes);
    }
    return floor;
}

static Py_NO_INLINE PyObject *on_fresh_stack(PyThreadState *tstate, Body body, void *context)
{
    char *segment = mmap(NULL, SEGMENT, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);
    if (segment == MAP_FAILED)
        return PyErr_NoMemory();
    mprotect(segment, MARGIN, PROT_NONE);
    Task task = {body, context, NULL};
    ucontext_t here, there;
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = segment, .ss_size = SEGMENT};
    there.uc_link = &here;
    makecontext(&there, run_task, 0);

    uintptr_t floor = (uintptr_t)segment;
    StackBounds bounds = {floor + SEGMENT, floor + 3 * MARGIN, floor + 2 * MARGIN};
    char *former_floor = this_thread.stack_floor;
    this_thread.stack_floor = segment;
    swap_stack_bounds(tstate, &bounds);
    starting = &task;
    swapcontext(&here, &there);
    starting = NULL;
    swap_stack_bounds(tstate, &bounds);
    this_thread.stack_floor = former_floor;
    munmap(segment, SEGMENT);
    return task.result;
}

PyObject *descend_far(Body body, void *context)
{
    Thread *thread = &this_thread;
    if (thread->stack_floor == NULL)
        thread->stack_floor = floor_of_thread_stack();
    PyThreadState *tstate = PyThreadState_Get();
    int allowed = allow_c_calls(tstate, C_CALLS);
    uintptr_t room = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)thread->stack_floor;
    PyObject *result = room > RESERVE ? body(context) : on_fresh_stack(tstate, body, context);
    revoke_c_calls(tstate, allowed);
    return result;
}

#else /* without makecontext, CPython's own limits on the C stack stand */

PyObject *descend_far(Body body, void *context) { return body(context); }

#endif

typedef struct {
    PyObject *callable, *const *args;
    size_t nargsf;
    PyObject *names;
} Vectorcall;

static inline PyObject *make_call(void *context)
{
    Vectorcall *call = context;
    return PyObject_Vectorcall(call->callable, call->args, call->nargsf, call->names);
}

PyObject *descend_call(PyObject *callable, PyObject *const *args, size_t nargsf, PyObject *names)
{
    return descend(make_call, &(Vectorcall){callable, args, nargsf, names});
}
