/* The states of random generators, for generated code to draw from.
 *
 * A stream is open only while this thread holds the GIL and runs no Python code. No other thread
 * can begin a draw then, nor give the generator another state. */
#include "engine.h"

static PyObject *bit_generator_name, *lock_name, *acquire_name, *release_name, *capsule_name;

int streams_init(void)
{
    bool are_made = (bit_generator_name = PyUnicode_InternFromString("_bit_generator")) &&
                    (lock_name = PyUnicode_InternFromString("lock")) &&
                    (acquire_name = PyUnicode_InternFromString("acquire")) &&
                    (release_name = PyUnicode_InternFromString("release")) &&
                    (capsule_name = PyUnicode_InternFromString("capsule"));
    return are_made ? 0 : -1;
}

/* NumPy fills arrays with the GIL released and this lock held. */
static bool is_idle(PyObject *bit_generator)
{
    PyObject *lock = PyObject_GetAttr(bit_generator, lock_name);
    PyObject *taken = lock ? PyObject_CallMethodOneArg(lock, acquire_name, Py_False) : NULL;
    PyObject *released = taken == Py_True ? PyObject_CallMethodNoArgs(lock, release_name) : NULL;
    Py_XDECREF(lock);
    Py_XDECREF(taken);
    Py_XDECREF(released);
    return released != NULL;
}

static void *bits_of(PyObject *generator)
{
    PyObject *source = PyObject_GetAttr(generator, bit_generator_name);
    PyObject *capsule = source && is_idle(source) ? PyObject_GetAttr(source, capsule_name) : NULL;
    void *bits = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(source);
    Py_XDECREF(capsule);
    PyErr_Clear();
    return bits;
}

int stream_open(ff_frame *frame, ff_stream *stream, ff_cell *owner)
{
    const Draw *draw = &frame->function->draws[stream - frame->streams];
    PyObject *generator = owner ? owner->object : draw->generator;
    hold_gil(frame);
    void *bits = draw->is_numpy ? bits_of(generator) : NULL;
    if (draw->is_numpy && !bits)
        return false;
    *stream = (ff_stream){(char *)generator, owner, bits, draw->routine};
    return frame->has_open_streams = true;
}

void streams_close(ff_frame *frame)
{
    for (Py_ssize_t index = 0; frame->has_open_streams && index < frame->function->draw_count; index++)
        frame->streams[index].object = NULL;
    frame->has_open_streams = false;
}
