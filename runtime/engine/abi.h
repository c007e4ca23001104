/* What generated code knows of the engine. This text heads every generated unit. */
#ifndef FF_ABI_H
#define FF_ABI_H
#include <stdint.h>

/* Bits of a status word. The first four are NumPy's own codes for float errors. */
enum {
    FF_DIVIDE = 1,
    FF_OVERFLOW = 2,
    FF_UNDERFLOW = 4,
    FF_INVALID = 8,
    FF_FAILED = 16,
    FF_NO_MEMORY = 32,
    FF_STOPPED = 64, /* an exception is set */
};

/* Added to the type of a matrix product that is not to run on the pool. */
enum { FF_BY_BLAS = 1 << 8 };

/* The work, in simple operations, that generated code does between two calls of `poll`. */
enum { FF_FUEL = 1 << 16 };

/* One run of a compiled graph. Cells that are still held when it ends are released then. */
typedef struct ff_frame ff_frame;

/* The identity of an array or an object. An array gets its Python object when one is needed. */
typedef struct ff_cell {
    int64_t references;
    char *data;
    struct ff_cell *base; /* of a view; links the free cells */
    void *object;
    const void *format;
    int32_t storage;
    int32_t misses; /* of a list: operations that Python has had to do */
    int64_t dims[]; /* the shape, then the strides in elements */
} ff_cell;

/* A value. Bools, ints and the bits of a float16 widen to `integer`, and other floats to `real`.
 * As variable arguments values are passed as these members, a complex number as two reals. */
typedef union {
    int64_t integer;
    double real;
    double parts[2];
    ff_cell *cell;
} ff_word;

/* A number in a list. The types up to NumPy's float64 go by their `dtype.num`. */
enum { FF_ULONG = 8, FF_ULONGLONG = 10, FF_FLOAT32, FF_FLOAT64 };
enum { FF_PYTHON_BOOL = 13, FF_PYTHON_INT, FF_PYTHON_FLOAT, FF_NUMBER_TYPES };
typedef struct {
    union { int64_t integer; double real; };
    int64_t type;
} ff_number;

/* The `data` of a list's cell, if not NULL. Items are tuples of `width` numbers; for 0, bare ones. */
typedef struct {
    ff_number *items;
    int64_t length, capacity, width;
} ff_list;

/* A store that Python has yet to see, if `target` is not NULL. It holds its cells. */
typedef struct ff_store {
    ff_cell *target;
    ff_word value;
    struct ff_store *next;
} ff_store;

/* A random generator that may be drawn from, if `object` is not NULL. */
typedef struct {
    char *object;
    ff_cell *owner;
    struct { /* NumPy's bitgen_t */
        void *state;
        uint64_t (*next_uint64)(void *);
        uint32_t (*next_uint32)(void *);
        double (*next_double)(void *);
    } *bits;
    void *routine; /* NumPy's own, for the distribution */
} ff_stream;

typedef int (*ff_task)(void *arguments, int64_t chunk);
typedef int (*ff_framed_task)(ff_frame *frame, void *arguments, int64_t chunk);

typedef struct {
    /* These three take the array's dims as int64_t arguments. `allocate` fails with NULL. */
    ff_cell *(*allocate)(ff_frame *, int format, ...);
    ff_cell *(*view)(ff_frame *, int format, ff_cell *base, void *data, ...);
    /* For an array on the stack, just before `leave`, which copies it. */
    ff_cell *(*borrow)(ff_frame *, int format, void *data, ...);
    void (*destroy)(ff_frame *, ff_cell *);

    /* `call` and `leave` first issue the warnings in `status`. After a `call` that fails (not zero) or a
     * `reject` of its results, `leave` must follow at the call's checkpoint. */
    int (*call)(ff_frame *, int site, int status, ff_word *results, ...);
    void (*leave)(ff_frame *, int site, int status, ...);
    void (*reject)(ff_frame *, int site, const ff_word *results);
    /* Lets other threads and signal handlers run, ahead of some work. If not zero, return at once. */
    int (*poll)(ff_frame *, int64_t work);

    /* `shape` is the batch axes, then m, k and n; `strides` holds those of a, b and the result. */
    int (*matmul)(int type, void *a, void *b, void *result, int batch_axes, const int64_t *shape,
                  const int64_t *strides);

    /* Run chunks 0..count-1 in any order, on the pool. They return the OR of the tasks' status. */
    int (*parallel)(ff_task, void *arguments, int64_t count);
    /* Each task gets a frame in which it may allocate and poll. One that fails stops the rest. */
    int (*parallel_framed)(ff_frame *, ff_framed_task, void *arguments, int64_t count);
    int (*thread_count)(void);
    void *(*malloc)(int64_t bytes);
    void (*free)(void *);

    /* Where these give NULL, 0 for a stream or -1 for a length, Python must make the call. */
    ff_list *(*open_list)(ff_frame *, ff_cell *, int width); /* with room for another item */
    const ff_number *(*peek)(ff_frame *, ff_cell *, int width, int64_t index, ff_number *room);
    int64_t (*length)(ff_frame *, ff_cell *); /* of a list whose `data` is NULL */
    int (*open_stream)(ff_frame *, ff_stream *, ff_cell *owner);
    int (*open_store)(ff_frame *, ff_store *, ff_cell *target); /* if not zero, return at once */
    ff_cell *(*row)(ff_frame *, ff_cell *, int64_t index, int format); /* a list in a list */
    int (*poke)(ff_frame *, ff_cell *, int64_t index, ff_number); /* 1 once it is stored */
} ff_engine_table;

typedef int (*ff_entry)(const ff_engine_table *, ff_frame *, const ff_word *inputs, ff_store *,
                        ff_stream *);

#ifndef FF_ENGINE
__attribute__((weak, visibility("hidden"))) const ff_engine_table *ff_engine;
#define ff_parallel ff_engine->parallel
#define ff_thread_count ff_engine->thread_count
#define ff_malloc ff_engine->malloc
#define ff_free ff_engine->free
#endif
#endif
