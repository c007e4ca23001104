"""A backend that interprets planned graphs, as awkwardly as their contract allows.

Parallel loops run backwards, new memory holds rubbish, every index is checked, and a term is
evaluated only once for each value of its symbols.
"""

import itertools
import math
import operator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.planner import plan
from framefuse.backends.plan.target import Target
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Value
from framefuse.graph.replay import call_function
from framefuse.graph.sizes import AXES, Condition, Symbol
from framefuse.graph.types import ArrayType, ScalarType
from framefuse.graph.verify import verify

GPU_LIKE = Target(
    nested_loops=False, scratch_bytes=0, store_cost=200, scalar_limit=0, splits_borders=False
)

ARITHMETIC = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "wrap": lambda index, extent: index + extent if index < 0 else index,
}
RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
FUNCTIONS = {
    "cast": lambda x: x,
    "where": lambda condition, x, y: x if condition else y,
    "clip": np.clip,
    "real": np.real,
    "imag": np.imag,
    "make_complex": complex,
    "mantissa": lambda x: np.frexp(x)[0],
    "exponent": lambda x: np.frexp(x)[1],
    "erf": math.erf,
    "erfc": math.erfc,
    "lgamma": math.lgamma,
}
PYTHON_OPS = {
    "checked_add": operator.add,
    "checked_subtract": operator.sub,
    "checked_multiply": operator.mul,
    "checked_left_shift": operator.lshift,
    "checked_power": operator.pow,
    "checked_floor_divide": operator.floordiv,
    "float_to_int": int,
    "exact_float": float,
    "exact_difference": lambda n, x: math.nan if x != x else float((n > x) - (n < x)),
    "complex_divide": operator.truediv,
    "libm": lambda *args, function: getattr(math, function)(*args),
}


class Planned:
    """The backend. It keeps the plans that it made."""

    def __init__(self, target=None):
        self.target = target or Target()
        self.plans = []

    def __call__(self, graph, example_inputs):
        planned = plan(graph, self.target)
        verify(planned)
        self.plans.append(planned)
        return lambda *inputs: Machine().run(planned, inputs)

    def nodes(self, op):
        return [node for graph in self.plans for node in graph.nodes if node.op is op]

    @property
    def kernels(self):
        return [node.kwargs["kernel"] for node in self.nodes(KERNEL)]


class Leave(Exception):
    """A jump to `args[0]` with the values `args[1]`, or with no label the graph's result."""


def compute(op, operands, dtype):
    result = np.asarray((op.ufunc or FUNCTIONS[op.name])(*operands))
    if result.dtype.kind == "c" and dtype.kind not in "cb":
        result = result.real
    return result.astype(dtype)[()]


def allocate(shape, strides, dtype):
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    array = np.full([shape[axis] for axis in order], 77, dtype)
    return array.transpose(np.argsort(order)).copy("K") if order else array


def in_range(array, index):
    assert all(0 <= i < n for i, n in zip(index, array.shape, strict=True)), (index, array.shape)
    return index


class Machine:
    def __init__(self):
        self.values = {}
        self.symbols = {}

    def run(self, graph, inputs):
        try:
            self.region(graph.body, inputs)
        except Leave as leave:
            return leave.args[1]

    def get(self, item):
        return self.values[item] if isinstance(item, Value) else item

    def size(self, size, leaf=None):
        def lookup(item):
            if isinstance(item, ir.Indirect):
                return int(leaf(item.term))
            return self.symbols[item] if isinstance(item, Symbol) else item

        return sizes.fold(size, lookup, lambda function, a, b: ARITHMETIC[function](a, b))

    def holds(self, condition, leaf=None):
        return RELATIONS[condition.relation](self.size(condition.size, leaf), 0)

    def bind(self, values, objects):
        """Whether the objects have the values' types."""
        fits = True
        for value, item in zip(values, objects, strict=True):
            self.values[value] = item
            found = [item] if isinstance(value.type, ScalarType) else []
            if isinstance(value.type, ArrayType) and item is not None:
                fits &= getattr(item, "dtype", None) == value.type.dtype
                found = [*item.shape, *(stride // item.itemsize for stride in item.strides)]
            for size, number in zip(value.sizes(), found):
                if isinstance(size, Symbol) and size not in self.symbols and number is not None:
                    self.symbols[size] = int(number)
        return fits

    def region(self, region, arguments=()):
        outer = dict(self.symbols)
        try:
            self.bind(region.params, arguments)
            for node in region.nodes:
                self.node(node)
        finally:
            self.symbols = outer

    def fail(self, node, how="resume", *extra):
        checkpoint = node.on_error
        resume = getattr(checkpoint.kwargs["checkpoint"], how)
        raise Leave(None, resume(*map(self.get, checkpoint.args), *extra))

    def node(self, node):
        args = [*map(self.get, node.args)]
        if node.op is ops.CALL:
            return self.call(node)
        if node.op is KERNEL:
            results = KernelRun(self, node.kwargs["kernel"]).results()
        else:
            handler = getattr(self, f"do_{node.op.name}", self.scalar)
            results = handler(node, *args)
        typed = [
            item if item is None or not isinstance(v.type, ScalarType) else v.type.cls(item)
            for v, item in zip(node.results, results or ())
        ]
        self.bind(node.results, typed)

    def call(self, node):
        error = None
        try:
            returned = call_function(node)(*map(self.get, node.operands()))
        except Exception as raised:
            error = raised
        if error is not None:
            self.fail(node, "resume_raising", error)
        results = (returned,) if len(node.results) == 1 else returned
        if not self.bind(node.results, results):
            self.fail(node, "resume_after", *results)

    def scalar(self, node, *args):
        assert not any(isinstance(arg, np.ndarray) for arg in args), node
        if node.op.kind is ops.Kind.ELEMENTWISE:
            return [compute(node.op, map(np.asarray, args), node.result.type.dtype)]
        try:
            result = PYTHON_OPS[node.op.name](*args, **node.kwargs)
            fits = type(result) is not int or -(2**63) <= result < 2**63
        except (ArithmeticError, ValueError):
            fits = False
        return [result] if fits and type(result) is node.result.type.cls else self.fail(node)

    def do_exit(self, node, *args):
        raise Leave(None, (node.kwargs["index"], *args))

    def do_jump(self, node, *args):
        raise Leave(node.label, args)

    def do_if(self, node, condition):
        if condition == node.kwargs["expected"]:
            self.region(node.region)

    def do_block(self, node, *arguments):
        try:
            self.region(node.region, arguments)
        except Leave as leave:
            if leave.args[0] is not node.label:
                raise
            return leave.args[1]

    def do_loop(self, node, trips, *carried):
        for counter in itertools.count() if trips is None else range(trips):
            carried = self.do_block(node, counter, *carried)
        return carried

    def do_check(self, node, condition):
        if not (self.holds(condition) if isinstance(condition, Condition) else condition):
            self.fail(node)

    def do_size(self, node):
        return [self.size(node.kwargs["size"])]

    def do_load(self, node, array):
        return [array[in_range(array, tuple(map(self.size, node.kwargs["index"])))]]

    def do_store(self, node, array, item):
        array[in_range(array, tuple(map(self.size, node.kwargs["index"])))] = item

    def layout(self, kind):
        return [*map(self.size, kind.shape)], [*map(self.size, kind.strides)]

    def do_empty(self, node):
        return [allocate(*self.layout(node.result.type), node.result.type.dtype)]

    def do_matmul(self, node, a, b):
        return [a @ b]

    def do_view(self, node, array):
        corner = dict.fromkeys(AXES[: node.result.type.ndim], 0)
        index = [self.size(sizes.substitute(size, corner)) for size in node.kwargs["index"]]
        return self.do_reinterpret(node, array, offset=sum(map(operator.mul, index, array.strides)))

    def do_reshape(self, node, array):
        return self.do_reinterpret(node, array, offset=0)

    def do_reinterpret(self, node, array, offset=None):
        kind = node.result.type
        shape, strides = self.layout(kind)
        offset = self.size(node.kwargs["offset"]) if offset is None else offset
        first = as_strided(array, (1,), (array.itemsize,)).view(np.uint8)
        moved = as_strided(first, (2, kind.dtype.itemsize), (offset, 1))[1].view(kind.dtype)
        strides = [stride * kind.dtype.itemsize for stride in strides]
        return [as_strided(moved, shape, strides, writeable=kind.writeable)]


class KernelRun:
    def __init__(self, machine, kernel):
        self.kernel = kernel
        self.machine = Machine()
        self.machine.values = {v: machine.values[v] for v in kernel.arrays + kernel.scalars}
        self.machine.symbols = {symbol: machine.symbols[symbol] for symbol in kernel.symbols}
        self.totals = {}
        self.cache = {}

    def results(self):
        kernel = self.kernel
        assert kernel.axes or sum(isinstance(s, ir.Loop) for s in kernel.body) <= 1
        return self.loop(ir.Loop(kernel.axes, kernel.body, scratch=kernel.scratch), kernel.results)

    def size(self, size):
        return self.machine.size(size, self.term)

    def loop(self, loop, results=()):
        for reduce in loop.body:
            if isinstance(reduce, ir.Reduce):
                self.totals[reduce] = reduce.start, None
        points = list(itertools.product(*(range(self.size(axis.extent)) for axis in loop.axes)))
        returned = []
        for point in points if loop.ordered else reversed(points):
            self.machine.symbols.update(zip((axis.index for axis in loop.axes), point))
            for array in loop.scratch:
                self.machine.values[array] = np.full(array.type.shape, 77, array.type.dtype)
            waiting = []
            for statement in loop.body:
                if isinstance(statement, ir.Loop):
                    self.store(waiting)
                    self.loop(statement)
                elif statement.where is None or self.term(statement.where):
                    self.statement(statement, waiting)
            returned = [*map(self.term, results)]
            self.store(waiting)
        return returned

    def statement(self, statement, waiting):
        value = self.term(statement.value)
        if isinstance(statement, ir.Store):
            assert value.dtype == statement.array.type.dtype
            waiting.append((statement, tuple(map(self.size, statement.index)), value))
            return
        old, position = self.totals[statement]
        is_first = statement.first is not None and self.term(statement.first)
        new = value if is_first else compute(statement.combine, (old, value), value.dtype)
        if statement.position is not None:
            here = self.size(statement.position)
            was_extreme, is_extreme = (x == new or x != x for x in (old, value))
            if is_extreme and (position is None or not was_extreme or here < position):
                position = here
        self.totals[statement] = new, position

    def store(self, waiting):
        for store, index, value in waiting:
            array = self.machine.values[store.array]
            if store.combine is not None:
                operands = (array[in_range(array, index)], value)[: store.combine.arity]
                value = compute(store.combine, operands, value.dtype)
            array[in_range(array, index)] = value
        waiting.clear()

    def term(self, term):
        key = term, *(self.machine.symbols[symbol] for symbol in term.symbols)
        if key not in self.cache:
            self.cache[key] = term.dtype.type(self.evaluate(term))
        return self.cache[key]

    def evaluate(self, term):
        match term:
            case ir.Constant() | ir.Scalar():
                return self.machine.get(term.value)
            case ir.Index():
                return self.size(term.size)
            case ir.Holds():
                return self.machine.holds(term.condition, self.term)
            case ir.Load():
                array = self.machine.values[term.array]
                return array[in_range(array, tuple(map(self.size, term.index)))]
            case ir.Select():
                return self.term(term.operands[1 if self.term(term.operands[0]) else 2])
            case ir.Total() | ir.Running():
                return self.totals[term.reduce][getattr(term, "position", False)]
        return compute(term.op, [*map(self.term, term.operands)], term.dtype)
