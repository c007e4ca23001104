/* The launches and the memory of one call, on one stream.
 *
 * Launches wait in a batch, so that a batch seen before can go out as one CUDA graph. Until then
 * the library's allocator must not get back memory that they use: it would hand it to work that
 * overtakes them. The queue keeps such memory, and reuses it for its own later launches. */
#include "launch.h"

enum {
    PASS_BATCH = 48, /* a loop's batch ends with the first pass that brings it this far */
    MAX_BATCH = 512,
    MAX_RETIRED = 64,
    MAX_RETIRED_BYTES = 256 << 20,
    MAPPED_FOR_ALL = 3, /* CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP */
};

/* Pinned host memory that kernels can write, so that a scalar comes back without a copy. */
typedef union Mailbox {
    union Mailbox *next; /* while it is spare */
    char bytes[4096];
} Mailbox;

static Mailbox *spare_mailboxes;

typedef struct {
    PyObject *memory;
    uint64_t address;
    size_t size; /* zero if it cannot be reused */
} Retired;

struct Queue {
    PyObject_HEAD
    void *stream;
    PyObject *allocate, *memory_address, *array_address;
    PyObject *replays; /* NULL: each launch goes out at once */
    Batch batch;
    int failure; /* of a submission that could not raise */
    Mailbox *mailbox;
    bool expects_mail; /* a kernel may yet write to it */
    size_t retired_count, retired_bytes;
    Retired retired[MAX_RETIRED];
};

static void submit_batch(Queue *self) {
    if (self->batch.count && !self->failure)
        self->failure = submit(&self->batch, self->replays, self->stream);
    self->batch.size = self->batch.count = 0;
}

static void drain(Queue *self) {
    submit_batch(self);
    while (self->retired_count) Py_DECREF(self->retired[--self->retired_count].memory);
    self->retired_bytes = 0;
}

static PyObject *outcome(Queue *self) {
    int failure = self->failure;
    self->failure = 0;
    return check(failure) < 0 ? NULL : Py_NewRef(Py_None);
}

void retire(Queue *self, Buffer *root) {
    if (!self->batch.count) return;
    if (self->retired_count == MAX_RETIRED) return drain(self);
    size_t size = root->shared ? 0 : root->size;
    self->retired[self->retired_count++] = (Retired){Py_NewRef(root->memory), root->address, size};
    self->retired_bytes += root->size;
}

/* Steals `memory`. */
static Buffer *new_root(Queue *self, PyObject *memory, uint64_t address, size_t size) {
    Buffer *root = new_buffer(address);
    if (!root) {
        Py_DECREF(memory);
        return NULL;
    }
    root->memory = memory;
    root->size = size;
    root->queue = (Queue *)Py_NewRef(self);
    return root;
}

static int ask_address(PyObject *address_of, PyObject *object, uint64_t *address) {
    PyObject *number = PyObject_CallOneArg(address_of, object);
    if (!number) return -1;
    *address = PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *queue_allocate(Queue *self, PyObject *bytes) {
    size_t size = PyLong_AsSize_t(bytes);
    if (size == (size_t)-1 && PyErr_Occurred()) return PyErr_NoMemory();
    /* The lowest address wins, so that each pass of a loop makes the same choices. */
    Retired *best = NULL;
    for (Retired *entry = self->retired; size && entry < self->retired + self->retired_count; entry++)
        if (entry->size == size && (!best || entry->address < best->address)) best = entry;
    if (best) {
        Retired found = *best;
        *best = self->retired[--self->retired_count];
        self->retired_bytes -= size;
        return (PyObject *)new_root(self, found.memory, found.address, size);
    }
    if (self->retired_bytes > MAX_RETIRED_BYTES) drain(self);
    uint64_t address;
    PyObject *memory = PyObject_CallOneArg(self->allocate, bytes);
    if (!memory || ask_address(self->memory_address, memory, &address) < 0) {
        Py_XDECREF(memory);
        return NULL;
    }
    return (PyObject *)new_root(self, memory, address, size);
}

static bool has_mailbox(Queue *self, size_t size) {
    if (size > sizeof(Mailbox)) return false;
    if (!self->mailbox && (self->mailbox = spare_mailboxes)) spare_mailboxes = self->mailbox->next;
    if (!self->mailbox && driver.cuMemHostAlloc((void **)&self->mailbox, sizeof(Mailbox), MAPPED_FOR_ALL))
        self->mailbox = NULL;
    return self->mailbox;
}

static PyObject *queue_mailbox(Queue *self, PyObject *bytes) {
    size_t size = PyLong_AsSize_t(bytes);
    if (PyErr_Occurred()) return NULL;
    if (!has_mailbox(self, size)) return queue_allocate(self, bytes);
    self->expects_mail = true;
    return (PyObject *)new_buffer((uintptr_t)self->mailbox);
}

static PyObject *queue_adopt(Queue *self, PyObject *array) {
    uint64_t address;
    if (ask_address(self->array_address, array, &address) < 0) return NULL;
    Buffer *root = new_root(self, Py_NewRef(array), address, 0);
    if (root) {
        root->array = Py_NewRef(array);
        root->shared = true;
    }
    return (PyObject *)root;
}

static int pack(char kind, PyObject *value, uint64_t *word) {
    union { uint64_t word; double wide; float narrow; } bits = {0};
    if (kind == 'P') {
        if (!Py_IS_TYPE(value, &BufferType)) return PyErr_BadArgument() - 1;
        *word = ((Buffer *)value)->address;
        return 0;
    }
    if (kind == 'd') bits.wide = PyFloat_AsDouble(value);
    else if (kind == 'f') bits.narrow = (float)PyFloat_AsDouble(value);
    else if (PyIndex_Check(value)) bits.word = PyLong_AsUnsignedLongLongMask(value);
    else bits.word = PyObject_IsTrue(value); /* NumPy's bool */
    *word = bits.word;
    return PyErr_Occurred() ? -1 : 0;
}

static Launch *reserve(Batch *batch, size_t size) {
    if (batch->size + size > batch->capacity) {
        size_t capacity = 2 * (batch->size + size);
        char *bytes = PyMem_Realloc(batch->bytes, capacity);
        if (!bytes) return (Launch *)PyErr_NoMemory();
        batch->bytes = bytes;
        batch->capacity = capacity;
    }
    return (Launch *)(batch->bytes + batch->size);
}

/* The kernel, or the variant of it that is right for arguments less aligned than it expects. Its
 * `relax` keeps the variants alive. */
static Kernel *fitting(Kernel *kernel, const uint64_t *words, size_t count) {
    const char *expected = PyBytes_AS_STRING(kernel->aligned);
    char found[MAX_ARGUMENTS];
    for (size_t i = 0; i < count; i++) found[i] = expected[i] && words[i] % ALIGNMENT == 0;
    if (memcmp(found, expected, count) == 0) return kernel;
    PyObject *variant = PyObject_CallFunction(kernel->relax, "y#", found, (Py_ssize_t)count);
    Py_XDECREF(variant);
    return (Kernel *)variant;
}

static PyObject *queue_launch(Queue *self, PyObject *const *args, Py_ssize_t given) {
    Kernel *kernel = given >= 2 && Py_IS_TYPE(args[0], &KernelType) ? (Kernel *)args[0] : NULL;
    size_t count = given - 2;
    if (!kernel || (Py_ssize_t)count != PyBytes_GET_SIZE(kernel->kinds))
        return PyErr_Format(PyExc_TypeError, "expected a kernel, its blocks and its arguments");
    long long blocks = PyLong_AsLongLong(args[1]);
    if (blocks <= 0) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    if (blocks > INT32_MAX) return PyErr_Format(PyExc_OverflowError, "too many blocks to launch");
    uint64_t words[MAX_ARGUMENTS];
    for (size_t i = 0; i < count; i++)
        if (pack(PyBytes_AS_STRING(kernel->kinds)[i], args[i + 2], &words[i]) < 0) return NULL;
    if (!(kernel = fitting(kernel, words, count))) return NULL;
    Launch *launch = reserve(&self->batch, launch_size(count));
    if (!launch) return NULL;
    *launch = (Launch){kernel->function, blocks, kernel->threads, kernel->shared_bytes, count};
    memcpy(launch->arguments, words, 8 * count);
    self->batch.size += launch_size(count);
    if (++self->batch.count == MAX_BATCH || !self->replays) submit_batch(self);
    return outcome(self);
}

static PyObject *queue_end_pass(Queue *self, PyObject *unused) {
    if (self->batch.count >= PASS_BATCH) submit_batch(self);
    return outcome(self);
}

static PyObject *queue_flush(Queue *self, PyObject *unused) {
    drain(self);
    return outcome(self);
}

static PyObject *transfer(Queue *self, PyObject *args, bool to_host) {
    Buffer *buffer;
    unsigned long long host, size;
    if (!PyArg_ParseTuple(args, "O!KK", &BufferType, &buffer, &host, &size)) return NULL;
    submit_batch(self);
    int result = self->failure;
    void *landing = to_host && has_mailbox(self, size) ? self->mailbox : (void *)host;
    Py_BEGIN_ALLOW_THREADS
    if (!result && size && to_host && buffer->address != (uintptr_t)landing)
        result = driver.cuMemcpyDtoHAsync_v2(landing, buffer->address, size, self->stream);
    if (!result && size && !to_host)
        result = driver.cuMemcpyHtoDAsync_v2(buffer->address, (void *)host, size, self->stream);
    if (!result) result = driver.cuStreamSynchronize(self->stream);
    Py_END_ALLOW_THREADS
    if (!result && landing != (void *)host) memcpy((void *)host, landing, size);
    self->expects_mail = result != 0;
    self->failure = result;
    return outcome(self);
}

static PyObject *queue_download(Queue *self, PyObject *args) { return transfer(self, args, true); }

static PyObject *queue_upload(Queue *self, PyObject *args) { return transfer(self, args, false); }

static PyObject *queue_new(PyObject *type, PyObject *const *args, size_t flags, PyObject *names) {
    if (PyVectorcall_NARGS(flags) != 6 || !(args[5] == Py_None || Py_IS_TYPE(args[5], &ReplaysType)))
        return PyErr_Format(PyExc_TypeError, "wrong arguments for a queue");
    void *context = PyLong_AsVoidPtr(args[0]), *stream = PyLong_AsVoidPtr(args[1]), *current;
    if (PyErr_Occurred() || check(driver.cuCtxGetCurrent(&current)) < 0) return NULL;
    if (current != context && check(driver.cuCtxSetCurrent(context)) < 0) return NULL;
    Queue *self = PyObject_New(Queue, &QueueType);
    if (!self) return NULL;
    self->stream = stream;
    self->allocate = Py_NewRef(args[2]);
    self->memory_address = Py_NewRef(args[3]);
    self->array_address = Py_NewRef(args[4]);
    self->replays = args[5] == Py_None ? NULL : Py_NewRef(args[5]);
    self->batch = (Batch){0};
    self->mailbox = NULL;
    self->expects_mail = false;
    self->failure = self->retired_count = self->retired_bytes = 0;
    return (PyObject *)self;
}

static void queue_dealloc(Queue *self) {
    drain(self);
    PyMem_Free(self->batch.bytes);
    if (self->mailbox && !self->expects_mail) {
        self->mailbox->next = spare_mailboxes;
        spare_mailboxes = self->mailbox;
    }
    Py_DECREF(self->allocate);
    Py_DECREF(self->memory_address);
    Py_DECREF(self->array_address);
    Py_XDECREF(self->replays);
    PyObject_Free(self);
}

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._cuda.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_vectorcall = queue_new,
    .tp_dealloc = (destructor)queue_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"allocate", (PyCFunction)queue_allocate, METH_O},
        {"mailbox", (PyCFunction)queue_mailbox, METH_O},
        {"adopt", (PyCFunction)queue_adopt, METH_O},
        {"launch", (PyCFunction)queue_launch, METH_FASTCALL},
        {"end_pass", (PyCFunction)queue_end_pass, METH_NOARGS},
        {"flush", (PyCFunction)queue_flush, METH_NOARGS},
        {"download", (PyCFunction)queue_download, METH_VARARGS},
        {"upload", (PyCFunction)queue_upload, METH_VARARGS},
        {NULL},
    },
};
