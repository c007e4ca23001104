"""What the model of a builtin works with: the current path, the graph and the outside."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.builder import Builder
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Condition, Expr, Size
from framefuse.graph.types import BOOL, INT, ArrayType, ObjectType, ScalarType, Type
from framefuse.runtime.guards import Equals, IsObject
from framefuse.runtime.sources import MISSING, Fixed
from framefuse.tracer import constants, recipes
from framefuse.tracer.dialects import PYTHON, array_class
from framefuse.tracer.inputs import Inputs
from framefuse.tracer.regions import Regions
from framefuse.tracer.signals import Fork, GraphBreak, OverBudget, Raised
from framefuse.tracer.state import Path
from framefuse.tracer.variables import (
    TRUE,
    Address,
    Choice,
    Compound,
    Const,
    Data,
    Family,
    Field,
    Object,
    Range,
    Slice,
    Suspended,
    Table,
    Tuple,
    Unread,
    Variable,
    is_const,
)

MAX_NODES = 50_000
MAX_STEPS = 1_000_000
MAX_IDLE_STEPS = 30_000

_CONSTRUCTORS: dict[type, Callable[..., Any]] = {Slice: slice, Range: range}


def _is_choice_of_data(variable: Variable) -> bool:
    """A backend can store a value of one type by itself, but not a choice of them."""
    return isinstance(variable, Choice) and all(
        isinstance(member, Const | Data) for member in variable.members.values()
    )


class Context:
    """opaque: what an earlier attempt found cannot be inlined, rolled or cut short, and why.

    is_patient: a graph break would be an error, so long loops are unrolled rather than left.
    """

    path: Path

    def __init__(self, inputs: Inputs, opaque: dict[Hashable, str], is_patient: bool) -> None:
        self.is_patient = is_patient
        self.inputs = inputs
        self.opaque = opaque
        self.builder = Builder(inputs.shapes.guard)
        self.conditions: dict[Value, Condition] = {}  # what a bool says of sizes
        self.options: dict[Value, frozenset[int]] = {}  # the constants that an int was merged from
        self.strict_outside: bool | None = None  # whether float errors raise, once that matters
        self.short_counters: set[sizes.Symbol] = set()
        self.regions = Regions()
        self.tags: dict[Hashable, int] = {}  # for each kind of member of a Choice
        self.has_addresses = False  # whether `id` was called
        self.has_counted_loops = False  # whether a loop's length may follow from a number
        self.has_tables = False  # whether anything has the type `Nested`
        self.shortcuts: dict[str, None] = {}  # those taken
        self.iterators: dict[Object, list[Object]] = {}  # that rely on each container's size
        self.closing: dict[Object, None] = {}  # generators ever suspended under a handler
        self.maybe_complex: set[Value] = set()  # typed as floats, but from `base ** fraction`
        self.breaks: list[Any] = []
        self.graph_passes: dict[Hashable, Callable[[Any], None]] = {}  # for the finished graph
        self.frames_given = 0  # the user's frames that tracing started in
        self.nodes = self.forks = 0
        self.recursions: dict[Hashable, set[int]] = defaultdict(set)  # `forks` at each such call
        self.steps = self._steps_at_last_node = 0
        self._asked = 0
        self._chosen: dict[Value, int] = {}

    def begin_step(self, path: Path) -> None:
        self.path = path
        self.builder.nodes = path.place.region.nodes
        self._asked = 0
        if self._chosen:
            self._chosen = {}
        self.steps += 1
        is_idle = self.steps - self._steps_at_last_node > MAX_IDLE_STEPS
        if is_idle and not path.is_under_library():  # a model may read its settings at length
            raise OverBudget(f"it runs over {MAX_IDLE_STEPS:,} steps of Python with no array work")
        if self.steps > MAX_STEPS:
            raise OverBudget(f"tracing it takes over {MAX_STEPS:,} steps")

    def may_try(self, shortcut: str) -> bool:
        """Whether to take a shortcut that may cause breaks. If any follow, tracing starts again."""
        if shortcut not in self.opaque:
            self.shortcuts[shortcut] = None
        return shortcut not in self.opaque

    def count_nodes(self, added: int) -> None:
        if added:
            self.nodes += added
            self._steps_at_last_node = self.steps
            if self.nodes > MAX_NODES:
                raise OverBudget(f"its graph has over {MAX_NODES:,} nodes")

    # Looking at variables

    def resolve(self, variable: Variable) -> Variable:
        """The same, but neither `Unread` nor a `Choice`."""
        if type(variable) is Unread:
            return self.inputs.read(variable.source)
        if type(variable) is Choice:
            if variable.tag not in self._chosen:
                self._chosen[variable.tag] = self.which(variable.tag, list(variable.members))
            return variable.members[self._chosen[variable.tag]]
        return variable

    def excluding(self, variable: Variable, unwanted: Const) -> Variable | None:
        """None on a path where it is that constant. Otherwise it is resolved no further."""
        if isinstance(variable, Unread) and unwanted.value is not MISSING:
            if self.inputs.example(variable.source) is unwanted.value:
                variable = self.resolve(variable)
            else:
                self.inputs.guard_differs(variable.source, unwanted.value)
        if not isinstance(variable, Choice):
            return None if is_const(variable, unwanted.value) else variable
        rest = {
            k: held for k, held in variable.members.items() if not is_const(held, unwanted.value)
        }
        if len(rest) == len(variable.members):
            return variable
        (tag,) = variable.members.keys() - rest.keys()
        if self.which(variable.tag, [tag, -1]) == tag:
            return None
        return Choice(variable.tag, rest) if len(rest) > 1 else next(iter(rest.values()))

    def which(self, value: Value, candidates: Sequence[int]) -> int:
        """The candidate that an int equals on this path; the last stands for all other values."""
        for candidate in candidates[:-1]:
            test = functools.partial(PYTHON.call, self.builder, operator.eq, (value, candidate), {})
            if self.fork(test):
                return candidate
        return candidates[-1]

    def fork(self, condition: Callable[[], Value | bool], nested: bool = True) -> bool:
        """The value of a run-time bool on this path. Nothing may have changed yet in this step."""
        self._asked += 1
        if self._asked > len(self.path.answers):
            found = condition()
            if isinstance(found, Value):
                raise Fork(found, nested)
            self.path.answers += (found,)
        return self.path.answers[self._asked - 1]

    def decide(self, flag: Variable, *, nested: bool = True, may_guard: bool = True) -> bool:
        """The value of a Python bool: known, guarded if the input sizes settle it, or forked on."""
        flag = self.resolve(flag)
        if isinstance(flag, Const):
            return bool(flag.value)
        assert isinstance(flag, Data)
        condition = self.conditions.get(flag.value)
        known = self.builder.decide(condition) if condition is not None and may_guard else None
        return self.fork(lambda: flag.value, nested) if known is None else known

    def class_of(self, variable: Variable) -> type:
        if isinstance(variable, Unread):
            return self.inputs.read_class(variable.source)
        variable = self.resolve(variable)
        if isinstance(variable, Object):
            return variable.cls
        if isinstance(variable, Const):
            return type(variable.value)
        if isinstance(variable, Compound):
            return recipes.class_of_compound(variable)
        assert isinstance(variable, Data)
        kind = variable.value.type
        cls = array_class(kind) if isinstance(kind, ArrayType) else kind.cls
        if cls is None:
            raise GraphBreak("the type of a library call's result is not known while tracing")
        return cls

    def require_certain_type(self, variable: Variable) -> None:
        """Replay copes with a number of another type, unless tracing has told the type."""
        if not self.maybe_complex or isinstance(variable, Unread):
            return
        variable = self.resolve(variable)
        if isinstance(variable, Data) and variable.value in self.maybe_complex:
            if isinstance(variable.value.type, ScalarType):
                raise GraphBreak("the type of a power of a float is asked for", "use math.pow")

    def constant(self, variable: Variable) -> Any:
        """The object itself, guarding or forking if that is what it takes to know it."""
        variable = self.resolve(variable)
        if isinstance(variable, Const):
            return variable.value
        if isinstance(variable, Data):
            return self._specialise(variable.value)
        if isinstance(variable, Tuple):
            items = map(self.constant, variable.parts)
            return constants.new_tuple(self.class_of(variable), items)
        if isinstance(variable, Address) and isinstance(variable.parts[0], Object):
            return id(self.constant(variable.parts[0]))
        if isinstance(variable, Slice | Range):
            return _CONSTRUCTORS[type(variable)](*map(self.constant, variable.parts))
        if isinstance(variable, Object) and variable.source and constants.is_key(variable.example):
            if not isinstance(variable.source, Fixed):
                self.inputs.guard(IsObject(variable.source, variable.example))
            return variable.example
        raise GraphBreak(f"a {self.class_of(variable).__name__} is used where a constant is needed")

    def can_specialise(self, value: Value) -> bool:
        if value.type == INT:
            return value in self.options or sizes.hint(value.size) is not None
        is_scalar_input = isinstance(value.type, ScalarType) and value in self.inputs.inputs
        return value.type == BOOL or is_scalar_input

    def depends_on_short_loops_only(self, value: Value) -> bool:
        """Whether an int would be settled by unrolling loops of a known and modest length."""
        unsettled = (s for s in sizes.symbols(value.size) if s.hint is None)
        return self.short_counters.issuperset(unsettled)

    def _specialise(self, value: Value) -> Any:
        if not self.can_specialise(value):
            why = "a value that depends on the data is needed while tracing"
            raise GraphBreak(why, needs_constant=True)
        if value in self.options:
            return self.which(value, sorted(self.options[value]))
        if value.type == BOOL:
            return self.decide(Data(value))
        if value.type == INT:
            return self.builder.specialise(value.size)
        source = self.inputs.inputs[value]
        self.inputs.guard(Equals(source, self.inputs.example(source)))
        return self.inputs.example(source)

    def is_static(self, variable: Variable) -> bool:
        """Whether `constant` would cost no guard on a value, and builtins may be folded over it."""
        variable = self.resolve(variable)
        if isinstance(variable, Tuple | Slice | Range):
            return variable.form is None and all(map(self.is_static, variable.parts))
        return isinstance(variable, Const) or (
            isinstance(variable, Object) and variable.cls is type
        )

    def is_stand_in(self, variable: Variable) -> bool:
        """Whether it is one of our generators, in place of a builtin iterator such as `map`."""
        variable = self.resolve(variable)
        saved = self.path.field(variable, Field.FRAME) if isinstance(variable, Object) else None
        return isinstance(saved, Suspended) and isinstance(saved.parts[0], Const)

    # Making variables

    def wrap(self, value: Any) -> Variable:
        """The variable for a constant, or for a structure of graph values and constants."""
        cls = type(value)
        if cls is Value:
            return Data(value)
        if issubclass(cls, Variable):  # a key that is no constant
            return value
        if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "__match_args__")):
            form = None if cls is tuple else self.wrap(cls)
            return Tuple(tuple(map(self.wrap, value)), form)
        if cls is list:
            return self.new(list, {Field.ITEMS: Tuple(tuple(map(self.wrap, value)))})
        if cls is dict and all(map(constants.is_plain_data, value)):
            table = Table(tuple(map(self.wrap, value.values())), (tuple(value), True))
            return self.new(dict, {Field.ITEMS: table})
        if cls is slice or cls is range:
            parts = tuple(map(self.wrap, (value.start, value.stop, value.step)))
            return Slice(parts) if cls is slice else Range(parts)
        if constants.is_plain_data(value) or constants.is_frozen_object(value):
            return Const(value)
        if not constants.is_key(value):
            raise GraphBreak(f"a builtin gives a {cls.__name__}, which is not modelled")
        return self.inputs.read(Fixed(value))

    def new(self, cls: type, fields: dict[Hashable, Variable]) -> Object:
        made = Object(cls)
        if cls is list and Field.FAMILY not in fields:
            fields[Field.FAMILY] = Const(Family(frozenset([self.path.site()])))
        self.path.heap[made] = fields
        return made

    def error(self, error: BaseException) -> Raised:
        """The signal for a builtin exception with constant arguments."""
        return Raised(self.new_error(type(error), [*map(self.wrap, error.args)]))

    def new_error(self, cls: type, args: Sequence[Variable]) -> Object:
        return self.new(cls, {"args": Tuple(tuple(args))})

    def fold(self, function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Variable:
        """Make a pure call now."""
        positional = [self.constant(argument) for argument in args]
        named = {name: self.constant(argument) for name, argument in kwargs.items()}
        try:
            with np.errstate(all="raise", under="ignore"):
                return self.wrap(function(*positional, **named))
        except FloatingPointError:  # which may warn, and only if the program comes this way
            raise GraphBreak("an expression of constants signals a floating-point error") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.error(error) from None

    def size_of(self, number: Variable) -> Size:
        number = self.resolve(number)
        return number.value.size if isinstance(number, Data) else number.value  # type: ignore[attr-defined]

    def count(self, function: Any, a: Variable, b: Variable, on_sizes: Any = None) -> Variable:
        """Arithmetic on ints that cannot overflow, such as an iterator's position."""
        a, b = self.resolve(a), self.resolve(b)
        size = (on_sizes or function)(self.size_of(a), self.size_of(b))
        if not isinstance(size, Expr):
            return Const(size)
        for operand in (a, b):
            if self.size_of(operand) == size:
                return operand
        operands = (a.value, b.value)  # type: ignore[attr-defined]
        return Data(
            self.builder.call(function, operands, {}, lambda: self.builder.size_value(size))
        )

    # Changing real objects

    def field(self, owner: Object, key: Hashable) -> Variable | None:
        found = self.path.field(owner, key)
        return None if found is None else self.resolve(found)

    def is_real(self, target: Object) -> bool:
        return target.source is not None or self.path.field(target, Field.REAL) is not None

    def resize(self, container: Object) -> None:
        """A container may gain or lose items. What its iterators then do is not modelled."""
        for iterator in self.iterators.get(container, ()):
            if iterator in self.path.heap:
                self.path.set_field(iterator, Field.STALE, TRUE)

    def write(self, target: Object, function: Callable[..., Any], *args: Variable) -> None:
        """If `target` is real, have the graph call `function(target, *args)`, which cannot raise.

        The caller then records the same change in the heap.
        """
        if self.is_real(target):
            args = tuple(self.resolve(held) if _is_choice_of_data(held) else held for held in args)
            if target.source is not None:
                self.inputs.note_write(target)
            self.effect(function, target, *args, can_fail=False)

    def effect(
        self,
        function: Callable[..., Any],
        *args: Variable,
        returns: Type | None = None,
        can_fail: bool = True,
        named: dict[str, Variable] | None = None,
    ) -> Variable:
        """A call on real objects, made in program order."""
        named = named or {}
        operands = self.make_real([*args, *named.values()])
        keywords = dict(zip(named, operands[len(args) :], strict=True))
        result = self.builder.library_call(
            function, operands[: len(args)], keywords, returns, effect=True, can_fail=can_fail
        )
        return self.wrap(result)

    def make_real(self, variables: Sequence[Variable]) -> list[Any]:
        """Operands for a call node. Objects that existed only in the heap are built, once."""
        writer = recipes.Writer(self.inputs, self.path, lasting=True)
        references = [writer.add(variable) for variable in variables]
        built = [reference for reference in references if reference.is_built]
        handles: dict[Any, Value] = {}
        if built:
            outputs = list(dict.fromkeys([*built, *writer.objects.values()]))
            recipe, leaves = writer.finish(outputs)
            returns = tuple(ObjectType() for _ in outputs)
            results = self.builder.library_call(
                recipe, leaves, {}, returns, effect=True, can_fail=False
            )
            handles = dict(zip(outputs, results, strict=True))
            for made, reference in writer.objects.items():
                self.path.set_field(made, Field.REAL, Data(handles[reference]))
        return [handles[r] if r.is_built else r.operand for r in references]
