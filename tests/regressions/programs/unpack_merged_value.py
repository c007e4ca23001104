import numpy as np
from fuzz.prelude import data


def f(a, b):
    v1 = b
    v2 = a
    if v1.all():
        v2
    else:
        v20 = v2 > 1
        v2 = v20
    for v25, v26 in v2:
        v27 = v2


def inputs_0():
    n, m, k = (3, 3, 2)
    a = np.repeat(data(655, np.float64, (n,), "small"), 2, -1)[..., ::2]
    b = np.asfortranarray(data(316, np.int64, (n,), "small"))
    return locals()
