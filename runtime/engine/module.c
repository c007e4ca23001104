/* framefuse.runtime._engine: what compiled graphs need while they run. */
#define IMPORTS_NUMPY
#include "engine.h"

static PyObject *set_thread_count(PyObject *module, PyObject *argument)
{
    long count = PyLong_AsLong(argument);
    if (count == -1 && PyErr_Occurred())
        return NULL;
    pool_set_thread_count((int)Py_MIN(count, INT_MAX));
    Py_RETURN_NONE;
}

static PyObject *trim(PyObject *module, PyObject *unused)
{
    return PyLong_FromLongLong(memory_trim());
}

static PyObject *has_matmul(PyObject *module, PyObject *arguments)
{
    int type;
    return PyArg_ParseTuple(arguments, "i", &type) ? PyBool_FromLong(matmul_supports(type)) : NULL;
}

static PyMethodDef METHODS[] = {
    {"set_thread_count", set_thread_count, METH_O, "How many threads a parallel loop may use."},
    {"trim", trim, METH_NOARGS, "Free the blocks kept for reuse; returns how many bytes they had."},
    {"has_matmul", has_matmul, METH_VARARGS, "Whether native code can multiply this type number."},
    {NULL},
};

static struct PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framefuse.runtime._engine",
    .m_size = -1,
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__engine(void)
{
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0 || memory_init() < 0 ||
        pool_init() < 0 || matmul_init() < 0 || lists_init() < 0 || streams_init() < 0)
        return NULL;
    PyObject *module = PyModule_Create(&MODULE);
    if (!module || PyModule_AddType(module, &FunctionType) < 0 ||
        PyModule_AddFunctions(module, TENSOR_METHODS) < 0 ||
        PyModule_AddIntMacro(module, KIND_CONSTANT) < 0 ||
        PyModule_AddIntMacro(module, KIND_OBJECT) < 0 ||
        PyModule_AddIntMacro(module, KIND_BOOL) < 0 || PyModule_AddIntMacro(module, KIND_INT) < 0 ||
        PyModule_AddIntMacro(module, KIND_FLOAT) < 0 ||
        PyModule_AddIntMacro(module, KIND_COMPLEX) < 0 ||
        PyModule_AddIntMacro(module, KIND_SCALAR) < 0 ||
        PyModule_AddIntMacro(module, KIND_ARRAY) < 0 || PyModule_AddIntMacro(module, KIND_WORD) < 0 ||
        PyModule_AddIntMacro(module, KIND_INPUT) < 0)
        Py_CLEAR(module);
    return module;
}
