import numpy as np
from fuzz.prelude import data


def f(b):
    return b.max()


def inputs_0():
    b = data(694, np.complex64, (3, 17), "special")[1:]
    return locals()
