import numpy as np


def f(a):
    total = 0
    for x, y in zip(a[:1], a[a > 0]):
        total += x * y
    return total


def inputs_0():
    a = np.arange(1.0, 7)
    return locals()
