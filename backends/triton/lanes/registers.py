"""What a lane holds: scalars and tiny arrays, with a variable for each of their real numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise, indices
from framefuse.backends.triton.complexes import ComplexSplitter, Origin, parts_of
from framefuse.backends.triton.render import StageWriter, store_text
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.terms import Code, Guard
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Value, dtype_of
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ArrayType

MOST_POINTS = 16  # of a lane's own array, and of a kernel that it unrolls

Register: TypeAlias = tuple[Value, Any]  # an array and an offset, or a scalar and which part


class Unfit(Exception):
    """The loop cannot run in lanes; the message says why."""


def points(extents: Sequence[Size]) -> list[tuple[int, ...]]:
    fixed = [extent for extent in extents if isinstance(extent, int)]
    if len(fixed) < len(extents) or math.prod(fixed) > MOST_POINTS:
        raise Unfit("it works on whole arrays")
    return list(np.ndindex(*fixed))


class RegisterWriter(StageWriter):
    """Writes straight-line work. The variable `active` says which lanes are to do it."""

    def __init__(self, stage: Stage, library: str, is_fixed: Callable[[Symbol], bool]) -> None:
        super().__init__(stage, library)
        self._is_fixed = is_fixed  # whether a symbol is bound before the loop
        self._index_dtype = ir.INT64
        self._splitters = {name: ComplexSplitter(name) for name in (library, "numpy")}
        self._stand_ins = self._splitters["numpy"].stand_ins = self._splitters[library].stand_ins
        self._registers: dict[Register, str] = {}
        self._own: set[Value] = set()  # the values that are in registers
        self._views: dict[Value, Node] = {}
        self._bound: dict[Symbol, str] = {}
        self._point: dict[Symbol, Size] = {}  # of the kernel that is being unrolled
        self._across: dict[Symbol, Size] = {}  # the axes that go to the lanes, each at its start
        self._written: dict[Value, None] = {}

    @property
    def origins(self) -> Mapping[Value, Origin]:
        return {value: origin for origin, value in self._stand_ins.items()}

    def writes_to(self, value: Value) -> bool:
        return self._stand_ins.get(Origin(value), value) in self._written

    def _writes(self) -> Iterable[Value]:
        return self._written

    def _wide(self, text: str) -> str:
        return self._spread(text, self._tiles)

    # Values

    def _elements(self, array: Value) -> Sequence[tuple[Size, ...]]:
        """Those that one lane holds."""
        return points(array.type.shape)

    def _leaves(self, item: Any, target: Value | None = None) -> list[ir.Term]:
        """A term for each real number in a value or a constant, as its `target` holds them."""
        target = target or item
        terms: list[ir.Term]
        if not isinstance(item, Value):
            terms = [ir.Constant(dtype_of(target).type(item))]
        elif isinstance(item.type, ArrayType):
            terms = [ir.Load(item, index) for index in self._elements(target)]
        else:
            terms = [ir.Scalar(item)]
        return [part for term in terms for part in parts_of(self._splitters["numpy"](term))]

    def _texts(self, terms: Sequence[ir.Term]) -> list[str]:
        """Evaluated afresh, since registers and memory change between one use and the next."""
        self._forget(terms)
        return [self._term(term).text for term in terms]

    def _forget(self, terms: Sequence[ir.Term]) -> None:
        self._active[-1][1].terms.clear()
        self._risky |= indices.risky_terms(ir.walk_terms(terms))

    def _define(self, value: Value, texts: Sequence[str] | None = None) -> None:
        """Give the value registers, which hold these or else zeros."""
        self._own.add(value)
        for position, leaf in enumerate(self._leaves(value)):
            text = texts[position] if texts else elementwise.constant(leaf.dtype.type(0))
            self._registers[self._register(leaf)] = self._name(self._wide(text), "v")
        if texts:
            self._bind(value)

    def _bind(self, value: Value) -> None:
        if isinstance(value.size, Symbol) and not self._is_fixed(value.size):
            self._bound.setdefault(value.size, self._registers[Origin(value)])

    def _register(self, leaf: ir.Term) -> Register:
        if isinstance(leaf, ir.Scalar):
            return self.origins.get(leaf.value) or Origin(leaf.value)
        assert isinstance(leaf, ir.Load)
        return self._locate(leaf.array, leaf.offset)

    def _locate(self, array: Value, offset: Size) -> tuple[Value, Size]:
        """The array from before the loop, or the lane's own, and an offset in its real numbers."""
        itemsize, array = array.type.dtype.itemsize, self.origins.get(array, Origin(array)).value
        while (view := self._views.get(array)) is not None:
            if view.args[0].type.dtype != array.type.dtype:
                raise Unfit("it views an array as another dtype")
            offset, array = offset + indices.view_offset(view) // itemsize, view.args[0]
        offset = sizes.substitute(offset, self._point)
        return array, sizes.substitute(offset, self._across) if array in self._own else offset

    def _variable(self, register: Register, dtype: np.dtype[Any]) -> str:
        """An element that is out of range stands under a condition that does not hold."""
        if register in self._registers:
            return self._registers[register]
        if not isinstance(register[1], int):
            raise Unfit("an array of its own is indexed by data")
        return self._name(self._wide(elementwise.constant(dtype.type(0))), "v")

    def _set(self, name: str, text: str, mask: str = "active") -> None:
        self._line(f"{name} = tl.where({mask}, {text}, {name})")

    # Terms

    def _size(self, size: Size, guard: Guard = ()) -> Code:
        return super()._size(sizes.substitute(size, self._point), guard)

    def _symbol(self, symbol: Symbol, guard: Guard) -> Code:
        return (
            Code(self._bound[symbol]) if symbol in self._bound else super()._symbol(symbol, guard)
        )

    def _lanes(self, guard: Guard) -> str:
        mask = self._mask(frozenset(), guard)
        return f"active & {mask.text}" if mask else "active"

    def _evaluate(self, term: ir.Term, guard: Guard) -> Code:
        if isinstance(term, ir.Running):
            raise Unfit("it holds a scan")
        if isinstance(term, ir.Scalar | ir.Load):
            value, place = register = self._register(term)
            if value in self._own:
                return Code(self._name(self._variable(register, term.dtype)))
            if isinstance(term, ir.Load):
                text = f"tl.load({self._pointer(value, place, guard)}, {self._lanes(guard)})"
                return Code(self._name(text + " != 0" * (term.dtype == ir.BOOL)))
        return super()._evaluate(term, guard)

    def _pointer(self, array: Value, offset: Size, guard: Guard) -> str:
        twin = self._splitters["numpy"].real_array(array)
        return self._wide(self._address(twin, offset, guard).text)

    # Kernels

    def _unroll(self, kernel: ir.Kernel) -> list[str]:
        """Run a kernel point by point, and return the real numbers of its results."""
        splitter = self._splitters[self._library]
        body = tuple(splitter.statements(kernel.body))
        results = [part for term in kernel.results for part in parts_of(splitter(term))]
        texts: list[str] = []
        axes = [axis for axis in kernel.axes if axis.index not in self._across]
        for index in points([axis.extent for axis in axes]):
            self._point = {axis.index: at for axis, at in zip(axes, index)}
            waiting: list[Any] = []
            for statement in body:
                if isinstance(statement, ir.Loop):
                    self._step(waiting, ())
                    self._unroll_loop(statement)
                    waiting = []
                else:
                    waiting.append(statement)
            texts = self._step(waiting, results)
        self._point = {}
        return texts

    def _unroll_loop(self, loop: ir.Loop) -> None:
        for reduce in loop.body:
            if isinstance(reduce, ir.Reduce):
                if reduce.position is not None:
                    raise Unfit("it looks for the position of an extreme")
                self._outcomes[reduce, False] = Code(self._start(reduce, self._tiles)[0])
        for index in points([axis.extent for axis in loop.axes]):
            self._point |= {axis.index: at for axis, at in zip(loop.axes, index)}
            self._step(loop.body, ())

    def _step(self, statements: Sequence[Any], results: Sequence[ir.Term]) -> list[str]:
        """Every term is evaluated before any store is made."""
        self._forget([*(term for statement in statements for term in statement.terms), *results])
        stores = []
        for statement in statements:
            guard: Guard = () if statement.where is None else ((statement.where, True),)
            text, lanes = self._term(statement.value, guard).text, self._lanes(guard)
            if isinstance(statement, ir.Store):
                stores.append(self._lane_store(statement, text, lanes, guard))
            else:
                total = self._outcomes[statement, False].text
                combined = self._combined(statement.combine, total, text, statement.value.dtype)
                self._set(total, combined, lanes)
        texts = [self._term(term).text for term in results]
        for line in stores:
            self._line(line)
        return texts

    def _lane_store(self, store: ir.Store, text: str, lanes: str, guard: Guard) -> str:
        array, offset = register = self._locate(store.array, store.offset)
        dtype = store.value.dtype
        if array in self._own:
            self._note_update(array)
            name = self._variable(register, dtype)
            text = self._combined(store.combine, name, text, dtype) if store.combine else text
            return f"{name} = tl.where({lanes}, {text}, {name})"
        self._written[self._splitters["numpy"].real_array(array)] = None
        return store_text(store, [self._pointer(array, offset, guard), text, lanes])

    def _note_update(self, array: Value) -> None:
        raise NotImplementedError
