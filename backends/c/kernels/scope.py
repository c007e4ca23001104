"""Evaluating terms at one place in the C code, as scalars or as vectors."""

from __future__ import annotations

import contextlib
import copy
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.c.kernels import costs, division, elementwise, memory, terms
from framefuse.backends.c.kernels.elementwise import BOOL, CALL, Row
from framefuse.backends.c.kernels.machine import Machine
from framefuse.backends.c.kernels.spelling import DType, Literal, c_type, constant, render_size
from framefuse.backends.c.kernels.vectors import Vectors, is_approximated, narrowest_lane
from framefuse.backends.c.kernels.writer import Code, Writer
from framefuse.backends.plan.kernel import (
    INT64,
    Compute,
    Constant,
    Holds,
    Index,
    Indirect,
    Load,
    Reduce,
    Running,
    Scalar,
    Select,
    Term,
    Total,
    walk_terms,
)
from framefuse.graph import ops
from framefuse.graph.ir import Value
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Size, Symbol

# A kernel's warnings come from the hardware flags, so it may not compare with a NaN in plain C.
_QUIET_COMPARISONS: Mapping[str, Row] = {
    "less": {"f": CALL},
    "less_equal": {"f": CALL},
    "greater": {"f": "ff_less_{t}({1}, {0})"},
    "greater_equal": {"f": "ff_less_equal_{t}({1}, {0})"},
}
_RELATIONS = {"==": "equal", "!=": "not_equal", ">=": "greater_equal"}
_ABSORBING_NAN = frozenset(["power", "hypot"])


@attrs.frozen
class Lanes:
    """The vector at hand. Only its first `active` lanes are points, which `tail` marks.

    refills: whether the others must repeat the first, since an operation on them might signal.
    """

    index: Symbol
    vectors: Vectors
    active: int | str
    tail: str | None = None
    refills: bool = True


@attrs.define
class Shared:
    """What all scopes of a kernel have in common.

    rewrites_indices: see the function of that name.
    layouts: for scratch that each lane has its own of, from an offset to the one in memory.
    totals: the value of each reduction, then its position.
    scans: for a reduction whose points are the lanes in order, its running value in a lane.
    counts: for one of those that counts a mask, that mask, and the count before the vector.
    """

    writer: Writer
    machine: Machine
    names: dict[Value, str]
    rewrites_indices: bool
    layouts: dict[Value, Callable[[Size], Size]] = attrs.Factory(dict)
    totals: dict[Reduce, list[Code]] = attrs.Factory(dict)
    scans: dict[Reduce, Callable[[object], str]] = attrs.Factory(dict)
    counts: dict[Reduce, tuple[str, str]] = attrs.Factory(dict)
    harmless: terms.Harmless = attrs.Factory(terms.Harmless)


class Scope:
    """A C block, with the terms that are already evaluated there.

    guard: the mask of the lanes for which terms are needed, if not all. Such a scope shares its
        block with `unguarded`.
    certain: terms that will be needed here anyway, so a condition need not hold them back.
    """

    def __init__(self, shared: Shared, symbols: Mapping[Symbol, str]) -> None:
        self.shared, self.writer = shared, shared.writer
        self.symbols: ChainMap[Symbol, str] = ChainMap(dict(symbols))
        self.values: ChainMap[Term, Code] = ChainMap()
        self.lanes: Lanes | None = None
        self.guard: str | None = None
        self.condition: str | None = None  # the guard, if it is one mask and the tail
        self.unguarded = self
        self.loads_in_range = True
        self.certain: frozenset[Term] = frozenset()
        self._lane: tuple[Vectors, object] | None = None
        self._guarded: dict[str, Scope] = {}
        self._silenced: dict[str, Code] = {}

    def child(self, symbols: Mapping[Symbol, str] | None = None, **changes: Any) -> Scope:
        """The scope of a block inside this one."""
        inner = copy.copy(self)
        inner.symbols = self.symbols.new_child(dict(symbols or {}))
        inner.values = self.values.new_child()
        inner.unguarded, inner._guarded, inner._silenced = inner, {}, {}
        vars(inner).update(changes)
        return inner

    def under(self, mask: str, in_range: bool = False) -> Scope:
        """The same block, for terms that are needed only in the lanes of a mask."""
        if mask not in self._guarded:
            self._guarded[mask] = self.child(
                guard=self.let(f"({self.mask} & {mask})" if self.mask else mask, BOOL, True).text,
                condition=None if self.guard else mask,
                unguarded=self.unguarded,
            )
        scope = copy.copy(self._guarded[mask])
        scope.loads_in_range = in_range and self.loads_in_range
        return scope

    def evaluate_under(self, mask: str, roots: Sequence[Term], in_range: bool = False) -> bool:
        """If that takes long, evaluate terms under a mask, in a block that runs only if some lane
        needs them. Returns whether it did.
        """
        assert self.lanes is not None
        guarded = self.under(mask, in_range)
        pending = walk_terms(roots, known=guarded.values)
        cycles = sum(costs.term_cost(term, self.vectors, self.lanes.index) for term in pending)
        if cycles < costs.WORTH_A_BRANCH or any(isinstance(term, Running) for term in pending):
            return False
        kept = {term: self.variable(term) for term in roots if term not in guarded.values}
        with self.writer.block(f"if ({self.vectors.any(mask)})"):
            self.child().under(mask, in_range).assign(kept)
        guarded.values.update(kept)
        return True

    def variable(self, term: Term) -> Code:
        """A place for the term, to carry it out of a block."""
        varies = self.varies(term)
        zero = "{0}" if varies else constant(0, term.dtype)
        return Code(self.writer.let(self.c_type(term.dtype, varies), zero), varies)

    def assign(self, variables: Mapping[Term, Code]) -> None:
        for term, variable in variables.items():
            value = self.vector(term) if variable.is_vector else self.value(term).text
            self.writer.line(f"{variable.text} = {value};")

    @property
    def vectors(self) -> Vectors:
        assert self.lanes is not None
        return self.lanes.vectors

    @property
    def mask(self) -> str | None:
        """The lanes that count, if not all do."""
        return self.guard or (self.lanes.tail if self.lanes else None)

    def varies(self, term: Term) -> bool:
        return self.lanes is not None and self.lanes.index in term.symbols

    def c_type(self, dtype: DType, is_vector: bool) -> str:
        return self.vectors.c_type(dtype) if is_vector else c_type(dtype)

    def let(self, text: str, dtype: DType, is_vector: bool) -> Code:
        if not text.isalnum():
            text = self.writer.let(self.c_type(dtype, is_vector), text)
        return Code(text, is_vector)

    def array(self, dtype: DType, is_vector: bool, length: int, prefix: str) -> str:
        itemsize = dtype.itemsize
        if is_vector:
            itemsize = self.shared.machine.vector_bytes * (2 if dtype.kind == "c" else 1)
        return self.writer.array(self.c_type(dtype, is_vector), length, itemsize, prefix)

    def widen(self, code: Code, dtype: DType) -> str:
        return code.text if code.is_vector else self.vectors.splat(code.text, dtype)

    def vector(self, term: Term) -> str:
        return self.widen(self.value(term), term.dtype)

    def size(self, size: Size) -> str:
        """At the first lane, if there are vectors."""
        return render_size(size, self._symbol)

    def _symbol(self, symbol: Symbol) -> str:
        if isinstance(symbol, Indirect):
            return f"ff_opaque({self.value(symbol.term).text})"
        return self.symbols[symbol]

    def value(self, term: Term) -> Code:
        if term not in self.values:
            self.evaluate([term])
        code = self.values[term]
        if code.is_vector and self._lane is not None:
            vectors, lane = self._lane
            return Code(vectors.extract(code.text, term.dtype, lane))
        return code

    def evaluate(self, roots: Iterable[Term]) -> None:
        for term in walk_terms(roots, self._needs, self.values):
            if term in self.values:
                continue
            if self.unguarded is not self and term in self.shared.harmless:
                self.unguarded.evaluate([term])
            else:
                self.values[term] = self._compute(term)

    def _needs(self, term: Term) -> Sequence[Term]:
        if self.lanes is not None and self.varies(term) and not isinstance(term, Select):
            return terms.vector_operands(term, self.lanes.index)
        return terms.certain_operands(term)

    def share(self, *arms: Sequence[Term]) -> None:
        """Evaluate what conditional code has in common with other code, before the condition."""
        common = set(self.certain)
        if len(arms) > 1:
            reached = [set(walk_terms(arm, self._needs, self.values)) for arm in arms]
            common |= set.intersection(*reached)
        roots = [term for arm in arms for term in arm]
        below = walk_terms(roots, lambda t: () if t in common else t.operands, self.values)
        self.evaluate([term for term in below if term in common])

    def _compute(self, term: Term) -> Code:
        match term:
            case Constant():
                return Code(constant(term.value, term.dtype))
            case Scalar():
                return Code(self.shared.names[term.value])
            case Running() if term.reduce in self.shared.scans:
                at = self.shared.scans[term.reduce]
                if self._lane is not None:
                    return Code(at(self._lane[1]))
                return self.by_lane(term.dtype, lambda scope: scope.value(term).text)
            case Running() | Total():
                total = self.shared.totals[term.reduce][isinstance(term, Total) and term.position]
                return self.refill(total, term.dtype) if total.is_vector else total
            case Index():
                return self.index(term.size)
            case Holds():
                return self._holds(term)
            case Load():
                return memory.load(self, term)
            case Select():
                return self._select(term)
        assert isinstance(term, Compute)
        if self.lanes and (position := terms.compared_position(term, self.lanes.index)):
            first, second = term.operands
            name, other = (
                (term.op.name, second)
                if first is position
                else (terms.MIRRORED[term.op.name], first)
            )
            return self._compare_position(name, position.size, self.value(other).text)
        if term.op.name == "add":
            for product, other in (term.operands[::-1], term.operands):
                if fused := self.add_product(self.value(other), product):
                    return fused
        operands = [self.value(operand) for operand in term.operands]
        if self.varies(term) and not any(operand.is_vector for operand in operands):
            operands[0] = Code(self.widen(operands[0], term.operands[0].dtype), True)
        dtypes = [operand.dtype for operand in term.operands]
        if self.guard and self.varies(term) and terms.signals_float_errors(term):
            return self._apply_silently(term, operands, dtypes)
        return self.apply(term.op, operands, dtypes, term.dtype)

    def add_product(self, total: Code, product: Term) -> Code | None:
        """Their sum in one operation, if that is allowed and the machine has it."""
        if self.guard or not self.shared.machine.has_fma or not terms.is_fusable(product):
            return None
        dtype, parts = product.dtype, [*map(self.value, product.operands), total]
        if not any(part.is_vector for part in parts):
            name = "__builtin_fmaf" if dtype.itemsize == 4 else "__builtin_fma"
            return self.let(f"{name}({', '.join(part.text for part in parts)})", dtype, False)
        texts = ", ".join(self.widen(part, dtype) for part in parts)
        fused = f"ff_vfma_{self.vectors.suffix(dtype)}({texts})"
        return self.let(self.vectors.fit(fused, dtype), dtype, True)

    def uniform(self, text: str, dtype: DType) -> Code:
        """A scalar that is computed only if some lane needs it."""
        if self.guard:
            text = f"{self.vectors.any(self.guard)} ? {text} : {constant(0, dtype)}"
        return self.let(text, dtype, False)

    def apply(
        self, op: Op | str, operands: Sequence[Code], dtypes: Sequence[DType], result: DType
    ) -> Code:
        """An elementwise op, which gives a vector if any operand is one."""
        op = ops.OPS[op] if isinstance(op, str) else op
        if not any(operand.is_vector for operand in operands):
            text = self._scalar(op, [operand.text for operand in operands], dtypes, result)
            return Code(text) if isinstance(text, Literal) else self.uniform(text, result)
        texts = [self.widen(operand, dtype) for operand, dtype in zip(operands, dtypes)]
        if vector := self.vectors.expression(op, texts, dtypes, result):
            return self.let(vector, result, True)

        def in_lane(scope: Scope) -> str:
            parts = [scope.in_lane(operand, dtype) for operand, dtype in zip(operands, dtypes)]
            return scope._scalar(op, parts, dtypes, result)

        if op.name in ("floor_divide", "remainder") and result.kind in "iu":
            if not operands[1].is_vector:
                return division.by_number(self, op, texts[0], operands[1].text, result, in_lane)
            if self.vectors.width >= 4:
                return division.by_vector(self, op, texts[0], texts[1], result, in_lane)
        return self.by_lane(result, in_lane)

    def _scalar(self, op: Op, texts: Sequence[str], dtypes: Sequence[DType], result: DType) -> str:
        multiplies = op.name == "power" and elementwise.is_multiplied(texts[1], result)
        if is_approximated(op, dtypes[-1]) and not multiplies:
            vectors = Vectors(self.shared.machine, narrowest_lane(dtypes[-1]))
            splats = [vectors.splat(text, dtype) for text, dtype in zip(texts, dtypes)]
            if vector := vectors.expression(op, splats, dtypes, result):
                first = vectors.extract("each", result, 0)
                return f"({{ {vectors.c_type(result)} each = {vector}; {first}; }})"
        return elementwise.expression(op, texts, dtypes, result, overrides=_QUIET_COMPARISONS)

    def _apply_silently(self, term: Compute, operands: list[Code], dtypes: list[DType]) -> Code:
        """Under a guard. The other lanes get a NaN, which signals nothing and stays a NaN."""
        assert self.guard is not None
        dtype, last = (
            dtypes[-1],
            max(k for k, each in enumerate(operands) if not isinstance(each.text, Literal)),
        )
        if term.op is ops.CAST or dtype.kind not in "fc":
            one = Code(constant(1, dtype))
            operands[last] = self.where(Code(self.guard, True), operands[last], one, dtype)
            return self.apply(term.op, operands, dtypes, term.dtype)
        # Complex division signals for its divisor alone.
        if dtype.kind == "c" or not any(self._silenced.get(each.text) == each for each in operands):
            operands[last] = self.silence(operands[last], dtype)
        result = self.apply(term.op, operands, dtypes, term.dtype)
        if term.op.name not in _ABSORBING_NAN and not term.op.borrowed:
            self._silenced[result.text] = result
        return result

    def silence(self, code: Code, dtype: DType) -> Code:
        """A NaN in the lanes outside the guard."""
        assert self.guard is not None
        if code.text not in self._silenced:
            nan = constant(complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)
            quiet = self.where(Code(self.guard, True), code, Code(nan), dtype)
            self._silenced[code.text] = self._silenced[quiet.text] = quiet
        return self._silenced[code.text]

    def where(self, condition: Code, then: Code, otherwise: Code, dtype: DType) -> Code:
        return self.apply(ops.WHERE, [condition, then, otherwise], [BOOL, dtype, dtype], dtype)

    def _select(self, term: Select) -> Code:
        test, then, otherwise = term.operands
        condition = self.value(test)
        self.share([then], [otherwise])
        if condition.is_vector:
            opposite = f"(({self.vectors.c_type(BOOL)})~{condition.text})"
            first = self._arm(then, condition.text, term.in_range)
            second = self._arm(otherwise, opposite, term.in_range)
            return self.refill(self.where(condition, first, second, term.dtype), term.dtype)
        result = self.variable(term)
        for header, arm in ((f"if ({condition.text})", then), ("else", otherwise)):
            with self.writer.block(header):
                self.child().assign({arm: result})
        return result

    def _arm(self, term: Term, mask: str, in_range: bool) -> Code:
        if term in self.values or term in self.shared.harmless:
            return self.value(term)
        self.evaluate_under(mask, [term], in_range)
        return self.under(mask, in_range).value(term)

    def refill(self, code: Code, dtype: DType) -> Code:
        """Make the lanes past the end of the loop repeat the first."""
        lanes = self.lanes
        if lanes is None or lanes.tail is None or not lanes.refills:
            return code
        if dtype == BOOL:
            first = Code(self.vectors.extract(code.text, BOOL, 0))
            return self.where(Code(lanes.tail, True), code, first, BOOL)
        text = f"ff_vrefill_{self.vectors.suffix(dtype)}({lanes.tail}, {code.text})"
        return self.let(text, dtype, True)

    def _lane_numbers(self) -> str:
        iota = Code(f"ff_viota_{self.vectors.signed}()", True)
        return self.refill(iota, np.dtype(f"i{self.vectors.width}")).text

    def index(self, size: Size) -> Code:
        step = 0 if self.lanes is None else terms.slope(size, self.lanes.index)
        if step == 0:
            return self.let(self.size(size), INT64, False)
        if step is None:
            return self.by_lane(INT64, lambda scope: scope.size(size))
        first, each = (self.vectors.splat(self.size(part), INT64) for part in (size, step))
        return self.let(f"{first} + {self._lane_numbers()} * {each}", INT64, True)

    def _holds(self, term: Holds) -> Code:
        size, relation = term.condition.size, term.condition.relation
        step = 0 if self.lanes is None else terms.slope(size, self.lanes.index)
        if step == 0:
            return self.let(f"{self.size(size)} {relation} 0", BOOL, False)
        if step is None or step not in (1, -1):
            return self.by_lane(BOOL, lambda scope: f"({scope.size(size)} {relation} 0)")
        return self._compare_position(_RELATIONS[relation], size, "0")

    def _compare_position(self, comparison: str, size: Size, number: str) -> Code:
        """A size that moves by one from lane to lane, against a number. Any lane is wide enough."""
        assert self.lanes is not None
        near = f"ff_size_clamp({number}, INT64_MIN / 2, INT64_MAX / 2)"
        crossing = f"{near} - {self.size(size)}"
        if terms.slope(size, self.lanes.index) == -1:
            comparison, crossing = terms.MIRRORED[comparison], f"-({crossing})"
        dtype = np.dtype(f"i{self.vectors.width}")
        lane = Code(f"ff_size_clamp({crossing}, -1, {self.vectors.count})")
        return self.apply(comparison, [Code(self._lane_numbers(), True), lane], [dtype] * 2, BOOL)

    @property
    def lane(self) -> object:
        """The number of the lane that this scalar scope stands for."""
        assert self._lane is not None
        return self._lane[1]

    def in_lane(self, code: Code, dtype: DType) -> str:
        assert self._lane is not None
        vectors, lane = self._lane
        return vectors.extract(code.text, dtype, lane) if code.is_vector else code.text

    def _at_lane(self, lane: object) -> Scope:
        assert self.lanes is not None
        index = self.lanes.index
        position = {index: f"({self.symbols[index]} + {lane})"} if index in self.symbols else {}
        return self.child(position, lanes=None, guard=None, _lane=(self.vectors, lane))

    @contextlib.contextmanager
    def each_lane(self, unrolled: bool = False) -> Iterator[tuple[Scope, str]]:
        """A scalar scope for each lane that counts, in order."""
        assert self.lanes is not None
        writer = self.writer
        if self.guard is None:
            if unrolled and isinstance(self.lanes.active, int):
                writer.line('_Pragma("GCC unroll 16")')
            with writer.count(0, self.lanes.active, prefix="lane") as lane:
                yield self._at_lane(lane), lane
            return
        bits = writer.fresh("bits", "uint64_t")
        start = f"uint64_t {bits} = ff_vbits_{self.vectors.signed}({self.guard})"
        with writer.block(f"for ({start}; {bits}; {bits} &= {bits} - 1)"):
            lane = writer.let("int64_t", f"__builtin_ctzll({bits})", "lane")
            yield self._at_lane(lane), lane

    def by_lane(
        self, dtype: DType, compute: Callable[[Scope], str], unrolled: bool = False
    ) -> Code:
        """A vector of what `compute` gives for each lane that counts."""
        assert self.lanes is not None
        vectors, active = self.vectors, self.lanes.active
        stored = np.dtype(np.int8) if dtype == BOOL else dtype
        parts = (".re", ".im") if dtype.kind == "c" else ("",)

        def element(scope: Scope) -> str:
            text = vectors.to_lane(compute(scope), stored)
            return self.writer.let(c_type(vectors.held(stored)), text)

        if unrolled and self.guard is None and isinstance(active, int) and vectors.count <= 16:
            lanes = [element(self._at_lane(lane)) for lane in range(active)]
            lanes += lanes[:1] * (vectors.count - active)
            listed = [", ".join(lane + part for lane in lanes) for part in parts]
            text = (
                f"{{{{{listed[0]}}}, {{{listed[1]}}}}}" if dtype.kind == "c" else f"{{{listed[0]}}}"
            )
            code = Code(self.writer.let(vectors.c_type(stored), text), True)
        else:
            code = Code(self.writer.let(vectors.c_type(stored), "{0}"), True)
            with self.each_lane() as (scope, lane):
                value = element(scope)
                for part in parts:
                    self.writer.line(f"{code.text}{part}[{lane}] = {value}{part};")
            if self.guard and dtype.kind in "fc":  # as `_apply_silently` expects
                code = self.silence(code, dtype)
            if not self.guard:
                code = self.refill(code, stored)
        return self.apply(ops.CAST, [code], [stored], BOOL) if dtype == BOOL else code
