import numpy as np
from fuzz.prelude import data


def f(a, b, s, t, count):
    for v4, v5 in zip(b, np.asarray(b)):
        v7 = a > np.where(b)[-1][np.where(b)[-1] > 0].size
        a[v7] = a[v7] + np.ceil(b[b <= 0].max())
        v8 = a > b[b > 0].sum()


def inputs_0():
    n, m, k = (300, 512, 1)
    a = np.asfortranarray(data(437, np.int16, (k, n, m), "plain"))
    b = data(908, np.float64, (m,), "plain")
    s = 1.0
    t = 7
    count = 2
    return locals()
