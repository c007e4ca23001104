"""Every row of the C tables against its ufunc, on special values: results, and warnings too."""

import itertools
import random

import numpy as np
import pytest
from native_kernels import (
    RUNNABLE,
    Batch,
    all_combinations,
    elementwise_kernel,
    special_values,
    ulp_errors,
    with_status,
)

from framefuse.backends.c import kernels
from framefuse.backends.c.kernels.elementwise import ROWS
from framefuse.backends.c.kernels.vectors import is_approximated
from framefuse.graph import ops

DTYPES = [np.dtype(code) for code in "?bhilBHILefdFD"]
ROUNDED = {"logaddexp2", "deg2rad", "rad2deg"}
# NumPy's own vector and scalar loops disagree on the sign of a zero, or on a flag.
EITHER_ZERO = {"fmin", "fmax", "clip"}
ANY_FLAGS = {"logaddexp", "logaddexp2", "power", "nextafter"}


# The planner and the GPU backend define these for their own use, once they are imported.
GRAPH_OPS = [op for op in ops.OPS.values() if op.name not in ("select", "product")]


def ufunc_loops():
    for op in GRAPH_OPS:
        for signature in dict.fromkeys(op.ufunc.types) if op.ufunc else ():
            operands, result = signature.split("->")
            if set(operands + result) <= set("?bhilBHILefdFD"):
                yield op, [np.dtype(code) for code in operands], np.dtype(result)


def all_cases():
    yield from ufunc_loops()
    for source, target in itertools.permutations(DTYPES, 2):
        yield ops.CAST, [source], target
    for dtype in DTYPES:
        yield ops.WHERE, [np.dtype(bool), dtype, dtype], dtype
        if dtype.kind != "c":
            yield ops.CLIP, [dtype] * 3, dtype
    for dtype in DTYPES[1:9]:
        for name, value in itertools.product(["floor_divide", "remainder"], [1, 4, 7, 127]):
            yield ops.OPS[name], [dtype, dtype.type(value)], dtype
        for name, value in itertools.product(["left_shift", "right_shift", "power"], [0, 5, 70]):
            yield ops.OPS[name], [dtype, dtype.type(value)], dtype
    for dtype, value in itertools.product(DTYPES[9:12], [-1, 2, 3, 4, 0.75]):
        yield ops.OPS["power"], [dtype, dtype.type(value)], dtype


def inputs_for(op, operands, result):
    arrays = [x for x in operands if isinstance(x, np.dtype)]
    inputs = all_combinations(arrays)
    if op.name == "power" and result.kind == "i" and len(arrays) == 2:
        inputs[1] = inputs[1] & 127
    if op.name == "reciprocal" and result.kind in "iu":
        inputs[0] = inputs[0][inputs[0] != 0]
    if op is ops.CAST and arrays[0].kind in "fc" and result.kind in "iu":
        real = inputs[0].real.astype(float)
        inputs[0] = inputs[0][(real >= np.iinfo(result).min) & (real < np.iinfo(result).max)]
    return inputs


def oracle(op, operands, result):
    function = op.ufunc or {ops.WHERE: np.where, ops.CLIP: np.clip}.get(op)
    constants = [x for x in operands if isinstance(x, np.generic)]
    return (
        (lambda *arrays: function(*arrays, *constants)) if function else lambda x: x.astype(result)
    )


def mismatches(op, want, got):
    if want.dtype.kind not in "fc":
        return want != got
    with np.errstate(all="ignore"):
        if want.dtype.kind == "c":
            close = abs(want - got) <= 16 * np.finfo(want.dtype).eps * abs(want)
            return ~(close | (want == got) | (~np.isfinite(want) & ~np.isfinite(got)))
        errors = ulp_errors(got, want.astype(np.longdouble))
    if op.name in EITHER_ZERO:
        errors[got == want] = 0
    approximate = is_approximated(op, want.dtype) or op.name in {"absolute", *ROUNDED}
    return errors > (5 if approximate else 0)


def faults(cases, machine, lanes, batch_type=Batch):
    batch = batch_type((elementwise_kernel(*case, lanes=lanes) for case in cases), machine)
    for k, (op, operands, result) in enumerate(cases):
        inputs, function = inputs_for(op, operands, result), oracle(op, operands, result)
        name = f"{op.name}{[str(x) for x in operands]} -> {result}"
        want, got = with_status(function, *inputs)[0], batch.run(k, *inputs)[0]
        for at in np.flatnonzero(mismatches(op, want, got))[:1]:
            yield f"{name} of {[x[at] for x in inputs]} is {got[at]!r}, not {want[at]!r}"
        if op.name in ANY_FLAGS or any(x.dtype.kind == "c" for x in inputs):
            continue
        for at in range(0, len(want), 1 + len(want) // 200):
            some = [x[[at] * 3] for x in inputs]
            expected, found = with_status(function, *some)[1], batch.run(k, *some)[1]
            if found != expected:
                yield f"{name} of {[x[0] for x in some]} has status {found}, not {expected}"
                break


def test_every_elementwise_op_has_a_row():
    names = {op.name for op in GRAPH_OPS if op.kind is ops.Kind.ELEMENTWISE}
    assert names - {"cast"} <= set(ROWS)
    assert all(kernels.supports(*loop) for loop in ufunc_loops())


@pytest.mark.parametrize("lanes", ["own", "wide", "none"])
@pytest.mark.parametrize("machine", RUNNABLE, ids=lambda machine: machine.name)
def test_ops_match_numpy(machine, lanes):
    """Each op is taken once on the best machine. The rest is a sample, for compile time's sake."""
    cases = list(all_cases())
    random.Random(machine.name + lanes).shuffle(cases)
    each_op = {(op, operands[-1] == np.float64): (op, operands, to) for op, operands, to in cases}
    chosen = cases[:40]
    if machine is RUNNABLE[0] and lanes == "own":
        chosen += each_op.values()
    assert list(faults(chosen, machine, lanes)) == []


def test_constants_keep_their_bits():
    values = [value for dtype in DTYPES for value in special_values(dtype)[::3]]
    cases = [(ops.WHERE, [np.dtype(bool), value, value], value.dtype) for value in values]
    batch = Batch((elementwise_kernel(*case, lanes="none") for case in cases), RUNNABLE[0])
    for k, value in enumerate(values):
        assert batch.run(k, np.ones(1, bool))[0].tobytes() == value.tobytes()


@pytest.mark.parametrize("lanes", ["own", "wide", "none"])
def test_bfloat16_rounds_ties_to_even(lanes):
    cases = [(ops.TO_BFLOAT16, ["f4"], "u2"), (ops.FROM_BFLOAT16, ["u2"], "f4")]
    batch = Batch((elementwise_kernel(*case, lanes=lanes) for case in cases), RUNNABLE[0])
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1.004, 3.4e38, -np.inf, np.nan, 0.5, -0.0, 7])
    want = [1, 1 + 2**-6, -1 - 2**-7, np.inf, -np.inf, np.nan, 0.5, -0.0, 7]
    bits, status = batch.run(0, x)
    assert (batch.run(1, bits)[0].tobytes(), status) == (np.float32(want).tobytes(), 0)


@pytest.mark.parametrize(("target", "digits"), [("f4", 24), ("f8", 53)])
@pytest.mark.parametrize("dtype", ["i8", "u8"])
@pytest.mark.parametrize("machine", RUNNABLE, ids=lambda machine: machine.name)
def test_long_integers_round_once(machine, dtype, target, digits):
    ties = [2**top + k * 2 ** (top - digits) for top in range(digits, 64) for k in (1, 3)]
    near = np.array([tie + step for tie in ties for step in (-1, 0, 1)], np.uint64)
    x = np.concatenate([near, -near, near * 0]).astype(dtype)
    batch = Batch([elementwise_kernel(ops.CAST, [dtype], target, lanes="own")], machine)
    assert batch.run(0, x)[0].tobytes() == x.astype(target).tobytes()
