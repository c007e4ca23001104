/* Stores to attributes and dict entries that are put off until Python code may next run. */
#include "engine.h"

static const Deferral *deferral_of(const ff_frame *frame, const ff_store *store)
{
    return &frame->function->deferrals[store - frame->stores];
}

static int make_store(ff_frame *frame, ff_store *store)
{
    const Site *site = deferral_of(frame, store)->site;
    const Format *format = site->operands.items[2];
    PyObject *value = box(format, store->value), *returned = NULL;
    PyObject *arguments[] = {store->target->object, site->operands.items[1]->detail, value};
    if (value)
        returned = PyObject_Vectorcall(site->target, arguments, 3, NULL);
    Py_XDECREF(value);
    Py_XDECREF(returned);
    cell_release(frame, store->target);
    if (format->kind == KIND_ARRAY)
        cell_release(frame, store->value.cell);
    *store = (ff_store){0};
    return returned ? 0 : -1;
}

/* In the order in which they were first put off, which is that of any keys they add. */
int stores_settle(ff_frame *frame)
{
    while (frame->first_store) {
        ff_store *store = frame->first_store;
        frame->first_store = store->next;
        hold_gil(frame);
        if (make_store(frame, store) < 0)
            return -1;
    }
    return 0;
}

int store_open(ff_frame *frame, ff_store *store, ff_cell *target)
{
    ff_store **end = &frame->first_store;
    for (; *end; end = &(*end)->next) {
        bool is_same_key = deferral_of(frame, *end)->key == deferral_of(frame, store)->key;
        if (*end == store || (is_same_key && (*end)->target->object == target->object))
            return stores_settle(frame) < 0 ? -1 : store_open(frame, store, target);
    }
    target->references++;
    store->target = target;
    *end = store;
    return 0;
}
