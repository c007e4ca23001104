"""Sorts and transforms whose rows are shared out among threads."""

import threading

import numpy as np
import pytest
from checks import check_made

import framefuse
from framefuse.backends.c import rows


@pytest.fixture
def shared_out(monkeypatch):
    """The thread counts that calls were shared among."""
    counts, run = [], rows._run_on_threads
    monkeypatch.setattr(rows, "_PER_THREAD", 64)
    monkeypatch.setattr(rows, "_PER_PIECE", 100)
    monkeypatch.setattr(
        rows, "_run_on_threads", lambda work, n, cancel: (counts.append(n), run(work, n, cancel))
    )
    with framefuse.config.patch(num_threads=3):
        yield counts
    assert "framefuse" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("order", ["C", "F"])
def test_results_are_numpys_own(shared_out, order):
    def f(x):
        ranks = np.argsort(x, axis=0, kind="stable")
        return np.sort(x), ranks, np.partition(x, 2, 1), np.fft.rfft(x), np.fft.ifft(x, 16, 1)

    x = np.random.default_rng(0).integers(0, 9, (11, 7, 10)).astype(float, order)
    results = check_made(f, lambda: [x], exact=True)
    assert shared_out == [3] * 5
    assert all(result.flags.owndata for result in results)


def test_an_error_is_that_of_the_plain_call(shared_out):
    def f(x, k):
        return np.partition(x, k[0] + 0, axis=1)

    compiled, x = framefuse.compile(f), np.ones((40, 10))
    compiled(x, np.array([2]))
    with pytest.raises(ValueError, match=r"kth\(=12\) out of bounds \(10\)"):
        compiled(x, np.array([12]))


def test_explain_names_the_call_that_the_user_made(shared_out):
    report = str(framefuse.explain(lambda x: np.sort(x * 2))(np.ones((40, 10))))
    assert shared_out
    assert "numpy.sort" in report
    assert "ByRows" not in report
