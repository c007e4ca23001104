/* Reading and comparing Python objects without running the user's code. */
#include "dispatch.h"

PyObject *MISSING;

bool swallow_error(void)
{
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    return true;
}

static PyObject *or_missing(PyObject *owned)
{
    if (likely(owned != NULL))
        return owned;
    return swallow_error() ? Py_NewRef(MISSING) : NULL;
}

static PyObject *borrowed_or_missing(PyObject *value) { return or_missing(Py_XNewRef(value)); }

/* Classes written in Python are mutable, so an immutable one runs no code of the user's. */
static bool is_native(PyObject *value)
{
    return PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_IMMUTABLETYPE);
}

/* The nearest base that overrides nothing in Python. */
static PyTypeObject *native_base(PyObject *value)
{
    PyTypeObject *type = Py_TYPE(value);
    while (!PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE))
        type = type->tp_base;
    return type;
}

/* ---- Readers */

Py_ssize_t function_field_offset(PyObject *name)
{
    static const struct {
        const char *name;
        Py_ssize_t offset;
    } fields[] = {
        {"__code__", offsetof(PyFunctionObject, func_code)},
        {"__defaults__", offsetof(PyFunctionObject, func_defaults)},
        {"__kwdefaults__", offsetof(PyFunctionObject, func_kwdefaults)},
        {"__closure__", offsetof(PyFunctionObject, func_closure)},
        {"__globals__", offsetof(PyFunctionObject, func_globals)},
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++)
        if (PyUnicode_CompareWithASCIIString(name, fields[i].name) == 0)
            return fields[i].offset;
    return 0;
}

PyObject *read_attribute(PyObject *owner, PyObject *name)
{
    if (PyModule_Check(owner)) /* its own lookup would fall back on a __getattr__ function */
        return or_missing(PyObject_GenericGetAttr(owner, name));
    getattrofunc get = native_base(owner)->tp_getattro;
    return or_missing(get ? get(owner, name) : PyObject_GetAttr(owner, name));
}

static PyObject *read_instance_attribute(PyObject *owner, PyObject *name)
{
    if (PyModule_CheckExact(owner))
        return borrowed_or_missing(PyDict_GetItemWithError(PyModule_GetDict(owner), name));
#if PY_VERSION_HEX >= 0x030C0000
    if (PyType_Check(owner)) { /* builtin types keep their dict elsewhere */
        PyObject *dict = PyType_GetDict((PyTypeObject *)owner);
        PyObject *value = borrowed_or_missing(PyDict_GetItemWithError(dict, name));
        Py_DECREF(dict);
        return value;
    }
#endif
    /* Asking for an instance's dict may make one, which slows every later use of its attributes. */
    if (PyType_HasFeature(Py_TYPE(owner), Py_TPFLAGS_MANAGED_DICT) &&
        !_PyType_Lookup(Py_TYPE(owner), name))
        return or_missing(_PyObject_GenericGetAttrWithDict(owner, name, NULL, 1));
    PyObject **dict = _PyObject_GetDictPtr(owner);
    return borrowed_or_missing(dict && *dict ? PyDict_GetItemWithError(*dict, name) : NULL);
}

static PyObject *read_class_attribute(PyObject *cls, PyObject *name)
{
    PyObject *value = PyType_Check(cls) ? _PyType_Lookup((PyTypeObject *)cls, name) : NULL;
    return borrowed_or_missing(value);
}

static PyObject *read_global(PyObject *owner, PyObject *name)
{
    if (!PyFunction_Check(owner))
        return Py_NewRef(MISSING);
    PyFunctionObject *function = (PyFunctionObject *)owner;
    PyObject *value = PyDict_GetItemWithError(function->func_globals, name);
    if (value == NULL && !PyErr_Occurred() && PyDict_Check(function->func_builtins))
        value = PyDict_GetItemWithError(function->func_builtins, name);
    return borrowed_or_missing(value);
}

static PyObject *read_cell(PyObject *cell, PyObject *unused)
{
    return borrowed_or_missing(PyCell_Check(cell) ? PyCell_GET(cell) : NULL);
}

static PyObject *read_item(PyObject *owner, PyObject *key)
{
    if (PyDict_Check(owner))
        return borrowed_or_missing(PyDict_GetItemWithError(owner, key));
    if (!PyLong_Check(key))
        return Py_NewRef(MISSING);
    Py_ssize_t index = PyLong_AsSsize_t(key), length = builtin_length(owner);
    if (index == -1 && PyErr_Occurred())
        return or_missing(NULL);
    if (index < 0)
        index += length;
    if (index < 0 || index >= length)
        return Py_NewRef(MISSING);
    if (PyTuple_Check(owner) || PyList_Check(owner))
        return Py_NewRef(PySequence_Fast_ITEMS(owner)[index]);
    PySequenceMethods *sequence = native_base(owner)->tp_as_sequence;
    return or_missing(sequence && sequence->sq_item ? sequence->sq_item(owner, index) : NULL);
}

static PyObject *read_along_axis(bool (*read)(PyObject *, Py_ssize_t, int64_t *), PyObject *array,
                                 PyObject *axis)
{
    int64_t value;
    Py_ssize_t index = PyLong_AsSsize_t(axis);
    bool found = !PyErr_Occurred() && read(array, index, &value);
    return or_missing(found ? PyLong_FromLongLong(value) : NULL);
}

static PyObject *read_dimension(PyObject *array, PyObject *axis)
{
    return read_along_axis(array_dimension, array, axis);
}

static PyObject *read_stride(PyObject *array, PyObject *axis)
{
    return read_along_axis(array_stride, array, axis);
}

Py_ssize_t builtin_length(PyObject *container)
{
    if (PyTuple_Check(container) || PyList_Check(container))
        return Py_SIZE(container);
    if (PyDict_Check(container))
        return PyDict_GET_SIZE(container);
    PySequenceMethods *sequence = native_base(container)->tp_as_sequence;
    Py_ssize_t length = sequence && sequence->sq_length ? sequence->sq_length(container) : -1;
    if (length < 0)
        PyErr_Clear();
    return length;
}

static PyObject *read_length(PyObject *container, PyObject *unused)
{
    Py_ssize_t length = builtin_length(container);
    return or_missing(length < 0 ? NULL : PyLong_FromSsize_t(length));
}

static PyObject *read_keys(PyObject *container, PyObject *unused)
{
    if (!PyDict_Check(container) && !PyAnySet_Check(container))
        return Py_NewRef(MISSING);
    PyObject *iterator = native_base(container)->tp_iter(container);
    PyObject *keys = iterator ? PySequence_Tuple(iterator) : NULL;
    Py_XDECREF(iterator);
    return or_missing(keys);
}

Reader reader_named(const char *name)
{
    static const struct {
        const char *name;
        Reader read;
    } readers[] = {
        {"attribute", read_attribute},
        {"instance_attribute", read_instance_attribute},
        {"class_attribute", read_class_attribute},
        {"global", read_global},
        {"cell_contents", read_cell},
        {"item", read_item},
        {"dimension", read_dimension},
        {"stride", read_stride},
        {"length", read_length},
        {"keys", read_keys},
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(readers); i++)
        if (strcmp(name, readers[i].name) == 0)
            return readers[i].read;
    return NULL;
}

/* ---- Comparisons */

static bool same_bits(double a, double b) { return memcmp(&a, &b, sizeof a) == 0; }

static bool same_items(PyObject *a, PyObject *b)
{
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b))
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); i++)
        if (!same_constant(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i)))
            return false;
    return true;
}

static bool same_readings(PyObject *a, PyObject *b, Reader read, PyObject *operand)
{
    PyObject *first = read(a, operand), *second = first ? read(b, operand) : NULL;
    bool same = second && first != MISSING && same_constant(first, second);
    Py_XDECREF(first);
    Py_XDECREF(second);
    return same;
}

static PyObject *read_bounds(PyObject *range, PyObject *unused)
{
    return or_missing(Py_BuildValue("NNN", PyObject_GetAttrString(range, "start"),
                                    PyObject_GetAttrString(range, "stop"),
                                    PyObject_GetAttrString(range, "step")));
}

/* True only if no program could tell the two apart, except by identity. */
bool same_constant(PyObject *a, PyObject *b)
{
    if (a == b)
        return true;
    if (Py_TYPE(a) != Py_TYPE(b))
        return false;
    if (PyFloat_Check(a))
        return same_bits(PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b));
    if (PyTuple_Check(a))
        return same_items(a, b);
    if (!PyLong_Check(a) && !PyUnicode_Check(a) && !PyBytes_Check(a)) {
        if (PyComplex_Check(a))
            return same_bits(PyComplex_RealAsDouble(a), PyComplex_RealAsDouble(b)) &&
                   same_bits(PyComplex_ImagAsDouble(a), PyComplex_ImagAsDouble(b));
        if (PyFrozenSet_Check(a))
            return same_readings(a, b, read_keys, NULL);
        if (PySlice_Check(a) || PyRange_Check(a))
            return same_readings(a, b, read_bounds, NULL);
        if (is_numpy_value(a))
            return same_numpy_value(a, b);
        if (!is_native(a))
            return false;
    }
    richcmpfunc compare = native_base(a)->tp_richcompare;
    PyObject *verdict = compare ? compare(a, b, Py_EQ) : Py_NewRef(Py_False);
    if (verdict == NULL)
        PyErr_Clear();
    Py_XDECREF(verdict);
    return verdict == Py_True;
}

bool has_keys(PyObject *container, PyObject *keys)
{
    if (builtin_length(container) != PyTuple_GET_SIZE(keys))
        return false;
    if (PyDict_CheckExact(container)) {
        PyObject *key;
        for (Py_ssize_t i = 0, position = 0; PyDict_Next(container, &position, &key, NULL); i++)
            if (i == PyTuple_GET_SIZE(keys) || !same_constant(key, PyTuple_GET_ITEM(keys, i)))
                return false;
        return true;
    }
    PyObject *found = read_keys(container, NULL); /* an OrderedDict has an order of its own */
    bool same = found && found != MISSING && same_items(found, keys);
    Py_XDECREF(found);
    return same;
}

/* ---- For Python */

static PyObject *py_derive(PyObject *module, PyObject *args)
{
    const char *name;
    PyObject *owner, *operand;
    if (!PyArg_ParseTuple(args, "sOO:derive", &name, &owner, &operand))
        return NULL;
    Reader read = reader_named(name);
    if (read == NULL)
        return PyErr_Format(PyExc_ValueError, "unknown operation %s", name);
    return read(owner, operand);
}

static PyObject *py_same_constant(PyObject *module, PyObject *args)
{
    PyObject *a, *b;
    if (!PyArg_ParseTuple(args, "OO:same_constant", &a, &b))
        return NULL;
    bool same = same_constant(a, b);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

static PyObject *missing_repr(PyObject *self) { return PyUnicode_FromString("MISSING"); }

static PyTypeObject MissingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._dispatch.Missing",
    .tp_doc = "The type of MISSING, which stands for anything absent.",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_repr = missing_repr,
};

int init_values(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"derive", py_derive, METH_VARARGS, "One reading step of a guard program."},
        {"same_constant", py_same_constant, METH_VARARGS, "Compare as the Equals guard does."},
        {NULL},
    };
    if (PyType_Ready(&MissingType) < 0 || !(MISSING = PyObject_New(PyObject, &MissingType)) ||
        PyModule_AddObjectRef(module, "MISSING", MISSING) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
