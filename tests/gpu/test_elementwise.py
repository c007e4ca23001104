"""Every row of the expression table, on the awkward values of a dtype, against the library."""

import numpy as np
import pytest
from gpu_machines import WITH_GPU, machines
from gpukit import to_host

import framefuse
from framefuse.backends.triton import elementwise
from framefuse.graph.ops import OPS

machine = machines("interpreter", *WITH_GPU)

EXACT = """
    add subtract multiply divide sqrt negative absolute fabs floor_divide remainder fmod square
    reciprocal copysign floor ceil trunc rint nextafter
""".split()
CANCELLING = ("logaddexp", "logaddexp2")  # their error is relative to the operands


def awkward_values(dtype):
    if dtype.kind == "b":
        return np.array([True, False])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        plain = [0.0, -0.0, 1, -1, 0.1, -0.1, 0.5, 2.5, -2.5, 3, -7, 100.25, 1e4, -300]
        return np.array([*plain, np.inf, -np.inf, np.nan, info.max, -info.tiny / 2], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, -1, 2, 3, -3, 7, 8, -8, 31, 32, 64, 100, info.max, info.min]
    return np.array([value for value in values if info.min <= value <= info.max], dtype)


def ufuncs_for(dtype):
    return [
        op.ufunc
        for op in OPS.values()
        if op.ufunc is getattr(np, op.name, op)
        and any(loop.startswith(f"{dtype.char * op.ufunc.nin}->") for loop in op.ufunc.types)
        and elementwise.supports(op, [dtype] * op.ufunc.nin)
    ]


@pytest.mark.parametrize("dtype", [*map(np.dtype, "?BiLefd")], ids=str)
def test_ufuncs(machine, dtype):
    ufuncs = tuple(ufuncs_for(dtype))

    def apply_all(a, b, exponent):
        operands = {np.power: (a, exponent)}
        return [ufunc(*operands.get(ufunc, (a, b)[: ufunc.nin])) for ufunc in ufuncs]

    a, b = (grid.ravel() for grid in np.meshgrid(*[awkward_values(dtype)] * 2))
    args = machine.place((a, b, np.maximum(b, 0) if dtype.kind == "i" else b))
    with np.errstate(all="ignore"):
        results = to_host((apply_all(*args), machine.compile(apply_all)(*args)))
        if machine.cupy and dtype == np.float32:
            results = [[*map(flushed, side)] for side in results]
        wrong = {
            ufunc.__name__: (a[bad][0], b[bad][0], want[bad][0], got[bad][0])
            for ufunc, want, got in zip(ufuncs, *results)
            if (bad := ~agree(ufunc.__name__, want, got)).any()
        }
    assert len(ufuncs) > 15 and machine.sources
    assert not wrong


def flushed(x):
    """In CuPy it is up to ptxas whether a denormal survives a change of sign or a selection."""
    return (
        np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)
        if x.dtype.kind == "f"
        else x
    )


def agree(name, want, got):
    assert want.dtype == got.dtype, name
    if want.dtype.kind != "f":
        return want == got
    both_nan = np.isnan(want) & np.isnan(got)
    if name in EXACT:
        return both_nan | ((want == got) & (np.signbit(want) == np.signbit(got)))
    scale = np.maximum(abs(want), name in CANCELLING)
    return both_nan | (want == got) | (abs(want - got) <= 4 * np.spacing(scale))


@pytest.mark.parametrize("dtype", [*map(np.dtype, "ifd")], ids=str)
def test_common_exponents_need_no_call(machine, dtype):
    def powers(x):
        fractions = (-3, -2, -1.5, -1, -0.5, 1.5, 2.5)
        return [np.power(x, n) for n in (1, 5, *(fractions if x.dtype.kind == "f" else [13]))]

    x = awkward_values(dtype)[:-1]
    got = machine.compile(powers)(machine.place(x))
    with np.errstate(all="ignore"):
        for want, found in zip(powers(x), to_host(got)):
            assert agree("power", flushed(want), flushed(found)).all()
    assert "pow" not in machine.sources[0].text


@pytest.mark.parametrize("dtype", [*map(np.dtype, "fd")], ids=str)
def test_complex_functions(machine, dtype):
    """CuPy's reciprocal has special values of its own, and it flushes denormals."""
    ufuncs = (np.sqrt, np.log, np.sin, np.cos, np.sinh, np.cosh, np.reciprocal)
    values = np.append(awkward_values(dtype), [1e-4, np.log(np.finfo(dtype).max) + 1]).astype(dtype)
    if machine.cupy:
        ufuncs, values = ufuncs[:-1], flushed(values)
    z = np.stack(np.meshgrid(values, values), -1).view(f"c{2 * dtype.itemsize}").ravel()
    got = machine.compile(lambda z: [ufunc(z) for ufunc in ufuncs])(machine.place(z))
    with np.errstate(all="ignore"):
        for ufunc, found in zip(ufuncs, to_host(got)):
            want, found = (flushed(each.view(dtype)) for each in (ufunc(z), found))
            is_near = abs(want - found) <= 6 * np.spacing(abs(want))
            is_right = is_near | agree("sqrt", want, found) | (np.isinf(want) & (want == -found))
            assert not list(z.repeat(2)[~is_right]), ufunc
    assert not framefuse.stats().library_calls


def test_casts(machine):
    def cast_all(x, n):
        return [source.astype(dtype) for source in (x, n) for dtype in "?bBhHiIlLefd"]

    x = np.array([0, -0.0, 0.9, 1.5, 2.5, 100.7, 2**-14])
    machine.check(cast_all, x, np.array([0, -1, 255, 256, -129, 2**14 + 1, 2**15]), exact=True)


def test_signed_and_unsigned_compare_by_value(machine):
    a, b = np.array([-1, 5, 2**62, 0]), np.array([2**64 - 1, 5, 2**62 + 1, 0], np.uint64)
    args = machine.place((a, b))
    got = to_host(machine.compile(lambda a, b: (a < b, b <= a, a == b))(*args))
    assert np.array_equal(got, to_host((args[0] < args[1], args[1] <= args[0], args[0] == args[1])))
