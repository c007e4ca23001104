"""Sets up a backward pass, or refuses the forward code."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from framefuse.graph.autodiff import rules
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.program import Program
from framefuse.graph.autodiff.sharing import Sharing
from framefuse.graph.autodiff.sweep import NameOf, Sweep
from framefuse.graph.autodiff.terms import Emitter, Zeros
from framefuse.graph.ir import Value
from framefuse.graph.types import ArrayType, ObjectType


def prepare(
    program: Program,
    outputs: Sequence[Value],
    constants: Collection[Value],
    name_of: NameOf,
    zeros: Zeros,
) -> Sweep:
    xp = emitter_for(program, zeros)
    sweep = Sweep(program, sharing_in(program, name_of), xp, outputs, constants, name_of)
    _check_writes(sweep)
    rules.check_calls(sweep)
    return sweep


def emitter_for(program: Program, zeros: Zeros) -> Emitter:
    values = [*program.inputs, *program.producer]
    kinds = [value.type for value in values if isinstance(value.type, ArrayType)]
    places = [(kind.library, kind.device) for kind in kinds if kind.library != "numpy"]
    library, device = places[0] if places else ("numpy", "cpu")
    return Emitter(library, device, zeros)


def sharing_in(program: Program, name_of: NameOf) -> Sharing:
    return Sharing(program, lambda node: rules.has_fresh_results(node, name_of))


def _check_writes(sweep: Sweep) -> None:
    program = sweep.program
    for node, changed in sweep.sharing.changed.items():
        for root in changed:
            is_direct = root in node.writes or not isinstance(root.type, ObjectType)
            if root not in program.birth and is_direct:
                why = "it writes to an argument, or to another array that it did not make"
                raise NotDifferentiable(why, node.location, "write to a copy")
    for root, write in sweep.sharing.stale_reads.items():
        if root in sweep.active:
            why = (
                "it writes to an array that a loop, a branch or a list has given a second name,"
                " and then reads it by the other"
            )
            raise NotDifferentiable(why, write.location, "copy the array where it gets that name")
