"""Fills the holes of a form. Each piece is evaluated as it is made, so that the next can fit it."""

from __future__ import annotations

import html
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fuzz import grammar

MAX_ELEMENTS = 400_000


class DeadEnd(Exception):
    """Nothing at hand fits this hole."""


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.size <= MAX_ELEMENTS


def is_scalar(value: Any) -> bool:
    zero_dimensional = isinstance(value, np.ndarray) and value.ndim == 0
    return zero_dimensional or isinstance(value, int | float | complex | np.number | np.bool_)


@dataclass
class Scope:
    """The program so far: the values that its variables have on the first call."""

    random: random.Random
    themes: dict[str, float]
    oddness: float  # the chance that a number is an awkward one
    values: dict[str, Any]
    names: list[str] = field(default_factory=list)
    counters: list[str] = field(default_factory=list)
    serial: int = 0

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def fresh(self, prefix: str) -> str:
        self.serial += 1
        return f"{prefix}{self.serial}"

    def form(self, table: dict[str, list[str]]) -> str:
        themes = [theme for theme in table if theme in self.themes]
        (theme,) = self.random.choices(themes, [self.themes[theme] for theme in themes])
        return self.random.choice(table[theme])

    def evaluate(self, text: str) -> Any:
        try:
            return eval(text, self.values)
        except Exception as error:
            raise DeadEnd from error

    def pick(self, test: Callable[[Any], bool]) -> str:
        """A variable whose value passes the test, more likely a recent one."""
        found = [name for name in self.names if name in self.values and test(self.values[name])]
        if not found:
            raise DeadEnd
        return self.random.choices(found, range(2, len(found) + 2))[0]

    def number(self) -> str:
        text = self.random.choice(
            grammar.ODD_NUMBERS if self.chance(self.oddness) else grammar.NUMBERS
        )
        return f"({text})" if "**" in text else text

    def dtype(self) -> str:
        return self.random.choices(list(grammar.DTYPES), list(grammar.DTYPES.values()))[0]


class Holes:
    """The holes of one form. `depth` is how much further expressions may nest."""

    def __init__(self, scope: Scope, depth: int) -> None:
        self.scope, self.depth = scope, depth
        self.choose, self.chance = scope.random.choice, scope.chance
        self.made: list[str] = []  # the variables that the form defines
        self._subject = self._twin = ""
        self._shape: tuple[int, ...] = ()

    def fill(self, form: str) -> str:
        form = re.sub(r"<([^<>]*\|[^<>]*)>", lambda m: self.choose(m[1].split("|")), form)
        form = html.unescape(form.replace("&bar;", "|"))
        return re.sub(r"\{(\w+)\}", lambda match: getattr(self, match[1])(), form)

    def _inner(self) -> Holes:
        return Holes(self.scope, self.depth - 1)

    def _expression(self, table: dict[str, list[str]], test: Callable[[Any], bool]) -> str | None:
        for _ in range(5 if self.depth > 0 and self.chance(0.7) else 0):
            try:
                text = self._inner().fill(self.scope.form(table))
                if test(self.scope.evaluate(text)):
                    return text
            except DeadEnd:
                continue
        return None

    def _note(self, text: str) -> str:
        if not self._subject:
            self._subject, self._shape = text, np.shape(self.scope.evaluate(text))
        return text

    def _array(self, test: Callable[[Any], bool]) -> str:
        def suits(value: Any) -> bool:
            return is_array(value) and test(value)

        return self._note(self._expression(grammar.ARRAYS, suits) or self.scope.pick(suits))

    def _window(self, name: str, shape: tuple[int, ...]) -> str:
        """A view of the variable with this shape, cut from its ends so that it follows its size."""
        have = self.scope.values[name].shape
        spare = len(have) - len(shape)
        parts = [self._position(length) for length in have[:spare]]
        for length, wanted in zip(have[spare:], shape, strict=True):
            start = self.scope.random.randint(0, length - wanted)
            if length == wanted:
                parts.append("::-1" if self.chance(0.1) else ":")
            elif wanted == (length + 1) // 2 and self.chance(0.5):
                parts.append("::2")
            else:
                parts.append(f"{start or ''}:{start + wanted - length or ''}")
        return name if set(parts) <= {":"} else f"{name}[{', '.join(parts)}]"

    def _fitting(self, shape: tuple[int, ...]) -> str:
        def covers(value: Any) -> bool:
            if not is_array(value) or value.ndim < len(shape):
                return False
            return all(have >= wanted for have, wanted in zip(value.shape[::-1], shape[::-1]))

        return self._window(self.scope.pick(covers), shape)

    def _position(self, length: int) -> str:
        """An index into an axis of this length, and now and then one that may be out of range."""
        if self.scope.counters and self.chance(0.85):
            counter = self.choose(self.scope.counters)
            forms = ["{}"] * 6 + ["{} - 1", "{} - 1", "{} + 1", "-{}", "{} // 2", "{} - 2"]
            return self.choose([*forms, f"(3 * {{}}) % {length or 1}"]).format(counter)
        if self.chance(0.25):
            return self._inner().integer() + (f" % {length or 1}" if self.chance(0.8) else "")
        return str(self.choose([0, -1, self.scope.random.randrange(-length, length or 1)]))

    def _slice(self) -> str:
        if self.chance(0.6 if self.scope.counters else 0.15):
            k = self.choose(self.scope.counters or [self.small()])
            return self.choose(
                [f":{k}", f"{k}:", f"{k} + 1:", f"{k}:{k} + 2", f"{k}::-1", f":-{k}"]
            )
        return self.choose(": : : 1: :-1 1:-1 2: :-2 ::2 1::2 ::-1 :2 -2: :1 3:0:-1 ::-2".split())

    # Arrays

    def array(self) -> str:
        return self._array(lambda value: True)

    def integers(self) -> str:
        return self._array(lambda value: value.dtype.kind in "biu")

    def matrix(self) -> str:
        return self._array(lambda value: value.ndim == 2 and len(value) <= 600)

    def short(self) -> str:
        return self._array(lambda value: value.ndim == 1 and value.size <= 100)

    def array_name(self) -> str:
        return self._note(self.scope.pick(is_array))

    def target(self) -> str:
        """Part of a variable, to be written."""
        inner = self._inner()
        return self._note(inner.fill("{array_name}[{index}]"))

    def it(self) -> str:
        return self._subject

    def twin(self) -> str:
        """One more place of the subject's shape, the same each time."""
        self._twin = self._twin or self._fitting(self._shape)
        return self._twin

    def alike(self) -> str:
        """An array of the subject's shape."""
        if not self._subject:
            return self.array()
        text = self._expression(grammar.ARRAYS, lambda value: np.shape(value) == self._shape)
        if text is None and self.depth > 0 and self.chance(0.4):
            text = f"({self._fitting(self._shape)} {self.choose('+-*')} {self._inner_operand()})"
        return text or self._fitting(self._shape)

    def _inner_operand(self) -> str:
        inner = self._inner()
        inner._subject, inner._shape = self._subject, self._shape
        return inner.operand()

    def operand(self) -> str:
        """Anything that broadcasts to the subject."""
        if self.chance(0.3) or not self._shape:
            return self.scalar()
        if self.chance(0.7):
            return self.alike()
        if self.chance(0.4):
            return f"{self._fitting(self._shape[:-1])}[..., None]"
        shape = self._shape[self.scope.random.randrange(len(self._shape)) :]
        return self._fitting(tuple(1 if self.chance(0.2) else length for length in shape))

    def factor(self) -> str:
        """The right side of a matrix product."""
        inner = self._shape[-1]
        if self.chance(0.4) or math.prod(self._shape[:-1]) > 2000:
            return self._fitting((inner,))
        name = self.scope.pick(lambda v: is_array(v) and v.ndim == 2 and inner in v.shape)
        shape = self.scope.values[name].shape
        if max(shape) > 600:
            raise DeadEnd
        return name if shape[0] == inner else f"{name}.T"

    def mask(self) -> str:
        subject = self._subject if self.chance(0.5) else self.alike()
        return (
            f"({subject} {self.choose(['>', '<=', '!='])} {self.choose(['0', '1', self.scalar()])})"
        )

    def positions(self, axis: int = 0) -> str:
        """Indices into an axis of the subject."""
        length = self._shape[axis] or 1
        if self.chance(0.25):
            return str([self.scope.random.randrange(-length, length) for _ in range(3)])
        if self.chance(0.25):
            return f"np.arange({self._subject}.shape[{axis}]){self.choose(['', '[::-1]', ' // 2'])}"
        limit = MAX_ELEMENTS * length // max(math.prod(self._shape), 1)
        name = self.scope.pick(lambda value: is_array(value) and value.size <= limit)
        if self.scope.values[name].dtype.kind not in "iu":
            return f"({name} > 0).astype(np.intp)"
        return name if self.chance(0.2) else f"{name} % {self._subject}.shape[{axis}]"

    # Parts of subscripts and calls

    def index(self) -> str:
        count = self.scope.random.randint(1, len(self._shape))
        parts = [
            self._position(length) if len(self._shape) > 1 and self.chance(0.3) else self._slice()
            for length in self._shape[:count]
        ]
        for extra in ("None", "..."):
            if self.chance(0.1):
                parts.insert(self.scope.random.randint(0, len(parts)), extra)
        return ", ".join(parts)

    def element(self) -> str:
        return ", ".join(map(self._position, self._shape))

    def fancy(self) -> str:
        axis = self.scope.random.randrange(len(self._shape))
        parts = [self._slice() if self.chance(0.8) else self._position(n) for n in self._shape]
        parts[axis] = self.positions(axis)
        if len(parts) > 1 and self.chance(0.3):
            parts[axis - 1] = f"np.asarray({parts[axis]}) % {self._shape[axis - 1] or 1}"
        elif self.chance(0.2):
            parts[axis] = f"{self._fitting(self._shape[axis : axis + 1])} > 0"
        return ", ".join(parts)

    def axis(self) -> str:
        return str(self.scope.random.randrange(-len(self._shape), len(self._shape)))

    def axes(self) -> str:
        rank = len(self._shape)
        several = tuple(self.scope.random.sample(range(rank), self.scope.random.randint(1, rank)))
        return self.axis() if self.chance(0.75) else self.choose([str(several), "None"])

    def permutation(self) -> str:
        return str(self.scope.random.sample(range(len(self._shape)), len(self._shape)))

    def reshaped(self) -> str:
        forms = ["-1", "-1, 1", "2, -1", "-1, 2", "-1, 3", "len({}), -1", "{}.shape[::-1]"]
        return self.choose(forms).format(self._subject)

    def dtype(self) -> str:
        return f"np.{self.scope.dtype()}"

    # Numbers

    def scalar(self) -> str:
        if text := self._expression(grammar.SCALARS, is_scalar):
            return text
        return f"({self.scope.number()})" if self.chance(0.4) else self.scope.pick(is_scalar)

    def integer(self) -> str:
        def whole(value: Any) -> bool:
            return isinstance(value, int | np.integer)

        text = self._expression(grammar.SCALARS, whole)
        return text or (self.small() if self.chance(0.3) else self.scope.pick(whole))

    def small(self) -> str:
        """A whole number below 10, on every call."""
        counters = [f"({counter} % 4)" for counter in self.scope.counters]
        return self.choose(["1", "2", "3", "4", "count", "count", *counters])

    def condition(self) -> str:
        forms = grammar.CONDITIONS[: None if self.depth > 0 else 4]
        return self._inner().fill(self.choose(forms))

    # Variables

    def scalar_name(self) -> str:
        name = self.scope.pick(is_scalar)
        if name == "count" or name.startswith("i"):
            raise DeadEnd
        return name

    def new(self) -> str:
        self.made.append(self.scope.fresh("v"))
        return self.made[-1]

    def counter(self) -> str:
        self.made.append(self.scope.fresh("i"))
        return self.made[-1]

    def last(self) -> str:
        return self.made[-1]
