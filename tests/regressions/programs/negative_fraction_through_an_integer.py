import numpy as np


def f(a, few):
    each = np.empty_like(a)
    for i in range(len(a)):
        each[i] = int(a[i])
    return each, a.astype(np.int64).astype(a.dtype), few.astype(np.int32).astype(few.dtype)


def inputs_0():
    a, few = np.full(64, -0.3), np.full(3, -0.3, np.float32)
    return locals()
