import numpy as np


def f(a):
    a.fill(np.float16(1.5))


def inputs_0():
    a = np.zeros(3, np.int32)
    return locals()
