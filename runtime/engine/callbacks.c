/* Where native code needs Python: library calls, warnings, signals, and the way out. */
#include "engine.h"

enum {
    FLOAT_ERRORS = FF_DIVIDE | FF_OVERFLOW | FF_UNDERFLOW | FF_INVALID,
    MOST_WORK_UNDER_GIL = 16 * FF_FUEL,
    /* Both are above Python's switch interval, after which a waiting thread insists on the GIL. */
    LONGEST_HOLD = 10 * 1000 * 1000,
    LONGEST_DEAFNESS = 100 * 1000 * 1000,
};

static bool turn_is_due(ff_frame *frame, int64_t period)
{
    int64_t now = nanoseconds();
    bool due = frame->last_turn && now - frame->last_turn > period;
    if (due || !frame->last_turn)
        frame->last_turn = now;
    return due;
}

/* Before any Python code runs. */
static int yield_to_python(ff_frame *frame)
{
    hold_gil(frame);
    streams_close(frame);
    return stores_settle(frame);
}

/* A loop that keeps needing the GIL keeps it for a turn, since getting it back can take as long. */
int callback_poll(ff_frame *frame, int64_t work)
{
    if (frame->job)
        return task_poll(frame->job);
    bool keeps = (frame->needed_gil || frame->has_open_streams) && work < MOST_WORK_UNDER_GIL;
    if (turn_is_due(frame, keeps ? LONGEST_HOLD : LONGEST_DEAFNESS)) {
        if (yield_to_python(frame) < 0 || PyErr_CheckSignals() < 0)
            return -1;
        keeps = false;
    }
    if (!keeps && !frame->detached) {
        streams_close(frame);
        frame->detached = PyEval_SaveThread();
    }
    frame->needed_gil = false;
    return 0;
}

static int issue_warnings(int status)
{
    status &= FLOAT_ERRORS;
    return status ? PyUFunc_GiveFloatingpointErrors("compiled code", status) : 0;
}

static int fail_with(ff_frame *frame, Outcome outcome, PyObject *pending)
{
    frame->outcome = outcome;
    frame->pending = pending;
    return -1;
}

static int fail_with_error(ff_frame *frame)
{
#if PY_VERSION_HEX >= 0x030C0000
    PyObject *error = PyErr_GetRaisedException();
#else
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
#endif
    return fail_with(frame, CALL_RAISED, Py_BuildValue("(N)", error));
}

/* As for `replay.call_function`, one result comes bare and any other number in a tuple. */
static int receive(ff_frame *frame, const Formats *formats, PyObject *returned, ff_word *results)
{
    bool bare = formats->count == 1;
    for (Py_ssize_t index = 0; index < formats->count; index++) {
        PyObject *item = bare ? returned : PyTuple_GET_ITEM(returned, index);
        if (!unbox(frame, formats->items[index], item, &results[index]))
            return fail_with(frame, CALL_SURPRISED,
                             bare ? PyTuple_Pack(1, item) : Py_NewRef(returned));
    }
    return 0;
}

int callback_call(ff_frame *frame, int site_index, int status, ff_word *results, ...)
{
    const Site *site = &frame->function->sites[site_index];
    if (yield_to_python(frame) < 0 || issue_warnings(status) < 0 || PyErr_CheckSignals() < 0)
        return fail_with_error(frame);

    PyObject *room[1 + site->operands.count], **arguments = room + 1, *returned = NULL;
    Py_ssize_t count = 0;
    va_list values;
    va_start(values, results);
    while (count < site->operands.count &&
           (arguments[count] = box_next(frame, site->operands.items[count], &values)))
        count++;
    va_end(values);
    if (count == site->operands.count)
        returned = PyObject_Vectorcall(site->target, arguments,
                                       count | PY_VECTORCALL_ARGUMENTS_OFFSET, NULL);
    while (count)
        Py_DECREF(arguments[--count]);
    if (!returned)
        return fail_with_error(frame);
    int failed = receive(frame, &site->results, returned, results);
    Py_DECREF(returned);
    return failed;
}

void callback_reject(ff_frame *frame, int site_index, const ff_word *results)
{
    const Formats *formats = &frame->function->sites[site_index].results;
    PyObject *items = PyTuple_New(formats->count);
    for (Py_ssize_t index = 0; items && index < formats->count; index++) {
        PyObject *item = box(formats->items[index], results[index]);
        if (item)
            PyTuple_SET_ITEM(items, index, item);
        else
            Py_CLEAR(items);
    }
    fail_with(frame, CALL_SURPRISED, items);
}

void callback_leave(ff_frame *frame, int site_index, int status, ...)
{
    const Site *site = &frame->function->sites[site_index];
    bool has_error = frame->outcome != CHECK_FAILED && !frame->pending;
    if (has_error || yield_to_python(frame) < 0 || issue_warnings(status) < 0)
        return;
    Py_ssize_t count = site->operands.count;
    Py_ssize_t total = count + (frame->pending ? PyTuple_GET_SIZE(frame->pending) : 0);
    PyObject *items = PyTuple_New(total);
    va_list values;
    va_start(values, status);
    for (Py_ssize_t index = 0; items && index < total; index++) {
        PyObject *item = index < count ? box_next(frame, site->operands.items[index], &values)
                                       : Py_NewRef(PyTuple_GET_ITEM(frame->pending, index - count));
        if (item)
            PyTuple_SET_ITEM(items, index, item);
        else
            Py_CLEAR(items);
    }
    va_end(values);
    frame->exit = site;
    frame->values = items;
}
