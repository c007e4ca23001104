"""Recipes: how to build the real objects that variables stand for, from the graph's values."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from framefuse.graph.ir import Value, map_leaves
from framefuse.graph.tracebacks import point_at_user_code
from framefuse.graph.types import OBJECT
from framefuse.runtime import hook
from framefuse.runtime.sources import MISSING, Fixed, Source
from framefuse.tracer import constants
from framefuse.tracer.code import intrinsics
from framefuse.tracer.inputs import Inputs
from framefuse.tracer.signals import Restart
from framefuse.tracer.state import Path
from framefuse.tracer.variables import (
    NONE,
    Address,
    Character,
    Choice,
    Compound,
    Const,
    Data,
    Field,
    Grid,
    Members,
    Method,
    Object,
    Range,
    Slice,
    Super,
    Suspended,
    Table,
    Text,
    Traceback,
    Tuple,
    Unread,
    Variable,
    View,
)

# What was being handled when the traced call began. Only a handler's stack ever holds it.
OUTER_EXCEPTION = Const(object())

_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, set)
_HEAP_TYPE = 1 << 9


@attrs.define(eq=False)
class Reference:
    """A value or a constant as it is, or else the result of `function(*arguments)`."""

    operand: Any = None
    function: Callable[..., Any] | None = None
    arguments: Sequence[Reference] = ()

    @property
    def is_built(self) -> bool:
        return self.function is not None


class Recipe:
    """Takes the leaves, and returns a tuple of the objects asked for."""

    __name__ = __qualname__ = "build_objects"

    def __init__(
        self,
        constants: list[Any],
        steps: list[tuple[Callable[..., Any], list[int]]],
        outputs: list[int],
    ) -> None:
        self._constants, self._steps, self._outputs = constants, steps, outputs
        self._function: Callable[..., tuple[Any, ...]] | None = None

    def __call__(self, *leaves: Any) -> tuple[Any, ...]:
        if self._function is None:
            self._function = self._compile(len(leaves))
        return self._function(*self._constants, *leaves)

    def _compile(self, count: int) -> Callable[..., tuple[Any, ...]]:
        """Slot k is the variable `vk`: the leaves, then the constants, then each step's result."""
        given = count + len(self._constants)

        def names(slots: Iterable[int]) -> str:
            return "".join(f"v{slot}, " for slot in slots)

        lines = [f"def build({names(range(count, given))}{names(range(count))}):"]
        lines += [f" v{given + k} = f{k}({names(args)})" for k, (_, args) in enumerate(self._steps)]
        lines.append(f" return ({names(self._outputs)})")
        namespace: dict[str, Any] = {f"f{k}": step[0] for k, step in enumerate(self._steps)}
        namespace["__name__"] = __name__
        exec("\n".join(lines), namespace)
        return namespace.pop("build")

    def only(self, leaves: Sequence[Any]) -> Any:
        return self(*leaves)[0]


class Writer:
    """Writes one recipe. Objects are made empty and filled afterwards, so cycles are no trouble.

    lasting: the objects may be kept by the user, so each must be of its true class.
    """

    def __init__(self, inputs: Inputs, path: Path, *, lasting: bool) -> None:
        self._inputs, self._path, self._lasting = inputs, path, lasting
        self._references: dict[object, Reference] = {}
        self._steps: list[Reference] = []
        self._unfilled: collections.deque[Callable[[], None]] = collections.deque()
        self.objects: dict[Object, Reference] = {}

    def add(self, variable: Variable) -> Reference:
        """The reference to a variable, with all that has been made so far filled in."""
        reference = self._reference(variable)
        while self._unfilled:
            self._unfilled.popleft()()
        return reference

    def finish(self, outputs: Sequence[Reference]) -> tuple[Recipe, list[Value]]:
        used = dict.fromkeys([*outputs, *(a for step in self._steps for a in step.arguments)])
        given = [reference for reference in used if not reference.is_built]
        leaves = [reference for reference in given if isinstance(reference.operand, Value)]
        fixed = [reference for reference in given if not isinstance(reference.operand, Value)]
        slots = {reference: k for k, reference in enumerate([*leaves, *fixed, *self._steps])}
        steps = [(step.function, [slots[a] for a in step.arguments]) for step in self._steps]
        recipe = Recipe([r.operand for r in fixed], steps, [slots[r] for r in outputs])  # type: ignore[arg-type]
        return recipe, [reference.operand for reference in leaves]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Reference:
        """A step. Arguments are references, variables, or else constants."""
        references = [
            argument
            if isinstance(argument, Reference)
            else self._reference(argument if isinstance(argument, Variable) else Const(argument))
            for argument in arguments
        ]
        self._steps.append(Reference(None, function, references))
        return self._steps[-1]

    def _reference(self, variable: Variable) -> Reference:
        key = variable.value if isinstance(variable, Data) else variable
        if key not in self._references:
            self._references[key] = self._make(variable)
        return self._references[key]

    def _outside(self, source: Source) -> Reference:
        return self._reference(Data(self._inputs.handle(source, OBJECT)))

    def _class(self, cls: type) -> Reference:
        return self._outside(Fixed(cls)) if cls.__flags__ & _HEAP_TYPE else Reference(cls)

    def _make(self, variable: Variable) -> Reference:
        if variable is OUTER_EXCEPTION:
            return self.call(hook.get_handled_exception)
        if isinstance(variable, Const | Data):
            return Reference(variable.value)
        if isinstance(variable, Unread):
            read = self._inputs.read_already(variable.source)
            return (
                self._reference(read) if isinstance(read, Data) else self._outside(variable.source)
            )
        if isinstance(variable, Choice):
            tags = tuple(variable.members)
            return self.call(_pick, Data(variable.tag), tags, *variable.members.values())
        assert isinstance(variable, Compound | Object)
        if variable.source is not None:
            return self._outside(variable.source)
        if isinstance(variable, Compound):
            return self._compound(variable)
        if (real := self._path.field(variable, Field.REAL)) is not None:
            return self._reference(real)
        made = self._object(variable, self._path.heap[variable])
        return self.objects.setdefault(variable, made)

    def _compound(self, compound: Compound) -> Reference:
        if isinstance(compound, Tuple) and compound.form is not None:
            items = self.call(intrinsics.build_tuple, *compound.parts)
            return self.call(constants.new_tuple, compound.form, items)
        if isinstance(compound, View):
            return self.call(operator.methodcaller(compound.form), *compound.parts)  # type: ignore[arg-type]
        return self.call(_COMPOUNDS[type(compound)], *compound.parts)

    def _object(self, made: Object, fields: dict[Any, Variable]) -> Reference:
        cls = made.cls
        check_iterator(fields)
        if Field.OWNER in fields:
            owner = self._reference(fields[Field.OWNER])
            reference = self.call(object.__getattribute__, owner, "__dict__")
        elif Field.FRAME in fields:
            return self._generator(fields[Field.FRAME])
        elif Field.SEQUENCE in fields or cls in (enumerate, zip):
            return self._iterator(cls, fields)
        elif cls is set and not fields[Field.ITEMS].parts:  # type: ignore[attr-defined]
            return self.call(set_from, fields[Field.ITEMS].form)  # type: ignore[attr-defined]
        elif cls is types.FunctionType:
            closure = fields.get("__closure__", NONE)
            reference = self.call(_function, fields["__code__"], fields[Field.HOME], closure)
        elif Field.ARGUMENTS in fields:
            reference = self.call(_construct, cls, *map(self.add, fields[Field.ARGUMENTS].parts))  # type: ignore[attr-defined]
        elif issubclass(cls, BaseException) and not cls.__flags__ & _HEAP_TYPE:
            reference = self.call(cls, *fields["args"].parts)  # type: ignore[attr-defined]
        else:
            reference = self.call(native_base(cls).__new__, self._class(cls))
        self._unfilled.append(functools.partial(self._fill, reference, cls, fields))
        return reference

    def _fill(self, target: Reference, cls: type, fields: dict[Any, Variable]) -> None:
        for key, variable in fields.items():
            if key is Field.ITEMS:
                self._fill_items(target, cls, variable)
            elif key is Field.NAMESPACE:
                self._reference(variable)
            elif key is Field.CONTENTS:
                self.call(_set_present, target, "cell_contents", variable)
            elif key is Field.RAISED_AT:
                self.call(point_at_user_code, target, variable)
                if "__context__" not in fields:
                    self.call(_set_present, target, "__context__", OUTER_EXCEPTION)
            elif isinstance(key, str) and key not in ("__code__", "__closure__"):
                self.call(_set_present, target, key, variable)

    def _fill_items(self, target: Reference, cls: type, items: Any) -> None:
        base: Any = container_base(cls)
        if isinstance(items, Members):
            variables = self.call(intrinsics.build_tuple, *items.parts)
            self.call(_fill_set, target, items.form, items.parts, variables)
        elif isinstance(items, Table):
            for key, variable in zip(items.form[0], items.parts, strict=True):  # type: ignore[index]
                self.call(base.__setitem__, target, key, variable)
        elif items.parts:
            self.call(base.extend, target, self.call(intrinsics.build_tuple, *items.parts))

    def _iterator(self, cls: type, fields: dict[Any, Any]) -> Reference:
        if cls is zip:
            return self.call(_zip, *fields[Field.ARGUMENTS].parts)
        sequence, position = fields[Field.SEQUENCE], fields[Field.POSITION]
        if cls is enumerate:
            return self.call(enumerate, sequence, position)
        if isinstance(sequence, Grid):
            return self.call(_grid_from, cls, position, *sequence.parts)
        sequence = self.add(sequence)
        if Field.LAST in fields:
            return self.call(_reversed_from, sequence, fields[Field.LAST], position)
        return self.call(_iterator_from, sequence, position)

    def _generator(self, frame: Any) -> Reference:
        if not isinstance(frame, Suspended):
            return self.call(_finished_generator)
        program = frame.form[0]
        if any(held is OUTER_EXCEPTION for held in frame.parts):
            raise Restart(program, "it is suspended inside an exception handler")
        if self._lasting and isinstance(frame.parts[0], Const):
            raise Restart(program, "its iterator outlives the compiled code")
        return self.call(_suspended_generator, frame.form, *frame.parts)


def check_iterator(fields: Mapping[Any, Variable]) -> None:
    if Field.STALE in fields:
        raise Restart(Field.STALE, "an iterator outlives an error, or a change of its container")


def native_base(cls: type) -> Any:
    """The builtin class that lays out this one's instances."""
    return next(base for base in cls.__mro__ if base.__flags__ & (1 << 8))


def container_base(cls: type) -> Any:
    """The builtin container that a class derives from, or None."""
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def class_of_compound(compound: Compound) -> type:
    if isinstance(compound, Tuple) and compound.form is not None:
        form: Any = compound.form
        return form.example if isinstance(form, Object) else form.value
    if isinstance(compound, Text):
        return compound.form
    if isinstance(compound, View):
        return type(getattr({}, compound.form)())  # type: ignore[call-overload]
    if isinstance(compound, Method) and isinstance(compound.parts[0], Const):
        is_python = isinstance(compound.parts[0].value, types.FunctionType)
        return types.MethodType if is_python else types.BuiltinMethodType
    return _COMPOUND_CLASSES[type(compound)]


def _bind(function: Any, owner: Any) -> Any:
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return function.__get__(owner, type(owner))
    return types.MethodType(function, owner)


_COMPOUNDS: dict[type, Callable[..., Any]] = {
    Tuple: intrinsics.build_tuple,
    Slice: slice,
    Range: range,
    Method: _bind,
    Super: super,
    Address: id,
    Character: chr,
    Text: lambda text, codes: text,
    Traceback: operator.attrgetter("__traceback__"),
}
_COMPOUND_CLASSES: dict[type, type] = {
    Tuple: tuple,
    Slice: slice,
    Range: range,
    Method: types.MethodType,
    Super: super,
    Address: int,
    Character: str,
    Traceback: types.TracebackType,
}


def _pick(tag: int, tags: tuple[int, ...], *members: Any) -> Any:
    return members[tags.index(tag)]


def set_from(history: tuple[Any, ...]) -> set[Any]:
    """A call that returns a set goes on with that very set, since a copy may have another order."""
    found: set[Any] = set()
    for method, arguments in history:
        if type(result := method(found, *arguments)) is set:
            found = result
    return found


def _fill_set(target: set[Any], history: Any, variables: Any, objects: Any) -> None:
    real = dict(zip(variables, objects, strict=True))
    target |= set_from(map_leaves(lambda x: real[x] if isinstance(x, Variable) else x, history))


def _set_present(target: Any, name: str, value: Any) -> None:
    if value is not MISSING:
        native_base(type(target)).__setattr__(target, name, value)


def _function(code: types.CodeType, home: types.FunctionType, closure: Any) -> Any:
    return types.FunctionType(code, home.__globals__, None, None, closure)


def _construct(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return cls(*args, **kwargs)


def _zip(strict: bool, *iterators: Any) -> Any:
    return zip(*iterators, strict=strict)


def _iterator_from(sequence: Any, position: int) -> Any:
    if type(sequence) is range:
        return iter(sequence[position:])
    if isinstance(sequence, list):
        return _within_list(list.__iter__, sequence, position, position)
    iterator = iter(sequence)
    if hasattr(iterator, "__setstate__"):
        iterator.__setstate__(position)
    else:
        collections.deque(itertools.islice(iterator, position), maxlen=0)
    return iterator


def _grid_from(cls: type, position: int, *axes: range) -> Any:
    iterator = cls(*axes) if cls is itertools.product else cls(*map(len, axes))
    collections.deque(itertools.islice(iterator, position), maxlen=0)
    return iterator


def _reversed_from(sequence: Any, last: int, position: int) -> Any:
    if isinstance(sequence, list):
        return _within_list(list.__reversed__, sequence, last - position, last - position + 1)
    iterator: Any = reversed(sequence)
    iterator.__setstate__(last - position)
    return iterator


def _within_list(make: Any, listed: list[Any], index: int, length: int) -> Any:
    """An iterator at an index past the end, as after a list has shrunk, needs a longer list."""
    iterator, end = make(listed), list.__len__(listed)
    list.extend(listed, [None] * (length - end))
    iterator.__setstate__(index)
    if length > end:
        list.__delitem__(listed, slice(end, None))
    return iterator


def _finished_generator() -> Any:
    generator = (None for _ in ())
    generator.close()
    return generator


def _suspended_generator(form: tuple[Any, ...], function: Any, *state: Any) -> Any:
    from framefuse.tracer.code.resume import resumption

    program, index, names = form
    variables = {
        name: item for name, item in zip(names, state, strict=False) if item is not MISSING
    }
    # It starts at the `yield` that it stopped at, with a value to give, or at its first step.
    has_started = program.steps[index].name == "yield"
    stack = [*state[len(names) :], None]
    resumed, argument = resumption(program, index + (not has_started), function, variables, stack)
    generator = resumed(argument)
    if has_started:
        next(generator)
    return generator
