/* The frame-evaluation hook of PEP 523.
 *
 * Any hook slows every Python call in every thread, so ours is installed only while some thread is
 * watching, and acts only in those threads. Under `framefuse run` it also serves adopted code, in
 * any thread, and times it. */
#include "dispatch.h"

_Thread_local Thread this_thread;
Py_ssize_t watching_threads;

static _PyFrameEvalFunction next_evaluator = _PyEval_EvalFrameDefault;
static bool buried; /* another hook came in over ours, and passes frames on to it */
static bool disabled, tracing_libraries, serving_adopted; /* the last counts as a watching thread */
static long long frames_seen, frames_allowed; /* adopted code is served until they are equal */

/* ---- Debuggers and coverage tools need to see the user's own frames */

#if PY_VERSION_HEX >= 0x030C0000
static PyObject *get_tool, *tool_ids[2]; /* sys.monitoring.get_tool; DEBUGGER_ID and COVERAGE_ID */

static bool is_monitored(void)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tool_ids); i++) {
        PyObject *tool = PyCFunction_GET_FUNCTION(get_tool)(PyCFunction_GET_SELF(get_tool),
                                                            tool_ids[i]);
        Py_XDECREF(tool);
        if (unlikely(tool != Py_None))
            return true;
    }
    return false;
}

static int init_monitoring(void)
{
    PyObject *monitoring = PySys_GetObject("monitoring");
    if (!monitoring || !(get_tool = PyObject_GetAttrString(monitoring, "get_tool")) ||
        !PyCFunction_Check(get_tool) || PyCFunction_GET_FLAGS(get_tool) != METH_O) {
        PyErr_SetString(PyExc_ImportError, "sys.monitoring.get_tool has been replaced");
        return -1;
    }
    tool_ids[0] = PyLong_FromLong(0);
    tool_ids[1] = PyLong_FromLong(1);
    return 0;
}
#else
static bool is_monitored(void) { return false; }
static int init_monitoring(void) { return 0; }
#endif

bool must_run_plain(PyThreadState *tstate)
{
    return disabled || tstate->c_tracefunc != NULL || is_monitored();
}

/* ---- The hook */

typedef struct {
    PyThreadState *tstate;
    struct _PyInterpreterFrame *frame;
    int throwing;
} Evaluation;

static PyObject *evaluate_plain(void *context)
{
    Evaluation *e = context;
    return next_evaluator(e->tstate, e->frame, e->throwing);
}

static PyObject *evaluate_unwatched(Evaluation *evaluation)
{
    PyObject *settings = swap_watching(NULL);
    PyObject *result = descend(evaluate_plain, evaluation);
    restore_watching(settings);
    return result;
}

/* If the cache finishes the call, the frame is gone. */
static Py_NO_INLINE Outcome dispatch_frame(Cache *cache, Evaluation *evaluation, PyObject *function,
                                           PyObject **result)
{
    Py_ssize_t count = parameter_count((PyCodeObject *)PyFunction_GET_CODE(function));
    PyObject *args[count + 1];
    frame_arguments(evaluation->frame, args, count);
    PyObject *settings = swap_watching(NULL);
    Outcome outcome = dispatch(cache, &(Call){function, args, count}, result);
    restore_watching(settings);
    if (outcome == FINISHED)
        frame_discard(evaluation->tstate, evaluation->frame);
    return outcome;
}

static PyObject *evaluate_watched(Evaluation *evaluation, PyObject *function)
{
    int policy = policy_of(function);
    if (policy == UNWATCHED)
        return evaluate_unwatched(evaluation);
    if (policy == SKIP || (policy == LIBRARY && !tracing_libraries))
        return descend(evaluate_plain, evaluation);
    PyObject *code = PyFunction_GET_CODE(function);
    Cache *cache = policy < 0 ? NULL : cache_for(code, this_thread.watching);
    if (cache == NULL) {
        frame_discard(evaluation->tstate, evaluation->frame);
        return NULL;
    }
    PyObject *result;
    Py_INCREF(cache);
    Outcome outcome = dispatch_frame(cache, evaluation, function, &result);
    Py_DECREF(cache);
    return outcome == FINISHED ? result : evaluate_unwatched(evaluation);
}

/* The thread's own time, which leaves out its waits for the GIL while another thread compiles.
 * Reading it is a system call, so that stops once there are enough samples. */
static double now(const Timing *timing)
{
    struct timespec time = {0};
    if (timing->calls < TIMED_CALLS)
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static PyObject *evaluate_adopted(Evaluation *evaluation, PyObject *function, Cache *cache)
{
    PyObject *result;
    Timing *timing = &cache->compiled;
    double start = expects_compiled_code(cache) ? now(timing) : 0;
    Py_INCREF(cache);
    if (dispatch_frame(cache, evaluation, function, &result) != FINISHED) {
        start = now(timing = &cache->plain);
        result = descend(evaluate_plain, evaluation);
    }
    if (timing->calls >= TIMED_CALLS)
        timing->calls++;
    else if (start) {
        double seconds = now(timing) - start;
        timing->calls++;
        if (timing->calls == 1 || seconds < timing->best_seconds)
            timing->best_seconds = seconds;
        timing->mean_log += (log(seconds + 1e-9) - timing->mean_log) / timing->calls;
    }
    Py_DECREF(cache);
    return result;
}

static void allow_frames(long long count);

static PyObject *evaluate(PyThreadState *tstate, struct _PyInterpreterFrame *frame, int throwing)
{
    Evaluation evaluation = {tstate, frame, throwing};
    Thread *thread = &this_thread;
    if (unlikely(frames_seen++ == frames_allowed))
        allow_frames(0);
    bool is_wanted = thread->watching || (serving_adopted && !thread->unwatched);
    PyObject *function = is_wanted && !throwing ? frame_function(frame) : NULL;
    Cache *adopted =
        function && !thread->watching ? adopted_cache(PyFunction_GET_CODE(function)) : NULL;
    if (!thread->watching && !adopted)
        return descend(evaluate_plain, &evaluation);
    if (thread->depth > DEEPEST_WATCHED || tstate->tracing || must_run_plain(tstate))
        return evaluate_unwatched(&evaluation);
    if (adopted)
        return evaluate_adopted(&evaluation, function, adopted);
    return function ? evaluate_watched(&evaluation, function) : descend(evaluate_plain, &evaluation);
}

static void install(void)
{
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    bool still_buried = buried && current != next_evaluator && current != _PyEval_EvalFrameDefault;
    if (current == evaluate || still_buried)
        return;
    next_evaluator = current;
    _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate);
}

static void uninstall(void)
{
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    buried = _PyInterpreterState_GetEvalFrameFunc(interpreter) != evaluate;
    if (!buried)
        _PyInterpreterState_SetEvalFrameFunc(interpreter, next_evaluator);
}

static void count_watchers(int change)
{
    watching_threads += change;
    if (change > 0 && watching_threads == change)
        install();
    else if (change < 0 && watching_threads == 0)
        uninstall();
}

static void allow_frames(long long count)
{
    bool before = serving_adopted;
    serving_adopted = count > 0;
    frames_allowed = serving_adopted ? frames_seen + count : -1;
    count_watchers(serving_adopted - before);
}

PyObject *swap_watching(PyObject *settings)
{
    Thread *thread = &this_thread;
    PyObject *former = thread->watching;
    thread->watching = settings;
    count_watchers((settings != NULL) - (former != NULL));
    return former;
}

/* ---- For Python */

static PyObject *call_with(PyObject *settings, PyObject *const *args, Py_ssize_t count)
{
    PyObject *positional = count > 1 ? args[1] : NULL;
    PyObject *keywords = count > 2 && args[2] != Py_None ? args[2] : NULL;
    if (count < 1 || count > 3 || (positional && !PyTuple_Check(positional)) ||
        (keywords && !PyDict_Check(keywords)))
        return PyErr_Format(PyExc_TypeError, "expected a callable, a tuple and a dict");
    PyObject *former = swap_watching(Py_XNewRef(settings));
    PyObject *result = positional ? PyObject_Call(args[0], positional, keywords)
                                  : PyObject_CallNoArgs(args[0]);
    restore_watching(former);
    return result;
}

static PyObject *py_call_watched(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    return call_with(count && args[0] != Py_None ? args[0] : NULL, args + 1, count - 1);
}

static PyObject *py_call_unwatched(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    this_thread.unwatched++;
    PyObject *result = call_with(NULL, args, count);
    this_thread.unwatched--;
    return result;
}

static PyObject *set_switch(bool *state, PyObject *value)
{
    int truth = PyObject_IsTrue(value);
    if (truth < 0)
        return NULL;
    *state = truth;
    Py_RETURN_NONE;
}

static PyObject *py_set_disabled(PyObject *module, PyObject *on)
{
    return set_switch(&disabled, on);
}

static PyObject *py_trace_libraries(PyObject *module, PyObject *on)
{
    return set_switch(&tracing_libraries, on);
}

static PyObject *py_serve_adopted(PyObject *module, PyObject *frames)
{
    long long count = PyLong_AsLongLong(frames);
    if (count == -1 && PyErr_Occurred())
        return NULL;
    allow_frames(count);
    Py_RETURN_NONE;
}

static PyObject *py_frames_seen(PyObject *module, PyObject *unused)
{
    return PyLong_FromLongLong(frames_seen);
}

static PyObject *py_hook_is_installed(PyObject *module, PyObject *unused)
{
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    return PyBool_FromLong(_PyInterpreterState_GetEvalFrameFunc(interpreter) == evaluate);
}

static PyObject *py_forget_other_threads(PyObject *module, PyObject *unused)
{
    count_watchers((this_thread.watching != NULL) + serving_adopted - (int)watching_threads);
    Py_RETURN_NONE;
}

static PyObject *py_get_handled_exception(PyObject *module, PyObject *unused)
{
    PyObject *exception = PyThreadState_Get()->exc_info->exc_value;
    return Py_NewRef(exception ? exception : Py_None);
}

static PyObject *py_set_handled_exception(PyObject *module, PyObject *exception)
{
    if (exception != Py_None && !PyExceptionInstance_Check(exception))
        return PyErr_Format(PyExc_TypeError, "expected an exception or None");
    PyErr_SetHandledException(exception);
    Py_RETURN_NONE;
}

int init_hook(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"call_watched", (PyCFunction)(void (*)(void))py_call_watched, METH_FASTCALL,
         "call_watched(settings, fn, args=(), kwargs=None): call with the hook on."},
        {"call_unwatched", (PyCFunction)(void (*)(void))py_call_unwatched, METH_FASTCALL,
         "call_unwatched(fn, args=(), kwargs=None): call with the hook off."},
        {"set_disabled", py_set_disabled, METH_O, NULL},
        {"trace_libraries", py_trace_libraries, METH_O,
         "Whether the hook also offers the frames of the standard library and known packages."},
        {"serve_adopted", py_serve_adopted, METH_O, "Serve adopted code for so many more frames."},
        {"frames_seen", py_frames_seen, METH_NOARGS, "How many frames have paid for the hook."},
        {"hook_is_installed", py_hook_is_installed, METH_NOARGS, NULL},
        {"forget_other_threads", py_forget_other_threads, METH_NOARGS, "For a forked child."},
        {"get_handled_exception", py_get_handled_exception, METH_NOARGS,
         "What an except block saves on entry. Unlike sys.exception(), it stops at a generator."},
        {"set_handled_exception", py_set_handled_exception, METH_O,
         "Set what sys.exception() returns, as an except block does on entry and exit."},
        {NULL},
    };
    return init_monitoring() < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
