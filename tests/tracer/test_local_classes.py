"""Classes and descriptors made inside compiled code."""

from collections.abc import Sized

import numpy as np
import pytest
from checks import check

import framefuse

X = np.arange(4.0)


def test_a_class_that_stays_inside_is_no_break():
    def program(x, scale):
        class Box:
            """Holds a value."""

            made, offset = 0, scale + 1

            def __init__(self, value):
                self._value = value
                Box.made += 1

            @property
            def value(self):
                return self._value * scale

            @value.setter
            def value(self, value):
                self._value = value

            @staticmethod
            def shifted(value):
                return value + Box.offset

            @classmethod
            def of(cls, value):
                return cls(value)

            def __eq__(self, other):
                return True

        class Double(Box):
            def __init__(self, value):
                super().__init__(value * 2)

        class EmptyError(Exception):
            pass

        box = Double.of(x)
        try:
            raise EmptyError(box.shifted(box.value))
        except EmptyError as error:
            box.value = error.args[0]
        return box.value, Box.made, isinstance(box, Box), Double.__qualname__, Box.__hash__

    check(program, X, 0.5, kernels=1)


@pytest.mark.parametrize(
    "way_out",
    [
        lambda cls: [cls],
        lambda cls: cls.__mro__,
        lambda cls: {cls: 1},
        lambda cls: {cls},
        lambda cls: [lambda: cls()],
    ],
)
def test_a_class_that_escapes_is_new_on_each_call(way_out):
    @framefuse.compile(backend="eager")
    def program(x):
        class Holder:
            def doubled(self):
                return x * 2

        return way_out(Holder)

    first, second = (next(iter(program(X + k))) for k in range(2))
    assert type(first()) is not type(second())
    np.testing.assert_equal([first().doubled(), second().doubled()], [X * 2, X * 2 + 2])


def test_an_abstract_class_sees_the_methods_of_a_local_one():
    def program(x):
        class Pair:
            def __len__(self):
                return 2

        return x + 1, isinstance(Pair(), Sized), issubclass(Pair, Sized)

    check(program, X, fullgraph=False)


def test_a_class_may_claim_a_builtin_class():
    class Impostor:
        __class__ = int

    check(lambda x: (x + 1, isinstance(Impostor(), int)), X, fullgraph=False)
