"""Writes terms and index expressions as lines of a Triton function.

Every tensor has the tiling's rank, with length 1 along the tiles that it does not vary with.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise, indices
from framefuse.backends.triton.source import KernelSource, digest, function_text, with_intrinsics
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.tiling import Nest, Tile
from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ArrayType

Parameter: TypeAlias = Value | Symbol
Guard: TypeAlias = tuple[tuple[ir.Term, bool], ...]  # conditions, and the truth wanted of each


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


@attrs.define
class _Scope:
    """What has been computed for the points of one nest."""

    terms: dict[tuple[ir.Term, Guard], Code] = attrs.Factory(dict)
    indices: dict[Symbol, Code] = attrs.Factory(dict)
    bounds: dict[Tile, str] = attrs.Factory(dict)
    stored: dict[Value, tuple[Size, Code]] = attrs.Factory(dict)


class TermWriter:
    """Subclasses write the statements, in `_body`."""

    def __init__(self, stage: Stage, library: str) -> None:
        self._stage, self._tiling, self._library = stage, stage.tiling, library
        self._index_dtype = indices.index_dtype(stage)
        self._parameters: dict[Parameter, str] = {}
        self._lines = ["take_turn()"]
        self._helpers: dict[str, str] = {}  # functions that the kernel calls, by name
        self._depth = 0
        self._serial = itertools.count()
        self._active: list[tuple[Nest, _Scope]] = []
        self._held: dict[Nest, _Scope] = {}  # of the loops that take one step, for later passes
        self._outcomes: dict[tuple[ir.Reduce, bool], Code] = {}
        self._running: dict[ir.Reduce, Code] = {}
        self._risky = indices.risky_terms(stage.kernel.terms)

    def launch(self, is_aligned: Callable[[Parameter], bool]) -> Launch:
        with self._inside(self._tiling.outer, self._name(self._program())):
            self._body()
        parameters = tuple(self._parameters)
        name = f"{self._kind()}_{digest(repr(self._lines))[:6]}"
        entry = function_text(name, self._parameters.values(), self._lines)
        source = KernelSource(
            with_intrinsics([entry, *self._helpers.values()]),
            name,
            tuple(_parameter_type(parameter, self._index_dtype) for parameter in parameters),
            tuple(map(is_aligned, parameters)),
            self._tiling.warps,
            self._tiling.pipeline_stages,
            self._tiling.most_registers,
            flush_denormals=self._library == "cupy",
        )
        writes = tuple(map(parameters.index, self._writes()))
        return Launch(source, parameters, self._tiling.outer.steps, writes)

    def _writes(self) -> Iterable[Value]:
        return self._stage.kernel.writes

    def _kind(self) -> str:
        if self._tiling.factors:
            return "product"
        return "reduction" if self._tiling.loops else "pointwise"

    def _program(self) -> str:
        return f"tl.program_id(0).to({elementwise.type_name(self._index_dtype)})"

    def _body(self) -> None:
        raise NotImplementedError

    # Lines and names

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def _stepping(self, steps: str | None) -> Iterator[str | None]:
        """A loop over `range(steps)` and its variable, or with None no loop at all."""
        step = None if steps is None else f"step{next(self._serial)}"
        if step:
            self._line(f"for {step} in range({steps}):")
        self._depth += bool(step)
        yield step
        self._depth -= bool(step)

    def _name(self, text: str, prefix: str = "t") -> str:
        name = f"{prefix}{next(self._serial)}"
        self._line(f"{name} = {text}")
        return name

    def _derive(self, text: str, *sources: Code) -> Code:
        tiles = frozenset().union(*(source.tiles for source in sources))
        return Code(text if text.isidentifier() else self._name(text), tiles)

    def _parameter(self, parameter: Parameter, prefix: str) -> str:
        return self._parameters.setdefault(parameter, f"{prefix}{len(self._parameters)}")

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
            text = number or elementwise.constant(self._index_dtype.type(0))
        else:
            text = f"tl.arange(0, {tile.block})"
            if self._tiling.rank > 1:
                axes = (":" if dim == tile.dim else "None" for dim in range(self._tiling.rank))
                text += f"[{', '.join(axes)}]"
            text += ".to(tl.int64)" * (self._index_dtype == np.int64)
            text = f"{number} * {tile.block} + {text}" if number else text
        index = scope.indices[tile.index] = Code(self._name(text, "i"), frozenset([tile]))
        if tile.is_ragged:
            scope.bounds[tile] = self._name(f"{index.text} < {self._size(tile.extent).text}", "m")

    def _size(self, size: Size, guard: Guard = ()) -> Code:
        for nest, _ in self._active:
            size = sizes.substitute(size, nest.coordinates)
        found = {
            symbol: self._symbol(symbol, guard) for symbol in sizes.in_order(sizes.symbols(size))
        }
        text = indices.render(size, lambda symbol: found[symbol].text, self._index_dtype)
        return Code(text, frozenset().union(*(code.tiles for code in found.values())))

    def _symbol(self, symbol: Symbol, guard: Guard) -> Code:
        if isinstance(symbol, ir.Indirect):
            loaded = self._term(symbol.term, guard)
            return loaded._replace(text=self._cast(loaded.text, ir.INT64, self._index_dtype))
        known = (scope.indices[symbol] for _, scope in self._active if symbol in scope.indices)
        return next(known, None) or Code(self._parameter(symbol, "n"))

    def _typed_size(self, size: Size, guard: Guard) -> Code:
        """A size as a tensor of the index type, even if it is a constant."""
        code = self._size(size, guard)
        with contextlib.suppress(ValueError):
            return Code(elementwise.constant(self._index_dtype.type(int(code.text.strip("()")))))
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
                return self._derive(self._cast(code.text, self._index_dtype, ir.INT64), code)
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
        text = None
        if term.op.name == "power" and isinstance(exponent := term.operands[1], ir.Constant):
            text = elementwise.constant_power(texts[0], exponent.value)
        text = text or elementwise.expression(term.op, texts, dtypes, term.dtype, self._library)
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

    def _factor(self, term: ir.Term, tiles: Iterable[Tile], inner: Nest) -> str:
        """An operand of `tl.dot` that fills these tiles, and is zero past the end of `inner`."""
        text = self._term(term).text
        if mask := self._mask(frozenset(inner.tiles), ()):
            text = f"tl.where({mask.text}, {text}, {elementwise.constant(term.dtype.type(0))})"
        text = self._spread(text, tiles)
        loads = (part for part in ir.walk_terms([term]) if isinstance(part, ir.Load))
        is_widened = term.dtype == np.float64 and any(load.dtype.itemsize < 8 for load in loads)
        return f"opaque({text})" if is_widened else text

    def _dot(self, left: str, right: str, total: str, dtype: np.dtype[Any]) -> str:
        """Never through TF32, which keeps only ten bits."""
        options = f"input_precision='ieee', out_dtype={elementwise.type_name(dtype)}"
        return f"tl.dot({left}, {right}, {total}, {options})"


def _parameter_type(parameter: Parameter, index_dtype: np.dtype[Any]) -> str:
    dtype = index_dtype if isinstance(parameter, Symbol) else parameter.type.dtype
    kind = {"b": "i", "f": "fp"}.get(dtype.kind, dtype.kind)
    if isinstance(parameter, Value) and isinstance(parameter.type, ArrayType):
        return f"*{kind}{8 * dtype.itemsize}"
    if dtype.itemsize < 4:  # passed widened, as Triton's own launcher does
        return "fp32" if dtype.kind == "f" else "i32"
    return f"{kind}{8 * dtype.itemsize}"


def _needs(term: ir.Term, guard: Guard) -> list[tuple[ir.Term, Guard]]:
    """The operands of a term, each with the guard under which it is needed."""
    if isinstance(term, ir.Select) and not term.in_range:
        condition, then, otherwise = term.operands
        arms = [(then, (*guard, (condition, True))), (otherwise, (*guard, (condition, False)))]
        return [(condition, guard), *arms]
    return [(operand, guard) for operand in term.operands]
