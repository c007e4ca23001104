/* Entries, the caches that hold them, and the record on a code object that holds its caches. */
#include "dispatch.h"

#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

enum { RETURN_VALUE, RETURN_TUPLE, RETURN_NONE };

/* Frames of ours must not count against the user's recursion limit. */
enum { FRAMES_OF_AN_EXIT = 6, FRAMES_OF_THE_COMPILER = 1000 };

/* A function that calls itself through a break this often is mostly on small parts of its input. */
enum { MOST_RECURSIONS = 256 };
static size_t working_hits;

static PyObject *decide_policy, *new_cache, *tidy_traceback, *compile_frame_name;

static PyObject *call_back(PyObject *callback, PyObject *const *args, size_t count)
{
    if (callback == NULL)
        return PyErr_Format(PyExc_RuntimeError, "import framefuse.runtime.hook first");
    PyThreadState *tstate = PyThreadState_Get();
    PyObject *watching = swap_watching(NULL);
    allow_python_frames(tstate, FRAMES_OF_THE_COMPILER);
    PyObject *result = PyObject_Vectorcall(callback, args, count, NULL);
    allow_python_frames(tstate, -FRAMES_OF_THE_COMPILER);
    restore_watching(watching);
    return result;
}

/* ---- Entry */

typedef struct {
    PyObject_HEAD
    Program *program;
    PyObject *run, *exits;
    char idle; /* it gains less than its exits cost, unless work follows from them */
    Rest rest;
} Entry;

static int entry_init(Entry *self, PyObject *args, PyObject *keywords)
{
    PyObject *program, *run, *exits;
    int idle;
    if (!PyArg_ParseTuple(args, "O!OO!p", &ProgramType, &program, &run, &PyTuple_Type, &exits,
                          &idle))
        return -1;
    if (self->program) {
        PyErr_SetString(PyExc_TypeError, "an entry cannot be changed");
        return -1;
    }
    self->program = (Program *)Py_NewRef(program);
    self->run = Py_NewRef(run);
    self->exits = Py_NewRef(exits);
    self->idle = (char)idle;
    return 0;
}

static int entry_traverse(Entry *self, visitproc visit, void *arg)
{
    Py_VISIT(self->program);
    Py_VISIT(self->run);
    Py_VISIT(self->exits);
    return 0;
}

static int entry_clear(Entry *self)
{
    Py_CLEAR(self->program);
    Py_CLEAR(self->run);
    Py_CLEAR(self->exits);
    return 0;
}

static void clear_and_free(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_TYPE(self)->tp_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject EntryType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._dispatch.Entry",
    .tp_doc = "The native part of framefuse.runtime.cache.Entry.",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)entry_init,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_clear = (inquiry)entry_clear,
    .tp_dealloc = clear_and_free,
    .tp_members = (PyMemberDef[]){
        {"program", T_OBJECT, offsetof(Entry, program), READONLY},
        {"run", T_OBJECT, offsetof(Entry, run), READONLY},
        {"exits", T_OBJECT, offsetof(Entry, exits), READONLY},
        {NULL},
    },
};

static inline bool is_entry(PyObject *object)
{
    return (likely(Py_TYPE(object)->tp_base == &EntryType) ||
            PyObject_TypeCheck(object, &EntryType)) && ((Entry *)object)->program;
}

/* ---- Lookup and dispatch */

/* Returns the entry that fits, owned, with its inputs in `registers`, which the caller releases.
 * A guard may call Python and so let other threads change the list: hence the checks. */
static inline Entry *find(Cache *cache, const Call *call, Registers *registers)
{
    PyObject *entries = cache->entries;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(entries); i++) {
        PyObject *entry = PyList_GET_ITEM(entries, i);
        if (unlikely(!is_entry(entry)))
            return (Entry *)PyErr_Format(PyExc_TypeError, "%R is not a cache entry", entry);
        Py_INCREF(entry);
        int holds = program_run(((Entry *)entry)->program, call, registers);
        if (likely(holds > 0)) {
            PyObject **items = PySequence_Fast_ITEMS(entries);
            if (unlikely(i > 0) && !cache->keeps_order && i < PyList_GET_SIZE(entries) &&
                items[i] == entry) {
                memmove(items + 1, items, i * sizeof *items);
                items[0] = entry;
            }
            working_hits += !((Entry *)entry)->idle;
            return (Entry *)entry;
        }
        registers_release(registers);
        Py_DECREF(entry);
        if (holds < 0)
            break;
    }
    return NULL;
}

bool expects_compiled_code(const Cache *cache)
{
    PyObject *first = PyList_GET_SIZE(cache->entries) ? PyList_GET_ITEM(cache->entries, 0) : NULL;
    return first && is_entry(first) && ((Entry *)first)->run != Py_None;
}

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

static int compile(Cache *cache, const Call *call)
{
    PyObject *args = tuple_of(call->args, call->count);
    if (args == NULL)
        return -1;
    PyThreadState *tstate = PyThreadState_Get();
    allow_python_frames(tstate, FRAMES_OF_THE_COMPILER);
    PyObject *done = PyObject_CallMethodObjArgs(cache->settings, compile_frame_name, cache,
                                                call->function, args, NULL);
    allow_python_frames(tstate, -FRAMES_OF_THE_COMPILER);
    Py_DECREF(args);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

/* Kept apart so that the registers have left the stack by the time that an exit recurses. */
static Py_NO_INLINE Entry *find_and_run(Cache *cache, const Call *call, PyObject **returned)
{
    Registers registers;
    Entry *entry = find(cache, call, &registers);
    if (unlikely(entry == NULL)) {
        if (cache->closed || PyErr_Occurred() || compile(cache, call) < 0 ||
            !(entry = find(cache, call, &registers)))
            return NULL;
    }
    if (unlikely(entry->rest.resting_calls)) {
        entry->rest.resting_calls--;
        Py_CLEAR(entry);
    }
    else if (likely(entry->run != Py_None)) {
        size_t count = entry->program->input_count | PY_VECTORCALL_ARGUMENTS_OFFSET;
        *returned = PyObject_Vectorcall(entry->run, registers.inputs, count, NULL);
    }
    registers_release(&registers);
    return entry;
}

static void hide_our_frames(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *args[] = {error, traceback ? traceback : Py_None};
    PyObject *tidied = call_back(tidy_traceback, args, 2);
    if (tidied)
        Py_XSETREF(traceback, tidied == Py_None ? NULL : Py_NewRef(tidied));
    Py_XDECREF(tidied);
    if (swallow_error()) {
        PyErr_Restore(type, error, traceback);
        return;
    }
    Py_DECREF(type);
    Py_DECREF(error);
    Py_XDECREF(traceback);
}

/* The exit owns the values from here on, so each dies when the user's code is done with it. */
static PyObject *call_exit(Cache *cache, Entry *entry, PyObject *exit, PyObject **returned)
{
    Py_ssize_t count = PyTuple_GET_SIZE(*returned) - 1;
    PyObject *values = PyList_New(count);
    if (values == NULL)
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        PyList_SET_ITEM(values, i, Py_NewRef(PyTuple_GET_ITEM(*returned, i + 1)));
    Py_CLEAR(*returned);
    size_t hits = working_hits;
    PyThreadState *tstate = PyThreadState_Get();
    /* The allowance is bounded, so that runaway recursion still ends. */
    int allowance = this_thread.depth <= 2 * DEEPEST_WATCHED ? FRAMES_OF_AN_EXIT : 0;
    allow_python_frames(tstate, allowance);
    cache->exits_running++;
    PyObject *result = descend_call(exit, &values, 1, NULL);
    if (--cache->exits_running == 0)
        cache->calls_under_exits = 0;
    allow_python_frames(tstate, -allowance);
    Py_DECREF(values);
    if (entry->idle)
        note_call(&entry->rest, hits == working_hits);
    if (result == NULL)
        hide_our_frames();
    return result;
}

static inline Py_ssize_t small_int(PyObject *value)
{
    return likely(PyLong_CheckExact(value)) ? PyLong_AsSsize_t(value) : -1;
}

static inline PyObject *finish(Cache *cache, Entry *entry, PyObject **owned)
{
    PyObject *returned = *owned;
    Py_ssize_t count = PyTuple_CheckExact(returned) ? PyTuple_GET_SIZE(returned) - 1 : -1;
    Py_ssize_t index = count >= 0 ? small_int(PyTuple_GET_ITEM(returned, 0)) : -1;
    if (likely(index >= 0 && index < PyTuple_GET_SIZE(entry->exits))) {
        PyObject *exit = PyTuple_GET_ITEM(entry->exits, index);
        PyObject *const *values = PySequence_Fast_ITEMS(returned) + 1;
        switch (small_int(exit)) {
        case RETURN_VALUE:
            if (count > 0)
                return Py_NewRef(values[0]);
            break;
        case RETURN_TUPLE:
            return tuple_of(values, count);
        case RETURN_NONE:
            Py_RETURN_NONE;
        default:
            return call_exit(cache, entry, exit, owned);
        }
    }
    return PyErr_Format(PyExc_TypeError,
                        "the backend's callable returned something (%.100s) that is not "
                        "(exit, *values), which is what calling the graph returns",
                        Py_TYPE(returned)->tp_name);
}

/* The cache's nap takes their place. */
static void end_rests(Cache *cache)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(cache->entries); i++)
        if (is_entry(PyList_GET_ITEM(cache->entries, i)))
            ((Entry *)PyList_GET_ITEM(cache->entries, i))->rest.resting_calls = 0;
}

Outcome dispatch(Cache *cache, const Call *call, PyObject **result)
{
    if (unlikely(cache->nap.rest.resting_calls) && sleeps_through(&cache->nap, call))
        return RUN_PLAIN;
    if (unlikely(cache->exits_running) && this_thread.depth > 0 &&
        (this_thread.depth > DEEPEST_WATCHED || ++cache->calls_under_exits > MOST_RECURSIONS))
        return RUN_PLAIN;
    PyObject *returned = *result = NULL;
    size_t hits = working_hits;
    Entry *entry = find_and_run(cache, call, &returned);
    bool is_plain = entry ? entry->run == Py_None : !PyErr_Occurred();
    if (likely(returned != NULL)) {
        *result = finish(cache, entry, &returned);
        Py_XDECREF(returned);
    }
    Py_XDECREF(entry);
    if (likely(hits != working_hits))
        note_call(&cache->nap.rest, false);
    else if (is_plain && note_plain_call(&cache->nap, call))
        end_rests(cache);
    return is_plain ? RUN_PLAIN : FINISHED;
}

/* ---- Cache */

static PyObject *cache_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Cache *self = (Cache *)type->tp_alloc(type, 0);
    if (self && !(self->entries = PyList_New(0)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int cache_traverse(Cache *self, visitproc visit, void *arg)
{
    Py_VISIT(self->entries);
    Py_VISIT(self->settings);
    return 0;
}

static int cache_clear(Cache *self)
{
    Py_CLEAR(self->entries);
    Py_CLEAR(self->settings);
    return 0;
}

static PyObject *cache_lookup(Cache *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "lookup takes a function and a tuple of arguments");
    Call call = {args[0], PySequence_Fast_ITEMS(args[1]), PyTuple_GET_SIZE(args[1])};
    Registers registers;
    Entry *entry = find(self, &call, &registers);
    if (entry == NULL)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *inputs = tuple_of(registers.inputs, entry->program->input_count);
    PyObject *found = inputs ? PyTuple_Pack(2, entry, inputs) : NULL;
    registers_release(&registers);
    Py_XDECREF(inputs);
    Py_DECREF(entry);
    return found;
}

static PyObject *cache_wake(Cache *self, PyObject *unused)
{
    self->nap = (Nap){0};
    Py_RETURN_NONE;
}

static PyObject *cache_timings(Cache *self, PyObject *unused)
{
    Timing a = self->plain, b = self->compiled;
    return Py_BuildValue("(Ldd)(Ldd)", a.calls, a.best_seconds, a.mean_log, b.calls,
                         b.best_seconds, b.mean_log);
}

static PyTypeObject CacheType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._dispatch.Cache",
    .tp_doc = "The native part of framefuse.runtime.cache.Cache.",
    .tp_basicsize = sizeof(Cache),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = cache_new,
    .tp_traverse = (traverseproc)cache_traverse,
    .tp_clear = (inquiry)cache_clear,
    .tp_dealloc = clear_and_free,
    .tp_members = (PyMemberDef[]){
        {"entries", T_OBJECT, offsetof(Cache, entries), READONLY},
        {"keeps_order", T_BOOL, offsetof(Cache, keeps_order)},
        {"settings", T_OBJECT, offsetof(Cache, settings), READONLY},
        {"closed", T_BOOL, offsetof(Cache, closed), 0},
        {NULL},
    },
    .tp_methods = (PyMethodDef[]){
        {"lookup", (PyCFunction)(void (*)(void))cache_lookup, METH_FASTCALL,
         "The entry that fits (function, args) and its inputs, or None."},
        {"wake", (PyCFunction)cache_wake, METH_NOARGS, "Forget which calls have been idle."},
        {"timings", (PyCFunction)cache_timings, METH_NOARGS,
         "Of an adopted cache's plain calls, and of its compiled ones: see Timing."},
        {NULL},
    },
};

/* ---- The record on a code object */

typedef struct {
    Policy policy;
    PyObject *caches; /* a list with one for each Settings, or NULL */
    Cache *adopted;   /* the one among them that serves frames which nobody watches, or NULL */
} Record;

static Py_ssize_t record_slot;

static void record_free(void *record)
{
    if (record) {
        Py_XDECREF(((Record *)record)->caches);
        PyMem_Free(record);
    }
}

static Record *record_of(PyObject *code)
{
    void *record;
    if (PyUnstable_Code_GetExtra(code, record_slot, &record) < 0)
        return NULL;
    if (likely(record != NULL))
        return record;
    if (!(record = PyMem_Calloc(1, sizeof(Record))) ||
        PyUnstable_Code_SetExtra(code, record_slot, record) < 0) {
        PyMem_Free(record);
        return (Record *)PyErr_NoMemory();
    }
    return record;
}

int policy_of(PyObject *function)
{
    PyObject *code = Py_NewRef(PyFunction_GET_CODE(function));
    Record *record = record_of(code);
    if (record && unlikely(record->policy == UNDECIDED)) {
        PyObject *policy = call_back(decide_policy, &function, 1);
        if (policy)
            record->policy = PyLong_AsLong(policy);
        else
            record = NULL;
        Py_XDECREF(policy);
    }
    int policy = record ? (int)record->policy : -1;
    Py_DECREF(code);
    return policy;
}

static Cache *existing_cache(Record *record, PyObject *settings)
{
    for (Py_ssize_t i = 0; record->caches && i < PyList_GET_SIZE(record->caches); i++) {
        Cache *cache = (Cache *)PyList_GET_ITEM(record->caches, i);
        if (cache->settings == settings)
            return cache;
    }
    return NULL;
}

Cache *cache_for(PyObject *code, PyObject *settings)
{
    Record *record = record_of(code);
    Cache *cache = record ? existing_cache(record, settings) : NULL;
    if (likely(cache != NULL) || record == NULL)
        return cache;
    PyObject *caches = PyList_New(0), *made = caches ? call_back(new_cache, NULL, 0) : NULL;
    if (made && !(cache = existing_cache(record, settings))) { /* another thread may have won */
        if (record->caches == NULL)
            record->caches = Py_NewRef(caches);
        ((Cache *)made)->settings = Py_NewRef(settings);
        cache = PyList_Append(record->caches, made) == 0 ? (Cache *)made : NULL;
    }
    Py_XDECREF(made);
    Py_XDECREF(caches);
    return cache;
}

Cache *adopted_cache(PyObject *code)
{
    void *record = NULL;
    PyUnstable_Code_GetExtra(code, record_slot, &record);
    return record && ((Record *)record)->policy != SKIP ? ((Record *)record)->adopted : NULL;
}

/* ---- For Python */

static PyObject *py_adopt(PyObject *module, PyObject *args)
{
    PyObject *code, *settings;
    Record *record;
    if (!PyArg_ParseTuple(args, "O!O", &PyCode_Type, &code, &settings) ||
        !(record = record_of(code)))
        return NULL;
    record->adopted = settings == Py_None ? NULL : cache_for(code, settings);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_cache_for(PyObject *module, PyObject *args)
{
    PyObject *code, *settings;
    if (!PyArg_ParseTuple(args, "O!O:cache_for", &PyCode_Type, &code, &settings))
        return NULL;
    return Py_XNewRef((PyObject *)cache_for(code, settings));
}

static PyObject *py_set_policy(PyObject *module, PyObject *args)
{
    PyObject *code;
    int policy;
    Record *record;
    if (!PyArg_ParseTuple(args, "O!i", &PyCode_Type, &code, &policy) || !(record = record_of(code)))
        return NULL;
    record->policy = policy;
    Py_RETURN_NONE;
}

static PyObject *py_set_callbacks(PyObject *module, PyObject *args)
{
    PyObject *policy, *factory, *tidy;
    if (!PyArg_ParseTuple(args, "OOO", &policy, &factory, &tidy))
        return NULL;
    Py_XSETREF(decide_policy, Py_NewRef(policy));
    Py_XSETREF(new_cache, Py_NewRef(factory));
    Py_XSETREF(tidy_traceback, Py_NewRef(tidy));
    Py_RETURN_NONE;
}

int init_cache(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"adopt", py_adopt, METH_VARARGS,
         "adopt(code, settings): serve it in every thread, or with None in none."},
        {"cache_for", py_cache_for, METH_VARARGS, NULL},
        {"set_policy", py_set_policy, METH_VARARGS, NULL},
        {"set_callbacks", py_set_callbacks, METH_VARARGS, NULL},
        {NULL},
    };
    if ((record_slot = PyUnstable_Eval_RequestCodeExtraIndex(record_free)) < 0) {
        PyErr_SetString(PyExc_ImportError, "code objects have no free slot for framefuse's caches");
        return -1;
    }
    bool failed = !(compile_frame_name = PyUnicode_InternFromString("compile_frame")) ||
                  PyModule_AddType(module, &EntryType) || PyModule_AddType(module, &CacheType) ||
                  PyModule_AddIntMacro(module, RETURN_VALUE) ||
                  PyModule_AddIntMacro(module, RETURN_TUPLE) ||
                  PyModule_AddIntMacro(module, RETURN_NONE) ||
                  PyModule_AddIntMacro(module, TRACE) || PyModule_AddIntMacro(module, LIBRARY) ||
                  PyModule_AddIntMacro(module, SKIP) || PyModule_AddIntMacro(module, UNWATCHED) ||
                  PyModule_AddFunctions(module, functions);
    return failed ? -1 : 0;
}
