"""Groups tasks under shared loops.

First tasks over the same points are fused into nests. Then nests that have outer loops in common,
and depend on each other only within a row, are put under those loops, where the same is done again.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from framefuse.backends.plan.dependence import Link, Links
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.lowering import Step
from framefuse.backends.plan.memory import is_array
from framefuse.backends.plan.target import Target
from framefuse.backends.plan.tasks import Task
from framefuse.backends.plan.terms import Prefix
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.runtime import logs

_MAX_ARRAYS = 40  # in one kernel: more streams than this outrun the cache and the registers
_SMALL = 1 << 14  # points, below which nothing runs in parallel anyway
_NEIGHBOURS = 4  # how many earlier readers of an array a task tries to join

Loops: TypeAlias = tuple[AxisIndex, ...]


@attrs.frozen
class Level:
    """Loops, and what runs inside them. A task stands where all its loops are open."""

    axes: Loops
    items: tuple[Task | Level, ...]

    @property
    def tasks(self) -> list[Task]:
        return [
            t for item in self.items for t in ([item] if isinstance(item, Task) else item.tasks)
        ]


@attrs.frozen
class _Nest:
    """Tasks over the same loops, apart from those that are open already."""

    axes: Loops
    inner: frozenset[AxisIndex]
    ordered: bool
    tasks: tuple[Task, ...]

    @property
    def parallel(self) -> Loops:
        return tuple(axis for axis in self.axes if axis not in self.inner)

    @property
    def outermost(self) -> Loops:
        return self.parallel or self.axes


@attrs.define(eq=False)
class _Group:
    """One node, or nests under `shared` loops followed by tasks without loops.

    members, above: its steps and all those that they follow, as bits.
    """

    steps: list[Step]
    nests: list[_Nest]
    shared: Loops = ()
    epilogue: list[Task] = attrs.Factory(list)
    members: int = 0
    above: int = 0


class _Apart(Exception):
    """Why two groups cannot be one."""


_Merge = Callable[[_Group, _Group, Link | None], _Group]


class Fusion:
    def __init__(self, steps: Sequence[Step], links: Links, target: Target) -> None:
        self._links, self._target = links, target
        self._order = {step: number for number, step in enumerate(steps)}
        self._refusals: dict[tuple[Step, Step], str] = {}

    def schedule(self) -> Iterator[Node | Level]:
        """The nodes, and a level without loops for each kernel, in the order to run them."""
        groups = self._cluster(self._groups(list(self._order), ()), self._add_epilogue)
        if logs.enabled("fusion"):
            self._explain(groups)
        for group in groups:
            if group.nests:
                yield Level((), (*self._items(group, ()), *group.epilogue))
            else:
                yield from (step for step in group.steps if isinstance(step, Node))

    def _explain(self, groups: list[_Group]) -> None:
        """The last reason that kept each pair of kernels apart."""
        owner = {step: group for group in groups for step in group.steps}
        latest = {(owner[a], owner[b]): (a, b, why) for (a, b), why in self._refusals.items()}
        for (first, second), (a, b, why) in latest.items():
            if first is not second:
                logs.log("fusion", "%s: not fused with %s, as %s", b.location, a.location, why)

    def _groups(self, steps: list[Step], opened: Loops) -> list[_Group]:
        groups = []
        for step in steps:
            group = _Group([step], [], members=1 << self._order[step])
            if isinstance(step, Task):
                axes = tuple(axis for axis in step.axes if axis not in opened)
                inner = step.inner.difference(opened)
                group.nests = [_Nest(axes, inner, step.ordered, (step,))]
                group.shared = group.nests[0].outermost
            groups.append(group)
        merges = self._share_target, self._share_points, self._share_rows, self._share_strangers
        for merge in merges:
            groups = self._cluster(groups, merge)
        return groups

    def _items(self, group: _Group, opened: Loops) -> list[Task | Level]:
        tasks = sorted(
            (task for nest in group.nests for task in nest.tasks), key=self._order.__getitem__
        )
        if len(group.nests) > 1:
            opened += group.shared
            inside = self._groups(list(tasks), opened)
            items = [item for each in inside for item in self._items(each, opened)]
            return [Level(group.shared, tuple(items))]
        (nest,) = group.nests
        items = list(tasks)
        for axes in (tuple(axis for axis in nest.axes if axis in nest.inner), nest.parallel):
            items = [Level(axes, tuple(items))] if axes else items
        return items

    def _cluster(self, groups: list[_Group], merge: _Merge) -> list[_Group]:
        """Greedily join each group with those that it depends on or shares operands with."""
        if sum(bool(group.nests) for group in groups) < 2:
            return groups
        done: list[_Group] = []
        owner: dict[Step, _Group] = {}
        users: dict[Value | Loops, list[Step]] = defaultdict(list)
        for group in groups:
            before = [step for own in group.steps for step in self._links[own] if step in owner]
            group.above = 0
            for step in before:
                group.above |= owner[step].members | owner[step].above
            for array in _arrays_used(group):
                before += users[array][-_NEIGHBOURS:]
                users[array].append(group.steps[0])
            before = sorted(set(before), key=self._order.__getitem__, reverse=True)
            if merge == self._share_strangers and group.nests:
                before = users[group.nests[0].axes][-1:]
                users[group.nests[0].axes].append(group.steps[0])
            tried = set()
            for step in before:
                other = owner[step]
                if not (group.nests and other.nests) or other in tried or other not in done:
                    continue
                tried.add(other)
                if (merged := self._try(other, group, merge, done)) is not None:
                    done.remove(other)
                    for later in done:
                        if later.above & merged.members:
                            later.above |= merged.members | merged.above
                    group = merged
            done.append(group)
            owner.update(dict.fromkeys(group.steps, group))
        return self._in_order(done, owner)

    def _try(self, a: _Group, b: _Group, merge: _Merge, others: list[_Group]) -> _Group | None:
        if a.above & b.members:
            a, b = b, a
        try:
            if a.nests[0].tasks[0].is_deposit or b.nests[0].tasks[0].is_deposit:
                raise _Apart("one is a copy that goes past the caches")
            for other in others:
                if other.above & a.members and b.above & other.members and other not in (a, b):
                    raise _Apart("something else must run between them")
            crossing = [
                link
                for step in b.steps
                for earlier, link in self._links[step].items()
                if a.members >> self._order[earlier] & 1
            ]
            merged = merge(a, b, functools.reduce(Link.__and__, crossing) if crossing else None)
            if merged.shared and len(_arrays_touched(a, b)) > _MAX_ARRAYS:
                raise _Apart("the kernel would use too many arrays")
        except _Apart as reason:
            if merge in (self._share_points, self._share_rows):
                self._refusals[a.steps[-1], b.steps[-1]] = str(reason)
            return None
        merged.steps = sorted(a.steps + b.steps, key=self._order.__getitem__)
        merged.members = a.members | b.members
        merged.above = (a.above | b.above) & ~merged.members
        return merged

    def _in_order(self, groups: list[_Group], owner: dict[Step, _Group]) -> list[_Group]:
        """Each after those that it follows, and allocations only when they are needed."""

        def rank(group: _Group) -> tuple[bool, int]:
            first = group.steps[0]
            return isinstance(first, Node) and first.op is ops.EMPTY, self._order[first]

        ordered: dict[_Group, None] = {}
        stack = sorted(groups, key=rank, reverse=True)
        while stack:
            group = stack.pop()
            if group not in ordered:
                before = {owner[s] for own in group.steps for s in self._links[own] if s in owner}
                missing = [other for other in before if other is not group and other not in ordered]
                if missing:
                    stack += [group, *sorted(missing, key=rank, reverse=True)]
                else:
                    ordered[group] = None
        return list(ordered)

    def _share_target(self, a: _Group, b: _Group, link: Link | None) -> _Group:
        """Successive updates of an array come together first, so that it is written only once."""
        first, second = ({w for task in g.nests[0].tasks for w in task.writes} for g in (a, b))
        if first.isdisjoint(second):
            raise _Apart("they write different elements")
        return self._share_points(a, b, link)

    def _share_points(self, a: _Group, b: _Group, link: Link | None) -> _Group:
        (first,), (second,) = a.nests, b.nests
        if first.axes != second.axes or first.ordered != second.ordered:
            raise _Apart("their loops differ")
        if first.inner and second.inner and first.inner != second.inner:
            raise _Apart("they reduce over different axes")
        if first.ordered and (link is not None or not _folds(first) & _folds(second)):
            raise _Apart("they run in order")
        if link is not None and not (link.forwards and link.pinned.issuperset(first.axes)):
            raise _Apart("one needs other points of the other")
        model = first if first.inner else second
        nest = attrs.evolve(model, tasks=first.tasks + second.tasks)
        return _Group([], [nest], nest.outermost)

    def _share_strangers(self, a: _Group, b: _Group, link: Link | None) -> _Group:
        """Nests with no data in common still save a launch, as long as the streams are few."""
        if len(a.nests) + len(b.nests) > 2 or len(_arrays_touched(a, b)) > self._target.streams:
            raise _Apart("they have nothing in common")
        return self._share_points(a, b, link)

    def _share_rows(self, a: _Group, b: _Group, link: Link | None) -> _Group:
        shared = tuple(x for x in a.shared if x in b.shared and (not link or x in link.pinned))
        if not shared:
            raise _Apart("they have no outer loop along which they are independent")
        nests = a.nests + b.nests
        deep = [nest for nest in nests if len(nest.axes) > len(shared)]
        is_alone = len(deep) == 1 and all(nest.parallel for nest in nests)
        for nest in nests:
            self._check_place(nest, shared, is_alone)
        if not self._forwards_within_runs(nests, shared):
            raise _Apart("one reads what the other may just have written")
        is_epilogue = len(deep) == 1 and deep[0].parallel == shared
        if not is_epilogue:
            if _count(shared) < self._target.min_rows and any(
                _count(n.axes) > _SMALL for n in deep
            ):
                raise _Apart("there are too few rows to run in parallel")
            if not self._target.nested_loops and not any(nest.inner for nest in nests):
                raise _Apart("they are better off with all their loops in parallel")
        return _Group([], nests, shared)

    def _check_place(self, nest: _Nest, shared: Loops, is_alone: bool) -> None:
        """Whether a nest can have `shared` as its outer loops."""
        if not nest.parallel:
            has_position = any(o.position is not None for t in nest.tasks for o in t.outputs)
            if nest.ordered or (has_position and shared != nest.axes):
                raise _Apart("the loops of one cannot be taken apart")
            if not self._target.nested_loops:
                raise _Apart("the target has no loops within loops")
        elif nest.inner and nest.parallel != shared and not self._target.nested_loops:
            raise _Apart("the target has no loops within loops")
        if nest.axes[: len(shared)] != shared:
            if not is_alone or not nest.inner or nest.parallel != shared:
                raise _Apart("it would go through memory across its rows")

    def _forwards_within_runs(self, nests: list[_Nest], shared: Loops) -> bool:
        """Between loops stores wait, so a value can only be passed on, not read back."""
        writers = {t for nest in nests if len(nest.parallel) <= len(shared) for t in nest.tasks}
        readers = [t for nest in nests if len(nest.axes) == len(shared) for t in nest.tasks]
        return all(
            link.forwards or earlier not in writers
            for task in readers
            for earlier, link in self._links[task].items()
        )

    def _add_epilogue(self, a: _Group, b: _Group, link: Link | None) -> _Group:
        """Finish in the same kernel what follows from the reduction of whole arrays."""
        reduces_all = any(nest.axes and not nest.parallel for nest in a.nests)
        if b.shared or link is None or not link.forwards or not reduces_all:
            raise _Apart("it is not the end of a reduction")
        earlier = {step for task in b.steps for step in self._links[task]}.intersection(a.steps)
        if any(isinstance(task, Task) and len(task.inner) < len(task.axes) for task in earlier):
            raise _Apart("it needs more than totals")
        if any(nest.ordered for nest in a.nests):
            raise _Apart("it follows an ordered loop")
        return _Group([], a.nests, a.shared, [*a.epilogue, *b.nests[0].tasks])


def _arrays_used(group: _Group) -> Iterable[Value]:
    tasks = (task for nest in group.nests for task in nest.tasks)
    return dict.fromkeys(v for task in tasks for v, _ in task.reads + task.writes if is_array(v))


def _arrays_touched(*groups: _Group) -> set[Value]:
    """Those that come from outside: the rest may never be stored."""
    tasks = [task for group in groups for nest in group.nests for task in nest.tasks]
    read = {value for task in tasks for value, index in task.reads if index}
    return read.symmetric_difference(value for task in tasks for value, _ in task.writes)


def _folds(nest: _Nest) -> set[Prefix]:
    return {term for task in nest.tasks for term in task.terms if isinstance(term, Prefix)}


def _count(axes: Loops) -> int:
    return sizes.estimate(sizes.product(axis.extent for axis in axes))
