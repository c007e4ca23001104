"""Sees that a term such as `(1 - mask) * -1e9` is only a choice between two constants."""

from __future__ import annotations

from typing import Any

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Terms
from framefuse.graph import ops


def as_choice(terms: Terms, term: ir.Term) -> tuple[ir.Term, ir.Term, ir.Term] | None:
    """The operands of a `where`, if the term is computed from one condition and constants."""
    parts = ir.walk_terms([term], lambda part: () if part.dtype == ir.BOOL else part.operands)
    unknown = [part for part in parts if not _is_foldable(part)]
    if len(unknown) != 1 or unknown[0].dtype != ir.BOOL:
        return None
    arms = []
    for truth in (np.True_, np.False_):
        values: dict[ir.Term, Any] = {unknown[0]: truth}
        for part in parts:
            if part not in values:
                values[part] = _folded(part, [values[operand] for operand in part.operands])
        arms.append(terms.constant(values[term]))
    return unknown[0], arms[0], arms[1]


def _to_bfloat16(x: Any) -> Any:
    bits = int(np.float32(x).view(np.uint32))
    return 0x7FC0 if np.isnan(x) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


_FUNCTIONS: dict[ops.Op, Any] = {
    ops.CAST: np.asarray,
    ops.WHERE: np.where,
    ops.TO_BFLOAT16: _to_bfloat16,
    ops.FROM_BFLOAT16: lambda bits: np.uint32(int(bits) << 16).view(np.float32),
    **{ops.OPS[f.__name__]: f for f in (np.add, np.subtract, np.multiply, np.negative, np.log)},
}


def _is_foldable(term: ir.Term) -> bool:
    if isinstance(term, ir.Compute) and term.dtype != ir.BOOL:
        return term.op in _FUNCTIONS
    return isinstance(term, ir.Constant)


def _folded(term: ir.Term, operands: list[Any]) -> Any:
    if isinstance(term, ir.Constant):
        return term.value
    assert isinstance(term, ir.Compute)
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[term.op](*operands)).astype(term.dtype)[()]
