"""Writes to state that outlives the call: all happen, once, in order, on the same objects."""

import contextlib
import math
import random
import weakref
from collections import OrderedDict, deque
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
from casekit import case, outcome

CALLS = 0
LATEST = None


def wave(*shape, phase=0.0):
    """Deterministic values of both signs, in no order."""
    return 4 * np.sin(1.7 * np.arange(math.prod(shape)).reshape(shape) + 0.3 + phase)


@case(whole=True, max_graphs=3)
def globals_written_here_are_read_by_a_callee(jit):
    global CALLS, LATEST
    CALLS, LATEST = 0, None

    def read():
        return LATEST * CALLS

    @jit
    def f(x):
        global CALLS, LATEST
        for _ in range(2):
            CALLS += 1
            LATEST = x + 1
            x = read()
        return x

    return [f(wave(3, phase=k)) for k in range(6)], CALLS, LATEST


@case(whole=True)
def outer_cell_is_written_through_one_closure_and_read_through_another(jit):
    level = np.zeros(3)

    def store(value):
        nonlocal level
        level = value

    @jit
    def f(x):
        before = level
        store(level + x)
        return before, level * 2

    return f(wave(3)), f(wave(3, phase=1)), level


@case(whole=True)
def attributes_are_set_deleted_and_set_again(jit):
    @jit
    def f(state, x):
        old = state.first
        del state.first
        state.added = hasattr(state, "first")
        state.first = old + x
        state.second *= 2
        return old

    state = SimpleNamespace(first=wave(3), second=wave(2))
    second = state.second
    return f(state, wave(3)), f(state, wave(3)), state, state.second is second


@case(whole=True)
def class_level_state_is_written(jit):
    class Probe:
        history: ClassVar[list] = []
        peak = 0.0

        def record(self, x):
            Probe.history.append(x.sum())
            type(self).peak = x.max()
            return x / self.peak

    f = jit(lambda x: Probe().record(x * x))
    return [f(wave(3, phase=k)) for k in range(3)], Probe.history, Probe.peak


@case(whole=True)
def object_made_inside_writes_to_a_captured_container(jit):
    counts, shapes = {"calls": 0}, []

    class Meter:
        def note(self, x):
            counts["calls"] += 1
            shapes.append(x.shape)
            return x

    f = jit(lambda x: Meter().note(x[1:]) * 2)
    return [f(wave(4)) for _ in range(3)], counts, shapes


@case(whole=True)
def argument_list_is_edited_in_place(jit):
    @jit
    def f(items):
        items.append(items.pop(0) * 2)
        items[0], items[1] = items[1], items[0]
        items.reverse()
        return items

    items = [wave(2, phase=k) for k in range(3)]
    middle = items[1]
    return f(items) is items, list(items), items[1] is middle, f(items)


@case(whole=True, max_graphs=2)
def appending_to_a_growing_log_does_not_recompile(jit):
    @jit
    def f(x, log):
        log.append(x.sum())
        return x * 2

    log = []
    return [f(wave(3, phase=k), log) for k in range(30)], log


@case(whole=True)
def argument_dicts_end_in_the_same_order(jit):
    @jit
    def f(plain, recent, x):
        plain["a"] = plain.pop("a") + x
        plain.update(c=x * 2)
        recent.move_to_end("old")
        recent["new"] = -x
        return recent.popitem(last=False)

    out = []
    for extra in ({}, {}, {"z": 0}):
        plain, recent = {"a": wave(2), "b": 1, **extra}, OrderedDict(old=1, middle=2, **extra)
        out.append((f(plain, recent, wave(2)), plain, recent))
    return out


@case(whole=True)
def argument_set_and_deque_are_updated(jit):
    @jit
    def f(seen, window, x):
        seen.update(map(abs, (-1, 1, 2)))
        seen.discard(0)
        window.appendleft(x * len(seen))
        return sum(window)

    seen, window = {0, 5}, deque(maxlen=2)
    return [f(seen, window, wave(2, phase=k)) for k in range(4)], seen, window


@case(whole=True)
def argument_iterator_is_advanced(jit):
    f = jit(lambda x, weights: x * next(weights) + next(weights, -1))
    weights = iter([2, 3, 5, 7, 11, 13, 17])
    return f(wave(2), weights), next(weights), f(wave(2), weights), list(weights)


@case(whole=True)
def mutable_default_persists_between_calls(jit):
    def running(x, total=np.zeros(3), calls=[]):
        total += x
        calls.append(len(calls))
        return total / len(calls)

    f = jit(lambda x: running(x * 2))
    return [f(wave(3, phase=k)) for k in range(3)], running.__defaults__


@case(whole=True, max_graphs=1)
def reads_before_a_write_keep_the_old_values(jit):
    @jit
    def f(x):
        early, view, element = x * 2, x[1:], x[1]
        x += 10
        late = view * 2
        x[1] = -1
        return early, late, element, view

    out = []
    for x in (wave(4), wave(4, phase=1)):
        result = f(x)
        out.append((result, x, np.shares_memory(result[-1], x)))
    return out


@case(whole=True)
def augmented_assignment_mutates_arrays_and_rebinds_scalars(jit):
    @jit
    def f(array, scalar, items, pair):
        array += 1
        scalar += 1
        items += [scalar]
        with contextlib.suppress(TypeError):
            pair[0] += 1  # the array changes before the tuple refuses the store
        array = array * 2
        array += 1
        return array, scalar

    args = wave(2), np.float64(1), [], (wave(2),)
    return f(*args), f(*args), args


@case(whole=True, max_graphs=1)
def operands_are_evaluated_left_to_right(jit):
    def bumped(x, name, log):
        log.append(name)
        x += 1
        return x

    def f(x):
        log = []
        total = x * 1 + bumped(x, "a", log) * bumped(x, "b", log)
        bumped(x, "target", log)[0] = bumped(x, "value", log)[1]
        return total, {"p": bumped(x, "p", log).sum(), "q": bumped(x, "q", log).sum()}, log, x

    f = jit(f)
    return f(wave(3)), f(wave(3, phase=1))


@case(whole=True)
def identities_survive_the_call(jit):
    @jit
    def f(x, box):
        y = x + 1
        box.kept = y
        shared = [y]
        return x, y, y, x + 1, {"a": shared, "b": shared}, box

    out = []
    for _ in range(2):
        x, box = wave(3), SimpleNamespace()
        same, y, again, equal, table, returned = f(x, box)
        out.append([same is x, y is again, box.kept is y, np.shares_memory(y, equal)])
        out.append([table["a"] is table["b"], table["a"][0] is y, returned is box, y])
    return out


@case(whole=True, max_graphs=1)
def each_call_returns_fresh_objects(jit):
    f = jit(lambda x: (x * 2, np.zeros(2), np.array([1, 2]), [1, 2], {"k": []}))
    first = f(wave(2))
    for part in first[:4]:
        part[0] = 99
    first[4]["k"].append(1)
    return first, f(wave(2, phase=1)), f(wave(2, phase=2))


@case(whole=True)
def cyclic_structure_built_inside(jit):
    class Node:
        def __init__(self, value):
            self.value, self.links = value, []

    @jit
    def f(root, x):
        child = Node(root.value * x)
        child.links += [root, child]
        root.links.append(child)
        root.links[-1].links[0].value = child.value + 1

    root = Node(wave(2))
    f(root, wave(2))
    f(root, wave(2))
    return root.value, [(c.value, c.links[0] is root, c.links[1] is c) for c in root.links]


@case(whole=False)
def effects_before_a_raise_are_kept(jit):
    @jit
    def f(x, state, fail):
        x *= 2
        state.log.append("before")
        state.total = x.sum()
        if fail:
            raise RuntimeError("stop")
        state.log.append("after")

    x, state = wave(3), SimpleNamespace(log=[], total=None)
    return [(outcome(f, x, state, fail), x.copy(), state.total) for fail in (1, 0, 1)], state


@case(whole=True)
def array_error_splits_the_effects_at_the_right_place(jit):
    @jit
    def f(x, index, out, state):
        state["stage"] = "started"
        out[0] += 1
        picked = x[index]
        state["stage"] = "finished"
        out[1] += 1
        return picked

    results, out = [], np.zeros(2)
    for index in ([0, 2], [0, 9], [1, -1]):
        state = {}
        results.append((outcome(f, wave(3), np.array(index), out, state), state, out.copy()))
    return results


@case(whole=True)
def unused_result_still_raises_and_the_context_still_exits(jit):
    log = []

    @contextlib.contextmanager
    def section():
        try:
            yield
        finally:
            log.append("left")

    @jit
    def f(x, index):
        with section():
            x[index]
            log.append("looked up")
        return x + 1

    return [outcome(f, wave(3), np.array([i])) for i in (0, 7, 1)], log


@case(whole=False)
def random_state_advances_once_per_draw(jit):
    @jit
    def f(x, python_rng, numpy_rng):
        order = [0, 1, 2, 3]
        python_rng.shuffle(order)
        return (x * 2)[order] + python_rng.random() + random.random() + numpy_rng.normal(size=4)

    random.seed(3)
    rngs = random.Random(1), np.random.default_rng(2)
    return [f(wave(4), *rngs) for _ in range(4)], [r.random() for r in (random, *rngs)]


@case(whole=True)
def arguments_and_results_are_not_kept_alive(jit):
    class Holder:
        def __init__(self):
            self.weights = wave(3)

    f = jit(lambda x, holder: x * holder.weights)
    f(wave(3), Holder())
    x, holder = wave(3), Holder()
    out = f(x, holder)
    total, refs = out.sum(), [weakref.ref(value) for value in (x, holder, holder.weights, out)]
    del x, holder, out
    return total, [ref() is None for ref in refs]
