/* What framefuse.compile returns: binds a call's arguments and hands them to the cache. */
#include "dispatch.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target; /* what the user compiled; calling it is running plain */
    PyObject *settings;
    PyFunctionObject *function; /* target(*args) does what function(first, *args) does */
    PyObject *first;            /* or NULL */
    PyCodeObject *code;         /* the function's, when it was last called */
    Cache *cache;               /* on that code */
} Compiled;

/* ---- Binding. Whatever is wrong with a call is left for the plain function to raise. */

static Py_ssize_t parameter_named(PyCodeObject *code, PyObject *name)
{
    Py_ssize_t end = code->co_argcount + code->co_kwonlyargcount;
    PyObject **names = PySequence_Fast_ITEMS(code->co_localsplusnames);
    for (Py_ssize_t i = code->co_posonlyargcount; i < end; i++)
        if (names[i] == name)
            return i;
    for (Py_ssize_t i = code->co_posonlyargcount; i < end; i++)
        if (PyUnicode_Compare(names[i], name) == 0)
            return i;
    return -1;
}

static bool bind_positional(PyCodeObject *code, PyObject *first, PyObject *const *args,
                            Py_ssize_t count, PyObject **bound)
{
    Py_ssize_t shift = first != NULL, given = count + shift, named = code->co_argcount;
    PyObject *extra = NULL;
    if (code->co_flags & CO_VARARGS)
        extra = bound[named + code->co_kwonlyargcount] = PyTuple_New(Py_MAX(given - named, 0));
    if (extra == NULL && (given > named || (code->co_flags & CO_VARARGS)))
        return false;
    for (Py_ssize_t i = 0; i < given; i++) {
        PyObject *value = Py_NewRef(i < shift ? first : args[i - shift]);
        if (i < named)
            bound[i] = value;
        else
            PyTuple_SET_ITEM(extra, i - named, value);
    }
    return true;
}

static bool bind_keywords(PyCodeObject *code, PyObject *names, PyObject *const *values,
                          PyObject **bound)
{
    PyObject *extra = NULL;
    if ((code->co_flags & CO_VARKEYWORDS) &&
        !(extra = bound[parameter_count(code) - 1] = PyDict_New()))
        return false;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i);
        if (!PyUnicode_CheckExact(name))
            return false;
        Py_ssize_t position = parameter_named(code, name);
        if (position >= 0 && bound[position] == NULL)
            bound[position] = Py_NewRef(values[i]);
        else if (position >= 0 || extra == NULL || PyDict_SetItem(extra, name, values[i]) < 0)
            return false;
    }
    return true;
}

static bool bind_defaults(PyCodeObject *code, PyFunctionObject *function, PyObject **bound)
{
    Py_ssize_t named = code->co_argcount;
    for (Py_ssize_t i = 0; i < named + code->co_kwonlyargcount; i++) {
        if (bound[i] != NULL)
            continue;
        PyObject *defaults = function->func_defaults, *by_name = function->func_kwdefaults;
        if (i < named && defaults && named - i <= PyTuple_GET_SIZE(defaults))
            bound[i] = PyTuple_GET_ITEM(defaults, PyTuple_GET_SIZE(defaults) - (named - i));
        else if (i >= named && by_name)
            bound[i] = PyDict_GetItem(by_name, PyTuple_GET_ITEM(code->co_localsplusnames, i));
        if (Py_XNewRef(bound[i]) == NULL)
            return false;
    }
    return true;
}

static Py_NO_INLINE Outcome bind_and_dispatch(Compiled *self, Cache *cache, PyObject *const *args,
                                              Py_ssize_t count, PyObject *names, PyObject **result)
{
    PyCodeObject *code = (PyCodeObject *)Py_NewRef(self->code);
    Py_ssize_t parameters = parameter_count(code);
    PyObject *bound[parameters + 1];
    memset(bound, 0, sizeof bound);
    Outcome outcome = RUN_PLAIN;
    if (bind_positional(code, self->first, args, count, bound) &&
        bind_keywords(code, names, args + count, bound) &&
        bind_defaults(code, self->function, bound))
        outcome = dispatch(cache, &(Call){(PyObject *)self->function, bound, parameters}, result);
    else
        PyErr_Clear();
    for (Py_ssize_t i = 0; i < parameters; i++)
        Py_XDECREF(bound[i]);
    Py_DECREF(code);
    return outcome;
}

/* ---- Calling */

/* At the first call, and whenever a reloader has given the function other code. */
static Py_NO_INLINE int attach(Compiled *self)
{
    PyCodeObject *code = (PyCodeObject *)Py_NewRef(self->function->func_code), *former_code;
    Cache *cache = cache_for((PyObject *)code, self->settings), *former_cache;
    if (cache == NULL) {
        Py_DECREF(code);
        return -1;
    }
    if (code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR))
        cache->closed = true;
    former_code = self->code, former_cache = self->cache;
    self->code = code, self->cache = (Cache *)Py_NewRef(cache);
    Py_XDECREF(former_cache);
    Py_XDECREF(former_code);
    return 0;
}

static inline Outcome dispatch_call(Compiled *self, PyObject *const *args, Py_ssize_t count,
                                    PyObject *names, PyObject **result)
{
    if (unlikely(must_run_plain(PyThreadState_Get())))
        return RUN_PLAIN;
    if (unlikely((PyObject *)self->code != self->function->func_code) && attach(self) < 0)
        return FINISHED;
    Cache *cache = self->cache;
    if (unlikely(cache->closed) && PyList_GET_SIZE(cache->entries) == 0)
        return RUN_PLAIN;
    Py_INCREF(cache);
    bool is_bound = !names && !self->first && count == self->code->co_argcount &&
                    count == parameter_count(self->code);
    Call call = {(PyObject *)self->function, args, count};
    Outcome outcome = likely(is_bound) ? dispatch(cache, &call, result)
                                       : bind_and_dispatch(self, cache, args, count, names, result);
    Py_DECREF(cache);
    return outcome;
}

static PyObject *compiled_call(PyObject *object, PyObject *const *args, size_t nargsf,
                               PyObject *names)
{
    Compiled *self = (Compiled *)object;
    PyObject *outer = unlikely(watching_threads) ? swap_watching(NULL) : NULL, *result = NULL;
    Outcome outcome = dispatch_call(self, args, PyVectorcall_NARGS(nargsf), names, &result);
    if (unlikely(outcome != FINISHED))
        result = descend_call(self->target, args, nargsf, names);
    if (unlikely(outer))
        restore_watching(outer);
    return result;
}

/* ---- The type */

static int compiled_init(Compiled *self, PyObject *args, PyObject *keywords)
{
    PyObject *target, *settings, *function, *first = NULL;
    if (!PyArg_ParseTuple(args, "OOO!|O", &target, &settings, &PyFunction_Type, &function, &first))
        return -1;
    if (self->target) {
        PyErr_SetString(PyExc_TypeError, "a compiled function cannot be changed");
        return -1;
    }
    self->target = Py_NewRef(target);
    self->settings = Py_NewRef(settings);
    self->function = (PyFunctionObject *)Py_NewRef(function);
    self->first = Py_XNewRef(first);
    self->vectorcall = compiled_call;
    if (Py_TYPE(self)->tp_call == PyVectorcall_Call) /* subclasses inherit this only from 3.12 on */
        Py_TYPE(self)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    return 0;
}

/* A compiled function binds as a method, like a plain one; other callables do not. */
static PyObject *compiled_get(PyObject *self, PyObject *instance, PyObject *owner)
{
    if (instance == NULL || instance == Py_None || ((Compiled *)self)->first)
        return Py_NewRef(self);
    return PyMethod_New(self, instance);
}

static int compiled_traverse(Compiled *self, visitproc visit, void *arg)
{
    Py_VISIT(self->target);
    Py_VISIT(self->settings);
    Py_VISIT(self->function);
    Py_VISIT(self->first);
    Py_VISIT(self->cache);
    return 0;
}

static int compiled_clear(Compiled *self)
{
    self->vectorcall = NULL;
    Py_CLEAR(self->target);
    Py_CLEAR(self->settings);
    Py_CLEAR(self->function);
    Py_CLEAR(self->first);
    Py_CLEAR(self->cache);
    Py_CLEAR(self->code);
    return 0;
}

static void compiled_dealloc(Compiled *self)
{
    PyObject_GC_UnTrack(self);
    compiled_clear(self);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CompiledType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._dispatch.Compiled",
    .tp_doc = "Compiled(target, settings, function[, first]): a compiled callable.",
    .tp_basicsize = sizeof(Compiled),
    .tp_flags =
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Compiled, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)compiled_init,
    .tp_descr_get = compiled_get,
    .tp_traverse = (traverseproc)compiled_traverse,
    .tp_clear = (inquiry)compiled_clear,
    .tp_dealloc = (destructor)compiled_dealloc,
    .tp_members = (PyMemberDef[]){
        {"_target", T_OBJECT, offsetof(Compiled, target), READONLY},
        {"_settings", T_OBJECT, offsetof(Compiled, settings), READONLY},
        {"_function", T_OBJECT, offsetof(Compiled, function), READONLY},
        {NULL},
    },
};
