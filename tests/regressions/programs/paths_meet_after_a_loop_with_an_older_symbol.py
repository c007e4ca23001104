import numpy as np
from fuzz.prelude import data


def f(a, rows, lookup):
    passes = 0
    while passes < 2:
        passes += 1
        if a.all():
            continue
        lookup.setdefault(rows[0][0], 0)


def inputs_0():
    a = data(204, np.bool_, (3,), "special")
    rows, lookup = [[55, 1]], {0: 1.0}
    return locals()
