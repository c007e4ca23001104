"""Sources and guards, as the native program evaluates them."""

import collections
import gc
import math
import types
import warnings
import weakref

import numpy as np
import pytest

from framefuse.runtime.cache import Cache, Entry
from framefuse.runtime.guards import (
    Disjoint,
    DistinctObjects,
    Equals,
    FloatErrorsRaise,
    HasKeys,
    HasLength,
    HasType,
    IsArray,
    IsInt64,
    IsObject,
    Predicate,
    SameObject,
    SizeHolds,
    float_errors_raise,
)
from framefuse.runtime.program import holds
from framefuse.runtime.sources import (
    MISSING,
    Applied,
    Argument,
    Attribute,
    Callee,
    CellContents,
    ClassAttribute,
    Dimension,
    Fixed,
    Global,
    InstanceAttribute,
    Item,
    Stride,
)

X, Y, Z = Argument(0, "x"), Argument(1, "y"), Argument(2, "z")
F8 = np.dtype("f8")
SCALE = 3


def forbidden(*args):
    pytest.fail("the user's code ran")


OVERRIDES = dict.fromkeys(
    ["__getattr__", "__getitem__", "__len__", "__iter__", "__missing__", "__eq__", "__repr__"],
    forbidden,
)


def overriding(base, *args, **extra):
    return type("Overriding", (base,), OVERRIDES | extra)(*args)


def fetched(source, *args, function=None):
    cache = Cache()
    cache.add(Entry([], [source]))
    _, (value,) = cache.lookup(function, args)
    in_python = source.fetch(function, args)
    assert value is in_python or value == in_python
    return value


def why(guard, *args):
    return Entry([guard]).explain_miss(None, args)


def test_sources_of_a_function():
    offset = 5

    def f(a=1, *, b=2):
        return offset

    def get(source):
        return fetched(source, function=f)

    assert get(Attribute(Callee(), "__code__")) is f.__code__
    assert get(Item(Attribute(Callee(), "__defaults__"), -1)) == 1
    assert get(Item(Attribute(Callee(), "__kwdefaults__"), "b")) == 2
    assert get(CellContents(Item(Attribute(Callee(), "__closure__"), 0))) == 5
    assert get(Global(Callee(), "SCALE")) == 3
    assert get(Global(Callee(), "len")) is len
    assert get(Global(Callee(), "absent")) is MISSING
    assert fetched(Attribute(X, "__closure__"), forbidden) is None
    assert fetched(CellContents(X), types.CellType()) is MISSING


def test_sources_run_no_user_code():
    thing = overriding(object, size=property(forbidden))
    vars(thing)["size"] = 4
    assert fetched(InstanceAttribute(X, "size"), thing) == 4
    assert isinstance(fetched(ClassAttribute(X, "size"), type(thing)), property)
    assert fetched(Attribute(X, "absent"), thing) is MISSING
    assert fetched(Attribute(X, "slot"), overriding(object, __slots__=("slot",))) is MISSING
    assert fetched(Item(X, 1), overriding(list, [7, 8])) == 8
    assert fetched(Item(X, 1), overriding(collections.deque, [7, 8])) == 8
    assert fetched(Item(X, "k"), overriding(dict)) is MISSING
    assert holds(HasLength(X, 2), None, [overriding(tuple, (7, 8))])
    assert holds(HasKeys(X, ["k"]), None, [overriding(dict, {"k": 0})])
    assert "Overriding" in why(Equals(X, 1), thing)
    module = types.ModuleType("lazy")
    module.__getattr__ = forbidden
    assert fetched(InstanceAttribute(X, "absent"), module) is MISSING
    assert fetched(Attribute(X, "absent"), module) is MISSING


@pytest.mark.parametrize(
    "source",
    [
        Item(X, 0),
        Item(X, "k"),
        CellContents(X),
        ClassAttribute(X, "a"),
        InstanceAttribute(X, "a"),
        Global(X, "a"),
        Dimension(X, 0),
        Stride(X, 0),
        Attribute(X, "__code__"),
        Y,
    ],
    ids=str,
)
def test_what_is_absent_is_missing(source):
    assert fetched(source, 1.5) is MISSING


def test_array_sources():
    array = np.zeros((300, 6), "f4")[::-1, ::2]
    assert [fetched(Dimension(X, 0), array), fetched(Stride(X, 0), array)] == [300, -6]
    assert fetched(Dimension(X, 2), array) is MISSING
    assert fetched(Stride(X, 0), np.zeros(3, "f8,i1")["f0"]) is MISSING


def test_sources_print_as_written_and_compare_without_their_labels():
    source = Dimension(Item(InstanceAttribute(X, "grids"), "fine"), 1)
    assert str(source) == "x.grids['fine'].shape[1]"
    labelled = CellContents(X, label="rate")
    assert str(labelled) == "rate"
    assert {labelled} == {CellContents(X)}
    assert Fixed([]) != Fixed([])
    assert str(Fixed(math)) == "math"
    assert len({Equals(X, 1), Equals(X, 1.0), Equals(X, True), Equals(X, 1)}) == 3


@pytest.mark.parametrize(
    ("constant", "same", "different"),
    [
        (10**30, int("1" + "0" * 30), 1e30),
        (1, 1, True),
        (0.0, float("0"), -0.0),
        (math.nan, float("nan"), 1.0),
        (0j, complex(0), complex(0, -0.0)),
        ("ab", "".join("ab"), b"ab"),
        ((1, (2.0,)), (1, (float(2),)), (1, (2,))),
        (frozenset([1]), frozenset([1]), frozenset([1.0])),
        (slice(1, None), slice(1, None), slice(True, None)),
        (range(0), range(0), range(2, 2)),
        (np.dtype(">f8"), np.dtype(">f8"), F8),
        (np.dtype("l"), np.dtype("l"), np.dtype("q")),
        (np.float32("nan"), np.float32("nan"), np.float64("nan")),
        (np.float32(0), np.float32(0), np.float32(-0.0)),
        (np.longdouble(2), np.longdouble(2), np.longdouble(3)),
        (np.timedelta64(1, "s"), np.timedelta64(1, "s"), np.timedelta64(1, "ms")),
    ],
    ids=repr,
)
def test_equals_tells_apart_what_a_program_could(constant, same, different):
    assert holds(Equals(X, constant), None, [same])
    assert why(Equals(X, constant), different).startswith("x was ")


def test_keys_have_order_and_types():
    guard = HasKeys(X, ["a", 1])
    ordered = collections.OrderedDict({"a": 0, 1: 0})
    assert why(guard, ordered) is why(guard, dict(ordered)) is None
    ordered.move_to_end("a")
    assert why(guard, ordered) == "the keys of x were ('a', 1), are now (1, 'a')"
    assert why(guard, {"a": 0, True: 0})
    assert why(guard, ["a", 1])


def test_int64():
    values = [-(2**63), -1, 2**63 - 1, 2**63, True, np.int64(1)]
    assert [holds(IsInt64(X), None, [v]) for v in values] == [True] * 3 + [False] * 3


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.zeros((9, 3)), None),
        (np.zeros((2, 3), "f4"), "x.dtype was float64, is now float32"),
        (np.zeros((2, 4)), "x.shape was (any, 3), is now (2, 4)"),
        (np.zeros(3), "x.shape was (any, 3), is now (3,)"),
        (np.zeros((3, 2)).T, "x.strides was (any, 8), is now (8, 16)"),
        (read_only(np.zeros((2, 3))), "x.flags.writeable was True, is now False"),
        (np.zeros(49, "u1")[1:].view(F8).reshape(2, 3), "x.flags.aligned was True, is now False"),
        (np.ma.zeros((2, 3)), "type(x) was ndarray, is now MaskedArray"),
    ],
)
def test_array_guard(array, reason):
    assert why(IsArray(X, np.ndarray, F8, (None, 3), (None, 8), True, True), array) == reason


class DeviceArray:
    """Has the attributes of a CuPy array."""

    __slots__ = ("data", "device", "dtype", "itemsize", "shape", "strides")

    def __init__(self, array, device=0):
        self.dtype, self.shape, self.strides = array.dtype, array.shape, array.strides
        self.itemsize, self.device = array.itemsize, types.SimpleNamespace(id=device)
        self.data = types.SimpleNamespace(ptr=array.ctypes.data)


def test_arrays_of_another_library():
    guard = IsArray(X, DeviceArray, F8, (None, 3), (24, 8), device=0)
    array = np.zeros((4, 3))
    assert why(guard, DeviceArray(array)) is None
    assert why(guard, DeviceArray(array, device=1)) == "x.device was 0, is now 1"
    assert why(guard, DeviceArray(array[::2])) == "x.strides was (24, 8), is now (48, 8)"
    assert fetched(Stride(X, 0), DeviceArray(array)) == 3
    assert why(Disjoint([X], [Y]), DeviceArray(array[:2]), DeviceArray(array[2:])) is None
    assert why(Disjoint([X], [Y]), DeviceArray(array[:3]), DeviceArray(array[2:]))


def test_disjoint_agrees_with_numpy():
    rng, base = np.random.default_rng(0), np.zeros((6, 6))

    def view():
        return base[tuple(slice(*rng.integers(0, 6, 2), rng.choice([1, 2, -1])) for _ in "ij")]

    for _ in range(500):
        x, y, z = view(), view(), view()
        overlap = np.may_share_memory(x, y) or np.may_share_memory(x, z)
        assert holds(Disjoint([X], [X, Y, Z]), None, [x, y, z]) == (not overlap)
    assert why(Disjoint([X, Y], []), base, base[1]) == "x and y were apart in memory, now overlap"


@pytest.mark.parametrize("count", [3, 200])
def test_identity_between_sources(count):
    guard = DistinctObjects([Item(X, index) for index in range(count)])
    things = [[] for _ in range(count)]
    assert why(guard, things) is None
    things[-1] = things[0]
    assert why(guard, things) == f"x[0] and x[{count - 1}] were two objects, are now the same"
    assert why(SameObject(Item(X, 0), Item(X, -1)), things) is None
    assert why(SameObject(Item(X, 0), Item(X, 1)), things)


@pytest.mark.parametrize(
    ("operator", "rule"),
    {
        "+": int.__add__,
        "*": int.__mul__,
        "//": int.__floordiv__,
        "%": int.__mod__,
        "min": min,
        "max": max,
        "wrap": lambda i, n: i + n if i < 0 else i,
    }.items(),
)
def test_size_arithmetic_is_pythons(operator, rule):
    guard = SizeHolds(("+", (operator, X, Y), ("*", Z, -1)), "==0", "")
    for a in range(-7, 8):
        for b in (-3, -1, 2, 5):
            assert holds(guard, None, [a, b, rule(a, b)])
            assert not holds(guard, None, [a, b, rule(a, b) + 1])


def test_size_guards_fail_where_arithmetic_does():
    for operator, a, b in [("*", 2**62, 4), ("//", 1, 0), ("//", -(2**63), -1), ("+", 2**64, 0)]:
        for relation in ("==0", "!=0"):
            assert not holds(SizeHolds((operator, X, Y), relation, ""), None, [a, b])
    guard = SizeHolds(("+", Dimension(X, 0), -2), ">=0", "len(x) >= 2")
    assert why(guard, np.zeros(1)) == "len(x) >= 2 no longer holds: x.shape[0] is 1"


def test_float_error_state_is_followed():
    def raises():
        assert holds(FloatErrorsRaise(float_errors_raise()), None, [])
        return float_errors_raise()

    with warnings.catch_warnings():
        warnings.resetwarnings()
        assert not raises()
        for mode, expected in [("raise", True), ("ignore", False), ("call", True), ("warn", False)]:
            with np.errstate(over=mode):
                assert raises() == expected
        with np.errstate(under="warn"):
            assert raises()
        warnings.simplefilter("error", DeprecationWarning)
        assert not raises()
        warnings.simplefilter("error")
        assert raises()
        with np.errstate(all="ignore"):
            assert not raises()
        warnings.filterwarnings("ignore", "overflow")
        assert raises()
        warnings.filters[0] = ("ignore", None, RuntimeWarning, None, 0)
        assert not raises()


def test_a_helper_that_raises_fails_the_guards_but_an_interrupt_passes():
    def interrupt():
        raise KeyboardInterrupt

    assert why(Predicate(len, [X], "x is not empty"), 3) == "x is not empty no longer holds"
    assert Entry([], [Applied(len, X)]).explain_miss(None, [3]) == "len(x) can no longer be read"
    with pytest.raises(KeyboardInterrupt):
        holds(Predicate(interrupt, [], ""), None, [])


def test_a_shared_source_is_fetched_once_and_after_earlier_guards():
    seen = []
    shared = Applied(lambda x: seen.append(x) or x, X)
    cache = Cache()
    cache.add(Entry([HasType(X, int), IsInt64(shared), Equals(shared, 2)], [shared]))
    assert cache.lookup(None, ("2",)) is None
    assert cache.lookup(None, (2,))[1] == (2,)
    assert seen == [2]


@pytest.mark.parametrize(
    "guard_on", [lambda c: IsObject(X, c), lambda c: HasType(X, c), lambda c: IsInt64(Fixed(c))]
)
def test_the_death_of_an_object_retires_its_entry(guard_on):
    cls = type("Mortal", (), {})
    alive, cache = weakref.ref(cls), Cache()
    cache.add(Entry([guard_on(cls)]))
    del cls
    gc.collect()
    assert alive() is None
    assert cache.lookup(None, (None,)) is None
    assert len(cache.explain_miss(None, (None,))) == 1
    cache.add(Entry([]))
    assert (len(cache.entries), cache.added) == (1, 2)


def test_the_last_hit_moves_to_the_front():
    cache, entries = Cache(), [Entry([Equals(X, n)]) for n in range(3)]
    for entry in entries:
        cache.add(entry)
    assert cache.lookup(None, (0,))[0] is entries[0]
    assert cache.entries == [entries[0], entries[2], entries[1]]
