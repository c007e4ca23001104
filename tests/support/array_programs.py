"""Random programs over a few small integer arrays, dense in views, updates and reductions.

Integer results are exact in any order, and few extents mean that most loops could be fused.
"""

import random

import numpy as np

SHAPES = [(5, 5), (5, 5), (5, 3), (9, 5), (3, 5, 3), (5,), (9,), (3,), (15,)]
SLICES = [":", ":", ":", "1:", ":-1", "1:-1", "2:", ":-2", "::-1", "::2", "1::2", "0", "-1", ":1"]

EXPRESSIONS = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b} % 17",
    "{a} * 3 // 2 % 11",
    "np.gcd({a}, 12)",
    "np.where({a} > 2, {a}, {b})",
    "np.maximum({a}, {b})",
    "{a}.copy()",
    "np.zeros_like({a})",
    "{a}.sum(axis={axis})",
    "{a}.max(axis={axis}, keepdims=True)",
    "{a} - {a}.min(axis=-1, keepdims=True)",
    "{a} + {b}.sum()",
    "{a}.argmax(axis={axis})",
    "np.cumsum({a}, axis={axis})",
    "np.roll({a}, {n}, axis={axis})",
    "np.pad({a}, 1)",
    "np.pad({a}, 1, mode='edge')",
    "np.concatenate([{a}, {b}], axis={axis})",
    "np.repeat({a}, 3, axis={axis})",
    "{a}.reshape(-1)",
    "{a}.reshape(-1, 3)",
    "{a} @ {b} % 13",
    "{a}[{b} % 3]",
    "{a}[{b} % 9 - 4]",
    "{a}[np.arange(len({a})), {b} % 3]",
    "{a} + {b}[{b} > 2].sum()",
    "{a} + {b}[{b} > 2].cumsum().sum()",
    "{a}",
]
UPDATES = [
    "{a}[...] = {e}",
    "{a}[...] += {e}",
    "{a}[...] -= {b}",
    "{a}[...] = {n}",
    "{v} += {e}",
    "{v}[{v} > {n}] = {n}",
    "{v}[{w} > {n}] += {w}[{w} > {n}]",
    "m = {w} > {n}; s = {v}[m]; {v}[m] = s * 2 % 7; {w}[m] -= s",
    "{v}[{b} % 3] = {n}",
    "{v}[{b} % 9 - 4] += 1",
    "np.add.at({v}, {b} % 3, {n})",
    "{v}[np.arange(len({v})), {b} % 3] -= {n}",
    "{v}[{n}] = {w}[0]",
    "{v}[1:-1] = ({v}[2:] + {v}[:-2]) % 19",
    "{v}[1:-1, 1:-1] += {v}[2:, 1:-1] % 5 - {v}[1:-1, :-2] % 7",
]
CONTROL = ["for _ in range(20):", "if {v}.sum() % 2:"]
IN_LOOPS = ["if {v}.sum() % 3 == 0: break", "{v}, {w} = {w}, {v}", "{v}.sort(axis=-1)"]


def inputs(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(0, 7, SHAPES[pick]) for pick in rng.integers(0, len(SHAPES), 3)]
    return [np.asfortranarray(array) if rng.random() < 0.2 else array for array in arrays]


def program(seed, *, control=True):
    """The source of `f(v0, v1, v2)`. It may raise IndexError, but nothing else."""
    rng = random.Random(seed)
    lines, names, indent = [], ["v0", "v1", "v2"], 1

    def operand():
        name = rng.choice(names + names[-2:])
        index = ", ".join(rng.choices(SLICES, k=rng.randint(1, 2)))
        return rng.choice([name, name, name, f"{name}.T", f"{name}[{index}]", f"{name}[:, None]"])

    def fill(template):
        parts = {"a": operand(), "b": operand(), "v": rng.choice(names), "w": rng.choice(names)}
        parts |= {"n": rng.randint(0, 2), "axis": rng.choice([0, -1, -1])}
        return template.format(
            **parts, e=fill(rng.choice(EXPRESSIONS)) if "{e}" in template else ""
        )

    def source(body, returned):
        return "\n".join(["def f(v0, v1, v2):", *body, f"    return {', '.join(returned)}"])

    wanted = rng.randint(3, 12)
    while len(lines) < wanted:
        kind, new, inner = rng.random(), [], indent
        if kind < 0.5 and indent == 1:
            new = [f"v{len(names)}"]
            added = [f"{new[0]} = {fill(rng.choice(EXPRESSIONS))}"]
        elif kind < 0.2:
            added = [fill("{v} = ({v} - ({e})).reshape({v}.shape)")]
        elif kind < 0.85 or not control:
            added = [fill(rng.choice(UPDATES))]
        elif indent > 1:
            added, inner = [fill(rng.choice(IN_LOOPS))], indent - (rng.random() < 0.5)
        else:
            added, inner = [fill(rng.choice(CONTROL)), "    " + fill(rng.choice(UPDATES))], 2
        body = lines + ["    " * indent + line for line in added]
        if _is_acceptable(source(body, names + new), seed, may_raise=rng.random() < 0.03):
            lines, names, indent = body, names + new, inner
        elif not _is_acceptable(source(lines, names), seed, may_raise=False):
            break
    return source(lines, rng.sample(names, 2) + names[-1:])


def define(source):
    namespace = {"np": np}
    exec(compile(source, "<program>", "exec"), namespace)
    return namespace["f"]


def _is_acceptable(source, seed, may_raise):
    try:
        results = define(source)(*inputs(seed))
    except IndexError as error:
        return may_raise and "out of bounds" in str(error)
    except (SyntaxError, TypeError, ValueError):
        return False
    return all(isinstance(array, np.ndarray) and 0 < array.size < 200 for array in results)
