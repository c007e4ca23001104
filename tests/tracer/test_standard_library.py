"""Programs that lean on the standard library. Each is traced whole."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import sys
import typing

import numpy as np
import pytest
from checks import check

PROGRAMS = []
LOGGER = logging.getLogger("quiet")


def program(fn):
    PROGRAMS.append(fn)
    return fn


@functools.total_ordering
class Ranked:
    def __init__(self, rank):
        self.rank = rank

    def __eq__(self, other):
        return self.rank == other.rank

    def __lt__(self, other):
        return self.rank < other.rank


class Signal:
    def __init__(self, samples):
        self.samples = samples

    @functools.cached_property
    def norm(self):
        print("computed once")
        return np.sqrt((self.samples**2).sum())

    def scaled(self, factor):
        return self.samples * factor

    doubled = functools.partialmethod(scaled, 2)


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int
    rate: float = 2.0


class Level(enum.IntEnum):
    HIGH = 3


class Channel(enum.StrEnum):
    LEFT = "l"


class Lookup(collections.abc.Mapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


@functools.singledispatch
def double_arrays(value):
    return value


double_arrays.register(np.ndarray, lambda array: array * 2)
double_arrays.register(list, lambda items: [double_arrays(item) for item in items])


@program
def sorted_by_data(x):
    parts = sorted([x[:2], x[2:4], x[4:]], key=lambda part: part.sum(), reverse=True)
    return parts[0] * 2, sorted([(x[0], "a"), (x[1], "b"), (x[2], "c")])


@program
def sorted_by_comparisons(x):
    ranks = [each.rank for each in sorted([Ranked(x[0]), Ranked(x[1])])]
    return ranks, sorted([3, 1, 2], key=functools.cmp_to_key(lambda a, b: b - a))


@program
def descriptors_of_functools(x):
    signal = Signal(x)
    return signal.doubled() / signal.norm + signal.norm, double_arrays([x, 3, [x + 1]])


@program
def copies_keep_their_sharing(x):
    original = {"weights": [x, x], "signal": Signal(x + 1)}
    deep, shallow = copy.deepcopy(original), copy.copy(original["signal"])
    deep["weights"][0] += 1
    return deep["weights"], deep["signal"].samples, shallow.samples is original["signal"].samples


@program
def tools_of_dataclasses(x):
    settings = dataclasses.replace(Settings(1), rate=3.0)
    return x * settings.rate, dataclasses.asdict(settings), repr(settings)


@program
def objects_and_ids_as_keys(x):
    signals, seen = [Signal(x), Signal(x * 2)], set()
    weights = {signal: weight for weight, signal in enumerate(signals, 1)}
    for signal in signals + signals:
        if id(signal) not in seen:
            seen.add(id(signal))
            x = x + signal.samples * weights[signal]
    return x, len(seen)


@program
def small_table_searched_for_data(x):
    table = {0: 1.5, 1: 2.5, 2: 3.5}
    return x * table[int(abs(x[0])) % 3], table.get(int(x[1]), 0.0), int(x[2]) in {1, -2}


@program
def counter_and_mapping(x):
    letters = collections.Counter("abracadabra")
    return (lambda a, b: a + b)(**Lookup(a=x, b=letters["a"])), letters.most_common(2)


@program
def groups_and_branches_of_iterators(x):
    rows = [("a", x), ("a", x * 2), ("b", x)]
    groups = {key: sum(v for _, v in run) for key, run in itertools.groupby(rows, lambda r: r[0])}
    behind, ahead = itertools.tee(iter([x, x + 1, x + 2]))
    next(ahead)
    numbers = iter([1, 2, 0, 3])
    return groups, [*map(np.multiply, behind, ahead)], list(iter(lambda: next(numbers), 0))


@program
def pairs_and_flat_elements(x):
    total, table = 0.0, np.outer(x, x)
    for i, j in itertools.combinations(range(36), 2):
        total += table[i // 6, j % 6]
    for element in table.T.flat:
        total = total / 2 + element
    return total, math.dist(x[:3], x[3:])


@program
def annotations_enums_and_quiet_logging(x):
    def scale(array: np.ndarray, by: typing.Optional[int] = None) -> list[float]:
        return array * (by or 2)

    LOGGER.debug("mean %s", x.mean())
    print(x.max(), file=sys.stderr)
    return scale(x), Channel.LEFT == "l", Channel("l").upper()


@program
def stack_of_contexts(x):
    log = []
    with contextlib.ExitStack() as stack:
        factor = stack.enter_context(contextlib.nullcontext(2))
        stack.callback(log.append, "left")
        x = x * factor
    return x, log, sys.exc_info()


@program
def builtins_on_constant_containers(x):
    sizes = {"rows": 2, "columns": 3}
    label = "{rows} by {columns}".format_map(sizes)
    return x + int.from_bytes(b"\x01"), label, str(sizes), sizes.keys() - {"rows"}, f"{ {1} }"


@program
def int_enums_promote_as_numpy_has_it(x):
    return x.astype(np.int8) * Level.HIGH, x[Level.HIGH]


@pytest.mark.parametrize("fn", PROGRAMS)
def test_program_is_traced_whole(fn):
    for phase in range(4):
        check(fn, 4 * np.sin(1.7 * np.arange(6) + phase), backend="eager")
