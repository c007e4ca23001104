"""Reads what comes from outside the traced call, and guards whatever tracing learns of it."""

from __future__ import annotations

import functools
import random
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size
from framefuse.graph.types import INT, ArrayType, ObjectType, Type, is_native, scalar_type_of
from framefuse.runtime import arrays, directives
from framefuse.runtime.guards import (
    DistinctObjects,
    Equals,
    Guard,
    HasLength,
    HasType,
    IsArray,
    IsInt64,
    IsObject,
    SameObject,
)
from framefuse.runtime.sources import MISSING, Applied, Attribute, Fixed, Item, Source
from framefuse.tracer import constants
from framefuse.tracer.constants import is_instance
from framefuse.tracer.libraries import LIBRARIES
from framefuse.tracer.shapes import History, Shapes
from framefuse.tracer.signals import GraphBreak, Restart
from framefuse.tracer.variables import (
    ABSENT,
    Const,
    Data,
    Method,
    Object,
    Range,
    Slice,
    Tuple,
    Unread,
    Variable,
    is_const,
)

LONGEST_CONTAINER = 2048  # each item of a container that is read becomes a guard or an input


def _none_is_handled() -> bool:
    return sys.exception() is None


class Inputs:
    def __init__(
        self, function: Any, args: Sequence[Any], history: History, dynamic: bool | None
    ) -> None:
        self._function, self._args = function, args
        self._guards: dict[Guard, None] = {}
        self._size_guards: list[Guard] = []  # checked after those on the arrays that they measure
        self.shapes = Shapes(history, dynamic, self._size_guards.append)
        self.inputs: dict[Value, Source] = {}
        self._variables: dict[Source, Variable] = {}
        self._items: dict[Source, tuple[Variable, ...]] = {}
        self._handles: dict[tuple[Source, Type], Value] = {}
        self._differs: dict[tuple[Source, Fixed], None] = {}
        self._classes: dict[Source, Guard] = {}
        self._by_identity: dict[int, tuple[Source, Variable]] = {}
        self._kept: list[Any] = []  # a source may make its object, whose address must not be reused
        self._loose_aliases: dict[Object, list[Source]] = defaultdict(list)
        self.local_classes: dict[type, Hashable] = {}  # each stand-in, with the program of its body
        self._written: set[Object] = set()
        self._identified: dict[Source, Unread] = {}

    def example(self, source: Source) -> Any:
        return source.fetch(self._function, self._args)

    def guard(self, guard: Guard) -> None:
        self._guards[guard] = None

    def guards(self) -> list[Guard]:
        unread: list[Guard]
        unread = [DistinctObjects(pair) for pair in self._differs if pair[0] not in self._variables]
        unread += [
            guard for source, guard in self._classes.items() if source not in self._variables
        ]
        return [*self._guards, *self._size_guards, *unread, *self._identity_guards()]

    def _identity_guards(self) -> Iterable[Guard]:
        """A write is seen through exactly the sources that reach the same object as now."""
        if len(self._identified) > 1:
            yield DistinctObjects(self._identified)
        for written in self._written:
            assert written.source is not None
            for alias in self._loose_aliases[written]:
                yield SameObject(written.source, alias)
        for cls in dict.fromkeys(written.cls for written in self._written):
            alike: list[Any] = [known.source for known in self.objects_of(cls)]
            if len(alike) > 1 and not issubclass(cls, type):
                yield DistinctObjects(alike)
            for other, aliases in self._loose_aliases.items():
                if other.cls is cls and other not in self._written:
                    yield from (SameObject(other.source, alias) for alias in aliases)  # type: ignore[arg-type]

    def identify(self, array: Value) -> Unread:
        """The one key for an array from outside. Arrays with different keys stay different."""
        source = self.inputs[array]
        return self._identified.setdefault(source, Unread(source))

    def require_lasting(self, example: Any) -> None:
        """It is needed when the graph runs, so it cannot be the stand-in for a class."""
        for part in example if type(example) is tuple else [example]:
            if type(part) is type and part in self.local_classes:
                raise Restart(self.local_classes[part], "its class outlives the compiled code")

    def note_write(self, target: Object) -> None:
        self._written.add(target)

    def objects_of(self, cls: type) -> list[Object]:
        known = (variable for _, variable in self._by_identity.values())
        return [each for each in known if isinstance(each, Object) and each.cls is cls]

    def has_written(self, cls: type) -> bool:
        return any(issubclass(written.cls, cls) for written in self._written)

    def release(self) -> None:
        """Let go of the user's objects now, not at the next collection."""
        for _, known in self._by_identity.values():
            if isinstance(known, Object):
                known.example = None
        self._function, self._args = None, ()
        self._kept.clear()

    def lookup(self, source: Source) -> Variable:
        """What may be missing there. Only its presence is guarded until it is read."""
        if source in self._variables or self.example(source) is MISSING:
            return self.read(source)
        self.guard_differs(source, MISSING)
        return Unread(source)

    def guard_differs(self, source: Source, singleton: object) -> None:
        """Needed only if the source is never read, since any other guard on it implies this one."""
        self._differs[source, Fixed(singleton)] = None

    def handle(self, source: Source, kind: Type) -> Value:
        """The object itself, as an input of the graph."""
        if self.local_classes:
            self.require_lasting(self.example(source))
        if (source, kind) not in self._handles:
            self._handles[source, kind] = self._input(source, kind)
        return self._handles[source, kind]

    def _input(self, source: Source, kind: Type, size: Size | None = None) -> Value:
        value = Value(kind, size, name=str(source))
        self.inputs[value] = source
        return value

    def read(self, source: Source) -> Variable:
        if source not in self._variables:
            example = self.example(source)
            reader = _READERS.get(type(example), Inputs._other)
            self._variables[source] = reader(self, source, example)
        return self._variables[source]

    def read_function(self, source: Source) -> Variable:
        """The function of a frame. It is an object even if a dialect knows it."""
        if source not in self._variables:
            self._variables[source] = self._once(source, self.example(source), self._object)
        return self._variables[source]

    def read_class(self, source: Source) -> type:
        """Guards no more than the class."""
        cls = type(self.example(source))
        if source not in self._variables:
            self._classes[source] = HasType(source, cls)
        return cls

    def is_varying_text(self, source: Source) -> bool:
        """Whether it is a string that has changed between calls, and is not guarded by value."""
        example = self.example(source)
        if type(example) is not str or not self.shapes.text_varies(source, example):
            return False
        return source not in self._variables and self.read_class(source) is str

    def caller_is_handling(self) -> bool:
        """Whether the traced call comes from inside an exception handler."""
        return not is_const(self.read(Applied(_none_is_handled)), True)

    def read_already(self, source: Source) -> Variable | None:
        return self._variables.get(source)

    def read_constant(self, source: Source) -> Variable:
        """As `read`, but a float is a constant: `math.pi`, `numpy.inf`."""
        example = self.example(source)
        if source not in self._variables and type(example) is float:
            self._variables[source] = self._equal(source, example)
        return self.read(source)

    def _equal(self, source: Source, example: Any) -> Variable:
        self.guard(Equals(source, example))
        return Const(example)

    def _int(self, source: Source, example: int) -> Variable:
        if scalar_type_of(example) is None or not self.shapes.varies(source, example):
            return self._equal(source, example)
        return self.symbolic_int(source, example)

    def symbolic_int(self, source: Source, example: int) -> Variable:
        self.guard(IsInt64(source))
        return Data(self._input(source, INT, self.shapes.symbol(source, example)))

    def _number(self, source: Source, example: Any) -> Variable:
        self.guard(HasType(source, type(example)))
        return Data(self._input(source, scalar_type_of(example)))  # type: ignore[arg-type]

    def items(self, source: Source, length: int) -> tuple[Variable, ...]:
        if length > LONGEST_CONTAINER:
            raise GraphBreak(f"{source} has more than {LONGEST_CONTAINER} items", "pass an array")
        if source not in self._items:
            self.guard(HasLength(source, length))
            self.shapes.note_length(source, length)
            self._items[source] = tuple(Unread(Item(source, index)) for index in range(length))
        return self._items[source]

    def _tuple(self, source: Source, example: tuple[Any, ...]) -> Variable:
        cls = type(example)
        self.guard(HasType(source, cls))
        form = None if cls is tuple else self.read(Fixed(cls))
        return Tuple(self.items(source, tuple.__len__(example)), form, source)

    def _by_attributes(self, source: Source, example: Any) -> Variable:
        kind, names = _RECORDS[type(example)]
        self.guard(HasType(source, type(example)))
        return kind(tuple(Unread(Attribute(source, name)) for name in names), None, source)

    def _other(self, source: Source, example: Any) -> Variable:
        cls = type(example)
        if constants.is_frozen_object(example):
            self._guard_identity(source, example)
            return ABSENT if example is MISSING else Const(example)
        if cls in _RECORDS:
            return self._by_attributes(source, example)
        if scalar_type_of(example) is not None:
            return self._number(source, example)
        if (
            is_instance(example, tuple)
            and not cls.__dictoffset__
            and cls.__basicsize__ == tuple.__basicsize__
        ):
            return self._tuple(source, example)
        if is_instance(example, tuple) and constants.is_frozen_class(cls):
            if cls.__module__.partition(".")[0] in LIBRARIES:  # a torch.Size, or a result of `max`
                return self._tuple(source, example)
        if constants.is_plain_data(example) and not is_instance(example, tuple):
            return self._equal(source, example)
        if cls is types.BuiltinFunctionType and (method := self._bound_builtin(source, example)):
            return method
        if cls is np.ndarray and not example.dtype.hasobject:
            return self._once(source, example, self._array)
        if cls is getattr(sys.modules.get("cupy"), "ndarray", None):
            return self._once(source, example, self._array)
        for library in LIBRARIES.values():
            if issubclass(cls, library.array):
                return self._once(source, example, functools.partial(library.read, self))
        if cls.__module__.startswith("numpy.random") and cls.__name__ in _RANDOM_STREAMS:
            self.guard(HasType(source, cls))
            return Data(self.handle(source, ObjectType(cls)))
        if constants.is_named(example):
            self._guard_identity(source, example)
            source = Fixed(example, label=str(source))
        return self._once(source, example, self._object)

    def _guard_identity(self, source: Source, example: Any) -> None:
        if not isinstance(source, Fixed):
            self.guard(IsObject(source, example))

    def _bound_builtin(self, source: Source, example: Any) -> Variable | None:
        cls, name = type(example.__self__), example.__name__
        is_plain = constants.is_frozen_class(cls) or cls is random.Random
        method = getattr(cls, name, None) if is_plain else None
        if type(method) is not types.MethodDescriptorType:
            return None
        owner = Attribute(source, "__self__")
        for guard in (HasType(source, type(example)), HasType(owner, cls)):
            self.guard(guard)
        self.guard(Equals(Attribute(source, "__name__"), name))
        return Method((Const(method), Unread(owner)), None, source)

    def _once(
        self, source: Source, example: Any, reader: Callable[[Source, Any], Variable]
    ) -> Variable:
        """One variable for each object, however it is reached."""
        if id(example) not in self._by_identity:
            self._kept.append(example)
            self._by_identity[id(example)] = source, reader(source, example)
        first, variable = self._by_identity[id(example)]
        if first != source:
            self.guard(SameObject(first, source))
        return variable

    def _object(self, source: Source, example: Any) -> Object:
        if not isinstance(source, Fixed) or not constants.is_frozen_class(type(example)):
            self.guard(HasType(source, type(example)))
        if type(example) is np.ndarray:
            self.guard(IsArray(source, np.ndarray, example.dtype, None))
        return Object(type(example), source, example)

    def namespace(self, source: Source, example: dict[str, Any]) -> Object:
        """A dict of attributes or globals. Its entries have sources that do not go through it, so
        which dict it is matters only once some dict is written."""
        if id(example) not in self._by_identity:
            self._by_identity[id(example)] = source, Object(type(example), source, example)
        first, variable = self._by_identity[id(example)]
        assert isinstance(variable, Object)
        if first != source and source not in self._loose_aliases[variable]:
            self._loose_aliases[variable].append(source)
        return variable

    def known(self, example: object) -> Variable | None:
        """The variable of an object that has been read already."""
        return self._by_identity.get(id(example), (None, None))[1]

    def _array(self, source: Source, example: Any) -> Variable:
        cls, dtype, is_numpy = type(example), example.dtype, type(example) is np.ndarray
        steps, remainders = zip(*(divmod(s, dtype.itemsize or 1) for s in (*example.strides, 0)))
        if not is_native(dtype) or any(remainders) or (is_numpy and not example.flags.aligned):
            aligned = example.flags.aligned if is_numpy else None
            self.guard(IsArray(source, cls, dtype, None, aligned=aligned))
            return Data(self._input(source, ObjectType(cls, inert=True)))
        shape = self.shapes.shape(source, example.shape, directives.dynamic_axes(example))
        strides = self.shapes.strides(source, shape, steps[:-1])
        fixed_shape = [length if isinstance(length, int) else None for length in shape]
        fixed_strides = [
            step * dtype.itemsize
            if isinstance(step, int) and length != 1 and example.size
            else None
            for step, length in zip(strides, shape, strict=True)
        ]
        kind = ArrayType(dtype, tuple(shape), tuple(strides))
        layout = IsArray(source, cls, dtype, fixed_shape, fixed_strides)
        if is_numpy:
            kind = attrs.evolve(kind, writeable=example.flags.writeable)
            layout = attrs.evolve(layout, cls=cls, writeable=kind.writeable, aligned=True)
        else:
            kind = attrs.evolve(kind, library="cupy", device="cuda")
            layout = attrs.evolve(layout, cls=cls, device=arrays.device_of(example))
        self.guard(layout)
        return Data(self._input(source, kind))


_RANDOM_STREAMS = ("Generator", "RandomState")
_RECORDS: dict[type, tuple[Any, tuple[str, ...]]] = {
    slice: (Slice, ("start", "stop", "step")),
    range: (Range, ("start", "stop", "step")),
    types.MethodType: (Method, ("__func__", "__self__")),
}
_READERS: dict[type, Callable[[Inputs, Source, Any], Variable]] = {
    int: Inputs._int,
    float: Inputs._number,
    complex: Inputs._number,
    str: Inputs._equal,
    tuple: Inputs._tuple,
}
