/* Native values to Python objects of exactly their declared type, and back. The GIL is held. */
#include "engine.h"

/* The bytes of a NumPy scalar. */
typedef union {
    int8_t i1;
    int16_t i2;
    int32_t i4;
    int64_t i8;
    float f4[2];
    double f8[2];
} Raw;

static PyArray_Descr *dtype_of(const Format *format)
{
    return (PyArray_Descr *)format->detail;
}

static PyObject *box_scalar(PyArray_Descr *dtype, ff_word word)
{
    Raw raw;
    switch (dtype->type_num) {
    case NPY_DOUBLE:
    case NPY_CDOUBLE:
        return PyArray_Scalar(word.parts, dtype, NULL);
    case NPY_FLOAT:
    case NPY_CFLOAT:
        raw = (Raw){.f4 = {(float)word.parts[0], (float)word.parts[1]}};
        break;
    default:
        switch (PyDataType_ELSIZE(dtype)) {
        case 1: raw.i1 = (int8_t)word.integer; break;
        case 2: raw.i2 = (int16_t)word.integer; break;
        case 4: raw.i4 = (int32_t)word.integer; break;
        default: raw.i8 = word.integer;
        }
    }
    return PyArray_Scalar(&raw, dtype, NULL);
}

static ff_word unbox_scalar(PyArray_Descr *dtype, PyObject *scalar)
{
    Raw raw = {.f8 = {0, 0}};
    PyArray_ScalarAsCtype(scalar, &raw);
    switch (dtype->type_num) {
    case NPY_DOUBLE:
    case NPY_CDOUBLE:
        return (ff_word){.parts = {raw.f8[0], raw.f8[1]}};
    case NPY_FLOAT:
    case NPY_CFLOAT:
        return (ff_word){.parts = {raw.f4[0], raw.f4[1]}};
    }
    npy_intp size = PyDataType_ELSIZE(dtype);
    int64_t integer = size == 1 ? raw.i1 : size == 2 ? raw.i2 : size == 4 ? raw.i4 : raw.i8;
    bool is_short_unsigned = PyTypeNum_ISUNSIGNED(dtype->type_num) && size < 8;
    return (ff_word){is_short_unsigned ? integer & ((INT64_C(1) << 8 * size) - 1) : integer};
}

static PyObject *wrap(const ff_cell *cell, void *data)
{
    const Format *format = cell->format;
    PyArray_Descr *dtype = dtype_of(format);
    npy_intp strides[NPY_MAXDIMS];
    for (int axis = 0; axis < format->ndim; axis++)
        strides[axis] = cell->dims[format->ndim + axis] * PyDataType_ELSIZE(dtype);
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, format->ndim, (const npy_intp *)cell->dims,
                                strides, data, format->writeable ? NPY_ARRAY_WRITEABLE : 0, NULL);
}

static PyObject *object_of(ff_cell *cell);

static PyObject *make_view(ff_cell *cell)
{
    PyObject *base = object_of(cell->base);
    if (!base)
        return NULL;
    char *data = cell->data;
    if (cell->base->storage == STORAGE_BORROWED)
        data = PyArray_BYTES((PyArrayObject *)base) + (data - cell->base->data);
    PyObject *view = wrap(cell, data);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(base)) < 0)
        Py_CLEAR(view);
    return view;
}

static PyObject *make_owner(ff_cell *cell)
{
    void *data = cell->data;
    if (cell->storage == STORAGE_BORROWED) {
        if (!(data = block_allocate(cell_bytes(cell))))
            return PyErr_NoMemory();
        memcpy(data, cell->data, cell_bytes(cell));
    }
    else
        cell->storage = STORAGE_SHARED;
    PyObject *array = wrap(cell, data);
    array ? block_give_to_array(array) : block_free(data);
    return array;
}

/* A borrowed reference. No cell stands for a value that nothing will read. */
static PyObject *object_of(ff_cell *cell)
{
    if (!cell)
        return Py_None;
    if (!cell->object)
        cell->object = cell->base ? make_view(cell) : make_owner(cell);
    else if (cell->storage == STORAGE_OWNED && list_spill(cell) < 0)
        return NULL;
    return cell->object;
}

PyObject *box(const Format *format, ff_word word)
{
    switch (format->kind) {
    case KIND_CONSTANT: return Py_NewRef(format->detail);
    case KIND_BOOL: return PyBool_FromLong(word.integer);
    case KIND_INT: return PyLong_FromLongLong(word.integer);
    case KIND_WORD: return PyLong_FromUnsignedLongLong(word.integer);
    case KIND_FLOAT: return PyFloat_FromDouble(word.real);
    case KIND_COMPLEX: return PyComplex_FromDoubles(word.parts[0], word.parts[1]);
    case KIND_SCALAR: return box_scalar(dtype_of(format), word);
    default: return Py_XNewRef(object_of(word.cell));
    }
}

PyObject *box_next(const ff_frame *frame, const Format *format, va_list *values)
{
    if (format->kind == KIND_INPUT)
        return Py_NewRef(frame->inputs[format->ndim]);
    ff_word word = {.parts = {0, 0}};
    Kind kind = format->kind;
    if (kind == KIND_SCALAR) {
        int type = dtype_of(format)->type_num;
        bool is_real = type == NPY_FLOAT || type == NPY_DOUBLE;
        kind = PyTypeNum_ISCOMPLEX(type) ? KIND_COMPLEX : is_real ? KIND_FLOAT : KIND_INT;
    }
    switch (kind) {
    case KIND_CONSTANT:
        break;
    case KIND_BOOL:
    case KIND_INT:
    case KIND_WORD:
        word.integer = va_arg(*values, int64_t);
        break;
    case KIND_FLOAT:
    case KIND_COMPLEX:
        word.parts[0] = va_arg(*values, double);
        if (kind == KIND_COMPLEX)
            word.parts[1] = va_arg(*values, double);
        break;
    default:
        word.cell = va_arg(*values, ff_cell *);
    }
    return box(format, word);
}

static bool describe_array(ff_cell *cell, const Format *format, PyObject *object)
{
    PyArrayObject *array = (PyArrayObject *)object;
    PyArray_Descr *dtype = dtype_of(format);
    int flags = NPY_ARRAY_ALIGNED | (format->writeable ? NPY_ARRAY_WRITEABLE : 0);
    if (!PyArray_CheckExact(object) || PyArray_NDIM(array) != format->ndim ||
        !PyArray_CHKFLAGS(array, flags) ||
        (PyArray_DESCR(array) != dtype && !PyArray_EquivTypes(PyArray_DESCR(array), dtype)))
        return false;
    int shift = __builtin_ctzll(PyDataType_ELSIZE(dtype));
    for (int axis = 0; axis < format->ndim; axis++) {
        npy_intp stride = PyArray_STRIDE(array, axis);
        if ((stride & (PyDataType_ELSIZE(dtype) - 1)) && PyArray_DIM(array, axis) > 1)
            return false;
        cell->dims[axis] = PyArray_DIM(array, axis);
        cell->dims[format->ndim + axis] = stride >> shift;
    }
    cell->data = PyArray_BYTES(array);
    return true;
}

/* Whether the object is of the format. Sets no error. */
bool unbox(ff_frame *frame, const Format *format, PyObject *object, ff_word *word)
{
    int overflowed;
    switch (format->kind) {
    case KIND_BOOL:
        word->integer = object == Py_True;
        return PyBool_Check(object);
    case KIND_INT:
        if (!PyLong_CheckExact(object))
            return false;
        word->integer = PyLong_AsLongLongAndOverflow(object, &overflowed);
        return !overflowed;
    case KIND_WORD:
        return false;
    case KIND_FLOAT:
        if (!PyFloat_CheckExact(object))
            return false;
        word->real = PyFloat_AS_DOUBLE(object);
        return true;
    case KIND_COMPLEX:
        if (!PyComplex_CheckExact(object))
            return false;
        *word = (ff_word){.parts = {PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)}};
        return true;
    case KIND_SCALAR:
        if (!Py_IS_TYPE(object, dtype_of(format)->typeobj))
            return false;
        *word = unbox_scalar(dtype_of(format), object);
        return true;
    default:
        word->cell = cell_new(frame, format);
        word->cell->object = Py_NewRef(object);
        if (format->kind == KIND_OBJECT)
            return format->detail == Py_None || (PyObject *)Py_TYPE(object) == format->detail;
        return describe_array(word->cell, format, object);
    }
}
