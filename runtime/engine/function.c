/* A compiled graph as a Python callable. */
#include "engine.h"

static const ff_engine_table ENGINE = {
    .allocate = cell_allocate,
    .view = cell_view,
    .borrow = cell_borrow,
    .destroy = cell_destroy,
    .call = callback_call,
    .leave = callback_leave,
    .reject = callback_reject,
    .poll = callback_poll,
    .matmul = matmul,
    .parallel = pool_run,
    .parallel_framed = run_framed,
    .thread_count = pool_thread_count,
    .malloc = block_allocate,
    .free = block_free,
    .open_list = list_open,
    .peek = list_peek,
    .length = list_length,
    .row = list_row,
    .poke = list_poke,
    .open_stream = stream_open,
    .open_store = store_open,
};

static const char *const RESUME_FUNCTIONS[] = {
    [CHECK_FAILED] = "resume",
    [CALL_RAISED] = "resume_raising",
    [CALL_SURPRISED] = "resume_after",
};

/* Steals `values`. */
static PyObject *hand_over(PyObject *checkpoint, Outcome outcome, PyObject *values)
{
    PyObject *resume = PyObject_GetAttrString(checkpoint, RESUME_FUNCTIONS[outcome]);
    PyObject *result = resume ? PyObject_Call(resume, values, NULL) : NULL;
    Py_XDECREF(resume);
    Py_DECREF(values);
    return result;
}

static PyObject *function_call(PyObject *callable, PyObject *const *arguments, size_t flagged_count,
                               PyObject *keywords)
{
    const Function *self = (Function *)callable;
    if (self->successor)
        return function_call(self->successor, arguments, flagged_count, keywords);
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count), unboxed = 0;
    if (count != self->inputs.count || (keywords && PyTuple_GET_SIZE(keywords)))
        return PyErr_Format(PyExc_TypeError, "the graph takes %zd positional inputs",
                            self->inputs.count);
    int64_t room[512];
    ff_frame frame;
    if (!frame_open(&frame, self, room, sizeof room))
        return PyErr_NoMemory();
    ff_word inputs[count + 1];
    while (unboxed < count &&
           unbox(&frame, self->inputs.items[unboxed], arguments[unboxed], &inputs[unboxed]))
        unboxed++;
    ff_store stores[self->deferral_count + 1];
    ff_stream streams[self->draw_count + 1];
    frame.inputs = arguments;
    frame.stores = memset(stores, 0, sizeof stores);
    frame.streams = memset(streams, 0, sizeof streams);
    if (unboxed == count)
        self->entry(&ENGINE, &frame, inputs, stores, streams);
    hold_gil(&frame);
    if (frame.first_store && !PyErr_Occurred()) /* memory ran out */
        stores_settle(&frame);
    frame_close(&frame, room);
    Py_XDECREF(frame.pending);

    if (frame.values) {
        PyObject *target = frame.exit->target;
        return target == Py_None ? frame.values : hand_over(target, frame.outcome, frame.values);
    }
    if (PyErr_Occurred())
        return NULL;
    if (unboxed < count) /* an int beyond 64 bits, say */
        return PyObject_Vectorcall(self->replay, arguments, count, NULL);
    return PyErr_NoMemory();
}

static void *new_table(PyObject *tuple, size_t item_size)
{
    void *table = PyMem_Calloc(PyTuple_GET_SIZE(tuple) + 1, item_size);
    return table ? table : PyErr_NoMemory();
}

static bool parse_formats(Function *self, PyObject *formats)
{
    int most_axes = 0;
    if (!(self->formats = new_table(formats, sizeof(Format))))
        return false;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(formats); index++) {
        Format *format = &self->formats[index];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(formats, index), "iOip", &format->kind,
                              &format->detail, &format->ndim, &format->writeable))
            return false;
        if (format->kind == KIND_ARRAY)
            most_axes = Py_MAX(most_axes, format->ndim);
    }
    self->cell_size = sizeof(ff_cell) + 2 * most_axes * sizeof(int64_t);
    return true;
}

static bool parse_indices(const Function *self, PyObject *indices, Formats *parsed)
{
    if (!(parsed->items = new_table(indices, sizeof(Format *))))
        return false;
    for (; parsed->count < PyTuple_GET_SIZE(indices); parsed->count++) {
        Py_ssize_t index = PyLong_AsSsize_t(PyTuple_GET_ITEM(indices, parsed->count));
        if (index == -1 && PyErr_Occurred())
            return false;
        parsed->items[parsed->count] = &self->formats[index];
    }
    return true;
}

static bool parse_sites(Function *self, PyObject *sites)
{
    if (!(self->sites = new_table(sites, sizeof(Site))))
        return false;
    self->site_count = PyTuple_GET_SIZE(sites);
    for (Py_ssize_t index = 0; index < self->site_count; index++) {
        Site *site = &self->sites[index];
        PyObject *operands, *results;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(sites, index), "OO!O!", &site->target, &PyTuple_Type,
                              &operands, &PyTuple_Type, &results) ||
            !parse_indices(self, operands, &site->operands) ||
            !parse_indices(self, results, &site->results))
            return false;
    }
    return true;
}

static bool parse_deferrals(Function *self, PyObject *deferrals)
{
    if (!(self->deferrals = new_table(deferrals, sizeof(Deferral))))
        return false;
    for (; self->deferral_count < PyTuple_GET_SIZE(deferrals); self->deferral_count++) {
        Deferral *deferral = &self->deferrals[self->deferral_count];
        Py_ssize_t site;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(deferrals, self->deferral_count), "nn", &site,
                              &deferral->key))
            return false;
        deferral->site = &self->sites[site];
    }
    return true;
}

static bool parse_draws(Function *self, PyObject *draws)
{
    if (!(self->draws = new_table(draws, sizeof(Draw))))
        return false;
    for (; self->draw_count < PyTuple_GET_SIZE(draws); self->draw_count++) {
        Draw *draw = &self->draws[self->draw_count];
        unsigned long long routine;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(draws, self->draw_count), "OpK", &draw->generator,
                              &draw->is_numpy, &routine))
            return false;
        draw->routine = (void *)(uintptr_t)routine;
    }
    return true;
}

static PyObject *function_new(PyTypeObject *type, PyObject *description, PyObject *keywords)
{
    Function *self = (Function *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = function_call;
    self->description = Py_NewRef(description);
    unsigned long long address;
    PyObject *formats, *inputs, *sites, *owner, *deferrals, *draws;
    if (!PyArg_ParseTuple(description, "KO!O!O!nOOO!O!", &address, &PyTuple_Type, &formats,
                          &PyTuple_Type, &inputs, &PyTuple_Type, &sites, &self->cell_count,
                          &self->replay, &owner, &PyTuple_Type, &deferrals, &PyTuple_Type, &draws) ||
        !parse_formats(self, formats) || !parse_indices(self, inputs, &self->inputs) ||
        !parse_sites(self, sites) || !parse_deferrals(self, deferrals) ||
        !parse_draws(self, draws)) {
        Py_DECREF(self);
        return NULL;
    }
    self->entry = (ff_entry)(uintptr_t)address;
    return (PyObject *)self;
}

static int function_traverse(Function *self, visitproc visit, void *arg)
{
    Py_VISIT(self->description);
    Py_VISIT(self->successor);
    return 0;
}

/* A call of the present successor may be under way, so a later one goes to the end of the line. */
static PyObject *function_give_way(PyObject *callable, PyObject *successor)
{
    if (!Py_IS_TYPE(successor, Py_TYPE(callable)) || successor == callable)
        return PyErr_Format(PyExc_TypeError, "another Function is expected");
    Function *last = (Function *)callable;
    while (last->successor)
        last = (Function *)last->successor;
    last->successor = Py_NewRef(successor);
    Py_RETURN_NONE;
}

static void function_dealloc(Function *self)
{
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t index = 0; index < self->site_count; index++) {
        PyMem_Free(self->sites[index].operands.items);
        PyMem_Free(self->sites[index].results.items);
    }
    PyMem_Free(self->sites);
    PyMem_Free(self->deferrals);
    PyMem_Free(self->draws);
    PyMem_Free(self->inputs.items);
    PyMem_Free(self->formats);
    Py_XDECREF(self->description);
    Py_XDECREF(self->successor);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._engine.Function",
    .tp_doc = "Function(address, formats, inputs, sites, cell_count, replay, owner, deferrals, draws)",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_methods = (PyMethodDef[]){{"give_way_to", function_give_way, METH_O, NULL}, {NULL}},
    .tp_new = function_new,
    .tp_dealloc = (destructor)function_dealloc,
    .tp_traverse = (traverseproc)function_traverse,
    .tp_vectorcall_offset = offsetof(Function, vectorcall),
    .tp_call = PyVectorcall_Call,
};
