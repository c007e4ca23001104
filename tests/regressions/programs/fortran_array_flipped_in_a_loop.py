import numpy as np


def f(a, count):
    for _ in range(count):
        a = a[::-1]
    return a > 5


def inputs_0():
    a, count = np.arange(51).reshape(3, 17).T, 21
    return locals()
