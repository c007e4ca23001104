"""The ops that planning adds.

A planned graph holds only:

* control flow;
* scalar primitives, whose operands are scalars: ELEMENTWISE ops with a scalar result, ops of kind
  SCALAR, and STORE;
* VIEW, RESHAPE, REINTERPRET and EMPTY; MATMUL, which allocates its result;
* CALL, with no expansion: a library call, which `replay.call_function` can make;
* KERNEL.

Every node that can fail has a CHECKPOINT as its `on_error`, and no other node has one. Nothing
observable happens between the place that a checkpoint names and a failure that uses it, so one
check may stand in for any later check that has the same checkpoint.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs

from framefuse.graph import replay
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.ops import Kind, define
from framefuse.runtime import logs

# kernel(*arrays, *scalars, kernel=) -> scalars: runs a `Kernel`, which lists what it reads and
# writes. Earlier EMPTY nodes allocate its outputs. There is one result for each of the kernel's,
# of that dtype; a Python int among them may bind a symbol. `locations=` are those of the ops in it.
KERNEL = define("kernel", Kind.ARRAY)

# checkpoint(*values, checkpoint=): leaves compiled code, which passes the values, as Python
# objects, to a function of the `Checkpoint` and returns what that returns. It is never among a
# region's nodes, only the `on_error` of some, and several may share it.
CHECKPOINT = define("checkpoint", Kind.CONTROL)


@attrs.frozen(repr=False)
class Substitute:
    """In the `substitutes=` of a loop: it carries an array in place of the dense `original`.

    A signal is answered only between its passes, after that array has been copied back.
    """

    carried: Value
    original: Value

    def __repr__(self) -> str:
        return f"<for {self.original.name or 'an array'}>"


@attrs.frozen(eq=False, slots=False, repr=False)
class Checkpoint:
    """A place in the original graph from which replay can go on. Its functions are built on use.

    given: the original values that the operands of the CHECKPOINT node stand for.
    following: for a library call, the node after it.
    stale: how many pairs of operands come before those. Each is an array that the planned graph has
        not kept up to date, and the array that holds its contents.
    observers: called each time that replay has finished a call after a failed check.
    """

    graph: Graph
    node: Node
    given: tuple[Value, ...]
    following: Node | None = None
    stale: int = 0
    observers: list[Callable[[], None]] = attrs.Factory(list)

    @functools.cached_property
    def resume(self) -> replay.Replay:
        """`resume(*values)`, when a primitive has failed."""
        message = "%s: a check in compiled code failed, so the rest of this call runs op by op"
        logs.log("fusion", message, self.node.location or self.graph.name)
        resume = replay.resume_function(self.graph, self.node, self.given)

        def refresh_and_resume(*values: Any) -> tuple[Any, ...]:
            pairs, given = values[: 2 * self.stale], values[2 * self.stale :]
            for array, contents in zip(pairs[::2], pairs[1::2]):
                array[...] = contents
            results = resume(*given)
            for observe in self.observers:
                observe()
            return results

        return refresh_and_resume if self.stale or self.observers else resume

    @functools.cached_property
    def resume_raising(self) -> replay.Replay:
        """`resume_raising(*values, error)`, when the library call has raised."""
        return replay.resume_function(self.graph, self.node, self.given, raising=True)

    @functools.cached_property
    def resume_after(self) -> replay.Replay:
        """`resume_after(*values, *results)`, when a result of the call is not of its type."""
        assert self.following is not None
        return replay.resume_function(self.graph, self.following, self.given + self.node.results)

    def __repr__(self) -> str:
        return f"<{self.node.location or self.node.op.name}>"
