import numpy as np
from fuzz.prelude import data


def f(a, b):
    v1 = b.astype(np.intp)
    a[v1] += b


def inputs_0():
    n, m, k = (0, 1, 1)
    a = data(699, np.float64, (n, m), "plain")[::-1]
    b = data(495, np.float64, (n, m), "plain")
    return locals()


def inputs_1():
    n, m, k = (0, 3, 1)
    a = data(854, np.float64, (n, m), "plain")[::-1]
    b = data(50, np.float64, (n, m), "plain")
    return locals()
