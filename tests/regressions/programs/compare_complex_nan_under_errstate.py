import numpy as np


def f(c):
    with np.errstate(all="raise"):
        return c < 0


def inputs_0():
    c = np.array([1j, np.nan])
    return locals()
