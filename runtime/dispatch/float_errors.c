/* Remembers the verdict of runtime/float_errors.py while the state that it read is unchanged.
 * NumPy's error state is an immutable object in a context variable, and each warning filter is a
 * tuple, so comparing addresses is enough as long as the objects are kept alive. */
#include "dispatch.h"

static PyObject *decide, *errstate_variable, *warnings_globals, *filters_name;

static struct {
    PyObject *errstate;
    PyObject *filters;   /* a tuple, or NULL if there is no verdict */
    Py_ssize_t position; /* of "filters" in the module's dict, which spares hashing */
    int raises;
} known;

static PyObject *current_filters(void)
{
    PyObject *key, *value;
    Py_ssize_t next = known.position;
    if (likely(PyDict_Next(warnings_globals, &next, &key, &value) && key == filters_name))
        return value;
    for (next = 0; PyDict_Next(warnings_globals, &next, &key, &value);)
        if (key == filters_name) {
            known.position = next - 1;
            return value;
        }
    return Py_None;
}

static bool same_filters(PyObject *filters)
{
    if (!known.filters || !PyList_CheckExact(filters) || Py_SIZE(filters) != Py_SIZE(known.filters))
        return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(filters); i++)
        if (PyList_GET_ITEM(filters, i) != PyTuple_GET_ITEM(known.filters, i))
            return false;
    return true;
}

static int decide_anew(PyObject *errstate, PyObject *filters)
{
    PyObject *snapshot = PyList_CheckExact(filters) ? PyList_AsTuple(filters) : NULL;
    PyObject *verdict = PyErr_Occurred() ? NULL : PyObject_CallNoArgs(decide);
    int raises = verdict ? verdict == Py_True : -1;
    Py_XDECREF(verdict);
    if (raises >= 0) {
        PyObject *former_errstate = known.errstate, *former_snapshot = known.filters;
        known.raises = raises;
        known.errstate = Py_XNewRef(errstate);
        known.filters = Py_XNewRef(snapshot);
        Py_XDECREF(former_errstate);
        Py_XDECREF(former_snapshot);
    }
    Py_XDECREF(snapshot);
    return raises;
}

int float_errors_raise(void)
{
    PyObject *errstate;
    if (unlikely(decide == NULL)) {
        PyErr_SetString(PyExc_RuntimeError, "import framefuse.runtime.float_errors first");
        return -1;
    }
    if (PyContextVar_Get(errstate_variable, NULL, &errstate) < 0)
        return -1;
    PyObject *filters = current_filters();
    bool unchanged = errstate == known.errstate && same_filters(filters);
    int raises = likely(unchanged) ? known.raises : decide_anew(errstate, filters);
    Py_XDECREF(errstate);
    return raises;
}

static PyObject *py_float_errors_raise(PyObject *module, PyObject *unused)
{
    int raises = float_errors_raise();
    return raises < 0 ? NULL : PyBool_FromLong(raises);
}

static PyObject *py_set_rule(PyObject *module, PyObject *args)
{
    PyObject *rule, *variable, *globals;
    if (!PyArg_ParseTuple(args, "OO!O!", &rule, &PyContextVar_Type, &variable, &PyDict_Type,
                          &globals))
        return NULL;
    Py_XSETREF(errstate_variable, Py_NewRef(variable));
    Py_XSETREF(warnings_globals, Py_NewRef(globals));
    Py_XSETREF(decide, Py_NewRef(rule));
    Py_CLEAR(known.filters);
    Py_RETURN_NONE;
}

int init_float_errors(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"float_errors_raise", py_float_errors_raise, METH_NOARGS,
         "Whether a float error in NumPy would now raise or call the user's code."},
        {"set_float_error_rule", py_set_rule, METH_VARARGS, NULL},
        {NULL},
    };
    filters_name = PyUnicode_InternFromString("filters");
    return filters_name ? PyModule_AddFunctions(module, functions) : -1;
}
