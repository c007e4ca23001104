"""Each rule for Python's numbers, compiled and compared with Python on the values at the edges."""

import cmath
import itertools
import math
import operator as op

import numpy as np
import pytest
from checks import check

from framefuse.backends.c import compile_graph
from framefuse.graph import ops
from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Graph, Node, Region, Value, leaves
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import BOOL, INT, ScalarType
from framefuse.graph.verify import verify
from framefuse.tracer.dialects.python import DIALECT, range_length, select

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # ~True, complex(1j, 1j)

SAMPLES = {
    bool: [False, True],
    int: [0, 1, -1, 2, -7, 63, 64, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)],
    float: [
        0.0,
        -0.0,
        0.5,
        -1.0,
        2.5,
        -7.5,
        2.0**53,
        2.0**63,
        1e308,
        math.inf,
        -math.inf,
        math.nan,
    ],
    complex: [0j, 1 + 0j, 3 - 4j, -0.5 + 2.5j, complex(-0.0, 1e-3)],
}
UNARY = [
    *(
        op.neg,
        op.pos,
        op.invert,
        op.index,
        op.truth,
        op.not_,
        abs,
        bool,
        int,
        float,
        complex,
        round,
    ),
    *(math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite, math.fabs),
    *(math.sqrt, math.exp, math.log, math.log1p, math.sin, math.acos, math.atanh, math.degrees),
    *(math.frexp, math.isqrt, int.bit_length, int.bit_count, cmath.phase, cmath.exp),
]
BINARY = [
    *(op.add, op.sub, op.mul, op.truediv, op.floordiv, op.mod, divmod, op.and_, op.or_, op.xor),
    *(op.eq, op.ne, op.lt, op.ge, op.rshift, min, max, complex),
    *(math.atan2, math.copysign, math.fmod, math.log, math.pow, math.gcd, math.lcm, cmath.rect),
]
EXPLOSIVE = [op.pow, op.lshift]  # only small right operands have a result that fits in memory


def compiled_calls(targets, operands):
    """A function of (position of a target, *values), and the targets that it has rules for."""
    values = [Value(ScalarType(x)) if isinstance(x, type) else x for x in operands]
    choice, builder, kept = Value(INT), Builder(), []
    for target in targets:
        arm = Builder()
        try:
            result = DIALECT.call(arm, target, values, {})
        except (NoRule, WouldRaise):
            continue
        arm.emit(ops.EXIT, *leaves(result), index=0)
        chosen = DIALECT.call(builder, op.eq, (choice, len(kept)), {})
        builder.nodes.append(
            Node(ops.IF, (chosen,), {"expected": True}, region=Region((), arm.nodes))
        )
        kept.append(target)
    builder.emit(ops.EXIT, index=1)
    graph = Graph(Region((choice, *(x for x in values if isinstance(x, Value))), builder.nodes))
    verify(graph)
    return compile_graph(graph, ()), kept


def outcome(function, *args):
    try:
        return [repr(leaf) for leaf in leaves(function(*args))]
    except (ArithmeticError, ValueError) as error:
        return repr(error)


def compare_with_python(targets, *operands):
    native, kept = compiled_calls(targets, operands)
    assert kept
    for args in itertools.product(*(SAMPLES[x] if isinstance(x, type) else [x] for x in operands)):
        inputs = [arg for arg, x in zip(args, operands) if isinstance(x, type)]
        for position, target in enumerate(kept):
            if target not in EXPLOSIVE or type(args[1]) is not int or args[1] < 100:
                got = outcome(lambda *given: native(*given)[1:], position, *inputs)
                assert got == outcome(target, *args), (target, args)


@pytest.mark.parametrize("cls", SAMPLES)
def test_unary(cls):
    compare_with_python(UNARY, cls)


@pytest.mark.parametrize(
    "operands",
    [
        *[(int, int), (float, float), (complex, complex), (bool, bool), (bool, int)],
        *[(int, float), (float, int), (complex, float), (float, complex)],
        *[
            (int, 3),
            (int, -1),
            (int, 2**64),
            (2**60 + 1, float),
            (float, 0.5),
            (complex, 3),
            (2, int),
        ],
    ],
    ids=repr,
)
def test_binary(operands):
    compare_with_python(BINARY + EXPLOSIVE, *operands)


def test_modular_power():
    compare_with_python([pow], int, 2**40 + 3, int)
    compare_with_python([pow], 3, int, 2**61 - 1)


@pytest.mark.parametrize("step", [int, 1, 3, -2])
def test_range_length(step):
    native, _ = compiled_calls([range_length], (int, int, step))
    for start, stop, by in itertools.product(range(-5, 6), range(-5, 6), [1, 3, -2]):
        if step in (int, by):
            assert native(0, start, stop, *[by] * (step is int)) == (0, len(range(start, stop, by)))


def test_ordinary_numbers_stay_native(hand_overs):
    for operands in ((7, 3), (7.5, 3.0), (7, 3.0), (3 - 4j, 1j)):
        native, kept = compiled_calls(BINARY + EXPLOSIVE, [type(x) for x in operands])
        for position, target in enumerate(kept):
            assert native(position, *operands)[1:] == tuple(leaves(target(*operands)))
    assert not hand_overs


def test_bounds_prove_checks_needless():
    builder, x = Builder(), Value(INT)
    byte = DIALECT.call(builder, op.and_, (x, 0xFF), {})
    scaled = DIALECT.call(builder, op.mul, (byte, 1000), {})
    DIALECT.call(builder, op.floordiv, (x, DIALECT.call(builder, op.add, (scaled, 1), {})), {})
    assert not any(node.call.can_fail for node in builder.nodes)
    assert DIALECT.call(builder, op.lt, (byte, 256), {}) is True
    either = DIALECT.call(builder, select, (Value(BOOL), byte, 300), {})
    assert (either.size.lower, either.size.upper) == (0, 300)


def test_nothing_is_guarded_and_lengths_from_data_are_compared_at_run_time():
    guards = []
    builder, n, length = Builder(guards.append), Value(INT, Symbol(hint=5)), Symbol(lower=0)
    DIALECT.call(builder, op.mod, (7, n), {})
    assert not guards
    assert DIALECT.call(builder, op.sub, (n, n), {}) == 0
    same = DIALECT.call(builder, op.eq, (Value(INT, length), Value(INT, length)), {})
    assert isinstance(same, Value)


@pytest.mark.parametrize("byte", [0, 1, 127, 255])
def test_a_byte_is_shifted_by_any_count(byte, generated):
    def shifts(data, counts):
        last = 0
        for count in counts:
            last = int(data[0]) << int(count)
            data[1] ^= last % 251
        return last

    for top in (54, 55, 56, 57, 62, 63, 64, 70):
        check(shifts, np.array([byte, 0], np.uint8), np.arange(top - 39, top + 1))
    check(shifts, np.array([byte, 0], np.uint8), np.arange(38, -2, -1), raises=ValueError)
    assert "ff_python_short_shift" in generated()


def test_a_product_without_bounds_is_shifted():
    check(lambda x: int(x[0]) * int(x[1]) * int(x[2]) * int(x[3]) << int(x[4]), np.arange(1, 6))
