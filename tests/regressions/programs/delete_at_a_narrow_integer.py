import numpy as np
from fuzz.prelude import data


def f(a, place):
    return np.delete(a + 1, place[0])


def inputs_0():
    a = data(223, np.int8, (199,), "small")
    place = np.int8([-2])
    return locals()
