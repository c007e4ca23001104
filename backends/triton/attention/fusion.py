"""Replaces each run of kernels that computes attention by one kernel."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.triton.attention.inlining import Composition, NoMatch, product_loop
from framefuse.backends.triton.attention.masking import Masking
from framefuse.backends.triton.attention.pattern import Attention, recognise
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import uses
from framefuse.runtime import stats
from framefuse.runtime.logs import log

_MOST_KERNELS = 8  # in one attention
_EXPANSION = 16


def fuse_attention(planned: Graph) -> int:
    """Returns how many it has found."""
    kernels = (_kernel(node) for node in planned.nodes if node.op is KERNEL)
    if sum(product_loop(kernel) is not None for kernel in kernels) < 2:
        return 0
    fuser = _Fuser(planned)
    for region in (planned.body, *(node.region for node in planned.nodes if node.region)):
        for node in list(region.nodes):
            if node.op is KERNEL and node in region.nodes:
                try:
                    fuser.fuse_from(region, node)
                except NoMatch as reason:
                    log("fusion", "%s: not fused as attention, as %s", node.location, reason)
    return sum(node.op is KERNEL and isinstance(_kernel(node), Attention) for node in planned.nodes)


class _Fuser:
    def __init__(self, planned: Graph) -> None:
        self._memory = Memory(planned)
        self._users: dict[Value, set[Node]] = defaultdict(set)  # by base array
        for node in planned.nodes:
            for base in self._bases([*uses(node), *node.results]):
                self._users[base].add(node)

    def _bases(self, values: Sequence[Value]) -> set[Value]:
        return {self._memory.base(value) for value in values if is_array(value)}

    def fuse_from(self, region: Region, start: Node) -> None:
        scores = product_loop(_kernel(start))
        members = None if scores is None else self._chain(region, start)
        if scores is None or members is None:
            return
        members = [*self._masks(region, members), *members]
        members.sort(key=region.nodes.index)
        *earlier, last = members
        hidden = self._bases([array for node in earlier for array in _kernel(node).writes])
        by_row = self._shared_rows(members)
        hidden -= self._bases([store.array for store in by_row])
        composition = Composition(self._memory, scores)
        *absorbed, stored = [composition.absorb(_kernel(node)) for node in members]
        if any(definition.axes != _kernel(last).axes for definition in stored):
            raise NoMatch("the result is not stored once for each element")
        attention = recognise(composition, _kernel(last).axes, composition.stores(stored))
        if by_row:
            self._check_stored_once(by_row, members)
            extras = [each for made in absorbed for each in made if each.store in by_row]
            stores = composition.stores(stored) + composition.stores(extras, attention.row)
            attention = recognise(composition, attention.axes, stores)
        self._check_order(region, members, [store.array for store in by_row])
        self._check_memory(attention, hidden, members)
        masking = Masking(attention, composition.terms)
        attention = masking.with_skipping()
        self._replace(region, self._users_of(hidden) | {*members}, last, masking.kernels, attention)
        stats.bump("kernels", 1 - len(members))
        log("fusion", "%s: %d kernels are fused as attention", last.location, len(members))

    def _users_of(self, bases: set[Value]) -> set[Node]:
        return {user for base in bases for user in self._users[base]}

    def _is_private(self, bases: set[Value], members: Sequence[Node]) -> bool:
        others = self._users_of(bases).difference(members)
        return all(other.op in (ops.EMPTY, ops.RESHAPE) for other in others)

    def _chain(self, region: Region, start: Node) -> list[Node] | None:
        """The kernels that follow from `start`, up to a second product or soon after it, such
        that nothing else uses what they pass between them, or failing that only `_shared_rows`."""
        members, made, found = [start], self._bases(_kernel(start).writes), None
        for node in region.nodes[region.nodes.index(start) + 1 :]:
            is_plain = node.op is KERNEL and type(_kernel(node)) is ir.Kernel
            if is_plain and not made.isdisjoint(self._bases(_kernel(node).arrays)):
                members.append(node)
                products = sum(product_loop(_kernel(member)) is not None for member in members)
                if products > 2 or len(members) > _MOST_KERNELS:
                    break
                if products == 2 and self._is_private(made, members):
                    return members
                rows = self._bases([store.array for store in self._shared_rows(members)])
                if products == 2 and not found and self._is_private(made - rows, members):
                    found = [*members]
                made |= self._bases(_kernel(node).writes)
        return found

    def _shared_rows(self, members: Sequence[Node]) -> list[ir.Store]:
        """Stores of a number for each row, such as its log-sum-exp, that other code uses."""
        kernels = [_kernel(node) for node in members[:-1]]
        softmaxes = (k for k in kernels if len(k.statements) > len(k.body) and not product_loop(k))
        stores = (s for kernel in softmaxes for s in kernel.body if isinstance(s, ir.Store))
        return [s for s in stores if not self._is_private(self._bases([s.array]), members)]

    def _masks(self, region: Region, members: Sequence[Node]) -> list[Node]:
        """Earlier kernels that blow small arrays up into large ones, only for these to read."""

        def is_mask(node: Node) -> bool:
            kernel = _kernel(node)
            if node in members or any(isinstance(s, ir.Loop) for s in kernel.body):
                return False
            points = sizes.estimate(sizes.product(axis.extent for axis in kernel.axes))
            expands = all(_EXPANSION * sizes.estimate(a.type.size) < points for a in kernel.reads)
            return expands and self._is_private(self._bases(kernel.writes), [node, *members])

        earlier = region.nodes[: region.nodes.index(members[-1])]
        return [node for node in earlier if node.op is KERNEL and is_mask(node)]

    def _check_order(self, region: Region, members: Sequence[Node], late: list[Value]) -> None:
        """The members can all wait for the last, if nothing changes what they read, and nothing
        uses the arrays that are then written `late`."""
        read: list[Value] = []
        for node in region.nodes[region.nodes.index(members[0]) : region.nodes.index(members[-1])]:
            if node in members:
                read += _kernel(node).reads
                continue
            written = _kernel(node).writes if node.op is KERNEL else node.writes
            is_barrier = node.op.kind is ops.Kind.CONTROL or (node.call and node.call.effect)
            if is_barrier or any(self._memory.may_alias(a, b) for a in written for b in read):
                raise NoMatch("something in between may change its operands")
            if any(self._memory.may_alias(a, b) for a in self._bases([*uses(node)]) for b in late):
                raise NoMatch("something in between uses what it stores")

    def _check_stored_once(self, stores: list[ir.Store], members: list[Node]) -> None:
        every = [s for node in members for s in _kernel(node).statements if isinstance(s, ir.Store)]
        for one, other in itertools.product(stores, every):
            if one is not other and self._memory.may_alias(one.array, other.array):
                raise NoMatch("the totals of the rows are overwritten")

    def _check_memory(self, attention: ir.Kernel, hidden: set[Value], members: list[Node]) -> None:
        memory = self._memory
        arrays = (array for node in members for array in _kernel(node).arrays)
        views = (memory.producer[a] for a in arrays if memory.base(a) in hidden - {a})
        is_own = all(getattr(memory.producer.get(base), "op", None) is ops.EMPTY for base in hidden)
        if not is_own or any(view.op is not ops.RESHAPE for view in views):
            raise NoMatch("the scores are kept in memory that others see")
        if not hidden.isdisjoint(self._bases(attention.arrays)):
            raise NoMatch("the memory of the scores is used for more than them")
        if any(memory.may_alias(a, b) for a in attention.writes for b in attention.reads):
            raise NoMatch("the result overwrites an operand")

    def _replace(
        self, region: Region, gone: set[Node], last: Node, before: list[ir.Kernel], main: ir.Kernel
    ) -> None:
        tables = tuple(array for kernel in before for array in kernel.writes)
        new = [Node(ops.EMPTY, results=(array,)) for array in tables]
        for kernel in (*before, main):
            operands = kernel.arrays + kernel.scalars + (tables if kernel is main else ())
            new.append(Node(KERNEL, operands, {"kernel": kernel}, location=last.location))
            for base in self._bases(operands):
                self._users[base].add(new[-1])
        place = region.nodes.index(last)
        region.nodes[place:place] = new
        region.nodes = [node for node in region.nodes if node not in gone]


def _kernel(node: Node) -> ir.Kernel:
    return node.kwargs["kernel"]
