"""Corners of the language that the acceptance cases leave out. Each is traced whole."""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import sys
import types
import typing

import numpy as np
import pytest
from checks import check

PROGRAMS = []
T = typing.TypeVar("T")


def program(fn):
    PROGRAMS.append(fn)
    return fn


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 3


class Colour(enum.Enum):
    RED = "r"
    BLUE = "b"


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...

    def __lt__(self, other):
        return self.rank < other.rank


@dataclasses.dataclass(slots=True)
class Square(Shape):
    side: np.ndarray
    rank: int = 0

    def area(self):
        return self.side**2


class Box(typing.Generic[T]):
    def __init__(self, item):
        self.item = item

    @functools.cached_property
    def doubled(self):
        return self.item * 2

    def __iter__(self):
        yield self.item
        yield -self.item

    def __contains__(self, wanted):
        return wanted == "item"

    def __bool__(self):
        return False

    def __repr__(self):
        return f"Box({self.item.shape})"

    def __float__(self):
        return 2.5


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Registry(dict):
    def __missing__(self, key):
        return len(key)


class History(list):
    def last(self):
        return self[-1]


@program
def abstract_base_and_slots(x):
    shapes = [Square(x, 2), Square(x + 1, 1)]
    return [shape.area() for shape in shapes if isinstance(shape, Shape)], min(shapes).side


@program
def protocols_of_a_user_class(x):
    box = Box(x)
    first, second = box
    return first + second * float(box), "item" in box, not box, f"{box}|{box!r}", list(box)


@program
def user_iterator(x):
    return [x * k for k in Countdown(3)], sum(Countdown(4)), next(Countdown(0), "done")


@program
def subclasses_of_containers(x):
    registry, history = Registry(a=x), History([x])
    history.append(registry["a"] * registry["four"])
    return history.last(), len(history), "a" in registry, type(history).__name__, registry


@program
def counter_and_ordered_dict(x):
    counts = collections.Counter()
    for letter in "abca":
        counts[letter] += 1
    ordered = collections.OrderedDict(sorted(counts.items(), key=lambda pair: -pair[1]))
    return x * counts["a"], list(ordered), dict(zip("xy", (x, -x))), dict(ordered, z=0)


@program
def enums(x):
    table = {Colour.RED: x, Colour.BLUE: -x}
    return (
        table[Colour("b")],
        Colour.RED in table,
        Colour.RED == Colour.BLUE,
        [c.name for c in Colour],
    )


@program
def int_enums_are_numbers(x):
    return x * Level.HIGH.value, Level.HIGH > Level.LOW, x[Level.LOW]


@program
def shallow_copies(x):
    items, table = [x, 1], {"k": x}
    return copy.copy(items) is items, copy.copy(table), copy.copy(x) + 1, items[:], list(table)


@program
def string_formatting(x):
    peak = x.max()
    return "%d of %s" % (len(x), x.dtype), "{:.2f}".format(peak), f"{peak:8.3f}|" + str(x.argmax())


@program
def chained_comparisons_and_walrus(x):
    n = len(x)
    return (
        x if 0 < n <= 99 != (m := n * 2) else -x,
        m,
        n in range(10),
        x.shape == (n,),
        (n,) < (9, 1),
    )


@program
def nested_star_arguments(x):
    def collect(*args, **kwargs):
        return args, kwargs

    pairs = [(x, 1), (x + 1, 2)]
    arrays, numbers = zip(*pairs)
    return collect(*arrays, *numbers, **{"a": 1}, **dict(b=2)), [*arrays, *"ab"], {*numbers}


@program
def exceptions_in_order(x):
    log = []
    try:
        try:
            log.append(int("q"))
        except ValueError as error:
            log.append(str(error))
            raise KeyError("k") from None
        finally:
            log.append(sys.exc_info()[0].__name__)
    except LookupError as error:
        log.append((type(error).__name__, error.args, type(error.__context__).__name__))
    return x * len(log), log


@program
def exit_stack_free_contexts(x):
    @contextlib.contextmanager
    def scaled(log):
        log.append("in")
        try:
            yield 2
        except ZeroDivisionError:
            log.append("caught")

    log = []
    with scaled(log) as factor:
        x = x * factor
        x = x * (1 / (factor - 2))
    return x, log


@program
def decorator_applied_inside(x):
    def twice(fn):
        @functools.wraps(fn)
        def wrapper(value):
            return fn(fn(value))

        return wrapper

    @twice
    def bump(value):
        return value + 1

    return bump(x), bump.__name__


@program
def imports_inside(x):
    import math as maths

    from numpy import linalg
    from numpy.linalg import norm

    return norm(x) * maths.pi, linalg.norm(x, 1)


@program
def more_of_itertools(x):
    parts = [x[:2], x[2:4], x[4:6]]
    return (
        list(itertools.chain.from_iterable([parts, parts[:1]])),
        list(itertools.starmap(operator.mul, zip(parts, itertools.count(1)))),
        list(itertools.islice(itertools.cycle("ab"), 5)),
        list(itertools.takewhile(lambda k: k < 3, range(9))),
        list(itertools.permutations(range(3), 2)),
        list(itertools.product(range(2), range(2))),
    )


@program
def namespaces_and_vars(x):
    space = types.SimpleNamespace(a=x, b=2)
    setattr(space, "c", getattr(space, "a") * space.b)
    del space.b
    return sorted(vars(space)), space, hasattr(space, "b"), callable(space)


@program
def numbers_from_the_data(x):
    a, b = float(x[0]), int(x[1])
    return (
        sorted([a, 2.0, -a]),
        divmod(b, 3),
        pow(b, 2),
        round(a, 2),
        math.fsum(x),
        math.prod(x.shape),
    )


@program
def python_floats_sum_as_the_interpreter_does(x):
    a = float(x[0])
    return sum([1e100, a, -1e100]), sum([0.1] * 10), sum([1, a, x[1], 0.1])


@program
def match_on_values_from_the_data(x):
    match int(x[0] > 0), x.shape:
        case 0, _:
            return -x
        case 1, (n,) if n > 2:
            return x[:2]
    return None


@program
def dataclass_helpers(x):
    square = Square(x)
    return [field.name for field in dataclasses.fields(square)], dataclasses.is_dataclass(square)


@program
def annotations_and_casts(x):
    def scaled(value: np.ndarray, by: float = 2.0) -> np.ndarray:
        return typing.cast(np.ndarray, value * by)

    result: np.ndarray = scaled(x)
    assert isinstance(result, np.ndarray | list), "not an array"
    return result


@program
def dict_views_and_sets(x):
    table = {"a": x, "b": -x, "c": 0}
    wanted = {"a", "b"} & set(table)
    return (
        [table[k] for k in sorted(wanted)],
        list(reversed(table)),
        table == {},
        len(table.items()),
    )


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_program_is_one_graph(fn):
    for phase in (0.0, 2.5):
        check(fn, 4 * np.sin(1.7 * np.arange(6) + 0.3 + phase), backend="eager", exact=True)
