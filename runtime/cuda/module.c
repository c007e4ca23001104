/* framefuse.runtime._cuda: the driver's functions, buffers and kernels. */
#include "launch.h"

#include <structmember.h>

Driver driver;
static PyObject *CudaError;

int check(int result) {
    if (result == 0) return 0;
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    PyErr_Format(CudaError, "CUDA error %d: %s", result, text ? text : "unknown");
    return -1;
}

static PyObject *bind(PyObject *module, PyObject *args) {
    PyObject *address_of, *error, *address;
    if (!PyArg_ParseTuple(args, "OO", &address_of, &error)) return NULL;
#define X(name, ...)                                                                           \
    if (!(address = PyObject_CallFunction(address_of, "s", #name))) return NULL;               \
    driver.name = PyLong_AsVoidPtr(address);                                                   \
    Py_DECREF(address);                                                                        \
    if (PyErr_Occurred()) return NULL;
    DRIVER_FUNCTIONS(X)
#undef X
    Py_XSETREF(CudaError, Py_NewRef(error));
    Py_RETURN_NONE;
}

Buffer *new_buffer(uint64_t address) {
    Buffer *buffer = (Buffer *)BufferType.tp_alloc(&BufferType, 0);
    if (buffer) buffer->address = address;
    return buffer;
}

static void buffer_dealloc(Buffer *self) {
    if (self->queue) retire(self->queue, self);
    Py_XDECREF(self->array);
    Py_XDECREF(self->root);
    Py_XDECREF(self->memory);
    Py_XDECREF(self->queue);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *buffer_view(Buffer *self, PyObject *argument) {
    long long offset = PyLong_AsLongLong(argument);
    if (offset == -1 && PyErr_Occurred()) return NULL;
    Buffer *view = new_buffer(self->address + offset);
    if (view) view->root = (Buffer *)Py_NewRef(self->root ? self->root : self);
    return (PyObject *)view;
}

static PyObject *buffer_share(Buffer *self, PyObject *unused) {
    Buffer *root = self->root ? self->root : self;
    root->shared = true;
    return Py_BuildValue("OL", root->memory, (long long)(self->address - root->address));
}

PyTypeObject BufferType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._cuda.Buffer",
    .tp_basicsize = sizeof(Buffer),
    .tp_dealloc = (destructor)buffer_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"view", (PyCFunction)buffer_view, METH_O},
        {"share", (PyCFunction)buffer_share, METH_NOARGS},
        {NULL},
    },
    .tp_members = (PyMemberDef[]){
        {"address", T_ULONGLONG, offsetof(Buffer, address), READONLY},
        {"array", T_OBJECT, offsetof(Buffer, array)},
        {NULL},
    },
};

static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    unsigned long long function;
    unsigned threads, shared_bytes;
    PyObject *module, *kinds, *aligned, *relax;
    if (!PyArg_ParseTuple(args, "OKIISSO", &module, &function, &threads, &shared_bytes, &kinds,
                          &aligned, &relax))
        return NULL;
    Py_ssize_t count = PyBytes_GET_SIZE(kinds);
    if (count > MAX_ARGUMENTS || count != PyBytes_GET_SIZE(aligned))
        return PyErr_Format(PyExc_ValueError, "a kernel cannot take %zd arguments", count);
    Kernel *self = (Kernel *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->function = (void *)function;
    self->threads = threads;
    self->shared_bytes = shared_bytes;
    self->module = Py_NewRef(module);
    self->kinds = Py_NewRef(kinds);
    self->aligned = Py_NewRef(aligned);
    self->relax = Py_NewRef(relax);
    return (PyObject *)self;
}

static void kernel_dealloc(Kernel *self) {
    Py_DECREF(self->module);
    Py_DECREF(self->kinds);
    Py_DECREF(self->aligned);
    Py_DECREF(self->relax);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject KernelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._cuda.Kernel",
    .tp_basicsize = sizeof(Kernel),
    .tp_new = kernel_new,
    .tp_dealloc = (destructor)kernel_dealloc,
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framefuse.runtime._cuda",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"bind", bind, METH_VARARGS}, {NULL}},
};

PyMODINIT_FUNC PyInit__cuda(void) {
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&BufferType, &KernelType, &LoopType, &QueueType, &ReplaysType};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++)
        if (PyModule_AddType(module, types[i]) < 0) Py_CLEAR(module);
    if (module && PyModule_AddStringConstant(module, "OPERATIONS", OPERATION_NAMES) < 0)
        Py_CLEAR(module);
    return module;
}
