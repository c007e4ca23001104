import numpy as np


def f(a, c):
    c[1] = c[0] + 1
    return a + 1


def inputs_0():
    a, c = np.full(80, np.inf), np.full(2, -np.inf)
    return locals()
