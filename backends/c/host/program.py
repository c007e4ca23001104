"""The source of a library, and what is known of the planned graph that it is written from."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs

from framefuse import runtime
from framefuse.backends.c import kernels
from framefuse.backends.c.host import counters
from framefuse.backends.c.host.float_checks import find_float_checks, kernels_after_comparisons
from framefuse.backends.c.host.lifetimes import Lifetimes
from framefuse.backends.c.host.simplify import find_users
from framefuse.backends.c.host.sites import Sites
from framefuse.backends.c.host.stopwatch import Stopwatch
from framefuse.backends.c.host.unions import is_copy
from framefuse.backends.plan.kernel import Kernel
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import ANYTHING, Aliases
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.sizes import Apply
from framefuse.graph.types import ArrayType

ENTRY = "framefuse_entry"
_INDEXING = (ops.LOAD, ops.STORE, ops.VIEW)
_SHORT = 150_000  # cycles
_ON_THREADS = "ff_parallel"
_UNNAMED = "unnamed_kernel"
# The compiler's time grows faster than a function does. With more kernels or inputs than these,
# none is inlined or marked `restrict`.
_MOST_INLINED, _MOST_INLINED_IN_LOOPS, _MOST_RESTRICTED = 16, 100, 48
_SHORTEST_UNIT = 6000  # characters that are worth another run of the compiler


class Program:
    def __init__(
        self, graph: Graph, traced: Graph, *, timed: bool = False, reorders_sums: bool = False
    ) -> None:
        self.graph = graph
        self.reorders_sums = reorders_sums
        self.has_handlers = any(node.on_error for node in traced.body.walk())
        self.has_scalar_accesses = any(node.op is ops.STORE for node in graph.nodes)
        self.extents = counters.extents(graph)
        self.lifetimes = Lifetimes(graph)
        self.float_checks = find_float_checks(graph)
        self.after_comparisons = kernels_after_comparisons(graph)
        self.sites = Sites(graph.inputs)
        self.stopwatch = Stopwatch(graph) if timed else None
        self.definitions: list[str] = []
        self._kernel_count = sum(node.op is KERNEL for node in graph.nodes)
        self._rendered: dict[tuple[Kernel, bool], kernels.KernelCode] = {}
        self._kernel_names: dict[str, str] = {}  # by source
        self._outlined: list[str] = []
        self._serials: dict[str, itertools.count[int]] = defaultdict(itertools.count)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials[prefix])}"

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.graph)

    @functools.cached_property
    def users(self) -> dict[Value, list[Node]]:
        return find_users(self.graph)

    @functools.cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.graph.nodes for value in node.results}

    def original(self, operand: Any) -> Any:
        """What an operand is a copy of, in another class of number."""
        while (node := self.producers.get(operand)) is not None and is_copy(node):
            operand = node.args[0]
        return operand

    @functools.cached_property
    def guarded_indices(self) -> dict[Node, Apply]:
        """For each check on one end of an index that may be negative, the wrapped index."""
        found = {}
        for region in (self.graph.body, *(n.region for n in self.graph.nodes if n.region)):
            ahead: dict[object, Apply] = {}
            for node in reversed(region.nodes):
                if node.op is ops.CHECK and node.args[0] in ahead:
                    found[node] = ahead[node.args[0]]
                for size in node.kwargs["index"] if node.op in _INDEXING else ():
                    for atom in sizes.atoms(size):
                        if isinstance(atom, Apply) and atom.function == "wrap":
                            ahead[sizes.less(atom.left, atom.right)] = atom
                            ahead[sizes.at_most(-atom.right, atom.left)] = atom
        return {
            node: atom
            for node, atom in found.items()
            if atom.symbols <= sizes.symbols(node.args[0].size)
        }

    @functools.cached_property
    def computed_indices(self) -> set[Value]:
        """The ints that reach a load's index, and that the C compiler may trace to a comparison."""
        indices = (node.kwargs["index"] for node in self.graph.nodes if node.op in _INDEXING)
        used = {symbol for index in indices for size in index for symbol in sizes.symbols(size)}
        return {
            value
            for node in self.graph.nodes
            if node.op not in (ops.SIZE, ops.LOOP, ops.CALL, KERNEL)
            for value in node.results
            if value.size in used
        }

    @functools.cached_property
    def unaliased(self) -> set[Value]:
        """Inputs and allocations whose memory is reached through no pointer but their own."""
        nodes = self.graph.nodes
        results = (value for node in nodes if node.call for value in node.results)
        foreign = [value for value in results if isinstance(value.type, ArrayType)]
        roots = [value for value in self.graph.inputs if isinstance(value.type, ArrayType)]
        roots = roots if len(self.graph.inputs) <= _MOST_RESTRICTED else []
        roots += [node.result for node in nodes if node.op is ops.EMPTY]
        shared = self.graph.overlapping.union(*map(self.aliases.roots, foreign))
        return set() if ANYTHING in shared else set(roots) - shared

    @property
    def has_many_inputs_and_no_loop(self) -> bool:
        """Variables for them all would then only slow the compiler down."""
        is_many = len(self.graph.inputs) > _MOST_RESTRICTED
        return is_many and not any(node.op is ops.LOOP for node in self.graph.nodes)

    @property
    def cell_count(self) -> int:
        """The most cells in use at once. A view's cell keeps one more alive, that of its base."""
        return len(self.graph.inputs) + 2 * (len(self.lifetimes.held) + self.sites.most_held)

    def _render(self, kernel: Kernel, serial: bool) -> kernels.KernelCode:
        if (kernel, serial) not in self._rendered:
            code = kernels.render_kernel(kernel, _UNNAMED, serial=serial, exported=True)
            self._rendered[kernel, serial] = code
        return self._rendered[kernel, serial]

    @functools.cached_property
    def _neighbours(self) -> dict[Kernel, list[Kernel]]:
        """For each kernel in the body of a loop, all those in it."""
        bodies = (node.region for node in self.graph.nodes if node.op is ops.LOOP and node.region)
        runs = ([n.kwargs["kernel"] for n in body.nodes if n.op is KERNEL] for body in bodies)
        return {kernel: run for run in runs for kernel in run}

    def _has_serial_neighbour(self, kernel: Kernel, code: kernels.KernelCode) -> bool:
        """Threads would then only move a short kernel's arrays between caches, at every pass."""
        if _ON_THREADS not in code.source or not isinstance(code.work, int) or code.work > _SHORT:
            return False
        run = self._neighbours.get(kernel, ())
        others = (self._render(k, False) for k in run if {*k.arrays} & {*kernel.arrays})
        return any(
            _ON_THREADS not in other.source and 4 * sizes.estimate(other.work) > code.work
            for other in others
        )

    def kernel(
        self, kernel: Kernel, *, serial: bool, repeated: bool
    ) -> tuple[str, kernels.KernelCode]:
        """The name and code of a kernel. It is defined on first use, and equal ones only once."""
        code = self._render(kernel, serial)
        if not serial and self._has_serial_neighbour(kernel, code):
            code = self._render(kernel, True)
        if code.inline and self._kernel_count > (
            _MOST_INLINED_IN_LOOPS if repeated else _MOST_INLINED
        ):
            code = _out_of_line(code)
        if code.source not in self._kernel_names:
            name = self._kernel_names[code.source] = self.fresh("kernel")
            declared = code.source if code.inline else code.prototype
            self.definitions.append(declared.replace(_UNNAMED, name))
            if not code.inline:
                self._outlined.append(code.source.replace(_UNNAMED, name))
        return self._kernel_names[code.source], code

    def units(self, most: int) -> list[str]:
        """Source of about equal lengths, to be compiled side by side if there is enough of it."""
        host = "\n".join(self.definitions)
        count = min(most, 1 + sum(map(len, [host, *self._outlined])) // _SHORTEST_UNIT)
        bodies = [host] + [""] * (count - 1)
        for source in sorted(self._outlined, key=len, reverse=True):
            bodies[bodies.index(min(bodies, key=len))] += "\n" + source
        return ["\n".join([_abi(), kernels.prelude(body), body]) for body in bodies if body]


def _out_of_line(code: kernels.KernelCode) -> kernels.KernelCode:
    header = code.prototype.removesuffix(";")
    outlined = header.replace("FF_INLINE", '__attribute__((visibility("hidden"), noinline))')
    source = code.source.replace(header, outlined)
    return attrs.evolve(code, source=source, prototype=f"{outlined};", inline=False)


@functools.cache
def _abi() -> str:
    return Path(runtime.__file__).with_name("engine").joinpath("abi.h").read_text(encoding="utf-8")
