import numpy as np


def f(a, b, c, m, n):
    np.copyto(a[:40:2], a[10:30], where=a[:40:2] > 0)
    np.copyto(b[:40:2], b[None, 10:30])
    c[m] = c[: m.sum()]
    np.copyto(m[1:], True, where=m[:-1])
    n[1:][n[:-1]] = True


def inputs_0():
    a, b, c, d, e = np.random.default_rng(1).normal(size=(5, 64))
    a, b, c, m, n = a.copy(), b.copy(), c.copy(), d > 0, e > 0
    return locals()
