"""What crosses between native code and Python: types, identity, memory, errors and warnings."""

import gc
import math
import sys
import warnings
import weakref

import numpy as np
import pytest
from checks import check

import framefuse
from framefuse.backends.c import compile_graph
from framefuse.graph import ops
from framefuse.graph.builder import Builder
from framefuse.graph.ir import Graph, Region, Value
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import FLOAT, INT, OBJECT, ArrayType, ScalarType
from framefuse.runtime import _engine

FLOAT64 = np.dtype(np.float64)


def native(function):
    return framefuse.compile(function, backend="c", fullgraph=True)


def calling(target, returns, *input_types):
    """A compiled graph that returns what one library call does."""
    builder, inputs = Builder(), tuple(map(Value, input_types))
    builder.emit(ops.EXIT, builder.library_call(target, inputs, {}, returns, effect=True), index=0)
    return compile_graph(Graph(Region(inputs, builder.nodes)), ())


def test_scalars_of_every_type_make_the_round_trip(hand_overs):
    scalars = [True, -(2**63), -0.0, 1 - 2j, np.True_, np.float16(-1.5), np.float32(0.1)]
    scalars += [np.float64(0.1), np.complex64(0.1 - 2j), np.complex128(0.1 - 2j)]
    for char in "bhilBHIL":
        scalars += [np.dtype(char).type(end) for end in (np.iinfo(char).min, np.iinfo(char).max)]
    types = [ScalarType(type(scalar)) for scalar in scalars]
    builder, inputs = Builder(), tuple(map(Value, types))
    echoed = builder.library_call(lambda *items: items, inputs, {}, tuple(types))
    builder.emit(ops.EXIT, *echoed, index=0)
    _, *got = compile_graph(Graph(Region(inputs, builder.nodes)), ())(*scalars)
    assert list(map(repr, got)) == list(map(repr, scalars))
    assert not hand_overs


def test_an_input_that_does_not_fit_is_replayed():
    negate = calling(lambda n: -n, INT, INT)
    assert negate(2**80) == (0, -(2**80))
    with pytest.raises(TypeError, match="1 positional"):
        negate()


@pytest.mark.parametrize(
    "result",
    [1.5, np.ones((2, 3), np.float32), np.ones((2, 4)), np.ones((3, 2)).T, np.ones((9, 3)), [1]],
    ids=["scalar", "dtype", "shape", "strides", "bound", "list"],
)
def test_a_result_of_another_type_is_handed_over(result, hand_overs):
    call = calling(lambda x: x, ArrayType(FLOAT64, (Symbol(lower=0, upper=5), 3), (3, 1)), OBJECT)
    fitting = np.ones((2, 3))
    assert call(fitting)[1] is fitting and not hand_overs
    assert call(result)[1] is result
    assert hand_overs == ["resume_after"]


def test_an_exception_from_a_call_comes_out_and_nothing_leaks(hand_overs):
    call, argument = calling(float, FLOAT, OBJECT), object()
    before = sys.getrefcount(argument)
    for _ in range(3):
        with pytest.raises(TypeError, match="real number"):
            call(argument)
    gc.collect()
    assert sys.getrefcount(argument) == before
    assert hand_overs == ["resume_raising"] * 3


@pytest.mark.parametrize("size", [6, 60_000])
def test_identity_views_and_ownership(size):
    @native
    def f(x):
        y = x * 2
        row = y[1:]
        return x, y, y, row, row, x[::-2], np.broadcast_to(y, (2, len(y)))

    x = np.arange(float(size))
    same, y, y_again, row, row_again, stepped, broadcast = f(x)
    assert same is x and y is y_again and row is row_again
    assert y.flags.owndata and y.base is None and y.flags.writeable
    assert row.base is y and stepped.base is x and broadcast.base is y
    assert not broadcast.flags.writeable
    np.testing.assert_array_equal(row, 2 * x[1:])
    np.testing.assert_array_equal(stepped, x[::-2])


def test_a_result_can_be_resized_like_any_array():
    y = native(lambda x: x + 1)(np.zeros(50))
    y.resize(5000, refcheck=False)
    assert y[:50].all() and not y[50:].any()


def test_identity_follows_carried_values():
    @native
    def f(x, n, seen):
        a, b = x[0], x[1] * 2
        for _ in range(n):
            seen.append(a)
            a, b = b, a
        return a, b

    x, seen = np.ones((2, 40)), []
    a, b = f(x, 51, seen)
    assert all(item is (a if position % 2 else b) for position, item in enumerate(seen))
    assert b.base is x and a.base is None


def test_arrays_of_a_loop_are_freed_as_it_goes():
    @native
    def f(x, n):
        for _ in range(n):
            x = np.sort(x) + 1
        return x

    x = np.zeros(100_000)
    _engine.trim()
    alive = weakref.ref(f(x, 200))
    assert alive() is None
    assert 0 < _engine.trim() < 4 * x.nbytes


def test_a_failed_allocation_is_a_memory_error():
    f = native(lambda x, n: np.full((int(n[0]), 1000), x[0]))
    assert f(np.ones(1), np.array([3])).shape == (3, 1000)
    with pytest.raises(MemoryError):
        f(np.ones(1), np.array([10**12]))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int64])
def test_matrix_products_are_numpys_own(dtype):
    def f(a, b):
        return a @ b, a[0] @ a[0].T, a[:, ::2] @ b[:, 3], b[:, 0] @ b, a[:, None] @ a.mT

    rng = np.random.default_rng(0)
    a, b = (9 * rng.random((3, 200, 90))).astype(dtype), (9 * rng.random((90, 80))).astype(dtype)
    _, gram, *_ = check(f, a, b, library_calls=0)
    assert (gram == gram.T).all()


def messages(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return {str(warning.message).partition(" encountered")[0] for warning in caught}


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: (a * b - b) * 2 if a < b else a + b,
        lambda a, b: a / b,
        lambda a, b: np.log(a) + np.sqrt(b),
        lambda a, b: float(a) * float(b) - float(a),
    ],
    ids=["sums", "quotient", "functions", "python floats"],
)
def test_scalars_warn_as_in_numpy(body):
    def f(x):
        return body(x[0], x[1])

    compiled = native(f)
    for pair in [
        (1, 2),
        (1, 0),
        (0, 0),
        (-1, 4),
        (1e200, 1e300),
        (math.nan, 1),
        (math.inf, -math.inf),
    ]:
        x = np.array(pair, dtype=float)
        assert messages(compiled, x) == messages(f, x), pair


def test_warnings_are_issued_before_errstate_changes():
    def f(x):
        loud = 1 / x[0]
        with np.errstate(all="ignore"):
            quiet = x[0] / x[0]
        return loud, quiet

    assert messages(native(f), np.zeros(1)) == {"divide by zero"}
