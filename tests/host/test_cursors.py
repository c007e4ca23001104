"""An index that moves on with the passes loses its check only where the array has room."""

import operator

import numpy as np
import pytest
from checks import check

X = np.random.default_rng(0).normal(size=300)


def keeps(x, out):
    count = 0
    for item in x:
        if item > -1:
            out[count] = item
            count += 1
    return count


def keeps_and_goes_on(x, out):
    count, total = 0, 0.0
    for item in x:
        if item > -1:
            out[count] = item
            count += 1
        total += np.sin(item) * count
    return count, total


def doubles(x, out):
    count = 0
    for item in x:
        out[count] = item
        if item > -1:
            out[count + 1] = -item
            count += 1
        count += 1
    return count


def starts_late(x, out):
    count = 100
    for item in x:
        out[count] = item
        count += int(item > -1)
    return count


def leaps(x, out):
    count = 0
    for item in x:
        out[count] = item
        count = count + 1 if item < 2 else 2 * count + 1
    return count


def fills_runs(x, out):
    count = 0
    for item in x:
        for _ in range(int(abs(item) * 3)):
            out[count] = item
            count += 1
    return count


ROOM = {keeps: 300, keeps_and_goes_on: 300, doubles: 600, starts_late: 400}


@pytest.mark.parametrize("fn", ROOM)
def test_with_room_for_every_pass_there_is_no_check(fn, generated):
    check(fn, X, np.zeros(ROOM[fn]))
    assert "hand_over" not in generated()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", ROOM)
def test_with_one_place_less_the_last_pass_raises(fn, dynamic):
    check(fn, abs(X), np.zeros(ROOM[fn] - 1), raises=IndexError, dynamic=dynamic)


@pytest.mark.parametrize("fn", [leaps, fills_runs])
def test_a_step_without_a_limit_stays_checked(fn):
    check(fn, X, np.zeros(400), raises=IndexError)


def test_an_array_as_long_as_the_loop_has_room_at_any_size(generated):
    def positive(x):
        out = np.empty(len(x))
        return out[: keeps(x, out)]

    check(positive, X, dynamic=True)
    assert "hand_over" not in generated()


@pytest.mark.parametrize("function", [abs, np.exp])
@pytest.mark.parametrize("read", [operator.getitem, np.take, lambda x, i: x[i : i + 2].any()])
def test_a_boolean_made_of_any_byte_moves_it_by_one(function, read):
    def gathers(x, flags, out):
        count = 0
        for i, item in enumerate(x):
            out[count] = function(item)
            count += int(read(flags, i))
        return count

    check(gathers, X, np.arange(300).astype(np.uint8).view(bool), np.zeros(300))
