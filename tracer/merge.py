"""Finds one state that stands for those of several paths at the same step.

Whatever differs between them becomes a parameter: a block's result, or a loop's carried value.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Hashable, Sequence
from types import CellType
from typing import Any

import attrs

from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import INT, ArrayType, Type, contiguous_strides, scalar_type_of
from framefuse.runtime.references import Exactly
from framefuse.runtime.sources import Attribute, CellContents, InstanceAttribute
from framefuse.tracer.code.program import Program
from framefuse.tracer.context import Context
from framefuse.tracer.models import generators, item_types, items, open_lists, open_tables, tables
from framefuse.tracer.signals import GraphBreak, Restart
from framefuse.tracer.state import Frame, Heap, Path
from framefuse.tracer.variables import (
    ABSENT,
    Address,
    Choice,
    Compound,
    Const,
    Data,
    Entries,
    Family,
    Field,
    Object,
    Opened,
    Prefix,
    Suffix,
    Suspended,
    Table,
    Tuple,
    Unread,
    Variable,
    is_absent,
)

_MOST_MEMBERS = 32  # of a Choice; each use of one is traced once for each

Variables = Sequence[Variable]  # one from each path


class Mismatch(Exception):
    """The paths cannot share a state. They might if these objects, one for each, were real."""

    def __init__(self, why: str, to_make_real: Sequence[Object] = ()) -> None:
        super().__init__(why)
        self.to_make_real = to_make_real


class Merger:
    """Objects keep the identity that they have on the first path.

    born: symbols with a later serial, and the values in `inner`, are out of scope afterwards.
    params: each new value, with what every path passes for it (None if it will not be read).
    extents: each new symbol of an array's type, with the size that it has on every path.
    is_wider: the result allows what the first path's state does not, new parameters aside.
    changes_type: a variable has one type on the first path and one other on the last.
    """

    def __init__(
        self, cx: Context, paths: Sequence[Path], born: float, inner: Collection[Value] = ()
    ) -> None:
        self._cx, self._paths, self._born, self._inner = cx, paths, born, inner
        self.params: dict[Value, tuple[Any, ...]] = {}
        self.extents: dict[tuple[Size, ...], Symbol] = {}
        self.is_wider = self.changes_type = False
        self._by_incoming: dict[Hashable, Value] = {}
        self._partners: list[dict[Object, tuple[Object, ...]]] = [{} for _ in paths]
        self._unmerged: collections.deque[tuple[Object, ...]] = collections.deque()
        try:
            self.path = self._merge()
        except GraphBreak as reason:
            raise Mismatch(reason.why) from None

    def _merge(self) -> Path:
        first, paths = self._paths[0], self._paths
        shapes = {tuple(map(_shape_of_frame, path.frames)) for path in paths}
        if len(shapes) > 1 or len({(p.strict_floats, p.handling is None) for p in paths}) > 1:
            raise Mismatch("the paths are in different calls")
        if len({path.modes for path in paths}) > 1:
            raise Mismatch("the paths are in different modes")
        frames = [self._frame(column) for column in zip(*(p.frames for p in paths), strict=True)]
        handling = self._optional([path.handling for path in paths])
        outside = (owner for path in paths for owner in path.heap if owner.source is not None)
        self._unmerged.extend((owner,) * len(paths) for owner in dict.fromkeys(outside))
        heap: Heap = {}
        while self._unmerged:
            owners = self._unmerged.popleft()
            heap[owners[0]] = self._fields(owners)
        for path, reached in zip(paths, self._partners, strict=True):
            check_abandoned_generators(path, reached)
        return attrs.evolve(first, frames=frames, heap=heap, handling=handling, answers=())

    def _optional(self, variables: Sequence[Any]) -> Any:
        return None if variables[0] is None else self._variable(variables)

    def _frame(self, frames: Sequence[Frame]) -> Frame:
        first = frames[0]
        return attrs.evolve(
            first,
            function=self._variable([frame.function for frame in frames]),
            variables=self._locals(first.program, first.index, [f.variables for f in frames]),
            stack=[*map(self._variable, zip(*(frame.stack for frame in frames), strict=True))],
            generator=self._optional([frame.generator for frame in frames]),
            default=self._optional([frame.default for frame in frames]),
        )

    def _locals(
        self, program: Program, index: int, scopes: Sequence[dict[str, Variable]]
    ) -> dict[str, Variable]:
        merged = {}
        for name in dict.fromkeys(name for scope in scopes for name in scope):
            column = [scope.get(name, ABSENT) for scope in scopes]
            if program.is_live(name, index):
                merged[name] = self._variable(column)
            elif all(held is column[0] for held in column) and self._costs_nothing(column[0]):
                merged[name] = column[0]
        return merged

    def _costs_nothing(self, dead: Variable) -> bool:
        """A variable that no step reads is kept, if it can be, for whoever inspects the frame."""
        if isinstance(dead, Data):
            return dead.value not in self._inner
        return isinstance(dead, Const) or getattr(dead, "source", None) is not None

    def _variable(self, variables: Variables) -> Variable:
        first = variables[0]
        if all(held is first for held in variables) and self._costs_nothing(first):
            return first
        if all(isinstance(held, Unread) and held.source == first.source for held in variables):  # type: ignore[attr-defined]
            return first
        read = self._cx.inputs.read
        variables = [read(held.source) if isinstance(held, Unread) else held for held in variables]
        first = variables[0]
        if all(held is first for held in variables) and self._costs_nothing(first):
            return first
        if all(isinstance(held, Object) and held.source is None for held in variables):
            return self._object(tuple(variables))  # type: ignore[arg-type]
        if isinstance(first, Compound) and all(type(held) is type(first) for held in variables):
            return self._compound(variables)  # type: ignore[arg-type]
        return self._choice(variables)

    def _compound(self, compounds: Sequence[Compound]) -> Variable:
        first = compounds[0]
        if isinstance(first, Suspended):
            return self._suspended(compounds)
        if not all(_have_one_form(each, first) for each in compounds):
            raise Mismatch(f"a {type(first).__name__.lower()} has different items on each pass")
        columns = zip(*(each.parts for each in compounds), strict=True)
        parts = tuple(map(self._variable, columns))
        if not isinstance(first, Address):
            return first.with_parts(parts)
        if _same_part(*parts) is not _same_part(*first.parts):
            raise Mismatch("an id() differs between the paths")
        return first  # it may be a key, which is compared by identity

    def _suspended(self, frames: Sequence[Any]) -> Variable:
        program, index, _ = frames[0].form
        if any(frame.form[:2] != (program, index) for frame in frames):
            raise Mismatch("a generator is at different points")
        scopes = [dict(zip(frame.form[2], frame.parts[1:], strict=False)) for frame in frames]
        stacks = [frame.parts[1 + len(frame.form[2]) :] for frame in frames]
        function = self._variable([frame.parts[0] for frame in frames])
        variables = self._locals(program, index, scopes)
        stack = map(self._variable, zip(*stacks, strict=True))
        return Suspended(
            (function, *variables.values(), *stack), (program, index, tuple(variables))
        )

    # Objects

    def _object(self, owners: tuple[Object, ...]) -> Object:
        """Objects made here merge if they play the same part on every path."""
        if owners[0] not in self._partners[0]:
            self._unmerged.append(owners)
        for owner, partners in zip(owners, self._partners, strict=True):
            if partners.setdefault(owner, owners) != owners or owner.cls is not owners[0].cls:
                raise Mismatch(f"a variable holds a different {owner.cls.__name__} on each path")
        return owners[0]

    def _fields(self, owners: tuple[Object, ...]) -> dict[Hashable, Variable]:
        heaps = [path.heap.get(o, {}) for path, o in zip(self._paths, owners, strict=True)]
        merged: dict[Hashable, Variable] = {}
        self._cx.steps += len(heaps[0])
        for key in dict.fromkeys(key for fields in heaps for key in fields):
            if key is Field.ITEMS and any(isinstance(f.get(key), Opened) for f in heaps):
                merged[key] = self._open_table(owners, heaps[0].get(key))
            elif key is Field.FAMILY:
                merged[key] = self._family([fields[key] for fields in heaps])
            elif key is Field.ITEMS and not issubclass(owners[0].cls, set):
                merge = self._entries if issubclass(owners[0].cls, dict) else self._items
                merged[key] = merge(owners)
            else:
                column = [fields.get(key) or self._original(owners, key) for fields in heaps]
                merged[key] = self._variable(column)
        return merged

    def _family(self, column: Sequence[Any]) -> Variable:
        origins, are_rows = zip(*(held.value for held in column), strict=True)
        family = Family(frozenset().union(*origins), any(are_rows))
        self.is_wider |= family != column[0].value
        return Const(family)

    def _original(self, owners: tuple[Object, ...], key: Hashable) -> Variable:
        """A field that some paths have not written."""
        owner = owners[0]
        source, found = owner.source, ABSENT
        if source is not None and key is Field.CONTENTS and owner.cls is CellType:
            return self._cx.inputs.lookup(CellContents(source))
        if source is not None and isinstance(key, str):
            kind = InstanceAttribute if issubclass(owner.cls, type) else Attribute
            found = self._cx.inputs.lookup(kind(source, key))  # type: ignore[assignment]
        if is_absent(found):
            why = f"a {owner.cls.__name__} has different fields on each path"
            raise Mismatch(why, owners if key is Field.REAL else ())
        return found

    def _on_each_path(self, function: Any, owners: Sequence[Object]) -> list[Any]:
        found = []
        for path, owner in zip(self._paths, owners, strict=True):
            self._cx.path = path
            found.append(function(self._cx, owner))
        return found

    def _entries(self, owners: tuple[Object, ...]) -> Table:
        overlays, completes = zip(*self._on_each_path(tables.written, owners), strict=True)
        if any(completes):
            overlays = tuple(self._on_each_path(tables.entries, owners))
            self.is_wider |= not completes[0]
        keys = dict.fromkeys(key for overlay in overlays for key in overlay)
        common = [
            [k for k in overlay if all(k in other for other in overlays)] for overlay in overlays
        ]
        if len({Exactly(tuple(order)) for order in common}) > 1:
            raise Mismatch("a dict or an object has its entries in another order on each path")
        merged = {}
        for key in keys:
            column = [overlay.get(key, ABSENT) for overlay in overlays]
            if key not in common[0] and not any(completes):
                original = self._cx.inputs.lookup(tables.source_of(owners[0], key))
                column = [original if held is ABSENT else held for held in column]
            if any(map(is_absent, column)):
                raise Mismatch("a dict or an object has different entries on each path")
            merged[key] = self._variable(column)
            if isinstance(key, Variable):
                self._variable([key] * len(owners))  # keeps its object in the heap
        return tables.table_of(merged, complete=any(completes))

    def _open_table(self, owners: tuple[Object, ...], first: Variable | None) -> Opened:
        if not all(self._on_each_path(Context.is_real, owners)):
            raise Mismatch("a dict or a set has different keys on each path", owners)
        columns = zip(*self._on_each_path(open_tables.entry_types, owners), strict=True)
        kinds = Entries(*(functools.reduce(item_types.union, column) for column in columns))
        self.is_wider |= not isinstance(first, Opened) or first.form != kinds
        return Opened((), kinds)

    def _items(self, owners: tuple[Object, ...]) -> Variable:
        stored = self._on_each_path(open_lists.contents, owners)
        forms = {each.form for each in stored}
        if Prefix.SOURCE in forms and len(forms - {Prefix.UNKNOWN}) > 1:
            stored = self._on_each_path(_read_in_full, owners)
        if len({(each.form, len(each.parts)) for each in stored}) == 1:
            if stored[0].form in (None, Prefix.SOURCE):
                return self._compound(stored)
        why = f"a {owners[0].cls.__name__} has a different length on each path"
        if owners[0].cls not in open_lists.OPENING:
            raise Mismatch(why)
        if not all(self._on_each_path(Context.is_real, owners)):
            raise Mismatch(why, owners)
        # A long list counts as open, but its length and items are guarded until it is changed.
        self._cx.path = self._paths[0]
        self.is_wider |= items.stored_items(self._cx, owners[0]).form is Prefix.SOURCE
        return self._open_list(stored, self._on_each_path(open_lists.summary, owners))

    def _open_list(self, stored: Sequence[Compound], summaries: Sequence[Suffix]) -> Suffix:
        """Only the last item stays known: enough for `history[-1]`."""
        read = self._cx.inputs.read
        last = [each.parts[-1] for each in stored if each.parts]
        last = [read(part.source) if isinstance(part, Unread) else part for part in last]
        is_known = len(last) == len(stored) and all(
            isinstance(p, Const | Data | Choice) for p in last
        )
        kind = item_types.common_type(self._cx, summaries)
        merged = Suffix((self._variable(last),) if is_known else (), kind)
        self.is_wider |= (merged.form, len(merged.parts)) != (stored[0].form, len(stored[0].parts))
        return merged

    # Values

    def _choice(self, variables: Variables) -> Variable:
        alternatives = [
            held.members if isinstance(held, Choice) else {self._tag(held): held}
            for held in variables
        ]
        tags = dict.fromkeys(tag for members in alternatives for tag in members)
        merged = {tag: self._member([members.get(tag) for members in alternatives]) for tag in tags}
        if len(merged) == 1:
            return next(iter(merged.values()))
        if len(merged) > _MOST_MEMBERS:
            raise Mismatch("a variable holds too many different things")
        self.is_wider |= len(merged) > len(alternatives[0])
        is_plain = len(alternatives[0]) == len(alternatives[-1]) == 1
        self.changes_type |= is_plain and not any(map(is_absent, merged.values()))
        incoming = [
            held.tag if isinstance(held, Choice) else next(iter(members))
            for held, members in zip(variables, alternatives, strict=True)
        ]
        return Choice(self._param(incoming, INT), merged)

    def _tag(self, variable: Variable) -> int:
        """A number for each kind of member, the same throughout the trace."""
        kind: Hashable
        if isinstance(variable, Data):
            kind = held = variable.value.type
            if isinstance(held, ArrayType):
                kind = (held.ndim, attrs.evolve(held, shape=(), strides=()))
        elif isinstance(variable, Const):
            kind = scalar_type_of(variable.value) or Exactly(variable.value)
        elif isinstance(variable, Object) and variable.source is not None:
            kind = variable
        else:
            raise Mismatch("a variable holds different kinds of object on each path")
        return self._cx.tags.setdefault(kind, len(self._cx.tags))

    def _member(self, column: Sequence[Any]) -> Variable:
        present = [held for held in column if held is not None]
        first = present[0]
        if isinstance(first, Object):
            return first
        if all(isinstance(held, Const) for held in present):
            if all(Exactly(held.value) == Exactly(first.value) for held in present):
                return first
        kind = first.value.type if isinstance(first, Data) else scalar_type_of(first.value)
        return Data(self._param([None if held is None else held.value for held in column], kind))

    def _param(self, incoming: Sequence[Any], kind: Any) -> Value:
        first = incoming[0]
        if (
            isinstance(first, Value)
            and first not in self._inner
            and all(i is first for i in incoming)
        ):
            return first
        key = tuple(item if isinstance(item, Value) else Exactly(item) for item in incoming)
        if key not in self._by_incoming:
            present = [item for item in incoming if item is not None]
            if isinstance(kind, ArrayType):
                kind = self._array_type(incoming, [value.type for value in present])
            param = Value(kind, self._size(present) if kind == INT else None)
            self._by_incoming[key], self.params[param] = param, tuple(incoming)
            if any(isinstance(v, Value) and v in self._cx.maybe_complex for v in incoming):
                self._cx.maybe_complex.add(param)
        return self._by_incoming[key]

    def _in_scope(self, size: Size) -> bool:
        return all(s.hint is not None or s.order[0] < self._born for s in sizes.symbols(size))

    def _size(self, incoming: Sequence[Any]) -> Size:
        measured = [item.size if isinstance(item, Value) else item for item in incoming]
        if len(set(measured)) == 1 and self._in_scope(measured[0]):
            if len(measured) == len(self._paths):
                return measured[0]
        is_natural = [sizes.nonnegative(size) for size in measured]
        self.is_wider |= is_natural[0] and not all(is_natural)
        return Symbol(lower=0 if all(is_natural) else None)

    def _array_type(self, incoming: Sequence[Any], kinds: Sequence[ArrayType]) -> Type:
        def extent(column: tuple[Size, ...], lower: int | None) -> Size:
            if len(set(column)) == 1 and self._in_scope(column[0]):
                return column[0]
            if len(column) < len(incoming):  # a symbol is bound only on the paths that pass a value
                self.is_wider |= incoming[0] is None
                column = (*column, Symbol())
            return self.extents.setdefault(column, Symbol(lower=lower))

        shape = tuple(extent(column, 0) for column in zip(*(k.shape for k in kinds), strict=True))
        axes = range(len(shape))
        for order in (axes, axes[::-1]):
            if all(_is_dense(kind, order) for kind in kinds):
                return attrs.evolve(kinds[0], shape=shape, strides=contiguous_strides(shape, order))
        columns = zip(*(kind.strides for kind in kinds), strict=True)
        return attrs.evolve(kinds[0], shape=shape, strides=tuple(extent(c, None) for c in columns))


def _have_one_form(a: Compound, b: Compound) -> bool:
    return len(a.parts) == len(b.parts) and (a.form is b.form or Exactly(a.form) == Exactly(b.form))


def _same_part(part: Variable) -> object:
    return part.value if isinstance(part, Data) else part


def _read_in_full(cx: Context, sequence: Object) -> Compound:
    stored = open_lists.contents(cx, sequence)
    is_known = stored.form is Prefix.SOURCE
    return Tuple(items.sequence_items(cx, sequence)) if is_known else stored


def _is_dense(kind: ArrayType, order: Sequence[int]) -> bool:
    dense = contiguous_strides(kind.shape, order)
    return all(n == 1 or a == b for n, a, b in zip(kind.shape, kind.strides, dense, strict=True))


def _shape_of_frame(frame: Frame) -> Hashable:
    return frame.program, frame.index, len(frame.stack), frame.default is None


def check_abandoned_generators(path: Path, reachable: Collection[Object]) -> None:
    """Python runs a dropped generator's `finally` at once. The tracer does not see it dropped."""
    for owner, fields in path.heap.items():
        saved = fields.get(Field.FRAME)
        if generators.needs_closing(saved) and owner not in reachable and Field.REAL not in fields:
            raise Restart(saved.form[0], "it is dropped inside its `try` or `with`")  # type: ignore[union-attr]
