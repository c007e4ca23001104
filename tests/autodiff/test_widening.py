"""Loops over elements, which are reversed as work on whole arrays where that is the same."""

import numpy as np
import pytest
from gradients import check_gradient

import framefuse
from framefuse.graph.autodiff import widening

START = np.sin(np.arange(646.0)).reshape(34, 19)


def swapped_buffers(start, rate):
    u, v = start.copy(), start.copy()
    rows, columns = u.shape
    for _ in range(12):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                v[i, j] = np.tanh(u[i - 1, j] + rate * start[0, j] * u[i][j + 1] + 0.01 * i)
        u, v = v, u
    return (u**2).sum()


def ring(start, rate):
    u, (rows, columns) = start * 1, start.shape
    new = np.empty_like(u)
    for i in range(rows):
        for j in range(columns):
            new[i, j] = u[i - 1, j] * u[i, (j + 1) % columns] + rate * u[(i + 2) % rows, j]
    return (new**2).sum()


def rows_in_place(start, rate):
    u = start.copy()
    for i in range(len(u) - 1, 0, -2):
        first = u[i, 0]
        u[i, 1:] += rate * u[i, :-1] ** 2
        u[i, 0] = u[i, 3] * first
    return (u**2).sum()


def transposed(start, rate):
    out = np.zeros(start.shape[::-1])
    for i in range(start.shape[0]):
        scale = np.exp(rate * start[i, 0])
        out[0, i] = scale
        for j in range(1, start.shape[1]):
            out[j, i] = scale * start[i, j] + start[1, 1]
    return (out**2).sum()


def gauss_seidel(start, rate):
    u = start.ravel().copy()
    for i in range(1, len(u) - 1):
        u[i] = np.sin(u[i - 1]) + rate * u[i + 1]
    return (u**2).sum()


def one_place(start, rate):
    flat, u = start.ravel(), np.ones(2)
    for i in range(len(flat)):
        u[0] = np.cos(u[0] * rate + flat[i])
    return u.sum()


def halved_index(start, rate):
    flat, u = start.ravel(), np.ones(start.size)
    for i in range(len(flat)):
        u[i // 2] *= flat[i] + rate
    return u.sum()


@pytest.fixture
def outcomes(monkeypatch):
    """For each loop that was tried, whether it was widened."""
    found, widened = [], widening.widened

    def noted(*args):
        found.append((nodes := widened(*args)) is not None)
        return nodes

    monkeypatch.setattr(widening, "widened", noted)
    return found


@pytest.mark.parametrize(
    ("fn", "loops"), [(swapped_buffers, 2), (ring, 2), (rows_in_place, 1), (transposed, 2)]
)
def test_independent_passes(fn, loops, outcomes):
    check_gradient(fn, START, 0.3)
    assert outcomes == [True] * loops


def test_any_size_in_native_code(outcomes):
    check_gradient(swapped_buffers, START, 0.3, dynamic=True, backend="c")
    assert outcomes == [True, True]


@pytest.mark.parametrize("fn", [gauss_seidel, one_place, halved_index])
def test_dependent_passes(fn, outcomes):
    check_gradient(fn, START, 0.3)
    assert set(outcomes) == {False}


def test_one_array_under_two_names_is_still_refused(outcomes):
    def shifted(start):
        u = start.copy()
        v = u if start[0] > -1 else u.copy()
        for i in range(1, len(u)):
            v[i] = u[i - 1] * 2
        return v.sum()

    with pytest.raises(framefuse.GradientError, match="second name"):
        framefuse.grad(shifted)(START.ravel())
    assert set(outcomes) == {False}
