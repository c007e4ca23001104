"""Lists of lists, open dicts and lists whose length varies, with the ways that rows can alias."""

import collections
import itertools
import typing

import numpy as np
import pytest
from checks import check

import framefuse

X = 4 * np.sin(1.7 * np.arange(90))
Point = collections.namedtuple("Point", "index value")


def longest_common_run(x):
    n = len(x)
    table = [[0] * (n + 1) for _ in range(n + 1)]
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            best = max(table[i - 1][j], table[i][j - 1])
            table[i][j] = table[i - 1][j - 1] + 1 if x[i - 1] > x[j - 1] else best
    return np.array(table).dtype, table[n][n]


def breadth_first(x):
    edges = [[] for _ in x]
    for node, value in enumerate(x):
        edges[node % 30].append(int(abs(value) * 20))
    queue, seen = collections.deque([0]), {0}
    while queue:
        for other in edges[queue.popleft()]:
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return sorted(seen)


def one_row_many_times(x):
    row = [0, 1]
    table = [row for _ in x]
    table[int(x[1])][0] = 0.5
    first = row[0]
    row.append(np.float32(2))
    return first, table[int(x[2])][-1] + 1, table[int(x[3])] is row, table[0] is table[1]


def row_changes_class_after_it_is_stored(x):
    history, state = [], [0.0, 1.0]
    for _ in x:
        history.append(state)
    state[1] = 2j
    return np.array(history).dtype, history[int(x[0])][1] * 2


def runs_of_positives(x):
    runs, current = [], []
    for value in x:
        if value > 0:
            current.append(value)
        elif current:
            runs.append(current)
            current = []
    return [len(run) for run in runs]


def means_by_key(x):
    groups = collections.defaultdict(list)
    for value in x:
        groups[int(value)].append(value)
    return {key: sum(group) / len(group) for key, group in groups.items()}


def commonest(x):
    counts, first = collections.Counter(int(value) for value in x), {}
    for index, value in enumerate(x):
        first.setdefault(int(value), index)
    return counts.most_common(2), max(counts, key=counts.get), first.pop(0, None), sorted(first)


def grown_lists(x):
    above, below = [v for v in x if v > 0], [v for v in x if v <= 0]
    above.sort(reverse=True)
    head, *rest = above + below
    del rest[:3]
    rest[1:3] = [0.0]
    return head, rest, above == below, sorted(range(len(x)), key=lambda k: x[k])[0] + 1


def columns_and_named_rows(x):
    points = [Point(index, value) for index, value in enumerate(x) if value > 0]
    indices, values = zip(*[(point.index, point.value) for point in points], strict=True)
    return np.array(indices), np.array(values)


def sets_and_copies(x):
    found, counts = {int(value * 9) for value in x}, {int(value): 1 for value in x}
    more = counts.copy()
    more[9] = 0.5
    return sorted(found & set(range(5))), found - {1} == found, counts, sum(more.values())


def dict_of_two_lists(x):
    values, counts = np.unique(x.astype(int), return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def rows_of_a_matrix(x):
    grid = np.outer(x, x[:3]).tolist()
    for row in grid:
        row[0] = max(row)
    return sum(grid[int(x[0])] * 2), grid


def digits_of_a_number(x):
    return [place * int(digit) for place, digit in enumerate(str(int(abs(x[0]) * 1000)))]


def generator_in_a_comprehension(x):
    return [2 * pick for pick in (x[int(value * 9)] for value in x)]


def text_that_grows(x):
    signs = ""
    for value in x:
        signs += "+" if value > 0 else "-"
    return signs


def keys_under_a_branch(x):
    return {index: value for index, value in enumerate(x[:8]) if value > 0}


def list_changes_while_unrolled(x):
    cells, total = [1.0, 2.0, 3.0], 0.0
    for cell in cells:
        cells[int(abs(x[1])) % 3] = total = total + cell
    return cells


@pytest.mark.parametrize(
    "program",
    [
        longest_common_run,
        breadth_first,
        one_row_many_times,
        row_changes_class_after_it_is_stored,
        runs_of_positives,
        means_by_key,
        commonest,
        grown_lists,
        columns_and_named_rows,
        sets_and_copies,
        dict_of_two_lists,
        rows_of_a_matrix,
        digits_of_a_number,
        generator_in_a_comprehension,
        text_that_grows,
        keys_under_a_branch,
        list_changes_while_unrolled,
    ],
)
def test_stays_in_one_graph(program):
    check(program, X)


def test_a_shuffle_moves_the_last_item():
    def last_after_shuffle(x):
        values = [float(value) for value in x]
        values.append(9.0)
        np.random.shuffle(values)
        return values[-1]

    results = []
    for function in (last_after_shuffle, framefuse.compile(last_after_shuffle, backend="eager")):
        np.random.seed(0)
        results.append(function(X))
    assert results[0] == results[1] != 9.0


def test_a_dict_that_grows_under_its_iterator_raises():
    def grow(x):
        seen = {int(value): 1 for value in x}
        for key in seen:
            seen[key + 100] = 1

    check(grow, X, raises=RuntimeError, backend="eager")


def test_a_given_table_notices_a_row_that_is_given_twice():
    def bump(table, row, x):
        table[int(x[0])][0] += 0.5
        return x * row[0], table[int(x[0])][0]

    compiled = framefuse.compile(bump, backend="eager")
    for is_shared in (False, True):
        results = []
        for function in (bump, compiled):
            table = [[k, 1] for k in range(12)]
            results.append(
                (function(table, table[3] if is_shared else [3], np.full(2, 3.0)), table)
            )
        np.testing.assert_equal(*results)
        assert (framefuse.stats().graph_breaks > 0) == is_shared


def closest_pair(x):
    best, least = None, 1.0
    for i in range(len(x)):
        for j in range(i):
            if (gap := abs(x[i] - x[j])) < least:
                best, least = {"pair": (i, j)}, gap
    return best, least


def test_a_loop_rolls_though_none_becomes_an_object():
    check(closest_pair, X)
    compiled, before = framefuse.compile(closest_pair, backend="eager"), framefuse.stats().graphs
    for n in (70, 71, 80, 2, 3):
        assert compiled(X[:n]) == closest_pair(X[:n])
    assert framefuse.stats().graphs - before <= 2
    assert framefuse.stats().graph_breaks == 0


class Options(typing.TypedDict):
    scale: int


def test_less_common_uses_of_builtin_containers():
    def program(x):
        queue = collections.deque([1, 2, 3], maxlen=3)
        queue += [4]
        queue.remove(3)
        ordered = collections.OrderedDict(a=1, b=2)
        try:
            found = {Point(1, 2): Options(scale=2)}[1, 2]
            found["offset"]
        except KeyError as error:
            is_reordered = ordered != collections.OrderedDict(b=2, a=1)
            return x * found["scale"] * queue.index(4), str(error), is_reordered

    check(program, X, backend="eager")


def horner(x, coefficients):
    result = 0
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


def log_step(x, log, step):
    log[step] = x.sum()
    return len(log)


@pytest.mark.parametrize(
    ("program", "rest"),
    [
        (horner, lambda n: ([0.5 * k for k in range(n)],)),
        (lambda x, seen: x * (1 in seen), lambda n: (set(range(n)),)),
        (log_step, lambda n: (dict.fromkeys(range(n), 0.0), n)),
        (lambda x: np.outer(x, x)[range(len(x)), 1], lambda n: ()),
        (lambda x: sum(x[k] for k in range(len(x))[:1:-2]), lambda n: ()),
        (lambda x: x * range(len(x))[-2] + (3 in range(1, len(x), 2)), lambda n: ()),
        (lambda x: sorted(x)[0] * x, lambda n: ()),
        (lambda x: x * {5: 2}.get(len(x), 1), lambda n: ()),
        (
            lambda x: sum(x[i] * j for i, j in itertools.product(range(len(x)), repeat=2)),
            lambda n: (),
        ),
    ],
)
def test_a_length_that_varies_is_not_compiled_for_each_time(program, rest):
    compiled = framefuse.compile(program, backend="eager", fullgraph=True)
    for n in range(5, 14):
        np.testing.assert_equal(compiled(X[:n], *rest(n)), program(X[:n], *rest(n)))
    assert framefuse.stats().graphs <= 2
