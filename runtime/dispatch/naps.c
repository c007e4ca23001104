/* A call that ends in the plain function has checked its guards for nothing, and for a small
 * function they cost more than the call. So a cache whose calls keep ending there takes a nap: calls
 * of the same kinds go straight to the plain function, which is always right. */
#include "dispatch.h"

enum {
    IDLE_CALLS = 32,        /* in a row, before a rest */
    RESTING_CALLS = 512,    /* in one rest */
    CREDIT_FOR_WORK = 1024, /* more idle calls that one useful call makes up for */
    LARGE = 256,
};

void note_call(Rest *rest, bool was_idle)
{
    if (!was_idle)
        *rest = (Rest){.idle_calls = -CREDIT_FOR_WORK};
    else if (rest->idle_calls == IDLE_CALLS)
        rest->resting_calls = RESTING_CALLS;
    else
        rest->idle_calls++;
}

static inline bool is_large(PyObject *value)
{
    if (PyLong_CheckExact(value)) {
        int overflowed;
        return PyLong_AsLongAndOverflow(value, &overflowed) >= LARGE;
    }
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value))
        return Py_SIZE(value) >= LARGE;
    return numpy_size(value) >= LARGE;
}

/* A hash of the arguments' classes, and of which are large enough to bring real work. */
static inline uint64_t kind_of(const Call *call)
{
    uint64_t kind = 1;
    for (Py_ssize_t i = 0; i < call->count; i++)
        kind = (kind + (uintptr_t)Py_TYPE(call->args[i]) + is_large(call->args[i])) * 1000003;
    return kind;
}

static inline bool has_seen(const Nap *nap, uint64_t kind)
{
    for (unsigned i = 0; i < Py_MIN(nap->kinds_seen, KINDS_OF_CALL); i++)
        if (nap->kinds[i] == kind)
            return true;
    return false;
}

bool note_plain_call(Nap *nap, const Call *call)
{
    uint64_t kind = kind_of(call);
    if (!has_seen(nap, kind))
        nap->kinds[nap->kinds_seen++ % KINDS_OF_CALL] = kind;
    if (nap->rest.resting_calls)
        return false;
    note_call(&nap->rest, true);
    if (nap->rest.resting_calls) /* calls may take turns, so one look after it would not do */
        nap->rest.idle_calls = IDLE_CALLS / 2;
    return nap->rest.resting_calls;
}

bool sleeps_through(Nap *nap, const Call *call)
{
    bool sleeps = has_seen(nap, kind_of(call));
    nap->rest.resting_calls -= sleeps;
    return sleeps;
}
