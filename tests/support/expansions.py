"""Runs a line of code through the dialect and the reference interpreter, and through NumPy."""

import ast
import operator
import warnings

import attrs
import numpy as np

from framefuse.graph import ops
from framefuse.graph.aliases import Aliases
from framefuse.graph.builder import Builder, WouldRaise
from framefuse.graph.ir import Graph, Node, Region, Value, leaves
from framefuse.graph.reference import CheckFailed, Interpreter
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import INT, ArrayType, ObjectType, ScalarType, contiguous_strides
from framefuse.graph.verify import verify
from framefuse.tracer.dialects.numpy import DIALECT

_OPERATORS = dict(
    pair.split(":")
    for pair in """
    Add:add Sub:sub Mult:mul Div:truediv FloorDiv:floordiv Mod:mod Pow:pow MatMult:matmul
    LShift:lshift RShift:rshift BitAnd:and BitOr:or BitXor:xor USub:neg UAdd:pos Invert:invert
    Not:not Eq:eq NotEq:ne Lt:lt LtE:le Gt:gt GtE:ge
    """.split()
)
_TOLERANCE = {2: 4e-3, 4: 2e-5, 8: 1e-12, 16: 1e-12}


class Tracer:
    """Evaluates straight-line code, handing the dialect what the real tracer would."""

    def __init__(self, names, builder):
        self.names, self.builder = names, builder

    def run(self, source):
        for statement in ast.parse(source).body:
            result = self.visit(statement)
        return result

    def visit(self, node):
        return node and getattr(self, type(node).__name__)(node)

    def apply(self, target, *args, **kwargs):
        ours = any(isinstance(x, Value | np.generic) for x in leaves((args, kwargs)))
        grid = target is operator.getitem and "index_tricks" in type(args[0]).__module__
        plain = target in (operator.getitem, len) and isinstance(args[0], tuple | list)
        if DIALECT.knows(target) or grid or (ours and not plain):
            return DIALECT.call(self.builder, target, args, kwargs)
        return target(*args, **kwargs)

    def operate(self, op, *operands, prefix=""):
        return self.apply(
            getattr(operator, f"__{prefix}{_OPERATORS[type(op).__name__]}__"), *operands
        )

    def store(self, target, value):
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        else:
            self.apply(operator.setitem, self.visit(target.value), self.visit(target.slice), value)

    def Expr(self, node):
        return self.visit(node.value)

    def Assign(self, node):
        self.store(node.targets[0], self.visit(node.value))

    def AugAssign(self, node):
        operands = self.visit(node.target), self.visit(node.value)
        self.store(node.target, self.operate(node.op, *operands, prefix="i"))

    def Name(self, node):
        return eval(node.id, self.names)

    def Constant(self, node):
        return node.value

    def Tuple(self, node):
        return tuple(map(self.visit, node.elts))

    def List(self, node):
        return list(map(self.visit, node.elts))

    def Slice(self, node):
        return slice(*map(self.visit, (node.lower, node.upper, node.step)))

    def Subscript(self, node):
        return self.apply(operator.getitem, self.visit(node.value), self.visit(node.slice))

    def Attribute(self, node):
        return self.apply(getattr, self.visit(node.value), node.attr)

    def UnaryOp(self, node):
        return self.operate(node.op, self.visit(node.operand))

    def BinOp(self, node):
        return self.operate(node.op, self.visit(node.left), self.visit(node.right))

    def Compare(self, node):
        return self.operate(node.ops[0], self.visit(node.left), self.visit(node.comparators[0]))

    def Call(self, node):
        args = list(map(self.visit, node.args))
        kwargs = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        if not isinstance(node.func, ast.Attribute):
            return self.apply(self.visit(node.func), *args, **kwargs)
        owner = self.visit(node.func.value)
        if not isinstance(owner, Value):
            return self.apply(getattr(owner, node.func.attr), *args, **kwargs)
        cls = getattr(owner.type, "cls", None) or np.ndarray
        return self.apply(getattr(cls, node.func.attr), owner, *args, **kwargs)


def value_for(sample, sizes):
    """An input. `sizes` is "static", "symbolic" (with hints) or "data" (ints have no hints)."""
    if type(sample) is int:
        return Value(INT, Symbol(hint=sample if sizes == "symbolic" else None))
    if isinstance(sample, np.random.Generator | np.random.RandomState):
        return Value(ObjectType(type(sample)))
    if not isinstance(sample, np.ndarray):
        return Value(ScalarType(type(sample)))
    shape, strides = sample.shape, tuple(step // sample.itemsize for step in sample.strides)
    if sizes == "symbolic":
        order = np.argsort([-step for step in strides], kind="stable").tolist()
        dense = strides == contiguous_strides(shape, order)
        shape = tuple(Symbol(hint=n, lower=2) if n > 1 else n for n in shape)
        strides = contiguous_strides(shape, order) if dense else [Symbol(hint=s) for s in strides]
    return Value(ArrayType(sample.dtype, shape, tuple(strides), writeable=sample.flags.writeable))


@attrs.define
class Traced:
    inputs: dict
    nodes: list
    result: object
    aliases: Aliases

    @property
    def library_calls(self):
        return sum(node.call.expansion is None for node in self.nodes)

    def run(self, samples):
        interpreter = Interpreter()
        for name, value in self.inputs.items():
            interpreter.bind(value, samples[name])
        interpreter.run(self.nodes)
        return _rebuild(self.result, interpreter.objects)


def _rebuild(result, objects):
    if isinstance(result, tuple | list):
        return getattr(type(result), "_make", type(result))(_rebuild(x, objects) for x in result)
    return objects[result] if isinstance(result, Value) else result


def trace(source, samples, sizes="static", builder=None, names=None):
    builder = builder or Builder()
    constants = {k: v for k, v in samples.items() if type(v) is int and sizes == "static"}
    inputs = {k: value_for(v, sizes) for k, v in samples.items() if k not in constants}
    result = Tracer({"np": np, **(names or {}), **constants, **inputs}, builder).run(source)
    used = [leaf for leaf in leaves(result) if isinstance(leaf, Value)]
    exit_node = Node(ops.EXIT, tuple(used), {"index": 0})
    graph = Graph(Region(tuple(inputs.values()), [*builder.nodes, exit_node]))
    verify(graph)
    return Traced(inputs, builder.nodes, result, Aliases(graph))


def _plain(source, names):
    *statements, last = ast.parse(source).body
    exec(compile(ast.Module(statements, []), "<row>", "exec"), names)
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), "<row>", "eval"), names)
    return exec(compile(ast.Module([last], []), "<row>", "exec"), names)


def _observe(run):
    np.random.seed(0)
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter("always")
        try:
            result = run()
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
            result = error
    return result, {str(w.message).split(" encountered")[0] for w in log}


def check_row(source, make_samples, sizes="static", *, lowered=False, names=None):
    """Results, arguments afterwards, aliasing, errors and warnings all agree with NumPy's."""
    wanted = sorted({n.id for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Name)})
    theirs, ours, before = (make_samples(wanted) for _ in range(3))
    expected, warned = _observe(lambda: _plain(source, {"np": np, **(names or {}), **theirs}))
    raised = isinstance(expected, Exception)
    try:
        traced = trace(source, ours, sizes, names=names)
        found, our_warnings = _observe(lambda: traced.run(ours))
    except WouldRaise:
        assert raised, "WouldRaise, but NumPy does not raise"
        return
    except CheckFailed:
        assert raised or warned or not lowered, "a check failed, but NumPy does not complain"
        return
    if raised or isinstance(found, Exception):
        assert type(found) is type(expected), f"{found!r} instead of {expected!r}"
        return
    assert not (lowered and traced.library_calls) or warned, "left to the library"
    assert our_warnings == warned, f"warned {our_warnings}, not {warned}"
    _compare(expected, found, theirs, ours)
    for name, sample in theirs.items():
        if isinstance(sample, np.ndarray):
            _same_values(sample, ours[name])
            _check_declarations(traced, traced.inputs[name], ours[name], before[name], found)


def _check_declarations(traced, argument, array, original, found):
    """The graph owns up to every write to this argument, and to every result that shares it."""
    if array.tobytes() != original.tobytes():
        written = [value for node in traced.nodes for value in node.writes]
        assert any(traced.aliases.may_alias(argument, value) for value in written)
    for value, result in zip(leaves(traced.result), leaves(found), strict=False):
        if isinstance(result, np.ndarray) and np.shares_memory(result, array):
            assert traced.aliases.may_alias(argument, value)


def _compare(expected, found, theirs, ours):
    assert type(found) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(expected, found, strict=True):
            _compare(*pair, theirs, ours)
    elif isinstance(expected, np.ndarray):
        _same_values(expected, found)
        assert _layout(found) == _layout(expected)
        assert _aliasing(found, ours) == _aliasing(expected, theirs)
    elif isinstance(expected, np.generic | float | complex):
        _same_values(np.asarray(expected), np.asarray(found))
    else:
        assert found == expected


def _layout(array):
    steps = [step for step, n in zip(array.strides, array.shape) if n > 1 and array.size]
    return steps, array.__array_interface__["data"][1]


def _aliasing(array, samples):
    arrays = (sample for sample in samples.values() if isinstance(sample, np.ndarray))
    return [(array is sample, np.shares_memory(array, sample)) for sample in arrays]


def _same_values(expected, found):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected)
        return
    tolerance = _TOLERANCE[expected.real.dtype.itemsize]
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale)
