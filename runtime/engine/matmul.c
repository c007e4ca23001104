/* Matrix products. Those that `products.c` declines go through the inner loops of `numpy.matmul`,
 * which need no GIL, and choose among gemm, gemv and syrk of NumPy's BLAS exactly as NumPy does. */
#include "products.h"

#include <fenv.h>

static struct {
    PyUFuncGenericFunction function;
    void *data;
    npy_intp item_size;
} loops[NPY_NTYPES_LEGACY];

int matmul_init(void)
{
    PyObject *module = PyImport_ImportModule("numpy._core._multiarray_umath");
    PyObject *object = module ? PyObject_GetAttrString(module, "matmul") : NULL;
    Py_XDECREF(module);
    if (!object)
        return -1;
    PyUFuncObject *ufunc = (PyUFuncObject *)object;
    for (int index = 0; Py_IS_TYPE(object, &PyUFunc_Type) && index < ufunc->ntypes; index++) {
        int type = ufunc->types[3 * index];
        if (ufunc->functions && PyTypeNum_ISNUMBER(type)) {
            PyArray_Descr *dtype = PyArray_DescrFromType(type);
            loops[type].function = ufunc->functions[index];
            loops[type].data = ufunc->data ? ufunc->data[index] : NULL;
            loops[type].item_size = PyDataType_ELSIZE(dtype);
            Py_DECREF(dtype);
        }
    }
    Py_DECREF(object);
    return 0;
}

bool matmul_supports(int type)
{
    return type >= 0 && type < NPY_NTYPES_LEGACY && loops[type].function;
}

/* `rank` is how many strides each operand has. The inner loop runs over the last batch axis. */
static void multiply(int type, char *const operands[3], int batch_axes, const int64_t *shape,
                     const int64_t *strides, int rank)
{
    npy_intp size = loops[type].item_size;
    char *at[3] = {operands[0], operands[1], operands[2]};
    if (batch_axes > 1) {
        for (int64_t position = 0; position < shape[0]; position++) {
            multiply(type, at, batch_axes - 1, shape + 1, strides + 1, rank);
            for (int operand = 0; operand < 3; operand++)
                at[operand] += strides[operand * rank] * size;
        }
        return;
    }
    const int64_t *core = shape + batch_axes;
    npy_intp dimensions[] = {batch_axes ? shape[0] : 1, core[0], core[1], core[2]}, steps[9];
    for (int operand = 0; operand < 3; operand++) {
        const int64_t *own = strides + operand * rank;
        steps[operand] = batch_axes ? own[0] * size : 0;
        steps[3 + 2 * operand] = own[batch_axes] * size;
        steps[4 + 2 * operand] = own[batch_axes + 1] * size;
    }
    loops[type].function(at, dimensions, steps, loops[type].data);
}

int take_float_errors(void)
{
    int raised = fetestexcept(FE_DIVBYZERO | FE_OVERFLOW | FE_INVALID);
    if (raised)
        feclearexcept(raised);
    return (raised & FE_OVERFLOW ? FF_OVERFLOW : 0) | (raised & FE_INVALID ? FF_INVALID : 0);
}

int matmul(int type, void *a, void *b, void *result, int batch_axes, const int64_t *shape,
           const int64_t *strides)
{
    int status = DECLINED;
    if (!(type & FF_BY_BLAS))
        status = product_on_pool(type, (Operands){a, b, result}, batch_axes, shape, strides, true);
    if (status != DECLINED)
        return status;
    take_float_errors();
    multiply(type & ~FF_BY_BLAS, (char *[]){a, b, result}, batch_axes, shape, strides, batch_axes + 2);
    return take_float_errors();
}
