import numpy as np
from fuzz.prelude import data


def f(a, b, c, s, t, count):
    c = np.zeros(c.shape)
    for i24, v25 in enumerate(a):
        for v41 in c:
            v42 = v41
        if (v25 > -0.25).any():
            v50 = v25
        else:
            if s:
                v51 = (abs(b) >> 64).sum()
            elif not t:
                v53 = np.count_nonzero(a)
            else:
                c = np.add.accumulate(a, -1)
            v56 = np.arange(2)
            c = c[::-1, :] * min(v56)


def inputs_0():
    n, m, k = (3, 4, 1)
    a = data(130, np.int64, (n, m), "plain")
    b = data(722, np.int64, (n, m), "plain")
    c = data(215, np.int64, (n, m), "plain")
    s = 1.5
    t = -1
    count = 2
    return locals()
