"""The kernel IR: a tree of loops whose statements use a DAG of pure scalar terms.

A kernel allocates nothing and never fails: indices were checked before it runs. It says what may
run in any order, and a renderer chooses loop order, tiles, vectors and threads. A row softmax::

    kernel over i0 < 64:
        for i1 < 1000:
            r0 = reduce maximum %0[i0, i1]
        for i1 < 1000:
            t0 = exp(subtract(%0[i0, i1], r0))
            %2[i1] = t0
            r1 = reduce add t0
        for i1 < 1000:
            %1[i0, i1] = divide(%2[i1], r1)

Order of evaluation:

* The points of `Kernel.axes`, and of a `Loop` that is not `ordered`, are independent apart from
  that loop's `Reduce` statements: no point touches an element that another one writes.
* Statements run in order, except that stores wait: in each run of statements between loops, every
  term is evaluated before any of its stores is made. Those are then made in order, and a later
  loop or statement of the same point sees them.
* A term may be evaluated once for all its uses and moved out of the axes that are not among its
  `symbols`, or be evaluated again for each use. Equal terms are the same object.
* A term that is needed only under a `Select` or a `where` is not to be evaluated otherwise.

Two arrays of one kernel may share memory only if `Kernel.may_overlap` says so.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Condition, Size, Symbol

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)


@attrs.frozen
class Axis:
    """`index` runs over `range(extent)`. The extent mentions no axis, and may be zero.

    Axes are listed from the slowest in memory to the fastest, as far as the arrays agree. Loops
    that follow one another over the same range use the same `index`.
    """

    index: Symbol
    extent: Size


class Term:
    """A scalar of one dtype.

    operands: the terms that it uses, those behind its `Indirect` symbols included.
    symbols: the axis indices that it varies with, and the graph's symbols that it mentions.
    """

    __slots__ = ("dtype", "operands", "symbols")

    def __init__(
        self, dtype: np.dtype[Any], operands: Iterable[Term] = (), used: Iterable[Size] = ()
    ) -> None:
        direct, behind = _split_symbols(used)
        self.dtype = dtype
        self.operands = (*operands, *behind)
        self.symbols: frozenset[Symbol] = direct.union(*(term.symbols for term in self.operands))


class Indirect(Symbol):
    """The value of an int64 term, as a symbol: what makes a size a gather or scatter index."""

    __slots__ = ("term",)

    def __init__(self, term: Term, lower: Size | None = None, upper: Size | None = None) -> None:
        super().__init__(lower=lower, upper=upper)
        self.term = term


class Constant(Term):
    __slots__ = ("value",)

    def __init__(self, value: np.generic) -> None:
        super().__init__(value.dtype)
        self.value = value


class Scalar(Term):
    """A scalar of the graph. A Python number has the dtype that NumPy gives its class."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        super().__init__(value.type.dtype)
        self.value = value


class Index(Term):
    """A size, as an int64."""

    __slots__ = ("size",)

    def __init__(self, size: Size) -> None:
        super().__init__(INT64, used=[size])
        self.size = size


class Holds(Term):
    """Whether a condition on sizes holds."""

    __slots__ = ("condition",)

    def __init__(self, condition: Condition) -> None:
        super().__init__(BOOL, used=[condition.size])
        self.condition = condition


class Load(Term):
    """`array[index]`, which is in range. For scratch, `row` holds the axes that it belongs to."""

    __slots__ = ("_offset", "array", "index")

    def __init__(self, array: Value, index: tuple[Size, ...], row: Iterable[Symbol] = ()) -> None:
        super().__init__(array.type.dtype, used=[*index, *row])
        self.array, self.index = array, index
        self._offset: Size | None = None

    @property
    def offset(self) -> Size:
        if self._offset is None:
            self._offset = element_offset(self.array, self.index)
        return self._offset


class Compute(Term):
    """An op of kind ELEMENTWISE, with the operand dtypes that the op table asks for."""

    __slots__ = ("op",)

    def __init__(self, op: Op, operands: Iterable[Term], dtype: np.dtype[Any]) -> None:
        super().__init__(dtype, operands)
        self.op = op


class Select(Term):
    """`operands` are a condition and two arms, of which only the chosen one is evaluated.

    The other must signal no float error, and its loads may be out of range unless `in_range`.
    """

    __slots__ = ("in_range",)

    def __init__(self, condition: Term, then: Term, otherwise: Term, in_range: bool) -> None:
        super().__init__(then.dtype, (condition, then, otherwise))
        self.in_range = in_range


class Total(Term):
    """The outcome of a `Reduce`, for statements after its loop. `row` holds the enclosing axes.

    With `position` it is the int64 position of the extreme rather than its value.
    """

    __slots__ = ("position", "reduce")

    def __init__(self, reduce: Reduce, row: Iterable[Symbol], position: bool = False) -> None:
        super().__init__(INT64 if position else reduce.value.dtype, used=row)
        self.reduce, self.position = reduce, position


class Running(Term):
    """A `Reduce` so far, this point included, for later statements of its `ordered` loop.

    `row` holds the axes of that loop and the enclosing ones.
    """

    __slots__ = ("reduce",)

    def __init__(self, reduce: Reduce, row: Iterable[Symbol]) -> None:
        super().__init__(reduce.value.dtype, used=row)
        self.reduce = reduce


@attrs.frozen(eq=False, slots=False)
class Store:
    """`array[index] = value`, of the array's dtype, at the points where `where` is true.

    With `combine`, the element becomes `combine(element, value)`, or `combine(element)` if that is
    unary. Only in an `ordered` loop may two points store to one element.
    """

    array: Value
    index: tuple[Size, ...]
    value: Term
    where: Term | None = None
    combine: Op | None = None

    @functools.cached_property
    def offset(self) -> Size:
        return element_offset(self.array, self.index)

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        condition = () if self.where is None else (self.where,)
        return (*condition, *_split_symbols(self.index)[1], self.value)


@attrs.frozen(eq=False)
class Reduce:
    """Folds `value` over the axes of the loop that holds it, where `where` is true.

    It begins at `start`. A float sum must be as accurate as NumPy's pairwise
    one, unless the loop is `ordered`. With `position`, `combine` is maximum or minimum, and the
    least position of the extreme is kept too; as for `argmax`, a NaN is the extreme.

    first: in an `ordered` loop, true at its first point, whose value is then taken as it is. Such
        a `combine` needs no identity.
    is_scan: whether `Running` terms show its progress.
    """

    combine: Op
    value: Term
    where: Term | None = None
    position: Size | None = None
    first: Term | None = None
    is_scan: bool = False

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(term for term in (self.where, self.first, self.value) if term is not None)

    @property
    def start(self) -> np.generic:
        dtype = self.value.dtype
        if self.first is not None:
            return dtype.type(0)
        start = identity(self.combine, dtype)
        keeps_sign = self.is_scan and self.combine.name == "add" and dtype.kind in "fc"
        return np.negative(start) if keeps_sign else start  # of a leading -0.0


@attrs.frozen(eq=False)
class Loop:
    """Runs `body` at each point of `axes`; if `ordered`, one by one in C order.

    scratch: dense arrays of constant shape, private to each point and written before they are read.
    """

    axes: tuple[Axis, ...]
    body: tuple[Statement, ...]
    ordered: bool = False
    scratch: tuple[Value, ...] = ()


Statement: TypeAlias = Store | Reduce | Loop


@attrs.frozen(eq=False, slots=False, repr=False)
class Kernel:
    """Runs `body` at each point of `axes`, with `scratch` as for a loop.

    Without axes the body runs once and holds at most one loop, which is where the parallelism is:
    that is how a whole array is reduced. Only such a kernel has `results`, the scalars that it
    returns, which are evaluated with the last run of statements.

    is_deposit: it copies one stretch of memory to another, which will not be read soon.
    """

    axes: tuple[Axis, ...]
    body: tuple[Statement, ...]
    results: tuple[Term, ...] = ()
    scratch: tuple[Value, ...] = ()
    may_overlap: bool = False
    is_deposit: bool = False

    @functools.cached_property
    def statements(self) -> list[Statement]:
        """Every statement, nested ones included."""
        return list(walk_statements(self.body))

    @functools.cached_property
    def terms(self) -> list[Term]:
        """Every term, each after its operands."""
        roots = [term for s in self.statements if not isinstance(s, Loop) for term in s.terms]
        return walk_terms([*roots, *self.results])

    @functools.cached_property
    def reads(self) -> tuple[Value, ...]:
        loaded = [term.array for term in self.terms if isinstance(term, Load)]
        combined = [s.array for s in self.statements if isinstance(s, Store) and s.combine]
        return self._of_the_graph(loaded + combined)

    @functools.cached_property
    def writes(self) -> tuple[Value, ...]:
        return self._of_the_graph(s.array for s in self.statements if isinstance(s, Store))

    @functools.cached_property
    def arrays(self) -> tuple[Value, ...]:
        """The arrays of the graph that it uses, so no scratch."""
        return tuple(dict.fromkeys(self.writes + self.reads))

    @functools.cached_property
    def scalars(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(term.value for term in self.terms if isinstance(term, Scalar)))

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols of the graph in its extents, indices and strides, oldest first."""
        axes = [*self.axes, *(a for s in self.statements if isinstance(s, Loop) for a in s.axes)]
        used = [axis.extent for axis in axes]
        used += [stride for array in self.arrays for stride in array.type.strides]
        for statement in self.statements:
            if isinstance(statement, Store):
                used += statement.index
            elif isinstance(statement, Reduce) and statement.position is not None:
                used.append(statement.position)
        found = _split_symbols(used)[0].union(*(term.symbols for term in self.terms))
        return tuple(sorted(found - {axis.index for axis in axes}, key=_age))

    def _of_the_graph(self, arrays: Iterable[Value]) -> tuple[Value, ...]:
        loops = [s for s in self.statements if isinstance(s, Loop)]
        scratch = {*self.scratch, *(array for loop in loops for array in loop.scratch)}
        return tuple(array for array in dict.fromkeys(arrays) if array not in scratch)

    def __repr__(self) -> str:
        from framefuse.backends.plan.printer import format_kernel

        return format_kernel(self)


def element_offset(array: Value, index: Iterable[Size]) -> Size:
    """How many elements past the array's first one the element at `index` lies."""
    offset: Size = sum(position * stride for position, stride in zip(index, array.type.strides))
    for atom in sizes.atoms(offset):
        if isinstance(atom, sizes.Apply) and atom.function == "%":
            # A flat index that was taken apart comes together again: n*(i // n) + i % n is i.
            slope, rest = sizes.split_linear(offset, atom) or (0, offset)
            joined = rest + slope * (atom.left - atom.right * (atom.left // atom.right))
            offset = joined if _functions(joined) < _functions(rest) else offset
    return offset


def _functions(size: Size) -> int:
    return sum(isinstance(atom, sizes.Apply) for atom in sizes.atoms(size))


def identity(combine: Op, dtype: np.dtype[Any]) -> np.generic:
    """The value that a reduction starts from."""
    if combine.name in ("fmax", "fmin") and dtype.kind in "fc":
        return dtype.type(np.nan)
    if combine.name in ("maximum", "fmax", "minimum", "fmin"):
        lowest = combine.name in ("maximum", "fmax")
        if dtype.kind in "iu":
            return dtype.type(np.iinfo(dtype).min if lowest else np.iinfo(dtype).max)
        if dtype.kind == "b":
            return np.bool_(not lowest)
        bound = -np.inf if lowest else np.inf
        return dtype.type(complex(bound, bound) if dtype.kind == "c" else bound)
    assert combine.ufunc is not None
    return np.array([combine.ufunc.identity]).astype(dtype)[0]


def walk_statements(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk_statements(statement.body)


def walk_terms(
    roots: Iterable[Term],
    edges: Callable[[Term], Sequence[Term]] = operator.attrgetter("operands"),
    known: Container[Term] = (),
) -> list[Term]:
    """These terms and all that `edges` leads to, short of `known` ones: each once, users last."""
    found: dict[Term, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        term, expanded = stack.pop()
        if expanded:
            found[term] = None
        elif term not in found and term not in known:
            stack.append((term, True))
            stack.extend((operand, False) for operand in reversed(edges(term)))
    return list(found)


def _split_symbols(used: Iterable[Size]) -> tuple[frozenset[Symbol], list[Term]]:
    """The ordinary symbols of some sizes, and the terms behind the indirect ones."""
    found: frozenset[Symbol] = frozenset().union(*map(sizes.symbols, used))
    indirect = sorted((symbol for symbol in found if isinstance(symbol, Indirect)), key=_age)
    return found.difference(indirect), [symbol.term for symbol in indirect]


def _age(symbol: Symbol) -> tuple[Any, ...]:
    return symbol.order
