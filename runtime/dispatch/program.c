/* The guard program: straight-line code over two files of registers, objects and 64-bit ints.
 * An instruction either fills the next register of a file or checks something. runtime/program.py
 * assembles it. */
#include "dispatch.h"

typedef enum { OBJECTS, INTS, NOTHING } File;
typedef enum { ANYTHING, NUMBER, WEAK, TUPLE, LAYOUT } OperandKind;

enum { MANY = -1 };

/* opcode, name, the file that it reads, how many registers, its operand, the file that it fills */
#define OPERATIONS(X)                                                                              \
    X(ARGUMENT, "argument", OBJECTS, 0, NUMBER, OBJECTS)                                           \
    X(CALLEE, "callee", OBJECTS, 0, ANYTHING, OBJECTS)                                             \
    X(CONSTANT, "constant", OBJECTS, 0, ANYTHING, OBJECTS)                                         \
    X(REFERENT, "referent", OBJECTS, 0, WEAK, OBJECTS)                                             \
    X(APPLY, "apply", OBJECTS, MANY, ANYTHING, OBJECTS)                                            \
    X(HAS_TYPE, "has_type", OBJECTS, 1, WEAK, NOTHING)                                             \
    X(IS, "is", OBJECTS, 1, ANYTHING, NOTHING)                                                     \
    X(IS_REFERENT, "is_referent", OBJECTS, 1, WEAK, NOTHING)                                       \
    X(EQUALS, "equals", OBJECTS, 1, ANYTHING, NOTHING)                                             \
    X(HAS_LENGTH, "has_length", OBJECTS, 1, NUMBER, NOTHING)                                       \
    X(HAS_KEYS, "has_keys", OBJECTS, 1, TUPLE, NOTHING)                                            \
    X(IS_INT64, "is_int64", OBJECTS, 1, ANYTHING, NOTHING)                                         \
    X(HAS_LAYOUT, "has_layout", OBJECTS, 1, LAYOUT, NOTHING)                                       \
    X(SAME, "same", OBJECTS, 2, ANYTHING, NOTHING)                                                 \
    X(DISTINCT, "distinct", OBJECTS, MANY, ANYTHING, NOTHING)                                      \
    X(DISJOINT, "disjoint", OBJECTS, MANY, NUMBER, NOTHING)                                        \
    X(FLOAT_ERRORS_RAISE, "float_errors_raise", OBJECTS, 0, NUMBER, NOTHING)                       \
    X(PREDICATE, "predicate", OBJECTS, MANY, ANYTHING, NOTHING)                                    \
    X(INT_CONSTANT, "int_constant", OBJECTS, 0, NUMBER, INTS)                                      \
    X(INT_OF, "int_of", OBJECTS, 1, ANYTHING, INTS)                                                \
    X(INT_DIMENSION, "int_dimension", OBJECTS, 1, NUMBER, INTS)                                    \
    X(INT_STRIDE, "int_stride", OBJECTS, 1, NUMBER, INTS)                                          \
    X(ADD, "+", INTS, 2, ANYTHING, INTS)                                                           \
    X(MULTIPLY, "*", INTS, 2, ANYTHING, INTS)                                                      \
    X(FLOOR_DIVIDE, "//", INTS, 2, ANYTHING, INTS)                                                 \
    X(MODULO, "%", INTS, 2, ANYTHING, INTS)                                                        \
    X(MINIMUM, "min", INTS, 2, ANYTHING, INTS)                                                     \
    X(MAXIMUM, "max", INTS, 2, ANYTHING, INTS)                                                     \
    X(WRAP, "wrap", INTS, 2, ANYTHING, INTS)                                                       \
    X(IS_ZERO, "==0", INTS, 1, ANYTHING, NOTHING)                                                  \
    X(IS_NOT_ZERO, "!=0", INTS, 1, ANYTHING, NOTHING)                                              \
    X(IS_NOT_NEGATIVE, ">=0", INTS, 1, ANYTHING, NOTHING)

typedef enum {
#define X(opcode, ...) OP_##opcode,
    OPERATIONS(X)
#undef X
    OP_READ,           /* any reader of values.c */
    OP_FUNCTION_FIELD, /* the reader "attribute", where the name is that of a function's field */
} Opcode;

typedef struct {
    const char *name;
    File reads;
    int arity;
    OperandKind operand;
    File fills;
} Signature;

static const Signature SIGNATURES[] = {
#define X(opcode, ...) {__VA_ARGS__},
    OPERATIONS(X)
#undef X
    [OP_READ] = {NULL, OBJECTS, 1, ANYTHING, OBJECTS},
    [OP_FUNCTION_FIELD] = {NULL, OBJECTS, 1, ANYTHING, OBJECTS},
};

struct Instruction {
    Opcode opcode;
    int32_t count, a, b; /* how many registers it reads, and the first two */
    int32_t *registers;  /* all of them */
    PyObject *operand;
    union {
        int64_t number;
        Reader read;
        Layout *layout;
    };
};

/* ---- Running */

/* None once the object has died. */
static inline PyObject *referent(PyObject *reference)
{
    PyObject *object = ((PyWeakReference *)reference)->wr_object;
    return Py_REFCNT(object) > 0 ? object : Py_None;
}

static inline bool as_int64(PyObject *value, int64_t *number)
{
    int overflow;
    *number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && (*number != -1 || !PyErr_Occurred());
}

static bool floor_divide(int64_t a, int64_t b, int64_t *quotient, int64_t *remainder)
{
    if (b == 0 || (a == INT64_MIN && b == -1))
        return false;
    bool truncated_upwards = a % b != 0 && (a < 0) != (b < 0);
    *quotient = a / b - truncated_upwards;
    *remainder = a % b + (truncated_upwards ? b : 0);
    return true;
}

static int compare_addresses(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)*(PyObject *const *)a, second = (uintptr_t)*(PyObject *const *)b;
    return (first > second) - (first < second);
}

static bool all_distinct(PyObject **objects, Py_ssize_t count)
{
    enum { WORTH_SORTING = 32 };
    Py_ssize_t reach = count; /* how far apart two equal addresses can lie */
    if (count >= WORTH_SORTING) {
        qsort(objects, count, sizeof *objects, compare_addresses);
        reach = 1;
    }
    for (Py_ssize_t i = 1; i < count; i++)
        for (Py_ssize_t j = Py_MAX(i - reach, 0); j < i; j++)
            if (objects[i] == objects[j])
                return false;
    return true;
}

static bool is_true(PyObject *owned)
{
    bool truth = owned && PyObject_IsTrue(owned) > 0;
    Py_XDECREF(owned);
    return truth;
}

static inline PyObject **gather(PyObject **into, PyObject **objects, int32_t *from, Py_ssize_t n)
{
    for (Py_ssize_t i = 0; i < n; i++)
        into[i] = objects[from[i]];
    return into;
}

int program_run(const Program *program, const Call *call, Registers *registers)
{
    /* One block holds the objects, a spare slot, the gathered objects and the ints. */
    Py_ssize_t pointers = program->object_count + 1 + program->widest;
    Py_ssize_t slots = pointers + program->int_count;
    _Static_assert(sizeof(PyObject *) == sizeof(int64_t), "framefuse needs a 64-bit machine");
    PyObject **objects = registers->objects =
        likely(slots <= INLINE_REGISTERS) ? registers->storage : PyMem_New(PyObject *, slots);
    registers->filled = 0;
    if (unlikely(objects == NULL)) {
        PyErr_NoMemory();
        return -1;
    }
    PyObject **gathered = objects + program->object_count + 1, **next_object = objects, *value;
    int64_t *ints = (int64_t *)(objects + pointers), *next_int = ints, unused;
    const Instruction *at = program->instructions, *end = at + program->length;

#define A objects[at->a]
#define I ints[at->a]
#define J ints[at->b]
#define ALL gather(gathered, objects, at->registers, at->count)
#define CHECK(condition) if (unlikely(!(condition))) goto failed; continue
#define FILL(owned) if (unlikely(!(*next_object = (owned)))) goto failed; next_object++; continue
#define FILL_INT(stored) if (unlikely(!(stored))) goto failed; next_int++; continue

    for (; at < end; at++) {
        switch (at->opcode) {
        case OP_ARGUMENT:
            FILL(Py_NewRef(likely(at->number < call->count) ? call->args[at->number] : MISSING));
        case OP_CALLEE:
            FILL(Py_NewRef(call->function));
        case OP_CONSTANT:
            FILL(Py_NewRef(at->operand));
        case OP_REFERENT:
            value = referent(at->operand);
            FILL(value == Py_None ? NULL : Py_NewRef(value));
        case OP_APPLY:
            FILL(PyObject_Vectorcall(at->operand, ALL, at->count, NULL));
        case OP_READ:
            FILL(at->read(A, at->operand));
        case OP_FUNCTION_FIELD:
            if (unlikely(!PyFunction_Check(A))) {
                FILL(read_attribute(A, at->operand));
            }
            value = *(PyObject **)((char *)A + at->number);
            FILL(Py_NewRef(value ? value : Py_None));
        case OP_HAS_TYPE:
            CHECK((PyObject *)Py_TYPE(A) == referent(at->operand));
        case OP_IS:
            CHECK(A == at->operand);
        case OP_IS_REFERENT:
            CHECK(A == referent(at->operand) && A != Py_None);
        case OP_EQUALS:
            CHECK(A == at->operand || same_constant(A, at->operand));
        case OP_HAS_LENGTH:
            CHECK(builtin_length(A) == at->number);
        case OP_HAS_KEYS:
            CHECK(has_keys(A, at->operand));
        case OP_IS_INT64:
            CHECK(PyLong_CheckExact(A) && as_int64(A, &unused));
        case OP_HAS_LAYOUT:
            CHECK(has_layout(A, at->layout));
        case OP_SAME:
            CHECK(A == objects[at->b]);
        case OP_DISTINCT:
            CHECK(all_distinct(ALL, at->count));
        case OP_DISJOINT:
            CHECK(arrays_disjoint(ALL, at->count, at->number));
        case OP_FLOAT_ERRORS_RAISE:
            CHECK(float_errors_raise() == at->number);
        case OP_PREDICATE:
            CHECK(is_true(PyObject_Vectorcall(at->operand, ALL, at->count, NULL)));
        case OP_INT_CONSTANT:
            *next_int++ = at->number;
            continue;
        case OP_INT_OF:
            FILL_INT((PyLong_Check(A) || is_numpy_value(A)) && as_int64(A, next_int));
        case OP_INT_DIMENSION:
            FILL_INT(array_dimension(A, at->number, next_int));
        case OP_INT_STRIDE:
            FILL_INT(array_stride(A, at->number, next_int));
        case OP_ADD:
            FILL_INT(!__builtin_add_overflow(I, J, next_int));
        case OP_MULTIPLY:
            FILL_INT(!__builtin_mul_overflow(I, J, next_int));
        case OP_FLOOR_DIVIDE:
            FILL_INT(floor_divide(I, J, next_int, &unused));
        case OP_MODULO:
            FILL_INT(floor_divide(I, J, &unused, next_int));
        case OP_MINIMUM:
            *next_int++ = Py_MIN(I, J);
            continue;
        case OP_MAXIMUM:
            *next_int++ = Py_MAX(I, J);
            continue;
        case OP_WRAP:
            FILL_INT(!__builtin_add_overflow(I, I < 0 ? J : 0, next_int));
        case OP_IS_ZERO:
            CHECK(I == 0);
        case OP_IS_NOT_ZERO:
            CHECK(I != 0);
        case OP_IS_NOT_NEGATIVE:
            CHECK(I >= 0);
        }
        __builtin_unreachable();
    }
    registers->filled = next_object - objects;
    registers->inputs = gather(gathered, objects, program->inputs, program->input_count);
    return 1;

failed:
    registers->filled = next_object - objects;
    registers->failed_at = at - program->instructions;
    return swallow_error() ? 0 : -1;
}

/* ---- Loading */

static int32_t *load_registers(PyObject *tuple, Py_ssize_t filled)
{
    int32_t *registers = PyMem_Calloc(PyTuple_GET_SIZE(tuple) + 2, sizeof *registers);
    if (registers == NULL)
        return (int32_t *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        Py_ssize_t index = PyLong_AsSsize_t(PyTuple_GET_ITEM(tuple, i));
        if (index < 0 || index >= filled) {
            PyMem_Free(registers);
            return (int32_t *)PyErr_Format(PyExc_ValueError, "%R names an empty register", tuple);
        }
        registers[i] = (int32_t)index;
    }
    return registers;
}

static int load_opcode(Instruction *instruction, const char *name)
{
    for (Opcode opcode = 0; opcode < OP_READ; opcode++)
        if (strcmp(name, SIGNATURES[opcode].name) == 0) {
            instruction->opcode = opcode;
            return 0;
        }
    Reader read = reader_named(name);
    if (read == read_attribute && PyUnicode_Check(instruction->operand) &&
        (instruction->number = function_field_offset(instruction->operand))) {
        instruction->opcode = OP_FUNCTION_FIELD;
        return 0;
    }
    instruction->opcode = OP_READ;
    instruction->read = read;
    if (read == NULL)
        PyErr_Format(PyExc_ValueError, "unknown operation %s", name);
    return read ? 0 : -1;
}

static int load_operand(Instruction *instruction, OperandKind kind)
{
    PyObject *operand = instruction->operand;
    if ((kind == WEAK && !PyWeakref_CheckRef(operand)) ||
        ((kind == TUPLE || kind == LAYOUT) && !PyTuple_Check(operand)))
        PyErr_Format(PyExc_TypeError, "%R is the wrong kind of operand", operand);
    else if (kind == LAYOUT)
        instruction->layout = layout_new(operand);
    else if (kind == NUMBER) {
        instruction->number = PyLong_AsLongLong(operand);
        if (instruction->opcode == OP_ARGUMENT && instruction->number < 0)
            PyErr_Format(PyExc_ValueError, "%R is not the position of an argument", operand);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static int load_instruction(Program *program, Instruction *instruction, PyObject *description)
{
    const char *name;
    PyObject *registers;
    if (!PyArg_ParseTuple(description, "sO!O", &name, &PyTuple_Type, &registers,
                          &instruction->operand) ||
        load_opcode(instruction, name) < 0)
        return -1;
    const Signature *signature = &SIGNATURES[instruction->opcode];
    Py_ssize_t *filled[] = {[OBJECTS] = &program->object_count, [INTS] = &program->int_count};
    instruction->count = (int32_t)PyTuple_GET_SIZE(registers);
    if (signature->arity != MANY && signature->arity != instruction->count) {
        PyErr_Format(PyExc_ValueError, "%s takes %d registers", name, signature->arity);
        return -1;
    }
    if (!(instruction->registers = load_registers(registers, *filled[signature->reads])))
        return -1;
    instruction->a = instruction->registers[0];
    instruction->b = instruction->registers[1];
    program->widest = Py_MAX(program->widest, instruction->count);
    if (signature->fills != NOTHING)
        ++*filled[signature->fills];
    return load_operand(instruction, signature->operand);
}

static int load(Program *self, PyObject *instructions, PyObject *inputs)
{
    self->description = Py_NewRef(instructions);
    self->instructions = PyMem_Calloc(PyTuple_GET_SIZE(instructions) + 1, sizeof(Instruction));
    if (self->instructions == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    while (self->length < PyTuple_GET_SIZE(instructions)) {
        Py_ssize_t i = self->length++;
        if (load_instruction(self, &self->instructions[i], PyTuple_GET_ITEM(instructions, i)) < 0)
            return -1;
    }
    self->input_count = PyTuple_GET_SIZE(inputs);
    self->widest = Py_MAX(self->widest, self->input_count);
    self->inputs = load_registers(inputs, self->object_count);
    return self->inputs ? 0 : -1;
}

/* ---- The type */

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *instructions, *inputs;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &instructions, &PyTuple_Type, &inputs))
        return NULL;
    Program *self = (Program *)type->tp_alloc(type, 0);
    if (self && load(self, instructions, inputs) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int program_traverse(Program *self, visitproc visit, void *arg)
{
    Py_VISIT(self->description);
    return 0;
}

static void program_dealloc(Program *self)
{
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < self->length; i++) {
        PyMem_Free(self->instructions[i].registers);
        if (self->instructions[i].opcode == OP_HAS_LAYOUT)
            PyMem_Free(self->instructions[i].layout);
    }
    PyMem_Free(self->instructions);
    PyMem_Free(self->inputs);
    Py_XDECREF(self->description);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *program_failure(Program *self, PyObject *arguments)
{
    PyObject *function, *args;
    if (!PyArg_ParseTuple(arguments, "OO!", &function, &PyTuple_Type, &args))
        return NULL;
    Call call = {function, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args)};
    Registers registers;
    int holds = program_run(self, &call, &registers);
    registers_release(&registers);
    return holds < 0 ? NULL : holds ? Py_NewRef(Py_None) : PyLong_FromSsize_t(registers.failed_at);
}

static PyObject *program_is_dead(Program *self, PyObject *unused)
{
    for (Instruction *at = self->instructions; at < self->instructions + self->length; at++)
        if (SIGNATURES[at->opcode].operand == WEAK && referent(at->operand) == Py_None)
            Py_RETURN_TRUE;
    Py_RETURN_FALSE;
}

PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._dispatch.Program",
    .tp_doc = "Program(instructions, inputs): checks guards and fetches inputs.",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = program_new,
    .tp_traverse = (traverseproc)program_traverse,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"failure", (PyCFunction)program_failure, METH_VARARGS,
         "The position of the instruction that fails on (function, args), or None."},
        {"is_dead", (PyCFunction)program_is_dead, METH_NOARGS,
         "Whether an object that it needs has died, so that it can never hold again."},
        {NULL},
    },
};
