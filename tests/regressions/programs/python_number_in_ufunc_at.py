import numpy as np


def f(a, t):
    np.subtract.at(a, 0, t)


def inputs_0():
    a, t = np.arange(4, dtype=np.uint8), 2
    return locals()


def inputs_1():
    a, t = np.arange(4, dtype=np.uint8), -2
    return locals()


def inputs_2():
    a, t = np.arange(4, dtype=np.float32) / 7, 0.1
    return locals()
