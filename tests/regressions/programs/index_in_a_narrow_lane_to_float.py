import numpy as np
from fuzz.prelude import data


def f(a):
    return np.histogram(a, 10), np.arange(40, dtype=np.float32) * a[0]


def inputs_0():
    a = data(415, np.float32, (3,), "plain")
    return locals()
