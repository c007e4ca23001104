/* What the torch backend calls directly for tensors on the CPU. It vouches for every address. */
#include "products.h"

#include <sys/mman.h>
#include <unistd.h>

enum {
    MOST_AXES = 8,
    HUGE_RESULT = 4 << 20, /* bytes, from which NumPy too asks for huge pages */
};

static PyObject *know_team(PyObject *module, PyObject *arguments)
{
    unsigned long long run, size, member_number;
    if (!PyArg_ParseTuple(arguments, "KKK", &run, &size, &member_number))
        return NULL;
    pool_know_team((Team){(void *)run, (void *)size, (void *)member_number});
    Py_RETURN_NONE;
}

static PyObject *on_team(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    if (!count)
        return PyErr_Format(PyExc_TypeError, "on_team() needs a function to call");
    bool before = pool_use_team(true);
    PyObject *result = PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, NULL);
    pool_use_team(before);
    return result;
}

static PyObject *advise(PyObject *module, PyObject *arguments)
{
    unsigned long long address, bytes;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &bytes))
        return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_RESULT) {
        size_t skipped = -address % (size_t)sysconf(_SC_PAGESIZE);
        madvise((void *)(address + skipped), bytes - skipped, MADV_HUGEPAGE);
    }
#endif
    Py_RETURN_NONE;
}

static bool read_sizes(PyObject *tuple, int64_t *sizes)
{
    for (Py_ssize_t position = 0; position < PyTuple_GET_SIZE(tuple); position++)
        if ((sizes[position] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, position))) == -1 && PyErr_Occurred())
            return false;
    return true;
}

static PyObject *multiply(PyObject *module, PyObject *arguments)
{
    int item_size, status;
    unsigned long long a, b, result, bias;
    PyObject *lengths, *steps;
    if (!PyArg_ParseTuple(arguments, "iKKKKO!O!", &item_size, &a, &b, &result, &bias, &PyTuple_Type,
                          &lengths, &PyTuple_Type, &steps))
        return NULL;
    Py_ssize_t axes = PyTuple_GET_SIZE(lengths) - 1;
    if (axes < 2 || axes > MOST_AXES || PyTuple_GET_SIZE(steps) != 3 * axes || !a || !b || !result)
        Py_RETURN_FALSE;
    int64_t shape[MOST_AXES + 1], strides[3 * MOST_AXES];
    if (!read_sizes(lengths, shape) || !read_sizes(steps, strides))
        return NULL;
    Operands given = {(void *)a, (void *)b, (void *)result, (void *)bias};
    Py_BEGIN_ALLOW_THREADS
    bool before = pool_use_team(true);
    status = product_on_pool(item_size == 4 ? NPY_FLOAT : NPY_DOUBLE, given, axes - 2, shape, strides, false);
    pool_use_team(before);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(status != DECLINED);
}

PyMethodDef TENSOR_METHODS[] = {
    {"know_team", know_team, METH_VARARGS, "Take the addresses of the three functions of a `Team`."},
    {"on_team", (PyCFunction)(void (*)(void))on_team, METH_FASTCALL,
     "Call a function, with its parallel loops on the OpenMP team."},
    {"advise", advise, METH_VARARGS, "Ask for huge pages behind memory that is about to be filled."},
    {"multiply", multiply, METH_VARARGS, "A matrix product on the team; false if it was not made."},
    {NULL},
};
