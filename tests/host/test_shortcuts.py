"""Calls that generated code makes without Python: the same effects, in the same order."""

import bisect
import collections
import contextlib
import heapq
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import check, check_made

import framefuse


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def python_calls(function, *args):
    """How many functions written in Python a warm call of the compiled function runs."""
    compiled, events = framefuse.compile(function, fullgraph=True), []
    compiled(*args)
    sys.setprofile(lambda frame, event, _: events.append(event))
    compiled(*args)
    sys.setprofile(None)
    return events.count("call")


# Lists


def partitions(a):
    stack, seen = [(0, len(a) - 1)], []
    while stack:
        low, high = stack.pop()
        if low < high:
            middle = low + np.argmax(a[low:high])
            seen.append((middle, a[middle]))
            stack.append((low, middle))
            stack.append((middle + 1, high))
    return seen, np.array(seen)


def priorities(a):
    heap, taken = [(0, 0)], []
    for position, key in enumerate(a):
        heapq.heappush(heap, (np.rint(key * 3), position % 7))
        if position % 3 == 0:
            taken.append(heapq.heappop(heap))
    return heap, taken


def queues(a):
    queue, listed, total = collections.deque([0.5]), [1], 0.0
    for position, value in enumerate(a):
        queue.append(value)
        listed.append(position)
        if value > 0.3:
            total += queue.popleft() + listed.pop(len(listed) // 2)
        elif value < -1:
            total -= queue.pop() * listed.pop(0)
    return queue, listed, total


def tables(a):
    best = [0] * (len(a) + 1)
    for position, value in enumerate(a):
        best[position + 1] = max(best[position], best[position - 1] + value)
    return best, best[-3:], best.copy()


@pytest.mark.parametrize("function", [partitions, priorities, queues, tables])
def test_lists_of_numbers_need_no_python(function, hand_overs):
    check(function, noise(600), exact=True)
    assert not hand_overs
    assert python_calls(function, noise(600)) < 60


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.uint64, np.float32])
def test_items_keep_their_class(dtype):
    def f(a):
        heap = []
        for value in a:
            heapq.heappush(heap, value)
        return heap[1], np.array(heap), heap

    check(f, (np.arange(100) * 7919 % 251 - 50).astype(dtype), exact=True)


def test_a_list_is_whole_when_a_loop_fails():
    def f(a):
        stack = [0.0]
        try:
            for value in a:
                stack.append(value) if value > 0 else stack.pop()
        except IndexError as error:
            return stack, str(error)

    check(f, np.concatenate([np.ones(50), -np.ones(70)]))


def test_ints_in_a_list_may_outgrow_a_word():
    def f(count):
        numbers = [0, 1]
        for position in range(count):
            numbers.append(numbers[position] + numbers[position + 1])
        return numbers

    check(f, 200)


def test_a_list_from_outside_is_never_adopted():
    @framefuse.compile(fullgraph=True)
    def collect(found, count):
        for position in range(count):
            found.append(position)

    found = []
    collect([], 100_000)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(collect, [found] * 3, [100_000] * 3))
    assert sorted(found) == sorted([*range(100_000)] * 3)


def test_an_open_list_is_searched_and_extended_by_itself():
    def f(a):
        seen = [0]
        for value in a:
            if value not in seen:
                seen.append(value)
            elif seen.count(value) == 1 and seen.index(value) > 5:
                seen.remove(value)
        seen += seen
        return seen

    check(f, np.arange(200) * 7 % 23)


def test_heaps_of_objects_and_bisection():
    def f(x, edges):
        heap = []
        for rank in (3, 1, 4, 2):
            heapq.heappush(heap, (rank, x * rank))
        places = [bisect.bisect(edges, value) for value in x]
        return heapq.heappop(heap), heapq.heappushpop(heap, (5, x)), heap, places

    check(f, noise(80), sorted(noise(100).tolist()), exact=True)


# Random numbers

DRAWS = {
    np.random.default_rng: """
        random() integers(9) integers(-5,i+1) integers(2**40) standard_normal() normal(x,scale=2)
        uniform(-1,x) exponential(x) standard_exponential() poisson(20*x) laplace() logistic()
        choice(7) choice(scales) choice(4,p=scales[:4]/scales[:4].sum()) normal(size=3)[2]
        integers(0,9,(2,i+1))[1,i] random(2)[1] gumbel() lognormal()
        gamma(x) beta(x,2) chisquare(3) standard_t(4) geometric(0.3)
        choice(7,3)[2] choice(scales,(2,2))[1,0] choice(4,5,p=scales[:4]/scales[:4].sum())[3]
        choice(7,3,replace=False)@[1,8,64] choice(scales[:4],4,False)[1]
        permutation(4)@[1,4,16,64] permutation(scales[::-1])[2]
        binomial(i,0.3) binomial(900,x/9) binomial(np.arange(3)*i,0.7)[2] poisson(np.arange(4))[3]
        normal(scales[:3],2)[2] beta(scales[:2],scales[3::-2],2)[1] uniform(-1,scales[:3])[1]
        """,
    np.random.RandomState: """
        rand() random() random_sample() randint(9) randint(-5,i+1) randint(2**40) randn()
        normal(x,2) standard_normal() uniform(-1,x) exponential(x) standard_exponential()
        poisson(20*x) laplace() logistic() gumbel() lognormal() choice(7) choice(scales[::2])
        choice(scales[:2],p=scales[:2]/scales[:2].sum()) randn(3)[2] rand(2,2)[1,0]
        randint(0,9,5)[4] choice(scales,3)[2] choice(7,3,replace=False)@[1,8,64]
        choice(4,5,p=scales[:4]/scales[:4].sum())[3] permutation(4)@[1,4,16,64]
        normal(1,scales[:3])[2] poisson(scales[:2]*20)[1] exponential(scales[:3])[2]
        """,
    random.Random: """
        random() uniform(-1,2) randint(1,i+1) randrange(8) randrange(-3,9) expovariate(2)
        """,
}


@pytest.mark.parametrize("make", DRAWS)
def test_draws_follow_the_generators_own_stream(make, generated):
    draws = ["source." + draw for draw in DRAWS[make].split()]
    scope = {"np": np}
    exec(
        "def f(source, scales, out):\n"
        " for i, x in enumerate(scales):\n"
        + "".join(f"  out[i, {column}] = {draw}\n" for column, draw in enumerate(draws))
        + " return source.random()",
        scope,
    )
    outcomes = []
    for function in (scope["f"], framefuse.compile(scope["f"], fullgraph=True)):
        source, out = make(7), np.zeros((301, len(draws)))
        last = function(source, np.abs(noise(301)), out)
        outcomes.append((last, out.tolist(), getattr(source, "normal", source.random)()))
    assert outcomes[0] == outcomes[1]
    assert generated().count("ff_stream_is_open(frame") == len(draws)


def test_draws_mix_with_seeding_and_whole_arrays():
    def f(scales):
        np.random.seed(3)
        total = 0.0
        for position, scale in enumerate(scales):
            total += np.random.normal(0, scale)
            if position % 50 == 0:
                total += np.random.randn(1001)[0]
                np.random.seed(position) if position == 100 else None
        return total

    check(f, np.arange(200.0), exact=True)
    check(f, 150 - np.arange(200.0), raises=ValueError)


# Stores


class Slotted:
    __slots__ = ("count", "last", "state")

    def __init__(self):
        self.count, self.last, self.state = 0, 0, np.zeros(3)

    def __eq__(self, other):
        return all(np.array_equal(getattr(self, n), getattr(other, n)) for n in self.__slots__)


@pytest.mark.parametrize(
    "make", [Slotted, lambda: types.SimpleNamespace(count=0, state=np.zeros(3))]
)
@pytest.mark.parametrize("count", [100, 102])
def test_stores_are_all_there_after_a_loop(make, count, generated):
    def f(owner, x, count):
        owner.last = 0
        for position in range(count):
            owner.count += 1
            owner.last = x[position] if position % 2 else position
            owner.state = owner.state + 1

    check_made(f, lambda: (make(), noise(100), count), raises=IndexError if count > 100 else ())
    assert "open_store(" in generated()


def test_python_code_sees_every_earlier_store(generated):
    state, seen = {"position": 0}, []

    @framefuse.compile(fullgraph=True)
    def f(x):
        for position in range(len(x)):
            state["position"] = position
            if x[position]:
                print(end="!")

    with contextlib.redirect_stdout(
        types.SimpleNamespace(write=lambda _: seen.extend(state.values()))
    ):
        f(np.arange(200) % 80 == 79)
    assert seen == [79, 159] and "open_store(" in generated()


# Routines


def test_searches_and_medians(generated):
    def f(x, edges):
        out = np.zeros((len(x), 5))
        for i in range(len(x)):
            out[i, 0] = np.searchsorted(edges, x[i])
            out[i, 1] = edges[::2].searchsorted(x[i], side="right")
            out[i, 2] = np.interp(x[i], edges, x[: len(edges)])
            out[i, 3] = np.median(x[i // 2 : i + 1])
            out[i, 4] = np.median(x.reshape(-1, 10)[i // 20 :, :3])
        return out

    x = noise(200).round(1) + 0.0
    x[150], x[170] = np.nan, 9.0
    check(f, x, np.unique(x[:30]), exact=True)
    assert all(name in generated() for name in ("ff_search", "ff_interpolate", "ff_median"))


@pytest.mark.parametrize("q", [0, 100, 37.5, 90])
def test_quantiles(q, generated):
    def f(x, q):
        out = np.zeros((len(x), 4))
        for i in range(len(x)):
            out[i, 0] = np.percentile(x[i // 2 : i + 1], q)
            out[i, 1] = np.quantile(x.reshape(-1, 10)[i // 20 :, :3], i / len(x))
            out[i, 2:] = np.percentile(x[i::-3], [25, q])
        return out

    x = noise(200)
    x[150] = np.nan
    check(f, x, q, exact=True, dynamic=True)
    assert generated().count("ff_quantile(") > 4
    check(f, x, q + 101, raises=ValueError, dynamic=True)


@pytest.mark.parametrize("dtype", [np.float64, np.int16])
def test_short_sorts(dtype, generated):
    def f(x):
        out = np.zeros((len(x), 4, len(x)))
        for i in range(len(x)):
            part = x[i::-1]
            values, counts = np.unique(part, return_counts=True)
            out[i, 0, : i + 1] = np.sort(part) + np.unique(part)[-1]
            out[i, 1, : i + 1] = part.argsort()
            out[i, 2, : i + 1] = np.argsort(part, kind="stable")
            out[i, 3, : len(counts)] = values * counts
        return out

    x = (noise(120) * 40).round().astype(dtype) + 0
    x[80] = np.nan if dtype is np.float64 else 0
    check(f, x, exact=True)
    assert all(name in generated() for name in ("ff_argsort", "ff_distinct"))


def test_small_factors(generated):
    def f(a):
        for i in range(len(a)):
            sign, logarithm = np.linalg.slogdet(a[i] - 3 * np.eye(5))
            a[i] = np.linalg.cholesky(a[i].T) * sign + logarithm

    a = noise(70, 5, 5) / 4 + 2 * np.eye(5)
    check(f, a)
    assert all(name in generated() for name in ("ff_cholesky", "ff_eliminate"))
    a[50, 1, 1] = -1
    check(f, a, raises=np.linalg.LinAlgError)


def test_small_systems(generated):
    def f(a, b):
        for i in range(len(a)):
            b[i] = np.linalg.solve(a[i].T, b[i]) @ np.linalg.inv(a[i]) * np.linalg.det(a[i])
            a[i] = np.linalg.solve(a[i], a[i - 1])

    a = noise(70, 4, 4) / 4 + np.eye(4)[::-1]
    check(f, a, noise(70, 4))
    assert "ff_eliminate" in generated()
    a[50, 1] = 0
    check(f, a, noise(70, 4), raises=np.linalg.LinAlgError)
