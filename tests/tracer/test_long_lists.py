"""A long list from outside, read in a rolled loop before the same pass changes it."""

import numpy as np
import pytest
from checks import check


def drain(a, items):
    for i in range(len(a)):
        if items:
            a[i] = items.pop()


def count_up_in_place(a, items):
    for i in range(len(a)):
        a[i] = items[0]
        items[0] = items[0] + 1.0


def shrink(a, items):
    for i in range(90):
        a[i] = len(items) + items[-1]
        items.pop()


def grow(a, items):
    for i in range(90):
        a[i] = len(items) + items[-1]
        items.append(a[i].item())


def push_in_front(a, items):
    for i in range(90):
        a[i] = items[0]
        items.insert(0, items[1] * 2)


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("fn", [drain, count_up_in_place, shrink, grow, push_in_front])
def test_each_pass_sees_the_list_as_it_then_is(fn, backend):
    check(fn, np.zeros(200), [float(k) for k in range(129)], backend=backend, exact=True)
