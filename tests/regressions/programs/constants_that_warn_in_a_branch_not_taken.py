import numpy as np


def f(a, count):
    if a[0]:
        return 1
    return min(count, -(2**63), np.float16(1.5))


def inputs_0():
    a, count = np.ones(3), 4
    return locals()
