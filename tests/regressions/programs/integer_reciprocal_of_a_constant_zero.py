import numpy as np
from fuzz.prelude import data


def f(a, count):
    return a + np.reciprocal(1 // count)


def inputs_0():
    a = data(483, np.int64, (3,), "small") ** 2
    count = 4
    return locals()
