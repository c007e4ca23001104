import numpy as np


def f(d):
    d[::2] = d[:5]


def inputs_0():
    d = np.arange(9.0)
    return locals()
