"""Loops and branches of many shapes: one graph, rolled, with the results of plain Python."""

import dataclasses
import itertools
import math
import random
import signal

import numpy as np
import pytest
from checks import check, check_made

import framefuse
from framefuse.graph import ops

PROGRAMS = []


def program(fn):
    PROGRAMS.append(fn)
    return fn


def wave(n=90, phase=0.0):
    return 4 * np.sin(1.7 * np.arange(n) + 0.3 + phase)


@program
def binary_search(x):
    ordered, found = np.sort(x), []
    for wanted in x[:70]:
        low, high = 0, len(ordered) - 1
        while low <= high:
            middle = (low + high) // 2
            if ordered[middle] == wanted:
                break
            if ordered[middle] < wanted:
                low = middle + 1
            else:
                high = middle - 1
        else:
            middle = -1
        found.append(middle)
    return found


@program
def while_true_with_continue(x):
    i = total = 0
    while True:
        i += 1
        if i >= len(x):
            break
        if x[i] < 0:
            continue
        total += x[i]
    return total, i


@program
def explicit_stack(x):
    stack, seen = [0], np.zeros(len(x), dtype=bool)
    order = []
    while stack:
        node = stack.pop()
        if seen[node]:
            continue
        seen[node] = True
        order.append(node)
        for step in (1, 7):
            if node + step < len(x) and x[node + step] > -3:
                stack.append(node + step)
    return order, seen


@program
def table_indexed_by_data(x):
    moves, names = (0, 1, -1, 5), ["a", "b", "c"]
    position = 0
    for value in x:
        position += moves[int(abs(value))]
    return position, names[int(x[0] > 0)]


@program
def list_as_a_table(x):
    best = [0.0] * len(x)
    for i in range(1, len(x)):
        best[i] = max(best[i - 1], best[i - 2] + float(x[i]))
    return best[-1], len(best)


@program
def grown_list_is_read_back(x):
    kept = []
    for value in x:
        if value > 0:
            kept.append(value * 2)
    total = 0.0
    for value in kept:
        total += value
    stacked = np.array(kept)
    return total, stacked.shape, stacked[::2] + 1, max(kept), sorted(kept)[:3]


@program
def generator_drives_the_loop(x):
    def windows(values, width):
        for start in range(len(values) - width):
            if values[start] > -3:
                yield start, values[start : start + width]

    total = np.zeros(3)
    for start, window in windows(x, 3):
        total += window * start
    return total


@program
def reductions_over_generators(x):
    squares = sum(value * value for value in x)
    peak = max(range(len(x)), key=lambda i: x[i])
    return squares, peak, any(value > 3.99 for value in x), all(value > -5 for value in x)


@program
def grids_of_indices(x):
    grid = x.reshape(9, 10).copy()
    for i, j in np.ndindex(grid.shape):
        grid[i, j] += i - j
    for i, j in itertools.product(range(1, 9), range(0, 10, 2)):
        grid[i, j] *= grid[i - 1, j]
    total = 0.0
    for (i, j), value in np.ndenumerate(grid):
        total += value / (1 + i + j)
    return grid, total


@dataclasses.dataclass
class Particle:
    position: float
    speed: float

    def moved(self, force):
        return Particle(self.position + self.speed, self.speed * 0.9 + force)


@program
def fresh_object_on_each_pass(x):
    particle = Particle(0.0, 1.0)
    for force in x:
        particle = particle.moved(force)
    return particle


@program
def tuple_and_dict_state(x):
    low_high, counts = (x[0], x[0]), {"up": 0, "down": 0}
    for previous, value in zip(x, x[1:]):
        low_high = min(low_high[0], value), max(low_high[1], value)
        counts["up" if value > previous else "down"] += 1
    return low_high, counts


@program
def none_until_first_seen(x):
    best = None
    for i, value in enumerate(x):
        if value > 1 and (best is None or value < x[best]):
            best = i
    return best


@program
def closure_counts_in_a_loop(x):
    calls = 0

    def energy(value):
        nonlocal calls
        calls += 1
        return value * value

    total = 0.0
    for value in x:
        if value > 0:
            total += energy(value)
    return total, calls


@program
def swapped_roles_and_reversed_ranges(x):
    a, b = x.copy(), np.zeros_like(x)
    for i in reversed(range(1, len(x), 3)):
        b[i] = a[i - 1] + i
        a, b = b, a
    return a, b


@program
def array_grows_in_a_loop(x):
    grown = x[:1]
    while len(grown) < 80 and grown[-1] > -3.999:
        grown = np.concatenate([grown, grown[-1:] * 0.5 + x[len(grown)]])
    return grown


@program
def state_machine_on_strings(x):
    state, switches = "low", 0
    for value in x:
        if state == "low" and value > 2:
            state, switches = "high", switches + 1
        elif state == "high" and value < -2:
            state = "low"
    return state, switches


@program
def collatz_with_python_ints(x):
    longest = 0
    for start in range(1, len(x)):
        n, steps = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        longest = max(longest, steps)
    return longest


@program
def prints_now_and_then(x):
    for step, value in enumerate(x):
        if step % 40 == 0:
            print(f"step {step:3d}: {value:.3f}", step, math.floor(value))


@program
def nested_exits_through_a_helper(x):
    def first_pair(limit):
        for i in range(len(x)):
            for j in range(i):
                if x[i] + x[j] > limit:
                    return i, j
        return None

    pair = first_pair(7.9)
    return -1 if pair is None else pair[0] - pair[1], first_pair(99.0)


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_program_is_one_rolled_graph(fn, backend, capsys):
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph)
        return framefuse.get_backend(backend)(graph, inputs)

    for phase in (0.0, 1.0, 2.5):
        check(fn, wave(phase=phase), backend=recording)
        printed = capsys.readouterr().out
        assert printed[: len(printed) // 2] == printed[len(printed) // 2 :]
    (graph,) = graphs
    assert any(node.op is ops.LOOP for node in graph.nodes)
    assert len(graph.nodes) < 400


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_program_with_symbolic_length(fn):
    check(fn, wave(), backend="eager", dynamic=True)


def test_long_list_of_numbers_is_not_guarded_item_by_item():
    def weighted(x, weights):
        total = 0.0
        for i, weight in enumerate(weights):
            total += weight * x[i % 4]
        return total

    for length in (3000, 4000):
        check(weighted, wave(4), [0.5 * k for k in range(length)], backend="eager")
    assert framefuse.stats().graphs == 1
    check(weighted, wave(4), [1, 2.0] * 40, backend="eager")


def test_python_random_draws_in_a_loop():
    def walk(stream, x):
        for i in range(len(x)):
            x[i] += stream.random() + stream.gauss(0.0, 2.0) * stream.randint(1, 3)
        return stream.random()

    check_made(lambda stream, x: walk(stream, x), lambda: (random.Random(1), wave()), exact=True)


def test_graph_size_does_not_depend_on_the_trip_count():
    def relax(x, steps):
        for _ in range(steps):
            x[1:-1] = (x[2:] + x[:-2]) / 2

    counts = []
    for steps in (100, 100_000):
        backend = lambda graph, inputs: counts.append(len(graph.nodes)) or (lambda *_: (0,))
        framefuse.compile(relax, backend=backend, fullgraph=True)(wave(), steps)
    assert counts[0] == counts[1]


@pytest.fixture
def interrupt_soon():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.05)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_ctrl_c_in_a_loop_runs_the_handlers_around_it(backend, interrupt_soon):
    def f(x, log, n):
        try:
            with np.errstate(over="ignore"):
                for _ in range(n):
                    x[0] = x[0] * 0.5 + 1
        finally:
            log.append("finally")

    f = framefuse.compile(f, backend=backend, fullgraph=True, dynamic=True)
    f(np.ones(3), [], 100)
    log, before = [], np.geterr()
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        f(np.ones(3), log, 10**12)
    assert (log, np.geterr()) == (["finally"], before)


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_code_that_catches_ctrl_c_keeps_its_progress(backend, interrupt_soon):
    def f(x, n):
        done = 0
        try:
            for _ in range(n):
                x, done = x + 1, done + 1
        except KeyboardInterrupt:
            pass
        return x, done

    f = framefuse.compile(f, backend=backend, fullgraph=True, dynamic=True)
    f(np.zeros(3), 100)
    interrupt_soon()
    x, done = f(np.zeros(3), 10**12)
    assert done > 0
    assert x.tolist() == [done] * 3
