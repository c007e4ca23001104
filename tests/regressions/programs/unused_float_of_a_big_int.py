import numpy as np
from fuzz.prelude import data


def f(a, count):
    s = 1
    for _ in range(count):
        s *= 1000
    v1 = a - s
    v2 = s * 0.5


def inputs_0():
    a = data(81, np.float64, (3,), "small")
    count = 200
    return locals()
