"""Sizes against Python's own integers: every simplification and proof holds at every point."""

import itertools
import operator
import random

import pytest

from framefuse.graph import sizes
from framefuse.graph.sizes import Condition, Symbol

ON_INTS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "wrap": lambda index, extent: index + extent * (index < 0),
}
ON_SIZES = {**ON_INTS, **sizes.FUNCTIONS}
RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}

n = Symbol("n", lower=1)
i = Symbol("i", lower=0, upper=n - 1)
k = Symbol("k")
POINTS = [
    {n: length, i: index, k: free}
    for length, free in itertools.product((1, 2, 3, 7), (-5, -1, 0, 1, 4))
    for index in range(length)
]


def random_tree(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([n, i, k, n, i, rng.randint(-4, 6)])
    function = rng.choice(list(ON_INTS))
    if function in ("//", "%", "wrap"):
        return function, random_tree(rng, depth - 1), rng.choice([n, 2, 3, ("+", n, 1)])
    return function, random_tree(rng, depth - 1), random_tree(rng, depth - 1)


def evaluate(tree, functions, point):
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    return functions[tree[0]](*(evaluate(side, functions, point) for side in tree[1:]))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_proofs_are_sound(seed):
    rng, proofs = random.Random(seed), 0
    for _ in range(150):
        tree = random_tree(rng, 3)
        size = evaluate(tree, ON_SIZES, {})
        values = [evaluate(tree, ON_INTS, point) for point in POINTS]
        assert [sizes.substitute(size, point) for point in POINTS] == values, tree
        for relation, holds in RELATIONS.items():
            if (truth := Condition(size, relation).truth()) is not None:
                assert all(holds(value, 0) == truth for value in values), (tree, relation)
                proofs += 1
    assert proofs > 50


@pytest.mark.parametrize(
    ("size", "simpler"),
    [
        ((n + 1) * (n - 1), n * n - 1),
        ((k * n + i) // n, k),
        ((k * n + i) % n, i),
        (sizes.minimum(i, n), i),
        (sizes.wrap(i - n, n), i),
    ],
)
def test_equal_sizes_have_one_form(size, simpler):
    assert size == simpler
    assert hash(size) == hash(simpler)


def test_an_index_is_proved_in_range_and_no_more():
    assert sizes.less(n - 1 - i, n).truth()
    assert sizes.less(i // 2, n).truth()
    assert sizes.less(i + 1, n).truth() is None


def test_proofs_do_not_double_with_each_nested_quotient(monkeypatch):
    attempts, prove = [], sizes.nonnegative
    monkeypatch.setattr(sizes, "nonnegative", lambda *args: attempts.append(args) or prove(*args))
    quotient = Symbol("flat", lower=0, upper=2**20 - 1)
    for _ in range(16):
        attempts.clear()
        quotient //= 2
        assert 0 < len(attempts) < 200


def test_a_size_has_no_truth_value():
    with pytest.raises(TypeError, match="Condition"):
        bool(n - 1)
