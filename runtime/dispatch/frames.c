/* All that depends on CPython's internals, and so on its version. */
#define Py_BUILD_CORE_MODULE
#include "dispatch.h"

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#include <internal/pycore_tstate.h>
#define BORROW(reference) PyStackRef_AsPyObjectBorrow(reference)
#else
#include <internal/pycore_frame.h>
#define BORROW(reference) ((PyObject *)(reference))
#endif

#if PY_VERSION_HEX >= 0x030D0000
PyAPI_FUNC(void) _PyEval_FrameClearAndPop(PyThreadState *, _PyInterpreterFrame *);
#define CODE_OF(frame) ((PyCodeObject *)BORROW((frame)->f_executable))
#else
#define CODE_OF(frame) ((frame)->f_code)
#endif

#if PY_VERSION_HEX < 0x030C0000
#define f_funcobj f_func
#define py_recursion_remaining recursion_remaining
#endif

PyObject *frame_function(_PyInterpreterFrame *frame)
{
    PyCodeObject *code = CODE_OF(frame);
    if (frame->owner != FRAME_OWNED_BY_THREAD || frame->f_locals != NULL ||
        (code->co_flags & (CO_OPTIMIZED | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) !=
            CO_OPTIMIZED)
        return NULL;
    PyObject *function = BORROW(frame->f_funcobj);
    bool is_own = PyFunction_Check(function) && PyFunction_GET_CODE(function) == (PyObject *)code;
    return is_own ? function : NULL;
}

void frame_arguments(_PyInterpreterFrame *frame, PyObject **args, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++)
        args[i] = BORROW(frame->localsplus[i]);
}

void frame_discard(PyThreadState *tstate, _PyInterpreterFrame *frame)
{
#if PY_VERSION_HEX >= 0x030D0000
    _PyEval_FrameClearAndPop(tstate, frame);
#elif PY_VERSION_HEX >= 0x030C0000
    /* 3.12 exports nothing for this. A frame that never ran has no frame object and no locals
     * dict, and lies at the top of the thread's data stack, perhaps alone in a chunk. */
    for (int i = 0; i < frame->stacktop; i++)
        Py_CLEAR(frame->localsplus[i]);
    Py_CLEAR(frame->f_funcobj);
    Py_CLEAR(frame->f_code);
    _PyStackChunk *chunk = tstate->datastack_chunk, *below = chunk->previous;
    if ((PyObject **)frame != chunk->data) {
        tstate->datastack_top = (PyObject **)frame;
        return;
    }
    tstate->datastack_chunk = below;
    tstate->datastack_top = below->data + below->top;
    tstate->datastack_limit = (PyObject **)((char *)below + below->size);
    PyObjectArenaAllocator arenas;
    PyObject_GetArenaAllocator(&arenas);
    arenas.free(arenas.ctx, chunk, chunk->size);
#endif /* on 3.11 the caller does it */
}

void allow_python_frames(PyThreadState *tstate, int count)
{
    int *remaining = &tstate->py_recursion_remaining;
    if (__builtin_add_overflow(*remaining, count, remaining))
        *remaining = INT_MAX; /* a limit this high is none */
}

/* 3.12 and 3.13 count calls on the C stack against a limit of their own. */
#define COUNTS_C_CALLS (PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030E0000)

int allow_c_calls(PyThreadState *tstate, int at_least)
{
#if COUNTS_C_CALLS
    int added = Py_MAX(at_least - tstate->c_recursion_remaining, 0);
    tstate->c_recursion_remaining += added;
    return added;
#else
    return 0;
#endif
}

void revoke_c_calls(PyThreadState *tstate, int count)
{
#if COUNTS_C_CALLS
    tstate->c_recursion_remaining -= count;
#endif
}

/* 3.14 compares the stack pointer with the bounds of the thread's stack instead. */
void swap_stack_bounds(PyThreadState *tstate, StackBounds *bounds)
{
#if PY_VERSION_HEX >= 0x030E0000
    _PyThreadStateImpl *state = (_PyThreadStateImpl *)tstate;
    StackBounds former = {state->c_stack_top, state->c_stack_soft_limit, state->c_stack_hard_limit};
    state->c_stack_top = bounds->top;
    state->c_stack_soft_limit = bounds->soft_limit;
    state->c_stack_hard_limit = bounds->hard_limit;
    *bounds = former;
#endif
}
