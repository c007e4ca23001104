/* Array layouts: NumPy's read in place, other libraries' through runtime/arrays.py. */
#include "dispatch.h"

#include <numpy/arrayobject.h>

#define UNCHECKED INT64_MIN

static PyObject *foreign_layout; /* array -> (address, itemsize, shape, strides) */

/* ---- Dtypes and scalars */

/* NumPy calls long and long long equal, but their scalars are of different types. */
static bool same_dtype(PyArray_Descr *a, PyArray_Descr *b)
{
    if (a == b)
        return true;
    if (Py_TYPE(a) != Py_TYPE(b) || a->typeobj != b->typeobj)
        return false;
    int equal = PyObject_RichCompareBool((PyObject *)a, (PyObject *)b, Py_EQ);
    if (equal < 0)
        PyErr_Clear();
    return equal > 0;
}

Py_ssize_t numpy_size(PyObject *value)
{
    return PyArray_CheckExact(value) ? PyArray_SIZE((PyArrayObject *)value) : -1;
}

bool is_numpy_value(PyObject *value)
{
    return PyArray_DescrCheck(value) || PyArray_IsScalar(value, Generic);
}

bool same_numpy_value(PyObject *a, PyObject *b)
{
    if (PyArray_DescrCheck(a))
        return same_dtype((PyArray_Descr *)a, (PyArray_Descr *)b);
    PyArray_Descr *first = PyArray_DescrFromScalar(a), *second = PyArray_DescrFromScalar(b);
    bool same = first && second && first->type_num < NPY_NTYPES_LEGACY &&
                !PyTypeNum_ISFLEXIBLE(first->type_num) && same_dtype(first, second);
    if (same) {
        npy_clongdouble bits[2] = {0}; /* the widest scalar */
        PyArray_ScalarAsCtype(a, &bits[0]);
        PyArray_ScalarAsCtype(b, &bits[1]);
        if (first->type_num == NPY_LONGDOUBLE || first->type_num == NPY_CLONGDOUBLE) {
            long double *x = (long double *)&bits[0], *y = (long double *)&bits[1];
            for (int part = 0; part < 2; part++) /* their padding is arbitrary */
                same &= x[part] == y[part] && signbit(x[part]) == signbit(y[part]);
        }
        else
            same = memcmp(&bits[0], &bits[1], PyDataType_ELSIZE(first)) == 0;
    }
    Py_XDECREF(first);
    Py_XDECREF(second);
    PyErr_Clear();
    return same;
}

/* ---- The expected layout of a NumPy array */

struct Layout {
    PyArray_Descr *dtype; /* or NULL for any */
    int flag_mask, flags;
    int ndim; /* or -1 for any */
    struct {
        int64_t length, stride;
    } axes[];
};

static int expected_at(PyObject *lengths, Py_ssize_t axis, int64_t *expected)
{
    PyObject *item = lengths == Py_None ? Py_None : PyTuple_GetItem(lengths, axis);
    if (item != NULL)
        *expected = item == Py_None ? UNCHECKED : PyLong_AsLongLong(item);
    return PyErr_Occurred() ? -1 : 0;
}

static void expect_flag(Layout *layout, int flag, PyObject *expected)
{
    if (expected != Py_None) {
        layout->flag_mask |= flag;
        layout->flags |= PyObject_IsTrue(expected) ? flag : 0;
    }
}

Layout *layout_new(PyObject *description)
{
    PyObject *dtype, *shape, *strides, *writeable, *aligned;
    if (!PyArg_ParseTuple(description, "OOOOO", &dtype, &shape, &strides, &writeable, &aligned))
        return NULL;
    if (dtype != Py_None && !PyArray_DescrCheck(dtype))
        return (Layout *)PyErr_Format(PyExc_TypeError, "%R is not a dtype", dtype);
    PyObject *ranked = shape != Py_None ? shape : strides;
    Py_ssize_t ndim = PyTuple_Check(ranked) ? PyTuple_GET_SIZE(ranked) : -1;
    Layout *layout = PyMem_Calloc(1, sizeof *layout + Py_MAX(ndim, 0) * sizeof layout->axes[0]);
    if (layout == NULL)
        return (Layout *)PyErr_NoMemory();
    layout->dtype = dtype == Py_None ? NULL : (PyArray_Descr *)dtype;
    layout->ndim = (int)ndim;
    expect_flag(layout, NPY_ARRAY_WRITEABLE, writeable);
    expect_flag(layout, NPY_ARRAY_ALIGNED, aligned);
    for (Py_ssize_t axis = 0; axis < ndim; axis++)
        if (expected_at(shape, axis, &layout->axes[axis].length) < 0 ||
            expected_at(strides, axis, &layout->axes[axis].stride) < 0) {
            PyMem_Free(layout);
            return NULL;
        }
    return layout;
}

bool has_layout(PyObject *object, const Layout *layout)
{
    if (unlikely(!PyArray_Check(object)))
        return false;
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_DESCR(array) != layout->dtype && layout->dtype &&
        !same_dtype(PyArray_DESCR(array), layout->dtype))
        return false;
    if ((PyArray_FLAGS(array) & layout->flag_mask) != layout->flags)
        return false;
    if (PyArray_NDIM(array) != layout->ndim)
        return layout->ndim < 0;
    for (int axis = 0; axis < layout->ndim; axis++) {
        int64_t length = layout->axes[axis].length, stride = layout->axes[axis].stride;
        if ((PyArray_DIM(array, axis) != length && length != UNCHECKED) ||
            (PyArray_STRIDE(array, axis) != stride && stride != UNCHECKED))
            return false;
    }
    return true;
}

/* ---- The actual layout of any array */

typedef struct {
    intptr_t address, itemsize;
    int ndim;
    const npy_intp *shape, *strides;
    npy_intp copied[2][NPY_MAXDIMS];
} View;

static bool view_foreign(PyObject *array, View *view)
{
    PyObject *found = foreign_layout ? PyObject_CallOneArg(foreign_layout, array) : NULL;
    PyObject *shape, *strides;
    bool valid = found && PyArg_ParseTuple(found, "nnO!O!", &view->address, &view->itemsize,
                                           &PyTuple_Type, &shape, &PyTuple_Type, &strides) &&
                 PyTuple_GET_SIZE(shape) == PyTuple_GET_SIZE(strides) &&
                 PyTuple_GET_SIZE(shape) <= NPY_MAXDIMS;
    if (valid) {
        view->ndim = (int)PyTuple_GET_SIZE(shape);
        for (int axis = 0; axis < view->ndim; axis++) {
            view->copied[0][axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
            view->copied[1][axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(strides, axis));
        }
        view->shape = view->copied[0];
        view->strides = view->copied[1];
        valid = !PyErr_Occurred();
    }
    Py_XDECREF(found);
    swallow_error();
    return valid;
}

static inline bool view_of(PyObject *object, View *view)
{
    if (unlikely(!PyArray_Check(object)))
        return object != MISSING && view_foreign(object, view);
    PyArrayObject *array = (PyArrayObject *)object;
    view->address = (intptr_t)PyArray_DATA(array);
    view->itemsize = PyArray_ITEMSIZE(array);
    view->ndim = PyArray_NDIM(array);
    view->shape = PyArray_DIMS(array);
    view->strides = PyArray_STRIDES(array);
    return true;
}

bool array_dimension(PyObject *array, Py_ssize_t axis, int64_t *length)
{
    View view;
    if (!view_of(array, &view) || axis < 0 || axis >= view.ndim)
        return false;
    *length = view.shape[axis];
    return true;
}

bool array_stride(PyObject *array, Py_ssize_t axis, int64_t *elements)
{
    View view;
    if (!view_of(array, &view) || axis < 0 || axis >= view.ndim || view.itemsize == 0)
        return false;
    *elements = view.strides[axis] / view.itemsize;
    return view.strides[axis] % view.itemsize == 0;
}

typedef struct {
    intptr_t start, end;
} Extent;

static bool extent_of(PyObject *array, Extent *extent)
{
    View view;
    if (!view_of(array, &view))
        return false;
    *extent = (Extent){view.address, view.address + view.itemsize};
    for (int axis = 0; axis < view.ndim; axis++) {
        if (view.shape[axis] == 0) {
            *extent = (Extent){0, 0};
            break;
        }
        intptr_t reach = (view.shape[axis] - 1) * view.strides[axis];
        *(reach < 0 ? &extent->start : &extent->end) += reach;
    }
    return true;
}

bool arrays_disjoint(PyObject *const *arrays, Py_ssize_t count, Py_ssize_t written)
{
    Extent extents[count + 1];
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!extent_of(arrays[i], &extents[i]))
            return false;
        for (Py_ssize_t j = 0; j < Py_MIN(i, written); j++)
            if (Py_MAX(extents[i].start, extents[j].start) < Py_MIN(extents[i].end, extents[j].end))
                return false;
    }
    return true;
}

/* ---- For Python */

static PyObject *py_extent(PyObject *module, PyObject *array)
{
    Extent extent;
    if (extent_of(array, &extent))
        return Py_BuildValue("nn", extent.start, extent.end);
    return PyErr_Occurred() ? NULL : Py_BuildValue("ii", 0, 0);
}

static PyObject *py_set_foreign_layout(PyObject *module, PyObject *function)
{
    Py_XSETREF(foreign_layout, Py_NewRef(function));
    Py_RETURN_NONE;
}

int init_arrays(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"extent", py_extent, METH_O, "The bounds of an array's memory; (0, 0) if it has none."},
        {"set_foreign_layout", py_set_foreign_layout, METH_O, NULL},
        {NULL},
    };
    import_array1(-1);
    return PyModule_AddFunctions(module, functions);
}
