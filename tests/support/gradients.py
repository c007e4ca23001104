"""Compares a gradient with central differences of the plain function."""

import numpy as np

import framefuse


def flattened(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for part in tree for leaf in flattened(part)]
    return [tree]


def rebuilt(tree, leaves):
    if isinstance(tree, dict):
        return {key: rebuilt(part, leaves) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(rebuilt(part, leaves) for part in tree)
    return next(leaves)


def slope(fn, args, argnums, directions, step=1e-6):
    """The derivative along `directions`, one for each leaf of the chosen arguments."""

    def at(distance):
        chosen = [args[position] for position in argnums]
        moved = (leaf + distance * d for leaf, d in zip(flattened(chosen), directions, strict=True))
        changed = dict(zip(argnums, rebuilt(chosen, moved), strict=True))
        return fn(*(changed.get(position, arg) for position, arg in enumerate(args)))

    return (at(step) - at(-step)) / (2 * step)


def check_gradient(fn, *args, argnums=None, backend="eager", rtol=1e-6, **compile_arguments):
    """The value, and the gradient along a random direction for each leaf. Returns the latter."""
    argnums = tuple(range(len(args))) if argnums is None else argnums
    both = framefuse.value_and_grad(fn, argnums)
    both = framefuse.compile(both, backend=backend, fullgraph=True, **compile_arguments)
    leaves = flattened([args[position] for position in argnums])
    originals = [np.copy(leaf) for leaf in leaves]
    value, gradient = both(*args)
    np.testing.assert_allclose(value, fn(*args), rtol=1e-10, atol=1e-12)
    rng = np.random.default_rng(0)
    for position, (leaf, found) in enumerate(zip(leaves, flattened(gradient), strict=True)):
        np.testing.assert_array_equal(leaf, originals[position])
        assert (type(found), np.shape(found)) == (type(leaf), np.shape(leaf))
        directions = [0.0] * len(leaves)
        directions[position] = rng.normal(size=np.shape(leaf) or None)
        want = slope(fn, args, argnums, directions)
        got = np.sum(found * directions[position])
        assert abs(got - want) <= rtol * max(abs(want), abs(value), 1), (position, got, want)
    return gradient
