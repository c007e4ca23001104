"""The source of a library, and what is known of the planned graph that it is written from."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from pathlib import Path

from framefuse import runtime
from framefuse.backends.c import kernels
from framefuse.backends.c.host.float_checks import find_float_checks
from framefuse.backends.c.host.lifetimes import Lifetimes
from framefuse.backends.c.host.sites import Sites
from framefuse.backends.c.host.wraparound import may_wrap
from framefuse.backends.plan.kernel import Kernel
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Graph, Node, Value

ENTRY = "framefuse_entry"
_UNNAMED = "unnamed_kernel"
_SHORTEST_UNIT = 6000  # characters that are worth another run of the compiler


class Program:
    def __init__(self, graph: Graph, traced: Graph) -> None:
        self.graph = graph
        self.may_wrap = may_wrap(graph, traced, self.users)
        self.lifetimes = Lifetimes(graph)
        self.float_checks = find_float_checks(graph)
        self.sites = Sites(graph.inputs)
        self.definitions: list[str] = []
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
        """The nodes that read each value, checkpoints included."""
        users = defaultdict(list)
        for node in self.graph.body.walk():
            for user in filter(None, (node, node.on_error)):
                for value in user.operands():
                    users[value].append(user)
        return users

    @property
    def cell_count(self) -> int:
        """The most cells in use at once. A view's cell keeps one more alive, that of its base."""
        return len(self.graph.inputs) + 2 * (len(self.lifetimes.held) + self.sites.most_operands)

    def kernel(self, kernel: Kernel, *, serial: bool) -> tuple[str, kernels.KernelCode]:
        """The name and code of a kernel. It is defined on first use, and equal ones only once."""
        if (kernel, serial) not in self._rendered:
            code = kernels.render_kernel(kernel, _UNNAMED, serial=serial, exported=True)
            self._rendered[kernel, serial] = code
        code = self._rendered[kernel, serial]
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


@functools.cache
def _abi() -> str:
    return Path(runtime.__file__).with_name("engine").joinpath("abi.h").read_text(encoding="utf-8")
