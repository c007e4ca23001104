"""Writes a random program: the function `f`, and functions that make the inputs of its calls."""

from __future__ import annotations

import contextlib
import functools
import io
import random
import textwrap
import warnings
from collections.abc import Callable

from fuzz import grammar, prelude
from fuzz.expressions import DeadEnd, Holes, Scope, is_array, is_scalar
from fuzz.limits import OutOfTime, time_limit

THEMES = sorted({*grammar.ARRAYS, *grammar.SCALARS, *grammar.STATEMENTS, "loops", "branches"})
_RARE_THEMES = {
    "breaks": 0.08,
    "library": 0.15,
    "containers": 0.15,
    "objects": 0.2,
    "functions": 0.25,
    "loops": 0.5,
}
_CONTAINERS = {
    "items": "{}",
    "rows": "[[q, q, q] for q in {}]",
    "lookup": "dict(enumerate({}))",
    "members": "set(range(len({})))",
    "queue": "deque({})",
}
_LENGTHS = {
    (2, 3, 3, 4, 4, 5, 6, 7, 8, 9): 10,
    (0, 1, 1, 2, 3): 1,
    (3, 8, 16, 17, 31, 40, 65): 5,
    (3, 4, 23, 67, 100, 199): 2,
    (5, 130, 257, 300, 512): 2,
}
_LAYOUTS = (
    ["{}"] * 10 + ["np.asfortranarray({})"] * 2 + ["{}[::-1]", "np.repeat({}, 2, -1)[..., ::2]"]
)


def generate(seed: int, themes: list[str] | None = None) -> str:
    """The program of this seed, as source to follow the prelude's."""
    rng = random.Random(seed)
    while True:
        chosen = themes or [name for name in THEMES if rng.random() < _RARE_THEMES.get(name, 0.4)]
        weights = {theme: rng.uniform(0.3, 1) for theme in ("arithmetic", *chosen)}
        scope = Scope(rng, weights, rng.choice([0, 0, 0.1, 0.4]), dict(vars(prelude)))
        with (
            contextlib.suppress(DeadEnd, OutOfTime),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            time_limit(2),
        ):
            return _Author(scope).program()


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Author:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.random, self.chance = scope.random, scope.chance
        self.nesting = self.loops = 0

    def program(self) -> str:
        calls = self.calls()
        self.execute(calls[0])
        parameters = self.scope.names = [line.partition(" =")[0] for line in calls[0][1:]]
        signature = f"def f({', '.join(parameters)}):"
        body: list[str] = []
        for _ in range(self.random.choice([1, 2, 3, 4, 6, 9])):
            body += self.statement()
        made = self.scope.names[len(calls[0]) - 1 :] or self.scope.names
        results = {made[-1], *(name for name in made if self.chance(0.5))}
        lines = [signature, *_indented([*body, f"return {', '.join(sorted(results))}"])]
        for number, call in enumerate(calls):
            lines += ["", "", f"def inputs_{number}():", *_indented([*call, "return locals()"])]
        return "\n".join([*lines, "", "", f"DYNAMIC = {self.random.choice([None] * 3 + [True])}"])

    def calls(self) -> list[list[str]]:
        """Statements that make the arguments, for each call. Later calls vary the first."""
        rng, scope = self.random, self.scope
        (lengths,) = rng.choices(list(_LENGTHS), list(_LENGTHS.values()))
        shapes = [
            "(n,)",
            "(n,)",
            "(m,)",
            "(n, m)",
            "(n, m)",
            "(n, m)",
            "(m, n)",
            "(n, n)",
            "(k, n, m)",
        ]
        shapes = rng.sample(shapes, 2) * 3 + shapes
        dtypes = [scope.dtype()] * 3 + [scope.dtype(), scope.dtype()]
        flavours = ["plain", "plain", "small"] + ["special"] * (4 if scope.oddness else 0)

        def sizes() -> str:
            return f"{rng.choice(lengths)}, {rng.choice(lengths)}, {rng.randint(1, 3)}"

        def array(earlier: str) -> str:
            if earlier and self.chance(0.12):
                return rng.choice(earlier) + rng.choice(["", "[::-1]", ".T", "[1:]", "[...]"])
            dtype, shape, values = map(rng.choice, (dtypes, shapes, flavours))
            text = f"data(SEED, np.{dtype}, {shape}, {values!r})"
            return rng.choice(_LAYOUTS).format(text)

        def container(form: str) -> str:
            """The tracer reads a long one in another way than a short one."""
            dtype, length = rng.choice(["float64", "float64", "int64"]), rng.choice([4, 70, 130])
            return form.format(f"data(SEED, np.{dtype}, {length}, 'plain').tolist()")

        makers: dict[str, Callable[[], str]] = {"n, m, k": sizes}
        for index, name in enumerate("abcd"[: rng.randint(1, 4)]):
            makers[name] = lambda earlier="abcd"[:index]: array(earlier)
        makers |= {"s": scope.number, "t": scope.number, "count": lambda: str(rng.randint(0, 5))}
        if "objects" in scope.themes:
            makers["box"] = lambda: f"Box({array('a')}, {scope.number()})"
        if "containers" in scope.themes:
            makers |= {name: functools.partial(container, f) for name, f in _CONTAINERS.items()}
        if "library" in scope.themes:
            makers["rng"] = lambda: "np.random.default_rng(SEED)"

        arguments, calls = {name: make() for name, make in makers.items()}, []
        for _ in range(rng.choice([1, 2, 2, 3, 4])):
            calls.append(
                [
                    f"{n} = {x}".replace("SEED", str(rng.randrange(999)))
                    for n, x in arguments.items()
                ]
            )
            for name, make in makers.items():
                if self.chance({"n, m, k": 0.5, "count": 0.5, "s": 0.15}.get(name, 0.04)):
                    arguments[name] = make()
        return calls

    def execute(self, lines: list[str]) -> None:
        """Run statements for their effect on the values. Only a rare one may raise."""
        try:
            exec("\n".join(lines), self.scope.values)
        except Exception as error:
            if not self.chance(0.01):
                raise DeadEnd from error

    def fill(self, form: str, depth: int = 1) -> str:
        return Holes(self.scope, depth).fill(form)

    def statement(self) -> list[str]:
        kinds: dict[Callable[[], list[str]], float] = {self.simple: 5}
        if self.nesting < 3 and "loops" in self.scope.themes and self.loops < 2:
            kinds |= {self.for_loop: 4 / (1 + self.nesting), self.while_loop: 0.6}
        if self.nesting < 3 and "branches" in self.scope.themes:
            kinds |= {self.branch: 1.5, self.guarded: 0.3, self.leave: 0.7 if self.loops else 0.2}
        if self.nesting == 0 and "objects" in self.scope.themes:
            kinds |= {self.closure: 0.7}
        for _ in range(30):
            with contextlib.suppress(DeadEnd):
                return self.random.choices(list(kinds), list(kinds.values()))[0]()
        raise DeadEnd

    def simple(self) -> list[str]:
        holes = Holes(self.scope, self.random.choice([1, 1, 2, 2, 3]))
        lines = holes.fill(self.scope.form(grammar.STATEMENTS)).split("; ")
        self.execute(lines)
        self.scope.names = self.scope.names + holes.made
        return lines

    def block(self, variables: list[str] | None = None, *, loop: bool = False) -> list[str]:
        """Indented statements. What they define is seldom used afterwards: it may be unbound."""
        scope, variables = self.scope, variables or []
        before = scope.names, scope.counters, self.nesting, self.loops
        scope.names = scope.names + variables
        scope.counters = scope.counters + [name for name in variables if name.startswith("i")]
        self.nesting, self.loops = self.nesting + 1, self.loops + loop
        try:
            lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement()]
            kept = [name for name in scope.names[len(before[0]) :] if self.chance(0.15)]
        finally:
            scope.names, scope.counters, self.nesting, self.loops = before
        scope.names = scope.names + kept
        return _indented(lines)

    def for_loop(self) -> list[str]:
        holes = Holes(self.scope, 1)
        header = holes.fill(self.random.choice(grammar.LOOPS))
        # The body is fitted to the last pass, where an index is most likely to be out of range.
        self.execute([f"{header}: pass"])
        if not all(name in self.scope.values for name in holes.made):
            raise DeadEnd
        lines = [f"{header}:", *self.block(holes.made, loop=True)]
        return lines + ["else:", *self.block()] if self.chance(0.05) else lines

    def while_loop(self) -> list[str]:
        counter = self.scope.fresh("i")
        self.scope.values[counter] = 1
        test = self.fill(f"{counter} &lt; {{small}} + 2<| and ({{condition}})>")
        body = self.block([counter], loop=True)
        return [f"{counter} = 0", f"while {test}:", f"    {counter} += 1", *body]

    def branch(self) -> list[str]:
        lines = [self.fill("if {condition}:"), *self.block()]
        if self.chance(0.2):
            lines += [self.fill("elif {condition}:"), *self.block()]
        return lines + ["else:", *self.block()] if self.chance(0.5) else lines

    def leave(self) -> list[str]:
        ways = ["return {scalar}", "return {array}", "raise KeyError({integer})"]
        ways += ["break", "continue"] * (4 if self.loops else 0)
        return [self.fill("if {condition}:"), f"    {self.fill(self.random.choice(ways))}"]

    def guarded(self) -> list[str]:
        if self.chance(0.3):
            return [self.fill('with np.errstate(all="<ignore|raise>"):'), *self.block()]
        handler = self.fill("<except ArithmeticError|except IndexError|except Exception|finally>:")
        return ["try:", *self.block(), handler, *self.block()]

    def closure(self) -> list[str]:
        """A nested function or generator that changes a variable of `f`, and a use of it."""
        name, result = self.scope.fresh("g"), self.scope.fresh("v")
        cell = Holes(self.scope, 0).scalar_name()
        value = self.fill("<{scalar}|{array}>", 2)
        update = f"{cell} = {cell} + q"
        if self.chance(0.5):
            body, use = f"{update}\nreturn {value}", f"{name}({self.fill('{scalar}')})"
        else:
            body = f"for q in range(q):\n    {update}\n    yield {value}"
            use = f"sum({name}({self.fill('{small}')}))"
        definition = f"def {name}(q):\n" + textwrap.indent(f"nonlocal {cell}\n{body}", "    ")
        lines = [*definition.splitlines(), f"{result} = {use}"]
        self.execute([line.replace("nonlocal", "global") for line in lines])
        if is_array(self.scope.values.get(result)) or is_scalar(self.scope.values.get(result)):
            self.scope.names = [*self.scope.names, result]
        return lines
