/* What the engine's files share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <time.h>

#define PY_ARRAY_UNIQUE_SYMBOL framefuse_engine_array_api
#define PY_UFUNC_UNIQUE_SYMBOL framefuse_engine_ufunc_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#define FF_ENGINE
#include "abi.h"

/* How a value crosses between native code and Python. `detail` holds what each comment names. */
typedef enum {
    KIND_CONSTANT, /* the object itself; native code passes nothing */
    KIND_OBJECT,   /* its exact class, or None */
    KIND_BOOL,
    KIND_INT,
    KIND_FLOAT,
    KIND_COMPLEX,
    KIND_SCALAR, /* the dtype of a NumPy scalar */
    KIND_ARRAY,  /* the dtype of a NumPy array */
    KIND_WORD,   /* an int without a sign, which only native code makes */
    KIND_INPUT,  /* the graph's input at the position `ndim`; native code passes nothing */
} Kind;

typedef struct {
    Kind kind;
    int ndim;
    int writeable;
    PyObject *detail;
} Format;

typedef struct {
    Py_ssize_t count;
    const Format **items;
} Formats;

/* A place where native code hands values to Python: a call, an exit or a checkpoint. */
typedef struct {
    PyObject *target; /* what is called; a checkpoint; or None for an exit */
    Formats operands;
    Formats results;
} Site;

/* The call that an `ff_store` stands for. Equal keys have equal numbers. */
typedef struct {
    const Site *site;
    Py_ssize_t key;
} Deferral;

/* What an `ff_stream` is opened from. `generator` is for one that has no cell. */
typedef struct {
    PyObject *generator;
    int is_numpy;
    void *routine;
} Draw;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    ff_entry entry;
    PyObject *description; /* owns every object that the tables below mention */
    PyObject *replay;
    PyObject *successor; /* which takes every call, once it is set */
    Format *formats;
    Site *sites;
    Py_ssize_t site_count;
    Formats inputs;
    Deferral *deferrals;
    Py_ssize_t deferral_count;
    Draw *draws;
    Py_ssize_t draw_count;
    Py_ssize_t cell_count;
    size_t cell_size;
} Function;

typedef enum {
    STORAGE_SHARED,   /* the data belongs to `object` or to `base` */
    STORAGE_OWNED,    /* a block of the allocator */
    STORAGE_BORROWED, /* on the stack of generated code */
} Storage;

/* Why native code left, which selects the function of a checkpoint. */
typedef enum { CHECK_FAILED, CALL_RAISED, CALL_SURPRISED } Outcome;

enum { SPARE_BLOCKS = 8 };

struct ff_frame {
    const Function *function;
    PyObject *const *inputs;
    struct Job *job;         /* in the frame of a task */
    PyThreadState *detached; /* not NULL while the GIL is released */
    char *cells, *unused_cells;
    ff_cell *free_cells;
    void *spares[SPARE_BLOCKS]; /* small blocks, recycled without the allocator's lock */
    int spare_count;
    ff_store *stores, *first_store;
    ff_stream *streams;
    bool has_open_streams;
    bool needed_gil; /* since the last poll */
    int64_t last_turn; /* when other threads and signal handlers last had theirs */
    Outcome outcome;
    PyObject *pending; /* a tuple of what a failed call raised or returned */
    const Site *exit;
    PyObject *values; /* the tuple handed to `exit` */
};

static inline int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline void spin_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline void hold_gil(ff_frame *frame)
{
    frame->needed_gil = true;
    if (frame->detached) {
        PyEval_RestoreThread(frame->detached);
        frame->detached = NULL;
    }
}

/* memory.c */
int memory_init(void);
void *block_allocate(int64_t bytes);
void block_free(void *data);
bool block_suits(const void *data, int64_t bytes);
bool block_is_small(const void *data);
void block_give_to_array(PyObject *array);
int64_t memory_trim(void);

/* pool.c */
typedef struct { /* GOMP_parallel, omp_get_max_threads and omp_get_thread_num */
    void (*run)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*size)(void), (*member_number)(void);
} Team;
void pool_know_team(Team known);
bool pool_use_team(bool uses); /* for the calling thread; returns what it did before */
int pool_init(void);
int pool_run(ff_task task, void *arguments, int64_t count);
int pool_run_attended(ff_task task, void *arguments, int64_t count, void (*attend)(void *));
int pool_thread_count(void);
void pool_set_thread_count(int count);

/* cells.c */
bool frame_open(ff_frame *frame, const Function *function, void *room, size_t room_size);
void frame_close(ff_frame *frame, void *room);
ff_cell *cell_new(ff_frame *frame, const Format *format);
ff_cell *cell_allocate(ff_frame *frame, int format, ...);
ff_cell *cell_view(ff_frame *frame, int format, ff_cell *base, void *data, ...);
ff_cell *cell_borrow(ff_frame *frame, int format, void *data, ...);
void cell_destroy(ff_frame *frame, ff_cell *cell);
void cell_release(ff_frame *frame, ff_cell *cell);
int64_t cell_bytes(const ff_cell *cell);

/* lists.c */
int lists_init(void);
ff_list *list_open(ff_frame *frame, ff_cell *cell, int width);
const ff_number *list_peek(ff_frame *frame, ff_cell *cell, int width, int64_t index, ff_number *room);
ff_cell *list_row(ff_frame *frame, ff_cell *cell, int64_t index, int format);
int list_poke(ff_frame *frame, ff_cell *cell, int64_t index, ff_number number);
int64_t list_length(ff_frame *frame, ff_cell *cell);
int list_spill(ff_cell *cell);

/* stores.c */
int store_open(ff_frame *frame, ff_store *store, ff_cell *target);
int stores_settle(ff_frame *frame);

/* streams.c */
int streams_init(void);
int stream_open(ff_frame *frame, ff_stream *stream, ff_cell *owner);
void streams_close(ff_frame *frame);

/* tasks.c */
int run_framed(ff_frame *frame, ff_framed_task task, void *arguments, int64_t count);
int task_poll(struct Job *job);

/* boxing.c */
PyObject *box(const Format *format, ff_word word);
PyObject *box_next(const ff_frame *frame, const Format *format, va_list *values);
bool unbox(ff_frame *frame, const Format *format, PyObject *object, ff_word *word);

/* callbacks.c */
int callback_call(ff_frame *frame, int site, int status, ff_word *results, ...);
void callback_leave(ff_frame *frame, int site, int status, ...);
void callback_reject(ff_frame *frame, int site, const ff_word *results);
int callback_poll(ff_frame *frame, int64_t work);

/* matmul.c */
int matmul_init(void);
bool matmul_supports(int type);
int matmul(int type, void *a, void *b, void *result, int batch_axes, const int64_t *shape,
           const int64_t *strides);

/* tensors.c */
extern PyMethodDef TENSOR_METHODS[];

/* function.c */
extern PyTypeObject FunctionType;
