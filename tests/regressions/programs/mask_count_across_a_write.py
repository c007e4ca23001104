import numpy as np
from fuzz.prelude import data


def f(c):
    c[2], c[c[c != 1].size % 17, 2:-14] = (1, 1)


def inputs_0():
    c = data(66, np.float64, (17, 17), "special")
    return locals()
