/* Lists and deques of numbers. One that only its cell refers to is *adopted*: its items move to a
 * buffer that generated code works on, and move back when Python needs the object again. */
#include "engine.h"

enum {
    LEAST_CAPACITY = 16,
    ITEMS_PER_MISS = 8, /* moving so many items costs about as much as one call of Python */
    MISSES_AFTER_SPILL = 256, /* Python may well need the object in every pass */
};

static PyTypeObject *deque_type;
static PyObject *clear_name;
static Format number_formats[FF_NUMBER_TYPES];

int lists_init(void)
{
    PyObject *module = PyImport_ImportModule("collections");
    deque_type = module ? (PyTypeObject *)PyObject_GetAttrString(module, "deque") : NULL;
    Py_XDECREF(module);
    for (int type = NPY_BOOL; type <= NPY_DOUBLE; type++)
        number_formats[type] =
            (Format){KIND_SCALAR, .detail = (PyObject *)PyArray_DescrFromType(type)};
    number_formats[FF_PYTHON_BOOL].kind = KIND_BOOL;
    number_formats[FF_PYTHON_INT].kind = KIND_INT;
    number_formats[FF_PYTHON_FLOAT].kind = KIND_FLOAT;
    return deque_type && (clear_name = PyUnicode_InternFromString("clear")) ? 0 : -1;
}

static bool unbox_number(PyObject *object, ff_number *number)
{
    ff_word word;
    for (int type = FF_NUMBER_TYPES - 1; type >= 0; type--)
        if (unbox(NULL, &number_formats[type], object, &word)) {
            *number = (ff_number){.integer = word.integer, .type = type};
            return true;
        }
    return false;
}

static bool unbox_item(PyObject *object, int width, ff_number *item)
{
    if (!width)
        return unbox_number(object, item);
    bool fits = PyTuple_CheckExact(object) && PyTuple_GET_SIZE(object) == width;
    for (int field = 0; fits && field < width; field++)
        fits = unbox_number(PyTuple_GET_ITEM(object, field), &item[field]);
    return fits;
}

static PyObject *box_item(const ff_number *item, int width)
{
    if (!width)
        return box(&number_formats[item->type], (ff_word){item->integer});
    PyObject *tuple = PyTuple_New(width);
    for (int field = 0; tuple && field < width; field++) {
        PyObject *number = box_item(&item[field], 0);
        if (number)
            PyTuple_SET_ITEM(tuple, field, number);
        else
            Py_CLEAR(tuple);
    }
    if (tuple) /* numbers make no cycles, and collections would otherwise go through them all */
        PyObject_GC_UnTrack(tuple);
    return tuple;
}

/* With room for as many items again. */
static ff_list *list_new(int64_t length, int width)
{
    int64_t capacity = Py_MAX(2 * length, LEAST_CAPACITY);
    ff_list *list = block_allocate(sizeof *list + capacity * Py_MAX(width, 1) * sizeof(ff_number));
    if (list)
        *list = (ff_list){(ff_number *)(list + 1), length, capacity, width};
    return list;
}

static bool is_adoptable(PyObject *object)
{
    if (Py_REFCNT(object) > 1 || !Py_IS_TYPE(object, deque_type))
        return Py_REFCNT(object) == 1 && PyList_CheckExact(object);
    PyObject *limit = PyObject_GetAttrString(object, "maxlen");
    Py_XDECREF(limit);
    return limit == Py_None;
}

static ff_list *adopt(ff_cell *cell, int width)
{
    PyObject *object = cell->object;
    if (!is_adoptable(object) || ++cell->misses * ITEMS_PER_MISS < PyObject_Length(object))
        return NULL;
    cell->misses = 0;
    PyObject *items = PySequence_Fast(object, "");
    ff_list *list = items ? list_new(PySequence_Fast_GET_SIZE(items), width) : NULL;
    bool fits = list != NULL;
    for (int64_t index = 0; fits && index < list->length; index++)
        fits = unbox_item(PySequence_Fast_GET_ITEM(items, index), width,
                          &list->items[index * Py_MAX(width, 1)]);
    Py_XDECREF(items);
    PyObject *cleared = fits ? PyObject_CallMethodNoArgs(object, clear_name) : NULL;
    if (cleared) {
        Py_DECREF(cleared);
        return list;
    }
    PyErr_Clear();
    block_free(list);
    return NULL;
}

ff_list *list_open(ff_frame *frame, ff_cell *cell, int width)
{
    ff_list *old = (ff_list *)cell->data, *list = NULL;
    if (!old) {
        hold_gil(frame);
        list = adopt(cell, width);
    }
    else if ((old->width == width || !old->length) && (list = list_new(old->length, width))) {
        memcpy(list->items, old->items, old->length * Py_MAX(width, 1) * sizeof(ff_number));
        block_free(old);
    }
    if (list) {
        cell->data = (char *)list;
        cell->storage = STORAGE_OWNED;
    }
    return list;
}

/* Where a list that has not been adopted keeps an item, or NULL. */
static PyObject **place_of(ff_frame *frame, ff_cell *cell, int64_t index)
{
    PyObject *object = cell->object;
    hold_gil(frame);
    if (cell->data || !PyList_CheckExact(object))
        return NULL;
    index += index < 0 ? PyList_GET_SIZE(object) : 0;
    bool is_there = index >= 0 && index < PyList_GET_SIZE(object);
    return is_there ? &((PyListObject *)object)->ob_item[index] : NULL;
}

const ff_number *list_peek(ff_frame *frame, ff_cell *cell, int width, int64_t index, ff_number *room)
{
    PyObject **place = place_of(frame, cell, index);
    if (!place || !unbox_item(*place, width, room))
        return NULL;
    if (Py_REFCNT(cell->object) == 1)
        list_open(frame, cell, width);
    return room;
}

ff_cell *list_row(ff_frame *frame, ff_cell *cell, int64_t index, int format)
{
    PyObject **place = place_of(frame, cell, index);
    if (!place || !PyList_CheckExact(*place))
        return NULL;
    ff_cell *row = cell_new(frame, &frame->function->formats[format]);
    row->object = Py_NewRef(*place);
    return row;
}

/* Only over another number, whose release runs no Python code. */
int list_poke(ff_frame *frame, ff_cell *cell, int64_t index, ff_number number)
{
    ff_number old;
    PyObject **place = place_of(frame, cell, index);
    if (!place || !unbox_number(*place, &old))
        return 0;
    PyObject *boxed = box_item(&number, 0);
    if (!boxed) {
        PyErr_Clear();
        return 0;
    }
    Py_SETREF(*place, boxed);
    return 1;
}

int64_t list_length(ff_frame *frame, ff_cell *cell)
{
    hold_gil(frame);
    bool is_known = PyList_CheckExact(cell->object) || Py_IS_TYPE(cell->object, deque_type);
    return is_known ? PyObject_Length(cell->object) : -1;
}

/* Gives the items back to the object. */
int list_spill(ff_cell *cell)
{
    ff_list *list = (ff_list *)cell->data;
    PyObject *items = PyList_New(list->length);
    for (int64_t index = 0; items && index < list->length; index++) {
        PyObject *item = box_item(&list->items[index * Py_MAX(list->width, 1)], list->width);
        if (item)
            PyList_SET_ITEM(items, index, item);
        else
            Py_CLEAR(items);
    }
    PyObject *extended = items ? PySequence_InPlaceConcat(cell->object, items) : NULL;
    Py_XDECREF(items);
    if (!extended)
        return -1;
    Py_DECREF(extended);
    block_free(list);
    cell->data = NULL;
    cell->misses = -MISSES_AFTER_SPILL;
    cell->storage = STORAGE_SHARED;
    return 0;
}
