"""Call, change one thing, call again; and changes that must not cost a recompile."""

import abc
import contextlib
import itertools
import types

import numpy as np
import pytest

import framefuse

X = np.arange(3.0)


def agrees(fn, *changes):
    compiled = framefuse.compile(fn, backend="eager")
    results = []
    for change in (lambda: None, *changes):
        change()
        results.append(fn(X).tolist())
        assert compiled(X).tolist() == results[-1]
    assert all(before != after for before, after in itertools.pairwise(results))
    assert framefuse.stats().graphs


def test_a_class_gets_other_bases():
    One, Two = (type(f"Base{k}", (), {"k": k}) for k in (1, 2))

    class Child(One):
        def apply(self, x):
            return x * super().k + isinstance(self, One)

    agrees(Child().apply, lambda: setattr(Child, "__bases__", (Two,)))


def test_a_class_is_registered_with_an_abstract_one():
    Abstract, Concrete = abc.ABCMeta("Abstract", (), {}), type("Concrete", (), {})
    instance = Concrete()
    agrees(lambda x: x + isinstance(instance, Abstract), lambda: Abstract.register(Concrete))


def test_a_subclass_overrides_a_reflected_operator():
    Base = type("Base", (), {"__add__": lambda *_: 1, "__radd__": lambda *_: 2})
    Child = type("Child", (Base,), {})
    a, b = Base(), Child()
    agrees(lambda x: x + (a + b), lambda: setattr(Child, "__radd__", lambda *_: 3))


def test_the_root_of_a_negative_float_is_complex():
    f = framefuse.compile(lambda x, base: x + isinstance(base**0.5 * 2, complex))
    assert [f(X, base)[0] for base in (4.0, -4.0)] == [0, 1]


def test_print_runs_the_users_own_stream():
    state = types.SimpleNamespace(writes=0)

    class Stream:
        def write(self, text):
            state.writes += 1

    def f(x):
        state.writes = 0
        print("hello")
        return x + state.writes

    with contextlib.redirect_stdout(Stream()):
        assert framefuse.compile(f, backend="eager")(X).tolist() == f(X).tolist()


def growing_history():
    history = []

    def step(k):
        history.append(X * k + history[-1] if history else X)
        return history[-1] * len(history)

    return step


def batch_by_step():
    batches = [X + k for k in range(7)]
    return lambda k: batches[k % 7] * 2


def array_by_name():
    arrays = {str(k): X + k for k in range(30)}
    pick = lambda name: (arrays[name] * 2, f"{name}: done")
    return pick


def outside_counter():
    counter = itertools.count()
    return lambda k: X * next(counter)


@pytest.mark.parametrize(
    ("make", "argument"),
    [(growing_history, int), (batch_by_step, int), (array_by_name, str), (outside_counter, int)],
)
def test_what_changes_on_every_call_settles_on_one_graph(make, argument):
    plain, compiled = make(), framefuse.compile(make(), backend="eager", fullgraph=True)
    for k in range(30):
        np.testing.assert_equal(compiled(argument(k)), plain(argument(k)))
    assert framefuse.stats().graphs <= 3


@pytest.mark.parametrize("show", [str, repr, ascii, format, lambda cls: f"<{cls}>"])
def test_a_class_is_renamed(show):
    Named = type("Café", (), {})
    agrees(lambda x: x + len(show(Named)), lambda: setattr(Named, "__qualname__", "Restaurant"))


def test_a_renamed_class_is_named_in_an_error():
    instance = type("Short", (), {})()

    def length_of_message(x):
        try:
            return instance.missing
        except AttributeError as error:
            return x + len(error.args[0])

    agrees(length_of_message, lambda: setattr(type(instance), "__name__", "MuchLonger"))


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("__iter__", lambda self: iter((7.0, 8.0, 9.0))),
        ("__array__", lambda self, dtype=None, copy=None: np.full(3, 5.0)),
        ("__mul__", lambda self, other: other - 1),
    ],
)
def test_a_subclass_of_tuple_changes_what_numpy_sees(name, override):
    Triple = type("Triple", (tuple,), {"__slots__": ()})
    triple = Triple((1.0, 2.0, 3.0))
    agrees(lambda x: triple * x + np.array(triple), lambda: setattr(Triple, name, override))
