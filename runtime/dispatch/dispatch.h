/* The native path of a compiled call, shared between the files of this folder:
 *
 *   compiled.c   a compiled function's vectorcall      hook.c     the frame-evaluation hook
 *   cache.c      entries, caches and their dispatch    frames.c   what differs between CPythons
 *   program.c    the guard program                     stack.c    room for deep recursion
 *   values.c     reading and comparing objects         arrays.c   array layouts
 *   naps.c       when to skip the guards
 *   float_errors.c   the state of np.errstate and the warning filters
 *
 * Everything here runs under the GIL.
 */
#ifndef FRAMEFUSE_DISPATCH_H
#define FRAMEFUSE_DISPATCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <structmember.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "framefuse supports CPython 3.11 to 3.14, built with the GIL"
#endif

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* ---- values.c */

extern PyObject *MISSING;

/* Reads something of `owner` without running the user's code. Returns a new reference, to MISSING
 * if there is no such thing, and NULL only for an error that must not be swallowed. */
typedef PyObject *(*Reader)(PyObject *owner, PyObject *operand);

Reader reader_named(const char *name);
/* The offset in a function object of an attribute such as __code__, or 0. */
Py_ssize_t function_field_offset(PyObject *name);
PyObject *read_attribute(PyObject *owner, PyObject *name);
Py_ssize_t builtin_length(PyObject *container); /* -1 for any other object */
bool same_constant(PyObject *a, PyObject *b);
bool has_keys(PyObject *container, PyObject *keys);
/* Clears the current exception and returns true, unless it is one like KeyboardInterrupt. */
bool swallow_error(void);
int init_values(PyObject *module);

/* ---- arrays.c. Those that can fail return false, with an exception only if it must propagate. */

typedef struct Layout Layout;

Layout *layout_new(PyObject *description); /* borrows from it; release with PyMem_Free */
bool has_layout(PyObject *array, const Layout *layout);
bool array_dimension(PyObject *array, Py_ssize_t axis, int64_t *length);
bool array_stride(PyObject *array, Py_ssize_t axis, int64_t *elements);
bool arrays_disjoint(PyObject *const *arrays, Py_ssize_t count, Py_ssize_t written);
Py_ssize_t numpy_size(PyObject *value); /* -1 for anything but an ndarray */
bool is_numpy_value(PyObject *value); /* a dtype or a scalar */
bool same_numpy_value(PyObject *a, PyObject *b);
int init_arrays(PyObject *module);

/* ---- float_errors.c */

int float_errors_raise(void); /* -1 on error */
int init_float_errors(PyObject *module);

/* ---- program.c */

typedef struct Instruction Instruction;

typedef struct {
    PyObject_HEAD
    PyObject *description; /* owns every operand */
    Instruction *instructions;
    int32_t *inputs; /* the register of each */
    Py_ssize_t length, object_count, int_count, input_count, widest;
} Program;

/* The call that guards look at: the function and its bound parameters. */
typedef struct {
    PyObject *function;
    PyObject *const *args;
    Py_ssize_t count;
} Call;

enum { INLINE_REGISTERS = 96 };

typedef struct {
    PyObject **objects; /* the first `filled` are owned */
    PyObject **inputs;  /* borrowed from objects, with one spare slot in front */
    Py_ssize_t filled;
    Py_ssize_t failed_at;
    PyObject *storage[INLINE_REGISTERS];
} Registers;

extern PyTypeObject ProgramType;

/* 1 if every guard holds, 0 if not, -1 on error. Release the registers in every case. */
int program_run(const Program *program, const Call *call, Registers *registers);

static inline void registers_release(Registers *registers)
{
    for (Py_ssize_t i = 0; i < registers->filled; i++)
        Py_DECREF(registers->objects[i]);
    if (unlikely(registers->objects != registers->storage))
        PyMem_Free(registers->objects);
}

/* ---- naps.c */

/* Counts the calls that gain nothing. After enough in a row, the next ones skip some of the work. */
typedef struct {
    int idle_calls, resting_calls;
} Rest;

enum { KINDS_OF_CALL = 8 };

typedef struct {
    Rest rest;
    unsigned kinds_seen;
    uint64_t kinds[KINDS_OF_CALL];
} Nap;

void note_call(Rest *rest, bool was_idle);
bool note_plain_call(Nap *nap, const Call *call); /* true if a nap begins */
bool sleeps_through(Nap *nap, const Call *call);

/* ---- cache.c */

enum { TIMED_CALLS = 1000 };

typedef struct {
    long long calls;
    double best_seconds, mean_log; /* over the first TIMED_CALLS */
} Timing;

typedef struct {
    PyObject_HEAD
    PyObject *entries; /* a list, the most recently hit first unless `keeps_order` */
    PyObject *settings;
    Py_ssize_t exits_running, calls_under_exits;
    char closed, keeps_order;
    Nap nap;
    Timing plain, compiled; /* kept only while its code is adopted */
} Cache;

typedef enum { FINISHED, RUN_PLAIN } Outcome;
typedef enum { UNDECIDED, TRACE, LIBRARY, SKIP, UNWATCHED } Policy;

/* Looks the call up, compiling on a miss, and runs what it finds. The hook must be off.
 * With FINISHED, *result is the call's result, or NULL if it raised. */
Outcome dispatch(Cache *cache, const Call *call, PyObject **result);
Cache *cache_for(PyObject *code, PyObject *settings); /* borrowed from the code object */
int policy_of(PyObject *function);                    /* a Policy, or -1 on error */
Cache *adopted_cache(PyObject *code);                 /* borrowed, or NULL */
bool expects_compiled_code(const Cache *cache);       /* going by the entry that was last hit */
int init_cache(PyObject *module);

/* ---- hook.c */

typedef struct {
    PyObject *watching; /* owned: the settings for the frames that the hook sees; NULL when off */
    int depth;          /* calls through this module that are on the C stack */
    int unwatched;      /* calls of call_unwatched among its callers */
    char *stack_floor;  /* NULL until it is needed */
} Thread;

extern _Thread_local Thread this_thread;
extern Py_ssize_t watching_threads;

/* Past this depth the hook is lifted, and a function that recurses through breaks runs plain. */
enum { DEEPEST_WATCHED = 96 };

/* Steals a reference to `settings` (NULL for off) and returns the former one. */
PyObject *swap_watching(PyObject *settings);

static inline void restore_watching(PyObject *former) { Py_XDECREF(swap_watching(former)); }

bool must_run_plain(PyThreadState *tstate);
int init_hook(PyObject *module);

/* ---- frames.c */

struct _PyInterpreterFrame;

/* The function of a frame that has not started, or NULL for a generator, module or class body. */
PyObject *frame_function(struct _PyInterpreterFrame *frame);
void frame_arguments(struct _PyInterpreterFrame *frame, PyObject **args, Py_ssize_t count);
/* Does what the evaluator owes its caller for a frame that it did not run. */
void frame_discard(PyThreadState *tstate, struct _PyInterpreterFrame *frame);
void allow_python_frames(PyThreadState *tstate, int count); /* a negative count takes them back */
int allow_c_calls(PyThreadState *tstate, int at_least);     /* returns how many it added */
void revoke_c_calls(PyThreadState *tstate, int count);

typedef struct {
    uintptr_t top, soft_limit, hard_limit;
} StackBounds;

void swap_stack_bounds(PyThreadState *tstate, StackBounds *bounds);

static inline Py_ssize_t parameter_count(const PyCodeObject *code)
{
    return code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
           !!(code->co_flags & CO_VARKEYWORDS);
}

/* ---- stack.c */

typedef PyObject *(*Body)(void *context);

PyObject *descend_far(Body body, void *context);

/* Runs Python code beneath us. Plain Python recurses without using the C stack and we cannot, so
 * past a few levels this makes sure of room. */
static inline PyObject *descend(Body body, void *context)
{
    enum { SURELY_FITS = 16 };
    Thread *thread = &this_thread;
    PyObject *result = ++thread->depth <= SURELY_FITS ? body(context) : descend_far(body, context);
    thread->depth--;
    return result;
}

PyObject *descend_call(PyObject *callable, PyObject *const *args, size_t nargsf, PyObject *names);

/* ---- compiled.c */

extern PyTypeObject CompiledType;

#endif
