import math

import numpy as np


def f(b):
    for v1 in b:
        v1 -= math.floor(v1)


def inputs_0():
    b = np.array([1, 2**63 - 1] * 4)
    return locals()
