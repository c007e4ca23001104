"""The Python language around array code: calls, closures, containers, classes, exceptions."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
from collections import defaultdict, deque, namedtuple
from typing import NamedTuple

import numpy as np
from casekit import case, outcome


def wave(*shape, phase=0.0):
    """Deterministic values of both signs, in no order."""
    return 4 * np.sin(1.7 * np.arange(math.prod(shape)).reshape(shape) + 0.3 + phase)


def twice(fn):
    """One call that traces, and one on other values that must not reuse what the first saw."""
    return fn(wave(6)), fn(wave(6, phase=1.0))


# Calls and closures


@case(whole=True, max_graphs=1)
def nested_calls_bind_every_kind_of_parameter(jit):
    def affine(x, /, scale=2.0, *extra, shift=0.5, **named):
        return x * scale + shift + sum(extra), extra, named

    def f(x):
        options = {"shift": -1.0, "x": "not the positional x"}
        return affine(x), affine(x, 3.0, 1, 2, **options, last=0), affine(*(x, x), shift=x)

    return twice(jit(f))


@case(whole=True)
def compiled_function_takes_star_arguments(jit):
    @jit
    def f(first, *rest, scale=1.0, **named):
        return sum(rest, first) * scale, list(named), len(rest)

    x = wave(3)
    return f(x), f(x, x, x), f(first=x, scale=2.0), f(x, b=1, a=2), f(x, a=2, b=1)


@case(whole=True)
def bad_call_of_an_inlined_function_is_a_type_error(jit):
    def scaled(x, *, by):
        return x * by

    def f(x):
        rejected = []
        for args, named in [((x,), {}), ((x, 2), {}), ((x,), {"by": 2, "z": 0}), ((x,), {"by": 2})]:
            try:
                x = scaled(*args, **named)
            except TypeError:
                rejected.append((len(args), len(named)))
        return x, rejected

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def sibling_closures_share_one_cell(jit):
    def f(x):
        total = x * 0

        def add(y):
            nonlocal total
            total = total + y

        def doubled():
            return total * 2

        add(x)
        early = doubled()
        add(x * x)
        return early, doubled(), total

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def lambdas_bind_late_and_defaults_bind_early(jit):
    def f(x):
        late, early = [], []
        for k in range(1, 4):
            late.append(lambda y: y * k)
            early.append(lambda y, k=k: y * k)
        return [g(x) for g in late + early]

    return twice(jit(f))


@case(whole=True)
def returned_closures_keep_their_shared_cell(jit):
    @jit
    def make(x):
        level = x * 2

        def bump(by=1.0):
            nonlocal level
            level = level + by

        return bump, lambda: level

    (bump, read), (_, read_other) = twice(make)
    bump()
    bump(by=0.25)
    return read(), read_other(), bump


@case(whole=True, max_graphs=1)
def recursion_of_constant_depth(jit):
    def pairwise(parts):
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return pairwise(parts[:half]) - 0.5 * pairwise(parts[half:])

    return twice(jit(lambda x: pairwise([x**k for k in range(7)])))


@case(whole=True, max_graphs=1)
def stacked_decorators(jit):
    def repeated(times):
        def decorate(fn):
            @functools.wraps(fn)
            def wrapper(x, *args, **kwargs):
                for _ in range(times):
                    x = fn(x, *args, **kwargs)
                return x

            return wrapper

        return decorate

    @repeated(2)
    @repeated(3)
    def damp(x, rate):
        return np.tanh(x) * rate

    return twice(jit(lambda x: (damp(x, rate=1.5), damp.__name__, damp.__wrapped__(x, 1.0))))


@case(whole=True, max_graphs=1)
def compiled_function_calls_a_compiled_function(jit):
    inner = jit(lambda x, k: np.maximum(x, k))
    return twice(jit(lambda x: inner(x, 0.0) - inner(-x, 1.0)))


@case(whole=True)
def compiled_method_binds_self(jit):
    class Layer:
        def __init__(self, weight):
            self.weight = weight

        @jit
        def forward(self, x):
            return x @ self.weight

    first, second = Layer(wave(6, 2)), Layer(wave(6, 2, phase=2.0))
    return twice(first.forward), twice(second.forward), Layer.forward(first, wave(6))


# Comprehensions, generators and iterators


@case(whole=True, max_graphs=1)
def comprehensions_keep_their_own_scope(jit):
    def f(x):
        i = "outer"
        pairs = [x[i] * x[j] for i in range(4) for j in range(i) if (i + j) % 2]
        table = {name: x + n for n, name in enumerate("aba")}
        running = x * 0
        partial_sums = [(running := running + x * k) for k in (1, 2, 3)]
        return i, pairs, table, {k % 3 for k in range(7)}, partial_sums, running

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def generator_runs_lazily(jit):
    def f(x):
        log = []

        def powers(y):
            for k in itertools.count(1):
                log.append(("make", k))
                yield y**k

        stream = powers(x)
        log.append("created")
        for k, _ in zip(range(2), stream, strict=False):
            log.append(("use", k))
        evens = (x * k for k in range(9) if k % 2 == 0)
        return next(stream), next(evens), next(evens), sum(evens), next(evens, None), log

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def yield_from_passes_sends_and_returns_a_value(jit):
    def averager():
        total, count = 0.0, 0
        while (item := (yield count)) is not None:
            total, count = total + item, count + 1
        return total / count

    def delegate(results):
        while True:
            results.append((yield from averager()))

    def f(x):
        results = []
        stream = delegate(results)
        counts = [stream.send(item) for item in (None, x, x * x, None, -x, None)]
        return counts, results

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def generator_throw_and_close_run_handlers(jit):
    def source(x, log):
        try:
            yield x + 1
        except KeyError:
            yield x - 1
        finally:
            log.append("cleaned")

    def f(x):
        log = []
        stream = source(x, log)
        first, second = next(stream), stream.throw(KeyError("k"))
        log.append("closing")
        stream.close()
        return first, second, next(stream, "finished"), log

    return twice(jit(f))


@case(whole=False)
def returned_generator_is_still_a_generator(jit):
    def source(x, log):
        log.append("started")
        reply = yield x
        return x * reply

    @jit
    def f(x, log):
        return source(np.abs(x), log)

    log = []
    stream = f(wave(4), log)
    before = list(log)
    first = next(stream)
    return before, first, outcome(stream.send, 3.0).value, log, type(stream).__name__


@case(whole=True, max_graphs=1)
def builtin_iterators_are_lazy_and_run_out(jit):
    def f(x):
        seen = []

        def noted(k):
            seen.append(k)
            return x * k

        zipped = list(zip("ab", map(noted, [1, 2, 3, 4]), strict=False))
        backwards = reversed([x, x + 1, x + 2])
        head, rest, again = next(backwards), list(iter(backwards)), list(backwards)
        chunks = list(zip(*[iter(range(7))] * 3, strict=False))
        return zipped, seen, head, rest, again, chunks, list(filter(None, [0, 2, "", "a"]))

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def list_grows_and_shrinks_while_iterated(jit):
    def f(x):
        work = [x]
        for item in work:
            if len(work) < 4:
                work.append(item * 0.5)
        weights = [1, 2, 3, 4, 5]
        for weight in weights:
            weights.remove(weight)
            x = x * weight
        return work, weights, x

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def sorting_is_stable_and_extrema_take_the_first(jit):
    def f(x):
        terms = [(2, "b", x), (1, "z", x + 1), (2, "a", x + 2), (1, "c", x + 3)]
        rank = operator.itemgetter(0)
        descending = sorted(terms, key=rank, reverse=True)
        extremes = min(terms, key=rank), max(terms, key=rank), max([], default=None)
        terms.sort(key=lambda term: term[1])
        return descending, extremes, list(enumerate(terms, start=5))

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def itertools_combinators(jit):
    def f(x):
        parts = [x[:2], x[2:4], x[4:]]
        return (
            [a * b for a, b in itertools.combinations(parts, 2)],
            [a * s for a, s in itertools.product(parts[:2], (1, -1))],
            [b - a for a, b in itertools.pairwise(parts)],
            list(itertools.accumulate(parts, np.maximum)),
            list(itertools.islice(itertools.chain(parts, itertools.repeat(0)), 1, 5)),
            list(itertools.zip_longest(parts, "a", fillvalue=-1)),
        )

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def partial_reduce_and_operator(jit):
    clip = functools.partial(np.clip, a_min=-1.0, a_max=2.0)

    def f(x):
        from_ten = functools.partial(operator.sub, 10)
        folded = functools.reduce(operator.truediv, [x, clip(x), from_ten(x)], 1.0)
        total = operator.methodcaller("sum", axis=0)(x.reshape(2, 3))
        return folded, clip(x, a_max=0.0), total, operator.attrgetter("T.shape", "ndim")(x)

    return twice(jit(f))


# Containers


@case(whole=True, max_graphs=1)
def unpacking_and_assignment_order(jit):
    def f(x):
        first, *middle, (p, q) = [x, x + 1, x + 2, (x[0], x[1])]
        slots, i = [0, 0, 0], 0
        i, slots[i] = 2, first
        head, *tail = x
        try:
            _, _ = x
        except ValueError:
            i = -i
        defaults = {"a": 1, "b": 2}
        return (*middle, p * q), slots, i, head, tail, {**defaults, "a": x}

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def list_methods_and_slices(jit):
    def f(x):
        items = [x * k for k in range(5)]
        items[1:3] = [-x]
        items.insert(-1, "marker")
        del items[::3]
        alias, popped = items, items.pop(0)
        items += (None,)
        rebound = items + [1]
        grid = [[0]] * 2
        grid[0].append(x)
        return items[::-1], popped, alias is items, rebound is items, grid, (1, 2, 1).count(1)

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def dict_order_equal_keys_and_live_views(jit):
    def f(x):
        table = {"a": x, "b": x + 1, 1: "int"}
        keys = table.keys()
        table["a"] = table.pop("a") * 2
        table[1.0], table[True] = "float", "bool"
        table.setdefault("b", None)
        table |= {("t", 2): table.get("missing", -x)}
        return list(keys), table.popitem(), table, len(keys), "c" in table

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def sets_deques_and_defaultdicts(jit):
    def f(x):
        axes = ({0, 1, 2} - {1}) | frozenset([2])
        window = deque(maxlen=2)
        groups = defaultdict(list)
        for k in range(5):
            window.append(x * k)
            groups[k % 2].append(x[k])
        window.rotate(1)
        untouched = groups["read"], groups.get("only asked")
        summed = x.reshape(1, 2, 3).sum(axis=tuple(sorted(axes)))
        return summed, axes, window, window.maxlen, groups, untouched

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def named_tuples(jit):
    Span = namedtuple("Span", "low high", defaults=[9.0])

    class Moments(NamedTuple):
        mean: float
        square: float

        def variance(self):
            return self.square - self.mean**2

    def f(x):
        span, moments = Span(x.min()), Moments(square=(x * x).mean(), mean=x.mean())
        return span._replace(high=x.max()), span._asdict(), moments, moments.variance(), span + (1,)

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def dataclasses_built_inside(jit):
    @dataclasses.dataclass
    class Batch:
        values: np.ndarray
        tags: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.norm = np.sqrt((self.values**2).sum())

    @dataclasses.dataclass(frozen=True)
    class Key:
        axis: int

    def f(x):
        batch, key = Batch(x + 1), Key(0)
        batch.tags.append("seen")
        try:
            key.axis = 1
        except dataclasses.FrozenInstanceError:
            batch.tags.append("frozen")
        return batch, dataclasses.replace(batch, values=x * 2), Batch(x).tags, key == Key(0)

    return twice(jit(f))


@case(whole=True)
def enums_and_match_statements(jit):
    class Mode(enum.Enum):
        SUM = "sum"
        MAX = "max"

    @dataclasses.dataclass
    class Scale:
        factor: float

    @jit
    def f(x, spec):
        match spec:
            case Mode.SUM | Mode.MAX:
                return (x.sum() if spec is Mode("sum") else x.max()), spec.name, spec.value
            case Scale(factor):
                return x * factor
            case ["shift", *amounts] if amounts:
                return x + sum(amounts)
            case {"clip": (low, high), **others}:
                return np.clip(x, low, high), others
            case _:
                return -x

    specs = [Mode.SUM, Mode.MAX, Scale(2.0), ("shift", 1, 2), ["shift"], {"clip": [0, 1], "k": 2}]
    return [f(wave(4), spec) for spec in specs]


@case(whole=True, max_graphs=1)
def strings_made_from_static_values(jit):
    def f(x):
        out, header = {}, "low, mid,high"
        for k, name in enumerate(header.split(",")):
            if (key := name.strip().upper()).startswith(("L", "H")):
                out[f"{key!r:>7}_{k:02d}_{k / 3:.2f}"] = x * len(key)
        return out, f"{x.shape}|{x.dtype}|{x.ndim=}", "-".join(out)[::-1]

    return twice(jit(f))


# Classes


@case(whole=True, max_graphs=1)
def properties_and_descriptors(jit):
    class Rectified:
        def __set_name__(self, owner, name):
            self.key = "_" + name

        def __get__(self, instance, owner):
            return getattr(instance, self.key)

        def __set__(self, instance, value):
            setattr(instance, self.key, np.maximum(value, 0))

    class Disc:
        mass = Rectified()

        @property
        def diameter(self):
            return self.radius * 2

        @diameter.setter
        def diameter(self, value):
            self.radius = value / 2

    def f(x):
        disc = Disc()
        disc.diameter = disc.mass = x
        disc.diameter += 1
        return disc, disc.diameter, disc.mass

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def operator_overloading_with_reflection(jit):
    class Dual:
        def __init__(self, value, slope):
            self.value, self.slope = value, slope

        def __add__(self, other):
            if not isinstance(other, Dual):
                return NotImplemented
            return Dual(self.value + other.value, self.slope + other.slope)

        def __rmul__(self, k):
            return Dual(k * self.value, k * self.slope)

        def __neg__(self):
            return -1 * self

    class Absorbing(Dual):
        def __radd__(self, other):
            return "the subclass goes first"

    def f(x):
        a = alias = Dual(x, np.ones_like(x))
        a += -(3 * a)
        try:
            mixed = a + 1
        except TypeError:
            mixed = "unsupported"
        return a, a is alias, a + Absorbing(x, x), mixed

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def container_and_call_protocols(jit):
    class Chain:
        def __init__(self, *steps):
            self.steps = steps

        def __len__(self):
            return len(self.steps)

        def __getitem__(self, index):
            return Chain(*self.steps[index]) if isinstance(index, slice) else self.steps[index]

        def __call__(self, x):
            for step in self:
                x = step(x)
            return x

    chain = Chain(np.abs, np.sqrt, Chain(lambda x: x - 1, np.tanh))
    return twice(jit(lambda x: (chain(x), chain[:2](x), (chain[3:] or np.negative)(x))))


@case(whole=True, max_graphs=1)
def super_follows_the_method_resolution_order(jit):
    class Base:
        gain = 2.0

        def apply(self, x):
            return x * self.gain

        @classmethod
        def create(cls):
            return cls()

        @staticmethod
        def finish(x):
            return -x

    class Shifted(Base):
        def apply(self, x):
            return super().apply(x + 1)

    class Squared(Base):
        gain = 3.0

        def apply(self, x):
            return super().apply(x * x)

    class Both(Shifted, Squared):
        pass

    def f(x):
        both = Both.create()
        return both.finish(both.apply(x)), super(Shifted, both).apply(x), Shifted().apply(x), both

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def slots_and_attribute_fallback(jit):
    class Record:
        __slots__ = ("fields", "unset")

        def __init__(self, **fields):
            self.fields = fields

        def __getattr__(self, name):
            try:
                return self.fields[name]
            except KeyError:
                raise AttributeError(name) from None

    def f(x):
        record = Record(speed=x * 2)
        try:
            record.extra = 1
        except AttributeError:
            record.fields["refused"] = True
        return record, record.speed + getattr(record, "unset", 0.5), hasattr(x, "no_such_name")

    return [(type(r).__name__, r.fields, *rest) for r, *rest in twice(jit(f))]


@case(whole=True)
def type_tests_see_the_real_types(jit):
    def f(x):
        values = [x, x[0], x.sum(), x[0] > 0, x.shape[0], x.argmax(), float(x[0]), x[:1].squeeze()]
        kinds = (np.ndarray, np.generic, float, int, bool)
        return [([isinstance(v, kind) for kind in kinds], type(v).__name__) for v in values]

    return twice(jit(f))


# Exceptions and context managers


@case(whole=True)
def try_except_else_finally_order(jit):
    def attempt(x, table, key, log):
        try:
            try:
                weight = table[key]
            finally:
                log.append("inner finally")
        except (IndexError, KeyError) as error:
            log.append((type(error).__name__, error.args if key == "z" else None))
            return -x
        else:
            log.append("else")
            return x * weight
        finally:
            x = None
            log.append("outer finally")

    def f(x):
        log = []
        lookups = [({"a": 2}, "a"), ({}, "z"), ([1], 3)]
        return [attempt(x, table, key, log) for table, key in lookups], log

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def exceptions_carry_arrays_and_chain(jit):
    class Rejected(ValueError):
        def __init__(self, residual):
            super().__init__("rejected")
            self.residual = residual

    def solve(x):
        try:
            return {}["cached"]
        except KeyError as error:
            raise Rejected(x * x) from error

    def f(x):
        try:
            try:
                solve(x + 1)
            except ValueError:
                x = x * 2
                raise
        except Rejected as error:
            return x + error.residual, error.args, error.__cause__, error.__suppress_context__

    return twice(jit(f))


@case(whole=True)
def numpy_shape_error_is_caught_inside(jit):
    @jit
    def f(x, y):
        doubled = x * 2
        try:
            return doubled + y
        except ValueError:
            return doubled + y.sum()

    return f(wave(3), wave(4)), f(wave(3), wave(3)), f(wave(3), wave(4))


@case(whole=True, max_graphs=1)
def context_managers_nest_and_suppress(jit):
    class Scope:
        def __init__(self, name, log, swallow):
            self.name, self.log, self.swallow = name, log, swallow

        def __enter__(self):
            self.log.append(("enter", self.name))
            return len(self.log)

        def __exit__(self, kind, error, traceback):
            self.log.append(("exit", self.name, kind))
            return self.swallow

    def f(x):
        log = []
        with Scope("outer", log, True) as a, Scope("inner", log, False) as b:
            x = x * a + b
            raise LookupError
        with Scope("returning", log, False):
            return x + len(log), log

    return twice(jit(f))


@case(whole=True, max_graphs=1)
def contextlib_helpers(jit):
    settings = {"gain": 1.0}

    @contextlib.contextmanager
    def gain(value):
        previous, settings["gain"] = settings["gain"], value
        try:
            yield previous
        finally:
            settings["gain"] = previous

    def f(x):
        with contextlib.suppress(KeyError), gain(3.0), gain(5.0) as previous:
            x = x * settings["gain"] + previous
            x = x * settings["missing"]
        with contextlib.nullcontext(2) as k:
            return x * settings["gain"] * k

    return twice(jit(f)), settings


# Python numbers


@case(whole=True, max_graphs=1)
def math_module_on_array_elements(jit):
    def f(x):
        a, b = x[0], x[2]
        floats = math.hypot(a, b), math.atan2(a, b), math.exp(b), math.log(abs(b), 3), math.erf(a)
        ints = math.floor(b), math.ceil(b), math.trunc(b), int(a), round(b)
        return x * math.sqrt(2 * math.pi), floats, ints, math.isnan(a), math.comb(6, 2)

    return twice(jit(f))


@case(whole=True, exact=True)
def python_arithmetic_on_scalar_arguments(jit):
    @jit
    def f(x, a, b):
        return x * (a % b), a // b, a / b, divmod(a, b), round(a / b), -a, abs(a), a * True, a < b

    pairs = [(7, 2), (-7, 2), (5, -2), (-6, -3), (7.5, 2.0), (-7.5, 2.0), (6.0, -3.0), (-1.0, 0.1)]
    return [f(wave(3), a, b) for a, b in pairs]
