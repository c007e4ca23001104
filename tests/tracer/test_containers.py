"""Containers whose size or keys are known only at run time, and what loops over them cost."""

import collections
import logging

import numpy as np
import pytest
from checks import check

import framefuse

X = 4 * np.sin(1.7 * np.arange(300))


def node_counts(fn, *args):
    counts = []

    def count(graph, example_inputs):
        counts.append(len(graph.nodes))
        return graph

    check(fn, *args, backend=count)
    return counts


def histogram(x):
    counts, seen = {}, set()
    for value in x:
        counts[int(value)] = counts.get(int(value), 0) + 1
        seen.add(int(value * 10))
    return counts, seen, len(seen)


def states_by_step(x):
    states = {-1: np.zeros(3)}
    for step in range(len(x)):
        states[step] = np.tanh(states[step - 1] + x[step])
    return sum(states[step] for step in reversed(range(len(x))))


def cache_read_backwards(x):
    state, cache = np.ones(3), []
    for value in x:
        cache.append((state, value))
        state = np.sin(state + value)
    for earlier, value in reversed(cache):
        state = state * np.cos(earlier + value)
    return state


def ragged_batches(x):
    return np.array([(batch - batch.mean()).max() for batch in np.array_split(x, 130)])


def table_of_distances(x):
    return np.array([[abs(a - b) for a in x] for b in x])


@pytest.mark.parametrize(
    "fn", [histogram, states_by_step, cache_read_backwards, ragged_batches, table_of_distances]
)
def test_loop_stays_rolled(fn):
    (count,) = node_counts(fn, X)
    assert count < 400  # unrolled, each has thousands
    check(fn, X, backend="c")


def test_a_list_that_grows_under_its_own_loop_is_gone_through_to_the_end():
    def f(rows):
        total = 0.0
        for row in rows:
            total += (row * row).sum() + np.cos(row).max()
            if len(rows) < 210:
                rows.append(row * 2)
        return total

    check(f, [X[k : k + 3].copy() for k in range(200)], backend="eager", fullgraph=False)


@pytest.mark.parametrize("container", [{"a": 1, "b": 2}, collections.deque([1, 2, 3])])
def test_a_container_changed_under_its_iterator_raises_as_in_python(container):
    def f(x, container):
        for item in container:
            x += 1
            if isinstance(container, dict):
                container[item + "x"] = container.pop(item)
            else:
                container.rotate(1)

    observed = []
    for fn in (f, framefuse.compile(f, backend="eager")):
        with pytest.raises(RuntimeError):
            fn(x := np.zeros(2), container.copy())
        observed.append(x.tolist())
    assert observed[0] == observed[1]


def test_an_array_adds_itself_before_a_list_is_extended():
    def f(x):
        items = alias = [1.0]
        items += x[:2] * 2
        return items, alias

    check(f, X, backend="eager", fullgraph=False)


def test_keys_are_found_by_hash_as_well_as_equality():
    check(lambda x: x * {np.float64: 2, "float64": 3}.get(x.dtype, 5), X, backend="eager")


def test_a_loop_that_mostly_builds_objects_is_left_to_the_interpreter(caplog):
    def f(x):
        return ",".join([f"{value:.2f}" for value in x])

    x = np.tile(X, 20)
    with caplog.at_level(logging.DEBUG, logger="framefuse"):
        assert framefuse.compile(f)(x) == f(x)
    assert framefuse.stats().graphs == framefuse.stats().graph_breaks == 0


def test_a_long_loop_over_objects_is_a_break_that_says_what_to_do():
    class Particle:
        def __init__(self, place):
            self.place = place

    def f(particles, x):
        for particle in particles:
            x = np.sin(x) * np.cos(x) + particle.place
        return x

    particles = [Particle(float(place)) for place in np.tile(X, 3)]
    assert framefuse.compile(f, backend="eager")(particles, X).tolist() == f(particles, X).tolist()
    assert framefuse.stats().graph_breaks == 1


@pytest.mark.parametrize("key", ["looks", "raises", "appends"])
def test_a_list_is_empty_while_it_is_sorted(key):
    def rank(x, order):
        def by_value(k):
            if key == "appends":
                order.append(k)
            return x[k] * (1 - len(order)) if key != "raises" else 1 // k

        order.sort(key=by_value)
        return x[order] + 1

    raises = {"raises": ZeroDivisionError, "appends": ValueError}.get(key, ())
    check(rank, X[:3], [2, 1, 0], backend="eager", raises=raises)


@pytest.mark.parametrize("make", [iter, reversed])
@pytest.mark.parametrize("has_ended", [False, True])
def test_an_iterator_stays_past_the_end_of_a_list_that_shrinks(make, has_ended):
    def shrink_and_grow(x):
        listed = [1, 2, 3, 4]
        iterator = make(listed)
        x = x + next(iterator) + next(iterator)
        listed.clear()
        x = x + (next(iterator, 0) if has_ended else 0)
        framefuse.graph_break()
        listed += [5, 6, 7, 8]
        return x, list(iterator)

    check(shrink_and_grow, X, backend="eager", fullgraph=False)


@pytest.mark.parametrize("step", [7, 8, 24])
def test_a_set_made_from_others_has_the_order_that_python_gives_it(step):
    def program(x):
        a, b = set(range(0, 7 * step, step)), set(range(0, 200, 9))
        keys = dict.fromkeys(range(0, 19 * step, step))
        made = [a - {step}, a | b, a & b, b ^ a, b - a, set(keys), keys.keys() - a]
        for each in made:
            each.add(3)
        return x + 1, [list(each) for each in made], made

    _, inside, returned = check(program, X, backend="eager")
    assert inside == [list(each) for each in returned]
