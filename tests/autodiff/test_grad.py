"""The interface of `grad` and `value_and_grad`, their corner cases and their errors."""

import collections
import functools
import inspect
import math

import numpy as np
import pytest
from gradients import check_gradient
from numpy.testing import assert_allclose, assert_array_equal

import framefuse
from framefuse import GradientError, grad, value_and_grad

X = np.array([0.5, -1.0, 2.0])
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def replay_by_default():
    with framefuse.config.patch(backend="eager"):
        yield


def scaled(x, scale=2.0):
    return np.sum(np.sin(x) * scale)


def test_argnums_and_keywords():
    assert_allclose(grad(scaled)(X, scale=3.0), 3 * np.cos(X))
    assert_allclose(grad(scaled, -1)(X, 3.0), np.sin(X).sum())
    value, (by_scale, by_x) = value_and_grad(scaled, [1, 0])(X, 3.0)
    assert (type(value), type(by_scale)) == (np.float64, float)
    assert_allclose([value, by_scale, *by_x], [scaled(X, 3), np.sin(X).sum(), *3 * np.cos(X)])


def test_a_gradient_has_the_structure_and_types_of_its_argument():
    def fn(p):
        return (p["a"] * p["b"][0].left).sum() + p["b"][0].right ** 2

    single = X.astype(np.float32)[::-1]
    found = grad(fn)({"a": single, "b": [Pair(2.0, np.float32(3))], "c": np.ones(()), "d": None})
    assert [*found] == ["a", "b", "c", "d"]
    assert_array_equal(found["a"], np.full(3, 2, np.float32), strict=True)
    assert found["b"] == [Pair(1.5, 6.0)]
    assert [*map(type, found["b"][0])] == [float, np.float32]
    assert_array_equal(found["c"], np.zeros(()), strict=True)
    assert found["d"] is None


def test_gradients_share_no_memory():
    first, second = grad(lambda x, y: (x + y).sum(), (0, 1))(X, X)
    assert_array_equal([first, second], np.ones((2, 3)))
    assert not np.shares_memory(first, second)


def test_the_same_array_elsewhere_is_a_constant():
    assert_array_equal(grad(lambda x, y: x @ y + x @ X)(X, X), 2 * X)


def test_auxiliary_results():
    def fn(x):
        return x @ x, {"largest": x.max()}

    found, extra = grad(fn, has_aux=True)(X)
    assert_array_equal(found, 2 * X)
    assert extra == {"largest": 2.0}
    assert value_and_grad(fn, has_aux=True)(X)[0] == (5.25, extra)


def test_any_callable():
    class Model:
        def __call__(self, x):
            return scaled(x)

        slope = grad(lambda self, x: scaled(x), 1)

    for fn in (Model(), Model().__call__, functools.partial(scaled), framefuse.compile(scaled)):
        assert_allclose(grad(fn)(X), 2 * np.cos(X))
    assert_allclose(Model().slope(X), 2 * np.cos(X))
    assert_allclose(grad(math.sin)(1.0), math.cos(1))
    assert_array_equal(grad(np.sum)(X), np.ones(3))


def test_it_is_cached_by_guards():
    for scale in (1.0, 2.0, 3.0):
        assert_allclose(grad(lambda x, s=scale: scaled(x, s))(X), scale * np.cos(X))
    assert framefuse.stats().graphs == 1
    for length in range(2, 7):
        assert_array_equal(grad(scaled)(np.zeros(length)), np.full(length, 2))
    assert framefuse.stats().graphs == 3


def test_inside_a_compiled_function():
    def descend(x):
        for _ in range(40):
            x -= 0.1 * grad(scaled)(x, 1.5) * grad(math.sin)(1.0)
        return x

    want = descend(X.copy())
    framefuse.reset()
    assert_allclose(framefuse.compile(descend, backend="c", fullgraph=True)(X.copy()), want)
    assert (framefuse.stats().graphs, framefuse.stats().library_calls) == (1, 0)


def test_each_compiled_gradient_has_a_cache_of_its_own():
    with framefuse.config.patch(recompile_limit=1):
        for fn in (lambda x: x.sum(), lambda x: x.prod()):
            framefuse.compile(grad(fn))(X)
    assert (framefuse.stats().graphs, framefuse.stats().fallbacks) == (2, 0)


def test_it_is_replayed_where_nothing_is_compiled():
    with framefuse.config.patch(backend="c", disable=True):
        assert_allclose(framefuse.compile(grad(scaled))(X), 2 * np.cos(X))
    with framefuse.config.patch(backend="c", recompile_limit=1):
        assert_allclose(grad(scaled)(X[::-1]), 2 * np.cos(X[::-1]))
    assert framefuse.stats().kernels == 0


def test_it_survives_a_failing_backend():
    fn = framefuse.compile(scaled, backend=lambda graph, inputs: 1 / 0)
    with framefuse.config.patch(suppress_errors=True), pytest.warns(framefuse.FramefuseWarning):
        assert_allclose(grad(fn)(X), 2 * np.cos(X))


def test_effects_happen_once(capsys):
    seen = []

    def fn(x):
        for step in range(20):
            x = np.sin(x)
            seen.append(x[0])
            if step == 19:
                print(f"{np.histogram(x, [0, 1])[0]} {x[0]:.2f}")
        return x.sum()

    grad(fn)(X)
    assert (len(seen), capsys.readouterr().out) == (20, "[2] 0.30\n")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * x).sum(0)[1],
        lambda x: np.sum(x * x, axis=(0,), keepdims=True)[0, 2],
        lambda x: x[:, :2].sum(),
        lambda x: x.sum(where=x > 0.5),
    ],
)
def test_float16_sums_across_rows_keep_numpys_rounding(fn):
    x = np.random.default_rng(0).random((3000, 4)).astype(np.float16)
    value, found = value_and_grad(fn)(x)
    assert value == fn(x)
    assert_array_equal(found, grad(fn)(x.astype(float)).astype(np.float16), strict=True)


def test_second_derivatives():
    def orbit(x):
        u, step = x.copy(), 1.0
        for _ in range(20):
            u[1:] += 0.1 * np.sin(u[:-1]) * u[1:]
        while step > 0.01:
            u, step = u * np.cos(step * u[0]), step * 0.7
        return u.prod() + u.max()

    check_gradient(lambda x: grad(orbit)(x) @ X, X)
    assert_allclose(grad(grad(grad(math.sin)))(1.0), -math.cos(1))
    assert grad(grad(lambda x: (x * math.exp(x)) ** 2))(0.0) == 2  # where the adjoint is zero
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(2.0) == 1


@pytest.mark.parametrize(
    ("fn", "x", "want"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [4, 0, -1], [0.25, 0, 0]),
        (lambda x: np.nansum((x - np.array([1, np.nan])) ** 2), [3, 3], [4, 0]),
        (lambda x: np.linalg.norm(x) + abs(x).sum() + np.hypot(*x), [0, 0], [0, 0]),
        (lambda x: np.sqrt((x[:, None] - x) ** 2).sum(), [0, 1], [-2, 2]),
        (lambda x: x.max() + np.maximum(x, 1).sum(), [1, 1, 0], [1, 1, 0]),
        (lambda x: x.prod(), [0, 2, 3], [6, 0, 0]),
        (lambda x: np.sqrt(x).sum(), [0, 1], [np.inf, 0.5]),
        (lambda x: x.sum() + np.nan_to_num(x[x > 5].mean()), [1, 2], [1, 1]),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_corners(fn, x, want):
    assert_array_equal(grad(fn)(np.array(x, float)), want)


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_the_function_raises_its_own_exceptions(backend):
    def fn(x, positions):
        if x[0] > 9:
            raise KeyError("large")
        return sum(x[k] ** 2 for k in positions) + 1 / float(x[1])

    gradient = framefuse.compile(grad(fn), backend=backend)
    assert_allclose(gradient(X, np.array([0, -1])), [1, -1, 4])
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        gradient(X, np.array([0, 3]))
    with pytest.raises(ZeroDivisionError):
        gradient(0 * X, np.array([0, 1]))
    with pytest.raises(KeyError, match="large"):
        gradient(X + 10, np.array([0, 1]))


def test_replay_takes_over_from_native_code():
    def fn(x):
        count = 1
        for _ in range(70):
            count *= 3  # beyond 64 bits
            x = np.sin(x) * (1 + count % 5 / 10)
        return x.sum()

    check_gradient(fn, X, backend="c")


def writes_to_its_argument(x):
    view = x[1:]
    view *= 2  # here
    return x.sum()


def has_no_rule(x):
    return np.i0(2 * x).sum()  # here


def has_no_rule_for_an_option(x):
    return np.quantile(x, 0.3, method="nearest")  # here


def loses_its_type(x):
    return np.linalg.eigvals(np.diag(x)).real.sum()  # here


def breaks(x):
    framefuse.graph_break()  # here
    return x.sum()


def uses_bits(x):
    return (x.view(np.int64) + 1).view(float).sum()  # here


def writes_through_a_second_name(x):
    first, second = x * 2, x * 3
    either = first if x[0] > 0 else second
    either[0] = 0  # here
    return first.sum()


def pops(x):
    stack = []
    for k in range(2000):
        stack.append(x[k % 3])
    stack.pop(3)  # here
    return sum(stack)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (writes_to_its_argument, "it writes to an argument"),
        (has_no_rule, "numpy.i0 has no gradient rule"),
        (has_no_rule_for_an_option, "numpy.quantile has no gradient rule for these arguments"),
        (loses_its_type, "not a real scalar"),
        (breaks, "a graph break: graph_break"),
        (uses_bits, "viewed as another dtype"),
        (writes_through_a_second_name, "a second name"),
        (pops, "a Python container"),
    ],
)
def test_a_refusal_names_the_line(fn, words):
    lines, first = inspect.getsourcelines(fn)
    line = first + next(k for k, text in enumerate(lines) if "# here" in text)
    x = X.copy()
    for gradient in (grad(fn), framefuse.compile(grad(fn))):
        with pytest.raises(GradientError, match=f"test_grad.py:{line}, .*{words}"):
            gradient(x)
    assert_array_equal(x, X)


@pytest.mark.parametrize(
    ("gradient", "argument", "words"),
    [
        (grad(np.sin), X, r"the result is an array of float64 and shape \(3,\)"),
        (grad(lambda x: (x, x)), 1.0, "the result is of type tuple"),
        (grad(lambda x: None), 1.0, "the result is of type NoneType"),
        (grad(np.argmax), X, "the result is of type int64"),
        (grad(lambda x: x * 1j), 1.0, "the result is of type complex"),
        (grad(scaled), 3, r"test_grad.py:\d+, in scaled: .* argument 0 is of type int"),
        (grad(scaled), {"w": [X, np.arange(2)]}, r"argument 0\['w'\]\[1\] is an array of int64"),
        (grad(scaled, 1), X, "argnums is 1"),
        (grad(scaled, (0, -1)), X, "names an argument twice"),
        (grad(scaled, has_aux=True), X, "does not return a pair"),
    ],
)
def test_bad_arguments_and_results(gradient, argument, words):
    with pytest.raises(GradientError, match=words):
        gradient(argument)


def test_bad_calls_of_grad_itself():
    with pytest.raises(TypeError, match="expects a callable"):
        grad(X)
    with pytest.raises(TypeError, match="argnums must be"):
        grad(scaled, "x")


def test_compiled_code_raises_only_when_it_gets_there():
    @framefuse.compile
    def fn(x):
        return grad(has_no_rule)(x) if x[0] > 1 else x

    assert fn(X) is X
    with pytest.raises(GradientError, match="i0"):
        fn(X + 1)


def test_a_function_that_handles_an_exception_is_refused():
    def fn(x, k):
        try:
            return x[k] ** 2
        except IndexError:
            return x[0]

    assert_array_equal(grad(fn)(X, np.int64(2)), [0, 0, 4])
    with pytest.raises(GradientError, match="handled an exception"):
        grad(fn)(X, np.int64(7))
