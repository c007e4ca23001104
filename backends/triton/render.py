"""Writes the statements of one stage as a Triton function."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise
from framefuse.backends.triton.source import function_text
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.terms import Code, Guard, TermWriter
from framefuse.backends.triton.tiling import Nest, Tile, scans_of, terms_of
from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import Op

ATOMICS = {"add": "add", "maximum": "max", "minimum": "min"} | {
    f"bitwise_{name}": name for name in ("and", "or", "xor")
}


class StageWriter(TermWriter):
    def __init__(self, stage: Stage, library: str) -> None:
        super().__init__(stage, library)
        self._unsynchronised: set[Value] = set()

    def _body(self) -> None:
        for is_loop, group in itertools.groupby(self._stage.kernel.body, _is_loop):
            if is_loop:
                for loop in group:
                    (self._product if self._tiling.factors else self._loop)(loop)
            else:
                self._run(list(group), {})

    def _loop(self, loop: Any) -> None:
        nest = self._tiling.loops[loop.axes]
        self._synchronise(loop.body)
        self._hoist(loop)
        rows, scans = self._tiles, scans_of(loop)
        accumulators = {
            reduce: self._start(reduce, rows if reduce in scans else rows.union(nest.tiles))
            for reduce in loop.body
            if isinstance(reduce, ir.Reduce)
        }
        with self._stepping(self._steps(loop, nest)) as step, self._inside(nest, step):
            self._run(loop.body, accumulators, scans)
        for reduce, names in accumulators.items():
            if reduce not in scans:
                names = self._fold(reduce, names, nest)
            self._outcomes[reduce, False] = Code(names[0], rows)
            if reduce.position is not None:
                position = self._cast(names[1], self._index_dtype, ir.INT64)
                self._outcomes[reduce, True] = Code(position, rows)

    def _product(self, loop: Any) -> None:
        """Sums of products, as matrix multiplications."""
        rows = self._tiles
        across = self._tiling.loops[loop.axes]
        down = across.along(0)
        self._hoist(loop)
        totals = {reduce: self._start(reduce, rows)[0] for reduce in loop.body}
        with self._stepping(self._steps(loop, across)) as step:
            operands = []
            for side, nest in enumerate((across, down)):
                tiles = [*nest.tiles, *(tile for tile in rows if tile.dim == side)]
                factors = (self._tiling.factors[reduce][side] for reduce in totals)
                with self._inside(nest, step):
                    operands.append([self._factor(factor, tiles, nest) for factor in factors])
            for (reduce, total), left, right in zip(totals.items(), *operands):
                self._line(f"{total} = {self._dot(left, right, total, reduce.value.dtype)}")
        self._outcomes.update(
            {(reduce, False): Code(name, rows) for reduce, name in totals.items()}
        )

    def _steps(self, loop: ir.Loop, nest: Nest) -> str | None:
        """The arguments of `range` for this program, or None if it takes the only step."""
        parts = self._stage.parts
        if parts is None or loop is not self._stage.shared:
            return None if nest.steps == 1 else self._size(nest.steps).text
        share = (nest.steps + parts.extent - 1) // parts.extent
        ends = (parts.index * share, sizes.minimum((parts.index + 1) * share, nest.steps))
        return ", ".join(self._size(end).text for end in ends)

    def _hoist(self, loop: ir.Loop) -> None:
        own = {axis.index for axis in loop.axes}
        for term in terms_of(loop.body):
            if own.isdisjoint(term.symbols) and term not in self._risky:
                self._term(term)

    def _start(self, reduce: ir.Reduce, tiles: frozenset[Tile]) -> list[str]:
        seed = self._stage.seeds.get(reduce)
        values = [_identity(reduce) if seed is None else self._term(seed).text]
        if reduce.position is not None:
            last = self._index_dtype.type(np.iinfo(self._index_dtype).max)
            values.append(elementwise.constant(last))
        return [self._name(self._spread(value, tiles), "r") for value in values]

    def _run(
        self,
        statements: Sequence[Any],
        accumulators: dict[ir.Reduce, list[str]],
        scans: Sequence[ir.Reduce] = (),
    ) -> None:
        """Statements between loops: every term is evaluated, and then the stores are made."""
        self._synchronise(statements)
        stores = []
        for statement in statements:
            guard: Guard = () if statement.where is None else ((statement.where, True),)
            value = self._term(statement.value, guard)
            if isinstance(statement, ir.Store):
                stores.append((statement, value, self._store(statement, value, guard)))
            elif statement in scans:
                self._scan(statement, value, accumulators[statement][0], guard)
            else:
                self._accumulate(statement, value, accumulators[statement], guard)
        # Threads may hold copies of one element, or hold different ones in loads and in stores.
        read = self._stage.kernel.reads
        must_wait = any(self._may_share(store.array, read) for store, _, _ in stores)
        pairs = _pairs([store for store, _, _ in stores]) if self._tiling.rank else {}
        values = {store: value for store, value, _ in stores}
        for store, value, (address, text, *mask) in stores:
            if store in pairs.values():
                continue
            if must_wait or self._may_share(store.array, self._unsynchronised):
                self._barrier()
            must_wait = False
            if store in pairs:  # one wide store, since two strided ones each fill half a sector
                parts = (
                    self._spread(each.text, self._tiles) for each in (value, values[pairs[store]])
                )
                address = f"tl.expand_dims({address}, -1) + tl.arange(0, 2)"
                text = f"tl.join({', '.join(parts)})"
                mask = [f"tl.expand_dims({self._spread(each, self._tiles)}, -1)" for each in mask]
            self._line(store_text(store, [address, text, *mask]))
            self._remember(store, value)

    def _may_share(self, array: Value, others: Iterable[Value]) -> bool:
        return any(other is array or self._stage.kernel.may_overlap for other in others)

    def _barrier(self) -> None:
        self._line("tl.debug_barrier()")
        if not self._depth:
            self._unsynchronised.clear()

    def _synchronise(self, statements: Sequence[ir.Statement]) -> None:
        """Make earlier stores visible to these statements, whichever thread made them."""
        if self._unsynchronised and len(self._active) == 1:
            used = [term.array for term in terms_of(statements) if isinstance(term, ir.Load)]
            used += [s.array for s in statements if isinstance(s, ir.Store)]
            if any(self._may_share(array, self._unsynchronised) for array in used):
                self._barrier()

    def _remember(self, store: ir.Store, value: Code) -> None:
        self._unsynchronised.add(store.array)
        for scope in (*self._held.values(), *(scope for _, scope in self._active)):
            for array in [a for a in scope.stored if self._may_share(a, [store.array])]:
                del scope.stored[array]
        if store.where is None and store.combine is None and store.terms == (store.value,):
            self._active[-1][1].stored[store.array] = (store.offset, value)

    def _store(self, store: ir.Store, value: Code, guard: Guard) -> list[str]:
        """The address, the value and any mask."""
        address = self._address(store.array, store.offset, guard)
        mask = self._mask(self._tiles, guard)
        return [self._spread(address.text, self._tiles), value.text, *([mask.text] if mask else [])]

    # Reductions

    def _combiner(self, reduce: ir.Reduce) -> str:
        if reduce.position is not None:
            return f"arg_{reduce.combine.name}"
        name = f"{reduce.combine.name}_{reduce.value.dtype.name}"
        text = self._combined(reduce.combine, "a", "b", reduce.value.dtype)
        self._helpers[name] = function_text(name, "ab", [f"return {text}"])
        return name

    def _combined(self, combine: Op, a: str, b: str, dtype: np.dtype[Any]) -> str:
        return elementwise.expression(combine, (a, b), (dtype, dtype), dtype, self._library)

    def _accumulate(self, reduce: ir.Reduce, value: Code, names: list[str], guard: Guard) -> None:
        mask = self._mask(frozenset(self._active[-1][0].tiles), guard)
        if reduce.position is None:
            updates = [self._combined(reduce.combine, names[0], value.text, reduce.value.dtype)]
        else:
            position = self._typed_size(reduce.position, guard).text
            updates = [f"{name}_next" for name in names]
            arguments = ", ".join([*names, value.text, position])
            self._line(f"{', '.join(updates)} = {self._combiner(reduce)}({arguments})")
        for name, update in zip(names, updates):
            self._line(f"{name} = {f'tl.where({mask.text}, {update}, {name})' if mask else update}")

    def _fold(self, reduce: ir.Reduce, names: list[str], nest: Nest) -> list[str]:
        for tile in reversed(nest.tiles):
            if tile.dim is not None:
                operand = names[0] if len(names) == 1 else f"({', '.join(names)})"
                names = [f"r{next(self._serial)}" for _ in names]
                call = f"fold({operand}, {tile.dim}, {self._combiner(reduce)}, keep_dims=True)"
                self._line(f"{', '.join(names)} = {call}")
        return names

    def _scan(self, reduce: ir.Reduce, value: Code, carry: str, guard: Guard) -> None:
        nest = self._active[-1][0]
        mask = self._mask(frozenset(nest.tiles), guard)
        text = f"tl.where({mask.text}, {value.text}, {_identity(reduce)})" if mask else value.text
        within = values = self._name(self._spread(text, self._tiles))
        for tile in nest.tiles:
            if tile.dim is not None:
                within = self._name(f"scan({values}, {tile.dim}, {self._combiner(reduce)})")
        combine, dtype = reduce.combine, reduce.value.dtype
        running = self._name(self._combined(combine, carry, within, dtype))
        self._running[reduce] = Code(running, self._tiles)
        (total,) = self._fold(reduce, [values], nest)
        self._line(f"{carry} = {self._combined(combine, carry, total, dtype)}")


def store_text(store: ir.Store, arguments: Sequence[str]) -> str:
    address, value, *mask = arguments
    text = ", ".join([address, value + ".to(tl.int8)" * (store.value.dtype == ir.BOOL), *mask])
    if store.combine is None:
        return f"tl.store({text})"
    return f"tl.atomic_{ATOMICS[store.combine.name]}({text}, sem='relaxed')"


def _pairs(stores: Sequence[ir.Store]) -> dict[ir.Store, ir.Store]:
    """Plain stores that are followed by one to the next element, as a real part's is."""
    return {
        first: second
        for first, second in itertools.pairwise(stores)
        if first.array is second.array and first.where is second.where
        if first.combine is second.combine is None and first.array.type.strides[-1:] == (1,)
        if first.index[:-1] == second.index[:-1] and (first.index[-1], second.index[-1]) == (0, 1)
        if first.array.type.shape[-1] == 2
    }


def _is_loop(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Loop)


def _identity(reduce: ir.Reduce) -> str:
    return elementwise.constant(reduce.start)
