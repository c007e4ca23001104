/* Launching kernels. The driver is bound at run time, so building needs no CUDA toolkit. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_ARGUMENTS = 480,  /* a kernel's parameters must fit in 4 KB */
    HIDDEN_ARGUMENTS = 2, /* Triton's scratch pointers, which our kernels leave null */
    ALIGNMENT = 16,
};

typedef struct { /* CUDA_KERNEL_NODE_PARAMS_v1 */
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
} NodeParams;

typedef struct { /* CUgraphEdgeData */
    unsigned char from_port, to_port, type, reserved[5];
} Edge;

/* Each returns a CUresult, which is zero on success. */
#define DRIVER_FUNCTIONS(X)                                                                    \
    X(cuGetErrorString, int, const char **)                                                    \
    X(cuCtxGetCurrent, void **)                                                                \
    X(cuCtxSetCurrent, void *)                                                                 \
    X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, void *, void **, void **)                                                      \
    X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)                                  \
    X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *)                            \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                               \
    X(cuStreamSynchronize, void *)                                                             \
    X(cuStreamIsCapturing, void *, int *)                                                      \
    X(cuGraphCreate, void **, unsigned)                                                        \
    X(cuGraphAddKernelNode, void **, void *, void *const *, size_t, const NodeParams *)        \
    X(cuGraphAddDependencies_v2, void *, void *const *, void *const *, const Edge *, size_t)   \
    X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                        \
    X(cuGraphExecKernelNodeSetParams, void *, void *, const NodeParams *)                      \
    X(cuGraphLaunch, void *, void *)                                                           \
    X(cuGraphExecDestroy, void *)                                                              \
    X(cuGraphDestroy, void *)

typedef struct {
#define X(name, ...) int (*name)(__VA_ARGS__);
    DRIVER_FUNCTIONS(X)
#undef X
} Driver;

extern Driver driver;

/* Zero for success; otherwise sets CudaError and returns -1. */
int check(int result);

/* One launch, followed in memory by its arguments, a word each. It has no padding, so launches
 * compare as bytes. */
typedef struct {
    void *function;
    uint32_t blocks, threads, shared_bytes, count;
    uint64_t arguments[];
} Launch;

typedef struct {
    char *bytes;
    size_t size, capacity, count;
} Batch;

static inline size_t launch_size(uint32_t count) { return sizeof(Launch) + 8 * (size_t)count; }

#define FOR_EACH_LAUNCH(launch, batch)                                                         \
    for (Launch *launch = (Launch *)(batch)->bytes;                                            \
         (char *)launch < (batch)->bytes + (batch)->size;                                      \
         launch = (Launch *)((char *)launch + launch_size(launch->count)))

/* Runs the launches in order, as a CUDA graph if `replays` (or NULL) has seen them before. */
int submit(Batch *batch, PyObject *replays, void *stream);

typedef struct Queue Queue;

typedef struct Buffer {
    PyObject_HEAD
    uint64_t address;
    PyObject *array;     /* what the user's code sees, once it has seen it */
    struct Buffer *root; /* NULL unless this is a view; the rest is for roots */
    PyObject *memory;    /* keeps the allocation alive */
    size_t size;
    bool shared;         /* something outside the queue may hold the memory */
    Queue *queue;
} Buffer;

typedef struct {
    PyObject_HEAD
    void *function;
    uint32_t threads, shared_bytes;
    PyObject *kinds;   /* bytes: one of "Pidf" for each argument */
    PyObject *aligned; /* bytes: whether the code relies on that argument being a multiple of 16 */
    PyObject *relax;   /* aligned -> a kernel that relies on no more than that */
    PyObject *module;
} Kernel;

extern PyTypeObject BufferType, KernelType, LoopType, QueueType, ReplaysType;

/* What a loop's instructions can do, in the order of their numbers and between spaces. */
extern const char *const OPERATION_NAMES;

Buffer *new_buffer(uint64_t address);

/* Takes over the memory of a root that has died. */
void retire(Queue *queue, Buffer *root);
