"""How the NumPy dialect sorts calls, and what it tells the graph about them."""

import operator
import sys
import types

import attrs
import coverage_table
import numpy as np
import pytest
from expansions import Tracer, trace, value_for

from framefuse.graph import ops
from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import BOOL, INERT, INT, OBJECT, ArrayType
from framefuse.tracer.dialects.numpy import DIALECT
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS

X = np.arange(12.0).reshape(3, 4)


def primitives(traced):
    return [primitive.op for node in traced.nodes for primitive in node.call.expansion]


def test_knows_the_library_and_nothing_else():
    ours = np.sum, np.add.reduce, np.float32, np.ndarray, np.linalg.inv, np.fft.fft, np.random.rand
    assert all(map(DIALECT.knows, (*ours, np.ma.average, np.emath.sqrt)))
    assert not any(map(DIALECT.knows, (len, operator.add, np.errstate, primitives, [].append, 3)))


def test_a_call_is_one_node_with_the_users_arguments():
    traced = trace("np.var(x, axis=0)", {"x": X})
    (node,) = traced.nodes
    assert node.call.target is np.var
    assert (node.args, node.kwargs) == ((traced.inputs["x"],), {"axis": 0})


def test_constants_fold_but_never_to_an_array():
    assert not trace("np.sqrt(2 * np.pi), np.finfo(x.dtype).eps, x.shape", {"x": X}).nodes
    assert isinstance(trace("np.sqrt([1, 2])", {}).result, Value)
    assert isinstance(trace("np.log(0.0)", {}).result, Value)  # its warning comes on every call


@pytest.mark.parametrize(
    "source",
    [
        "np.seterr(all='raise')",
        "np.save('file', x)",
        "np.apply_along_axis(len, 0, x)",
        "np.piecewise(x, [x > 0], [abs])",
        "np.random.shuffle([1, 2])",
        "x.resize(3)",
        "x.base",
        "x[np.int64(x[0, 0]) :].tofile('file')",
    ],
)
def test_refusals(source):
    with pytest.raises(NoRule):
        trace(source, {"x": X})


def test_a_failed_call_leaves_nothing_behind():
    builder, index = Builder(), value_for(np.int32(0), "static")
    with pytest.raises(WouldRaise):
        DIALECT.call(builder, operator.getitem, [value_for(X, "static"), (index, 9)], {})
    assert not builder.nodes


def test_objects_are_refused_unless_inert():
    builder, x, data = Builder(), value_for(X, "static"), Value(INERT)
    with pytest.raises(NoRule):
        DIALECT.call(builder, np.add, [x, Value(OBJECT)], {})
    assert DIALECT.call(builder, operator.add, [x, data], {}).type == INERT
    assert DIALECT.call(builder, len, [data], {}).type == INT
    assert DIALECT.call(builder, operator.truth, [data], {}).type == BOOL
    assert DIALECT.call(builder, operator.iadd, [x, data], {}) is x
    assert builder.nodes[-1].writes == (x,)
    DIALECT.call(builder, np.ndarray.sort, [data], {})
    assert builder.nodes[-1].writes == (data,)


def test_strict_float_errors_leave_arithmetic_to_numpy():
    builder = Builder()
    builder.float_errors_raise = True
    traced = trace("x[1:] / 2, x > 0, x.sum(), x.max()", {"x": X}, builder=builder)
    assert [node.call.expansion is None for node in traced.nodes] == [0, 1, 0, 1, 0]
    assert traced.result[0].type.shape == (2, 4)


def test_selections_by_one_mask_share_their_length_until_it_changes():
    samples = {"x": X, "m": X > 3}
    before, again, after = trace("a = x[m]; b = x[m]; m[0] = True; a, b, x[m]", samples).result
    assert before.type.shape == again.type.shape != after.type.shape


def test_proved_indices_need_no_check():
    x, names = value_for(X, "static"), {"i": Value(INT, Symbol(lower=1, upper=2))}
    builder = Builder()
    row = Tracer({"x": x, **names}, builder).run("x[i, :i]")
    assert row.type.shape == (names["i"].size,)
    assert not any(node.call.can_fail for node in builder.nodes)
    assert ops.CHECK in primitives(trace("x[i]", {"x": X, "i": 1}, "data"))


@pytest.mark.parametrize(("stop", "guarded"), [(2, True), (30, False), (-1, False)])
def test_a_slice_is_guarded_only_when_it_needs_no_clamping(stop, guarded):
    guards = []
    trace("x[:stop]", {"x": X, "stop": stop}, "symbolic", Builder(guards.append))
    assert bool(guards) == guarded


def test_library_results_have_known_lengths_where_a_rule_gives_them():
    spectrum, inverse = trace("np.fft.rfft(x), np.linalg.inv(x[:, :3])", {"x": X}).result
    assert (spectrum.type.dtype, spectrum.type.shape) == (np.complex128, (3, 3))
    assert (inverse.type.shape, inverse.type.strides) == ((3, 3), (3, 1))


def test_tracing_leaves_random_streams_alone():
    generator = np.random.default_rng(0)
    before = np.random.get_state()[1].copy(), generator.bit_generator.state
    traced = trace("np.random.seed(5), np.random.rand(3), rng.normal(size=2)", {"rng": generator})
    assert all(node.call.effect for node in traced.nodes)
    assert (before[0] == np.random.get_state()[1]).all()
    assert before[1] == generator.bit_generator.state


@pytest.fixture
def on_device(monkeypatch):
    """Traces a line over CuPy arrays, with a module that has two of CuPy's names."""
    cupy = types.ModuleType("cupy")
    exec("class ndarray: pass\ndef zeros(*args): pass\ndef sqrt(*args): pass", vars(cupy))
    monkeypatch.setitem(sys.modules, "cupy", cupy)

    def device_value(sample):
        return Value(attrs.evolve(value_for(sample, "static").type, library="cupy", device="cuda"))

    def run(source):
        builder = Builder()
        names = {"np": np, "cupy": cupy, "x": device_value(X), "i": device_value(np.arange(2))}
        return Tracer(names, builder).run(source), builder.nodes

    return run


def test_cupy_gives_arrays_where_numpy_gives_scalars(on_device):
    results, _ = on_device("np.sum(x), x[0, 0], x[0, 0] + 1, cupy.sqrt(2.0), np.median(x)")
    assert {result.type for result in results} == {ArrayType(X.dtype, (), (), "cupy", "cuda")}
    assert on_device("cupy.zeros(3)")[0].type.device == "cuda"
    assert on_device("float(x[0, 0])")[0].type.cls is float


def test_cupy_wraps_index_arrays(on_device):
    _, (node,) = on_device("x[i]")
    assert not node.call.can_fail


def test_cupy_takes_numpy_index_arrays(on_device):
    picked, nodes = on_device("rows = np.arange(2); x[0] = 1; x[rows, i]")
    assert picked.type.device == "cuda"
    assert ops.IOTA in [primitive.op for primitive in nodes[-1].call.expansion]
    picked, nodes = on_device("rows = np.arange(2); rows[0] = 1; x[rows, i]")
    assert (picked.type.device, nodes[-1].call.expansion) == ("cuda", None)


@pytest.mark.parametrize("source", ["x + np.ones(4)", "np.asarray(x)"])
def test_cupy_and_numpy_arrays_do_not_mix(on_device, source):
    with pytest.raises(NoRule):
        on_device(source)


@pytest.mark.parametrize(
    "call", ["arange({})", "zeros({})", "triu_indices(3, {})", "linspace(0, 1, {})", "eye({})"]
)
def test_a_count_on_the_device_does_not_put_the_result_there(on_device, call):
    with pytest.raises(NoRule, match="does not hand"):
        on_device("np." + call.format("i[1]"))


def test_numpy_hands_cupy_the_calls_that_dispatch(on_device):
    results, _ = on_device("np.roll(x, i[1]), np.where(True, 0, x), np.add.accumulate(x)")
    assert {result.type.library for result in results} == {"cupy"}


def test_coverage_table_finds_a_lowered_call_for_every_rule():
    tables = dict(coverage_table.sections())
    levels = {name: cpu for name, (cpu, _) in tables["Functions"].items()}
    assert [levels[name] for name in ("sum", "unique", "save")] == [
        "lowered",
        "library call",
        "break",
    ]
    assert not [name for name in levels if name in EXPANSIONS and levels[name] != "lowered"]
