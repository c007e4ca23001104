import numpy as np


def f(c):
    return np.fmod.accumulate(c), np.floor_divide.reduce(c)


def inputs_0():
    return {"c": np.array([2, np.nan, 5, 0, -1])}
