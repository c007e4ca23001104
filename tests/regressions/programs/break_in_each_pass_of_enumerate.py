import numpy as np
from fuzz.prelude import data, opaque


def f(a):
    v1 = a
    for i4, v5 in enumerate(v1, 1):
        opaque(None)


def inputs_0():
    n, m, k = (3, 3, 1)
    a = data(313, np.float64, (n,), "plain")
    return locals()
