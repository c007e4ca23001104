/* Runs a loop of the host's: it fills a queue, and does the arithmetic between the launches.
 *
 * The loop comes as instructions over typed registers, so it needs no C compiler. An instruction
 * that does its job goes to `next`. One that cannot, as when a sum overflows, goes to the one after
 * it, which calls the Python function that defines the operation or leaves the loop. */
#include "launch.h"

#include <math.h>

/* "list" is where the operands start in `lists`: a count, and then that many registers. */
#define OPERATIONS(X)                                                                          \
    X(JUMP)                                                                                    \
    X(IF)       /* done if left is not zero */                                                 \
    X(PASS)     /* lets other threads run; not done if a signal handler raises the result */   \
    X(LEAVE)    /* returns the list `right` */                                                 \
    X(CALL)     /* left(*list right), on scalars of their own classes; not done on None */     \
    X(METHOD)   /* the method named left of the first in the list right, on plain numbers */   \
    X(STAGING)  /* the address of memory to download scalars to */                             \
    X(DECODE)   /* the scalar that lies `right` bytes into that memory */                      \
    X(MOVE)                                                                                    \
    X(TO_FLOAT)                                                                                \
    X(FIT)      /* done if 0 <= left <= right */                                               \
    X(ADD) X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(FLOOR_DIVIDE) X(REMAINDER)                      \
    X(MINIMUM) X(MAXIMUM) X(WRAP) X(EQUAL) X(NOT_EQUAL) X(LESS) X(LESS_EQUAL)

enum {
#define X(name) name,
    OPERATIONS(X)
#undef X
};

const char *const OPERATION_NAMES =
#define X(name) #name " "
    OPERATIONS(X);
#undef X

enum { PASSES_PER_TURN = 256, MOST_OPERANDS = MAX_ARGUMENTS + 3 };

typedef struct {
    int32_t operation, result, left, right, next;
} Instruction;

/* Every integer is held in 64 bits and every float as a double. */
typedef union {
    int64_t integer;
    double real;
    PyObject *object;
} Register;

typedef struct {
    PyObject_HEAD
    PyObject *instructions, *lists; /* bytes; the first list takes the arguments */
    PyObject *kinds;                /* bytes: NumPy's character for the dtype of each register */
    PyObject *classes, *initial;    /* tuples: each register's class, and its first value */
    Py_ssize_t staging_bytes;
} Loop;

typedef struct {
    const char *kinds;
    PyObject *classes;
    Register *registers;
    char *staging;
} Run;

static bool is_float(char kind) { return kind == 'd' || kind == 'f' || kind == 'e'; }

static PyObject *plain(Run *run, int32_t index) {
    Register held = run->registers[index];
    char kind = run->kinds[index];
    if (kind == 'O') return Py_NewRef(held.object);
    if (is_float(kind)) return PyFloat_FromDouble(held.real);
    return kind == 'L' ? PyLong_FromUnsignedLongLong(held.integer) : PyLong_FromLongLong(held.integer);
}

static PyObject *typed(Run *run, int32_t index) {
    PyObject *value = plain(run, index), *cls = PyTuple_GET_ITEM(run->classes, index);
    if (value && run->kinds[index] != 'O' && cls != (PyObject *)Py_TYPE(value))
        Py_SETREF(value, PyObject_CallOneArg(cls, value));
    return value;
}

/* Steals `value`. In a number's register, None stands for what nothing will read. */
static int store(Run *run, int32_t index, PyObject *value) {
    Register *target = &run->registers[index];
    if (!value) return -1;
    if (run->kinds[index] == 'O') {
        Py_XSETREF(target->object, value);
        return 0;
    }
    if (value == Py_None) target->integer = 0;
    else if (is_float(run->kinds[index])) target->real = PyFloat_AsDouble(value);
    else if (PyIndex_Check(value)) target->integer = PyLong_AsUnsignedLongLongMask(value);
    else target->integer = PyObject_IsTrue(value); /* NumPy's bool */
    Py_DECREF(value);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *gather(Run *run, const int32_t *list) {
    PyObject *values = PyTuple_New(list[0]);
    for (int32_t i = 0; values && i < list[0]; i++) {
        PyObject *value = typed(run, list[i + 1]);
        if (value) PyTuple_SET_ITEM(values, i, value);
        else Py_CLEAR(values);
    }
    return values;
}

static PyObject *call(Run *run, PyObject *function, const int32_t *list) {
    PyObject *operands = gather(run, list);
    PyObject *result = operands ? PyObject_Call(function, operands, NULL) : NULL;
    Py_XDECREF(operands);
    return result;
}

static PyObject *call_method(Run *run, PyObject *name, const int32_t *list) {
    PyObject *operands[MOST_OPERANDS];
    if (list[0] > MOST_OPERANDS) return PyErr_Format(PyExc_ValueError, "too many operands");
    int32_t count = 0;
    while (count < list[0] && (operands[count] = plain(run, list[count + 1]))) count++;
    PyObject *result = count == list[0] ? PyObject_VectorcallMethod(name, operands, count, NULL) : NULL;
    while (count) Py_DECREF(operands[--count]);
    return result;
}

static Register decode(char kind, const char *bytes) {
    switch (kind) {
    case '?': return (Register){.integer = *bytes != 0};
    case 'b': return (Register){.integer = *(int8_t *)bytes};
    case 'B': return (Register){.integer = *(uint8_t *)bytes};
    case 'h': return (Register){.integer = *(int16_t *)bytes};
    case 'H': return (Register){.integer = *(uint16_t *)bytes};
    case 'i': return (Register){.integer = *(int32_t *)bytes};
    case 'I': return (Register){.integer = *(uint32_t *)bytes};
    case 'e': return (Register){.real = PyFloat_Unpack2(bytes, PY_LITTLE_ENDIAN)};
    case 'f': return (Register){.real = *(float *)bytes};
    default: return *(Register *)bytes;
    }
}

/* A double has so many more digits that rounding twice gives float32's own sums and products. What
 * is not finite is left to the function, which may have to warn. */
static bool round_into(Register *result, char kind, double value) {
    result->real = kind == 'f' ? (float)value : value;
    return isfinite(result->real);
}

static bool on_floats(int operation, Register *result, char kind, double a, double b) {
    switch (operation) {
    case TO_FLOAT: return round_into(result, kind, a);
    case ADD: return round_into(result, kind, a + b);
    case SUBTRACT: return round_into(result, kind, a - b);
    case MULTIPLY: return round_into(result, kind, a * b);
    case DIVIDE: return round_into(result, kind, a / b);
    case EQUAL: result->integer = a == b; return true;
    case NOT_EQUAL: result->integer = a != b; return true;
    case LESS: result->integer = a < b; return true;
    case LESS_EQUAL: result->integer = a <= b; return true;
    default: return false;
    }
}

static bool floor_divide(int64_t a, int64_t b, int64_t *quotient, int64_t *rest) {
    *quotient = *rest = 0;
    if (b == 0 || (b == -1 && a == INT64_MIN)) return false;
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *quotient = a / b - rounded_up;
    *rest = a % b + (rounded_up ? b : 0);
    return true;
}

static bool on_integers(int operation, Register *result, char kind, int64_t a, int64_t b) {
    int64_t *out = &result->integer, unused;
    switch (operation) {
    case TO_FLOAT: return -(1LL << 53) <= a && a <= 1LL << 53 && round_into(result, kind, a);
    case FIT: *out = a; return 0 <= a && a <= b;
    case ADD: return !__builtin_add_overflow(a, b, out);
    case SUBTRACT: return !__builtin_sub_overflow(a, b, out);
    case MULTIPLY: return !__builtin_mul_overflow(a, b, out);
    case FLOOR_DIVIDE: return floor_divide(a, b, out, &unused);
    case REMAINDER: return floor_divide(a, b, &unused, out);
    case MINIMUM: *out = a < b ? a : b; return true;
    case MAXIMUM: *out = a > b ? a : b; return true;
    case WRAP: *out = a < 0 ? a + b : a; return true;
    case EQUAL: *out = a == b; return true;
    case NOT_EQUAL: *out = a != b; return true;
    case LESS: *out = a < b; return true;
    case LESS_EQUAL: *out = a <= b; return true;
    default: return false;
    }
}

static PyObject *take_exception(void) {
    PyObject *cls, *error, *traceback;
    PyErr_Fetch(&cls, &error, &traceback);
    PyErr_NormalizeException(&cls, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(cls);
    Py_XDECREF(traceback);
    return error;
}

static PyObject *execute(Run *run, const Instruction *instructions, const int32_t *lists) {
    Register *registers = run->registers;
    unsigned passes = 0;
    for (const Instruction *at = instructions;;) {
        Register *result = &registers[at->result], left = registers[at->left];
        char kind = run->kinds[at->result], left_kind = run->kinds[at->left];
        bool done = true;
        switch (at->operation) {
        case JUMP: break;
        case IF: done = left.integer != 0; break;
        case PASS:
            if (++passes % PASSES_PER_TURN == 0) PyEval_RestoreThread(PyEval_SaveThread());
            done = PyErr_CheckSignals() == 0;
            if (!done && store(run, at->result, take_exception()) < 0) return NULL;
            break;
        case LEAVE: return gather(run, lists + at->right);
        case CALL:
        case METHOD: {
            PyObject *value =
                (at->operation == CALL ? call : call_method)(run, left.object, lists + at->right);
            done = value != Py_None;
            if (store(run, at->result, value) < 0) return NULL;
            break;
        }
        case STAGING: result->integer = (intptr_t)run->staging; break;
        case DECODE: *result = decode(kind, run->staging + at->right); break;
        case MOVE:
            if (kind == left_kind && kind != 'O') *result = left;
            else if (store(run, at->result, typed(run, at->left)) < 0) return NULL;
            break;
        default: {
            Register right = registers[at->right];
            done = is_float(left_kind)
                       ? on_floats(at->operation, result, kind, left.real, right.real)
                       : on_integers(at->operation, result, kind, left.integer, right.integer);
        }
        }
        at = done ? instructions + at->next : at + 1;
    }
}

static PyObject *loop_call(Loop *self, PyObject *args, PyObject *kwargs) {
    const int32_t *lists = (int32_t *)PyBytes_AS_STRING(self->lists);
    if (PyTuple_GET_SIZE(args) != lists[0] || kwargs)
        return PyErr_Format(PyExc_TypeError, "the loop takes %d arguments", lists[0]);
    Py_ssize_t count = PyBytes_GET_SIZE(self->kinds);
    Register *registers = PyMem_Calloc(1, count * sizeof(Register) + self->staging_bytes);
    if (!registers) return PyErr_NoMemory();
    Run run = {PyBytes_AS_STRING(self->kinds), self->classes, registers, (char *)(registers + count)};
    int status = 0;
    for (Py_ssize_t i = 0; !status && i < count; i++)
        status = store(&run, i, Py_NewRef(PyTuple_GET_ITEM(self->initial, i)));
    for (Py_ssize_t i = 0; !status && i < lists[0]; i++)
        status = store(&run, lists[i + 1], Py_NewRef(PyTuple_GET_ITEM(args, i)));
    const Instruction *instructions = (Instruction *)PyBytes_AS_STRING(self->instructions);
    PyObject *outcome = status ? NULL : execute(&run, instructions, lists);
    for (Py_ssize_t i = 0; i < count; i++)
        if (run.kinds[i] == 'O') Py_XDECREF(registers[i].object);
    PyMem_Free(registers);
    return outcome;
}

static PyObject *loop_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *instructions, *lists, *kinds, *classes, *initial;
    Py_ssize_t staging_bytes;
    if (!PyArg_ParseTuple(args, "SSSO!O!n", &instructions, &lists, &kinds, &PyTuple_Type, &classes,
                          &PyTuple_Type, &initial, &staging_bytes))
        return NULL;
    Loop *self = (Loop *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->instructions = Py_NewRef(instructions);
    self->lists = Py_NewRef(lists);
    self->kinds = Py_NewRef(kinds);
    self->classes = Py_NewRef(classes);
    self->initial = Py_NewRef(initial);
    self->staging_bytes = staging_bytes;
    return (PyObject *)self;
}

static void loop_dealloc(Loop *self) {
    Py_DECREF(self->instructions);
    Py_DECREF(self->lists);
    Py_DECREF(self->kinds);
    Py_DECREF(self->classes);
    Py_DECREF(self->initial);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject LoopType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._cuda.Loop",
    .tp_basicsize = sizeof(Loop),
    .tp_new = loop_new,
    .tp_call = (ternaryfunc)loop_call,
    .tp_dealloc = (destructor)loop_dealloc,
};
