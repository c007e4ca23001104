"""Writes one stage as a Triton function.

Every tensor has the tiling's rank, with length 1 along the tiles that it does not vary with.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise, indices
from framefuse.backends.triton.source import ENTRY, KernelSource, function_text, with_intrinsics
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.tiling import Nest, Tile, scans_of, terms_of
from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ArrayType

Parameter: TypeAlias = Value | Symbol
Guard: TypeAlias = tuple[tuple[ir.Term, bool], ...]  # conditions, and the truth wanted of each

ATOMICS = {"add": "add", "maximum": "max", "minimum": "min"} | {
    f"bitwise_{name}": name for name in ("and", "or", "xor")
}


@attrs.frozen(eq=False)
class Launch:
    """A stage's source, what to pass to it, and how many programs to run."""

    source: KernelSource
    parameters: tuple[Parameter, ...]
    programs: Size
    writes: tuple[int, ...]  # positions among the parameters


class Code(NamedTuple):
    """An expression that needs no parentheses, and the tiles that it varies with."""

    text: str
    tiles: frozenset[Tile] = frozenset()


def render(stage: Stage, library: str, is_aligned: Callable[[Parameter], bool]) -> Launch:
    writer = _StageWriter(stage, library)
    writer.write()
    parameters = tuple(writer.parameters)
    entry = function_text(ENTRY, writer.parameters.values(), writer.lines)
    source = KernelSource(
        with_intrinsics([entry, *writer.combiners.values()]),
        tuple(_parameter_type(parameter, writer.index_dtype) for parameter in parameters),
        tuple(map(is_aligned, parameters)),
        stage.tiling.warps,
        flush_denormals=library == "cupy",
    )
    writes = tuple(map(parameters.index, stage.kernel.writes))
    return Launch(source, parameters, stage.tiling.outer.steps, writes)


def _parameter_type(parameter: Parameter, index_dtype: np.dtype[Any]) -> str:
    dtype = index_dtype if isinstance(parameter, Symbol) else parameter.type.dtype
    kind = {"b": "i", "f": "fp"}.get(dtype.kind, dtype.kind)
    if isinstance(parameter, Value) and isinstance(parameter.type, ArrayType):
        return f"*{kind}{8 * dtype.itemsize}"
    if dtype.itemsize < 4:  # passed widened, as Triton's own launcher does
        return "fp32" if dtype.kind == "f" else "i32"
    return f"{kind}{8 * dtype.itemsize}"


@attrs.define
class _Scope:
    """What has been computed for the points of one nest."""

    terms: dict[tuple[ir.Term, Guard], Code] = attrs.Factory(dict)
    indices: dict[Symbol, Code] = attrs.Factory(dict)
    bounds: dict[Tile, str] = attrs.Factory(dict)
    stored: dict[Value, tuple[Size, Code]] = attrs.Factory(dict)


class _StageWriter:
    def __init__(self, stage: Stage, library: str) -> None:
        self._stage, self._tiling, self._library = stage, stage.tiling, library
        self.index_dtype = indices.index_dtype(stage)
        self.parameters: dict[Parameter, str] = {}
        self.combiners: dict[str, str] = {}
        self.lines = ["take_turn()"]
        self._depth = 0
        self._serial = itertools.count()
        self._active: list[tuple[Nest, _Scope]] = []
        self._held: dict[Nest, _Scope] = {}  # of the loops that take one step, for later passes
        self._outcomes: dict[tuple[ir.Reduce, bool], Code] = {}
        self._running: dict[ir.Reduce, Code] = {}
        self._risky = indices.risky_terms(stage.kernel.terms)
        self._unsynchronised: set[Value] = set()

    def write(self) -> None:
        program = f"tl.program_id(0).to({elementwise.type_name(self.index_dtype)})"
        with self._inside(self._tiling.outer, self._name(program)):
            for is_loop, group in itertools.groupby(self._stage.kernel.body, _is_loop):
                if is_loop:
                    for loop in group:
                        self._loop(loop)
                else:
                    self._run(list(group), {})

    # Lines and names

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def _name(self, text: str, prefix: str = "t") -> str:
        name = f"{prefix}{next(self._serial)}"
        self._line(f"{name} = {text}")
        return name

    def _derive(self, text: str, *sources: Code) -> Code:
        tiles = frozenset().union(*(source.tiles for source in sources))
        return Code(text if text.isidentifier() else self._name(text), tiles)

    def _parameter(self, parameter: Parameter, prefix: str) -> str:
        return self.parameters.setdefault(parameter, f"{prefix}{len(self.parameters)}")

    def _shape(self, tiles: Iterable[Tile]) -> list[int]:
        blocks = {tile.dim: tile.block for tile in tiles}
        return [blocks.get(dim, 1) for dim in range(self._tiling.rank)]

    def _spread(self, text: str, tiles: Iterable[Tile]) -> str:
        return f"tl.broadcast_to({text}, {self._shape(tiles)})" if self._tiling.rank else text

    @property
    def _tiles(self) -> frozenset[Tile]:
        return frozenset(tile for nest, _ in self._active for tile in nest.tiles)

    # Indices and masks

    @contextlib.contextmanager
    def _inside(self, nest: Nest, step: str | None) -> Iterator[None]:
        """Work on the tile number `step` of a nest, or on its only one."""
        scope = _Scope() if step else self._held.setdefault(nest, _Scope())
        self._active.append((nest, scope))
        for position, tile in enumerate(nest.tiles):
            if tile.index not in scope.indices:
                self._place(tile, scope, self._tile_number(nest, position, step))
        yield
        self._active.pop()

    def _tile_number(self, nest: Nest, position: int, step: str | None) -> str | None:
        steps = [tile.steps for tile in nest.tiles]
        if step is None or steps[position] == 1:
            return None
        faster = sizes.product(steps[position + 1 :])
        number = step if faster == 1 else f"{step} // {self._size(faster).text}"
        is_slowest = all(count == 1 for count in steps[:position])
        return number if is_slowest else f"{number} % {self._size(steps[position]).text}"

    def _place(self, tile: Tile, scope: _Scope, number: str | None) -> None:
        if tile.dim is None:
            text = number or elementwise.constant(self.index_dtype.type(0))
        else:
            text = f"tl.arange(0, {tile.block})"
            if self._tiling.rank > 1:
                axes = (":" if dim == tile.dim else "None" for dim in range(self._tiling.rank))
                text += f"[{', '.join(axes)}]"
            text += ".to(tl.int64)" * (self.index_dtype == np.int64)
            text = f"{number} * {tile.block} + {text}" if number else text
        index = scope.indices[tile.index] = Code(self._name(text, "i"), frozenset([tile]))
        if tile.is_ragged:
            scope.bounds[tile] = self._name(f"{index.text} < {self._size(tile.extent).text}", "m")

    def _size(self, size: Size, guard: Guard = ()) -> Code:
        for nest, _ in self._active:
            size = sizes.substitute(size, nest.coordinates)
        found = {symbol: self._symbol(symbol, guard) for symbol in indices.in_order(size)}
        text = indices.render(size, lambda symbol: found[symbol].text, self.index_dtype)
        return Code(text, frozenset().union(*(code.tiles for code in found.values())))

    def _symbol(self, symbol: Symbol, guard: Guard) -> Code:
        if isinstance(symbol, ir.Indirect):
            loaded = self._term(symbol.term, guard)
            return loaded._replace(text=self._cast(loaded.text, ir.INT64, self.index_dtype))
        known = (scope.indices[symbol] for _, scope in self._active if symbol in scope.indices)
        return next(known, None) or Code(self._parameter(symbol, "n"))

    def _typed_size(self, size: Size, guard: Guard) -> Code:
        """A size as a tensor of the index type, even if it is a constant."""
        code = self._size(size, guard)
        with contextlib.suppress(ValueError):
            return Code(elementwise.constant(self.index_dtype.type(int(code.text.strip("()")))))
        return code

    def _cast(self, text: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
        return elementwise.cast(text, source, target, self._library)

    def _mask(self, tiles: frozenset[Tile], guard: Guard) -> Code | None:
        """Where the guard holds, and these tiles and the guard's own are within their extents."""
        parts = []
        for position, (condition, truth) in enumerate(guard):
            code = self._term(condition, guard[:position])
            parts.append(code.text if truth else f"({code.text} == 0)")
            tiles |= code.tiles
        bounds = (item for _, scope in self._active for item in scope.bounds.items())
        parts = [bound for tile, bound in bounds if tile in tiles] + parts
        return self._derive(" & ".join(parts), Code("", tiles)) if parts else None

    def _address(self, array: Value, offset: Size, guard: Guard) -> Code:
        pointer, code = self._parameter(array, "a"), self._size(offset, guard)
        return Code(f"{pointer} + {code.text}" if offset != 0 else pointer, code.tiles)

    # Terms

    def _term(self, root: ir.Term, guard: Guard = ()) -> Code:
        """The term, right wherever the guard holds. Chains are too long to recurse along."""
        stack = [(root, guard)]
        while (found := self._recall(root, guard)) is None:
            term, under = stack[-1]
            if self._recall(term, under) is not None:
                stack.pop()
                continue
            under = under if term in self._risky else ()
            if missing := [need for need in _needs(term, under) if self._recall(*need) is None]:
                stack += reversed(missing)
            else:
                self._active[-1][1].terms[term, under] = self._evaluate(term, under)
        return found

    def _recall(self, term: ir.Term, guard: Guard) -> Code | None:
        for _, scope in self._active:
            for length in range(len(guard) + 1):
                if (term, guard[:length]) in scope.terms:
                    return scope.terms[term, guard[:length]]
        return None

    def _evaluate(self, term: ir.Term, guard: Guard) -> Code:
        match term:
            case ir.Constant():
                return self._derive(elementwise.constant(term.value))
            case ir.Scalar():
                passed = np.dtype(np.float32 if term.dtype.kind == "f" else np.int32)
                passed = passed if term.dtype.itemsize < 4 else term.dtype
                return self._derive(
                    self._cast(self._parameter(term.value, "s"), passed, term.dtype)
                )
            case ir.Index():
                code = self._typed_size(term.size, guard)
                return self._derive(self._cast(code.text, self.index_dtype, ir.INT64), code)
            case ir.Holds():
                code = self._typed_size(term.condition.size, guard)
                return self._derive(f"{code.text} {term.condition.relation} 0", code)
            case ir.Load():
                return self._load(term, guard)
            case ir.Total():
                key = (term.reduce, term.position)
                return self._outcomes.get(key) or self._term(self._stage.totals[key])
            case ir.Running():
                return self._running[term.reduce]
        operands = [self._term(*need) for need in _needs(term, guard)]
        texts = [operand.text for operand in operands]
        if isinstance(term, ir.Select):
            return self._derive(f"tl.where({', '.join(texts)})", *operands)
        assert isinstance(term, ir.Compute)
        dtypes = [operand.dtype for operand in term.operands]
        text = elementwise.expression(term.op, texts, dtypes, term.dtype, self._library)
        return self._derive(text, *operands)

    def _load(self, load: ir.Load, guard: Guard) -> Code:
        for _, scope in self._active:
            if load.array in scope.stored and scope.stored[load.array][0] == load.offset:
                return scope.stored[load.array][1]
        address = self._address(load.array, load.offset, guard)
        pointer, mask = address.text, self._mask(address.tiles, guard)
        if mask is not None:
            pointer = f"{self._spread(pointer, mask.tiles) if guard else pointer}, {mask.text}"
        text = f"tl.load({pointer})" + " != 0" * (load.dtype == ir.BOOL)
        return self._derive(text, mask or address)

    # Statements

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
        steps, step = self._steps(loop, nest), None
        if steps is not None:
            step = f"step{next(self._serial)}"
            self._line(f"for {step} in range({steps}):")
            self._depth += 1
        with self._inside(nest, step):
            self._run(loop.body, accumulators, scans)
        self._depth -= steps is not None
        for reduce, names in accumulators.items():
            if reduce not in scans:
                names = self._fold(reduce, names, nest)
            self._outcomes[reduce, False] = Code(names[0], rows)
            if reduce.position is not None:
                position = self._cast(names[1], self.index_dtype, ir.INT64)
                self._outcomes[reduce, True] = Code(position, rows)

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
            last = self.index_dtype.type(np.iinfo(self.index_dtype).max)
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
        for store, value, text in stores:
            if must_wait or self._may_share(store.array, self._unsynchronised):
                self._barrier()
            must_wait = False
            self._line(text)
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

    def _store(self, store: ir.Store, value: Code, guard: Guard) -> str:
        address, mask = (
            self._address(store.array, store.offset, guard),
            self._mask(self._tiles, guard),
        )
        arguments = [
            self._spread(address.text, self._tiles),
            value.text + ".to(tl.int8)" * (store.value.dtype == ir.BOOL),
            *([mask.text] if mask else []),
        ]
        if store.combine is None:
            return f"tl.store({', '.join(arguments)})"
        return f"tl.atomic_{ATOMICS[store.combine.name]}({', '.join(arguments)}, sem='relaxed')"

    # Reductions

    def _combiner(self, reduce: ir.Reduce) -> str:
        if reduce.position is not None:
            return f"arg_{reduce.combine.name}"
        name = f"{reduce.combine.name}_{reduce.value.dtype.name}"
        text = self._combined(reduce.combine, "a", "b", reduce.value.dtype)
        self.combiners[name] = function_text(name, "ab", [f"return {text}"])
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


def _is_loop(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Loop)


def _identity(reduce: ir.Reduce) -> str:
    return elementwise.constant(ir.identity(reduce.combine, reduce.value.dtype))


def _needs(term: ir.Term, guard: Guard) -> list[tuple[ir.Term, Guard]]:
    """The operands of a term, each with the guard under which it is needed."""
    if isinstance(term, ir.Select) and not term.in_range:
        condition, then, otherwise = term.operands
        arms = [(then, (*guard, (condition, True))), (otherwise, (*guard, (condition, False)))]
        return [(condition, guard), *arms]
    return [(operand, guard) for operand in term.operands]
