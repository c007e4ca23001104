"""Random programs of loops, branches, views and writes, against finite differences."""

import random

import numpy as np
import pytest
from gradients import check_gradient

import framefuse

LENGTH = 20
NAMESPACE = {"np": np, "INDEX": np.array([3, 3, 0, -1, 7]), "RAMP": np.linspace(0.5, 1, LENGTH)}


class Writer:
    """`a`, `b` and `c` are vectors, `m` is a matrix, `s` and `t` are numbers. All stay small."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice
        self.counters = []

    def vector_name(self):
        return self.pick("abc")

    def position(self):
        from_data = f"int(np.argmax({self.vector_name()} * RAMP + RAMP))"
        return self.pick([*self.counters * 3, "0", "5", "-1", from_data])

    def number(self):
        v, i = self.vector_name(), self.position()
        return self.pick(
            ["s", "t", "k", "0.3", f"{v}[{i}]", f"{v}[{i} - 1]", f"m[1, {i}]", f"{v}.mean()"]
            + [f"np.sin({v}[:{i}].sum())", f"np.sin({v} @ x)", f"np.sin({v}[{v} > 0.21].sum())"]
        )

    def vector(self):
        v = self.vector_name()
        return self.pick([v, v, "x", f"{v}[::-1]", f"m[{self.position()} % 3]", f"np.roll({v}, 2)"])

    def mixed(self, part):
        forms = ["np.sin({} + {})", "0.5 * {} - 0.4 * {}", "0.9 * np.tanh({} * {})"]
        return self.pick(forms).format(part(), self.pick([part, self.number])())

    def condition(self):
        by_counter = [f"{counter} % 3 == 1" for counter in self.counters]
        return self.pick([f"{self.number()} > 0.137", f"{self.number()} < -0.211", *by_counter])

    def simple(self):
        v, w, i = self.vector_name(), self.vector_name(), self.position()
        number, vector = self.mixed(self.number), self.mixed(self.vector)
        return self.pick(
            [f"s = {number}", f"t = {number}", f"total += {number}", f"{v}[{i}] = {number}"]
            + [f"{v}[{i}] += 0.05 * ({number})", f"m[2, {i}] = {number}", f"{v} = {vector}"]
            + [f"{v}[:] = {vector}", f"{v} *= {vector}", f"{v}[1:] -= 0.05 * ({vector})[:-1]"]
            + [
                f"{v}[{i}:] = ({vector})[{i}:]",
                f"{v}[INDEX] = ({vector})[:5]",
                f"{v}, {w} = {w}, {v}",
            ]
            + [f"{v}[{w} > 0.33] *= {number}", f"m[{i} % 3] = {vector}", f"{v}[::3] = {number}"]
            + [f"m.ravel()[7:27] = {vector}", "m[:, 1:] = 0.5 * m[:, :-1]", f"{v} = {w}.copy()"]
        )

    def statement(self, depth):
        kinds = ["simple"] * 4 + (["if", "else", "for", "for", "while"] if depth < 3 else [])
        kind = self.pick(kinds + ["leave"] * bool(depth))
        if kind == "simple":
            return [self.simple()]
        if kind == "leave":
            ways = ["break", "continue"] * 2 * bool(self.counters) + [
                f"return total + {self.number()}"
            ]
            return [f"if {self.condition()}:", f"    {self.pick(ways)}"]
        if kind in ("if", "else"):
            other = ["else:", *self.block(depth + 1)] if kind == "else" else []
            return [f"if {self.condition()}:", *self.block(depth + 1), *other]
        name = f"i{depth}"
        limit = self.pick([*self.counters, "n" if not self.counters else "3", "2"])
        head = [f"for {name} in {self.pick(['range({})', 'range({} - 1, 0, -2)']).format(limit)}:"]
        if kind == "while":
            head = [f"{name} = 0", f"while {name} < {limit} + 0.5 * np.sin(s):", f"    {name} += 1"]
        self.counters.append(name)
        body = self.block(depth + 1)
        self.counters.pop()
        return head + body

    def block(self, depth):
        count = self.pick([1, 2, 3]) + 2 * (not depth)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth)]

    def source(self):
        start = "a, b, c, m, s, t = x.copy(), x * k, np.cos(x), y.copy(), k, x[0]; total = 0.0"
        end = "return total + s * t + a @ RAMP + (b * c).sum() + np.sin(m).sum()"
        return "\n".join(["def f(x, y, k, n):", f"    {start}", *self.block(0), f"    {end}"])


def check_seed(seed, **arguments):
    source, namespace = Writer(seed).source(), dict(NAMESPACE)
    print(source)
    exec(source, namespace)
    rng = np.random.default_rng(seed)
    args = rng.uniform(-1, 1, LENGTH), rng.uniform(-1, 1, (3, LENGTH)), 0.7, 17
    check_gradient(namespace["f"], *args, argnums=(0, 1, 2), rtol=1e-5, **arguments)


@pytest.mark.parametrize("seed", range(7, 22))
def test_replayed(seed):
    check_seed(seed, dynamic=seed % 3 == 0)


def test_compiled():
    check_seed(32, backend="c")
    assert framefuse.stats().kernels
