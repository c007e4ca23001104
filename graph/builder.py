"""How a dialect adds the user's calls to a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Call, Location, Node, Value, leaves
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Condition, Size
from framefuse.graph.types import INT, ArrayType, ObjectType, ScalarType, Type


class NoRule(Exception):
    """The call cannot stay in the graph; the message says why. The tracer breaks there."""


class WouldRaise(Exception):
    """The call is certain to raise. The tracer leaves it to the interpreter, which raises it."""


class Builder:
    """Appends nodes to `nodes`. A failed `call` leaves nothing behind.

    add_guard: told each condition on the inputs that tracing comes to rely on.
    float_errors_raise: `np.errstate` or a warning filter turns a float error into an exception,
    so a call that may signal one must be left to the library.
    """

    def __init__(self, add_guard: Callable[[Condition], None] = lambda condition: None) -> None:
        self.nodes: list[Node] = []
        self.location: Location | None = None
        self.float_errors_raise = False
        self._add_guard = add_guard
        self._guarded: set[Condition] = set()
        self._expanding = False

    def emit(self, op: Op, *args: Any, type: Type | None = None, **kwargs: Any) -> Any:
        """Add a primitive. Its result, if `type` is given, is returned."""
        results = () if type is None else (Value(type),)
        self.nodes.append(Node(op, args, kwargs, results, location=self.location))
        return results[0] if results else None

    def size_value(self, size: Size) -> Value:
        """A size as a Python int, inside an expansion."""
        value = Value(INT, size)
        self.nodes.append(Node(ops.SIZE, (), {"size": size}, (value,), location=self.location))
        return value

    def call(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        expand: Callable[[], Any],
    ) -> Any:
        """Add a call that is lowered to the primitives that `expand` emits.

        `expand` returns what the call does, with values in place of arrays and numbers, nested in
        tuples and lists. Where the call returns one of its operands, so does `expand`. A call made
        while expanding only adds to that expansion, so one rule can use another.
        """
        if self._expanding:
            return expand()
        outer, self.nodes, self._expanding = self.nodes, [], True
        try:
            returned = expand()
            expansion = self.nodes
        finally:
            self.nodes, self._expanding = outer, False
        if not expansion:
            return returned
        # For each value made here, the operand that it is a view of, if any.
        bases: dict[Value, Value | None] = {}
        for node in expansion:
            base = bases.get(node.aliases[0], node.aliases[0]) if node.aliases else None
            bases.update(dict.fromkeys(node.results, base))
        paths = {leaf: path for path, leaf in _paths(returned) if _is_among(leaf, bases)}
        written = (bases.get(value, value) for node in expansion for value in node.writes)
        call = Call(
            target,
            tuple(paths.values()),
            expansion,
            writes=tuple(dict.fromkeys(filter(None, written))),
            aliases=tuple(dict.fromkeys(filter(None, map(bases.get, paths)))),
            can_fail=any(map(can_fail, expansion)),
        )
        self._append(call, args, kwargs, tuple(paths))
        return returned

    def library_call(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        returns: Any,
        *,
        writes: Sequence[Value] = (),
        aliases: Sequence[Value] = (),
        effect: bool = False,
        can_fail: bool = True,
    ) -> Any:
        """Add a call that the library runs.

        `returns` nests types in tuples and lists, named tuples too. The same structure comes back
        with a new value for each type; anything else in it is passed through.
        """
        if self._expanding:
            raise NoRule(f"{getattr(target, '__name__', target)} has no expansion")
        paths: dict[Value, tuple[int, ...]] = {}

        def instantiate(item: Any, path: tuple[int, ...]) -> Any:
            if isinstance(item, ArrayType | ScalarType | ObjectType):
                value = Value(item)
                paths[value] = path
                return value
            if not isinstance(item, tuple | list):
                return item
            parts = [instantiate(part, (*path, index)) for index, part in enumerate(item)]
            return getattr(type(item), "_make", type(item))(parts)

        returned = instantiate(returns, ())
        call = Call(
            target, tuple(paths.values()), None, tuple(writes), tuple(aliases), effect, can_fail
        )
        self._append(call, args, kwargs, tuple(paths))
        return returned

    def _append(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], results: tuple[Value, ...]
    ) -> None:
        node = Node(ops.CALL, tuple(args), dict(kwargs), results, call=call, location=self.location)
        self.nodes.append(node)

    def decide(self, condition: Condition) -> bool | None:
        """Whether it holds: proved, or true of this call and guarded. None if the data decides."""
        known = condition.truth()
        if known is not None:
            return known
        value = sizes.hint(condition.size)
        if value is None:
            return None
        holds = bool(Condition(value, condition.relation).truth())
        fact = condition if holds else ~condition
        if fact not in self._guarded:
            self._guarded.add(fact)
            self._add_guard(fact)
            _tighten_bounds(fact)
        return holds

    def require(self, condition: Condition) -> None:
        """The call raises unless this holds. Where the data decides, emit a check."""
        holds = self.decide(condition)
        if holds is None:
            self.emit(ops.CHECK, condition)
        elif not holds:
            raise WouldRaise(f"{condition} does not hold")

    def specialise(self, size: Size) -> int:
        """The value of a size that follows from the inputs, guarded."""
        value = sizes.hint(size)
        if value is None:
            raise NoRule("a number that depends on the data is needed while tracing")
        self.decide(sizes.equal(size, value))
        return value


def can_fail(primitive: Node) -> bool:
    if primitive.op in (ops.GATHER, ops.SCATTER):
        indices = leaves(primitive.args[1 if primitive.op is ops.GATHER else 2 :])
        from_data = any(isinstance(index, Value) for index in indices)
        return from_data and primitive.kwargs.get("checked", True)
    return primitive.op.can_fail


def _is_among(leaf: Any, values: Mapping[Value, Any]) -> bool:
    return isinstance(leaf, Value) and leaf in values


def _paths(structure: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(structure, tuple | list):
        for index, item in enumerate(structure):
            yield from _paths(item, (*path, index))
    else:
        yield path, structure


def _tighten_bounds(fact: Condition) -> None:
    """Record a guard on a single symbol in its bounds, where later proofs find it."""
    symbol, *others = sizes.atoms(fact.size)
    if others or not isinstance(symbol, sizes.Symbol) or fact.relation == "!=":
        return
    slope, offset = sizes.split_linear(fact.size, symbol)  # type: ignore[misc]
    assert isinstance(slope, int)
    if fact.relation == "==":
        symbol.lower = symbol.upper = symbol.hint
    elif slope > 0:
        symbol.lower = -(offset // slope)
    else:
        symbol.upper = offset // -slope
