import numpy as np
from fuzz.prelude import data


def f(a, b, table):
    picked, rows = np.empty_like(b), np.empty_like(b)
    for i in range(len(b)):
        picked[i] = table[int(b[i] > 0)]
    for i in range(len(b)):
        rows[i] = table.reshape(2, 2)[np.int64(b[i] > 0)][1]
    return a[(a > 0).astype(np.intp)], picked, rows


def inputs_0():
    a = data(884, np.float32, (5,), "plain")
    b = data(885, np.float32, (64,), "plain")
    table = np.float32([10, 20, 30, 40])
    return locals()
