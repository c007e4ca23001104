import numpy as np
from fuzz.prelude import data


def f(a, k):
    return np.triu_indices(len(a + 1), k[0])


def inputs_0():
    a = data(617, np.float64, (3,), "small")
    k = np.uint64([2])
    return locals()
