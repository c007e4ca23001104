"""NumPy's arithmetic: promotion, wraparound, special values, rounding and error reporting."""

import warnings

import numpy as np
from casekit import case, outcome

LARGE = 1_000_003
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, 2.5, -0.5, 8.0, -8.0]


def noise(shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def repeated(values, dtype=np.float64):
    """The values cycled to a length that fills vector loops and leaves a tail."""
    return np.resize(np.array(values, dtype), 131)


def all_pairs(left, right, dtype):
    a, b = np.meshgrid(np.array(left, dtype), np.array(right, dtype))
    return np.tile(a.ravel(), 3), np.tile(b.ravel(), 3)


def extremes(dtype):
    info = np.iinfo(dtype)
    return repeated([info.min, info.min + 1, 0, 1, 7, 100, info.max - 1, info.max], dtype)


def one_by_one(arrays):
    """Scalars, so that a large element does not widen the tolerance of a small one."""
    return [list(array) for array in arrays]


def warned(fn, *args):
    """The result, and the kinds of warning raised, without the operation's name or a count."""
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter("always")
        result = fn(*args)
    kinds = {(w.category.__name__, str(w.message).split(" encountered")[0]) for w in log}
    return result, sorted(kinds)


# Promotion


@case(whole=True, exact=True)
def python_scalars_are_weak(jit):
    @jit
    def f(x):
        return x + 1, 3 * x, x * 0.1, 2.5 - x, x / 3, x + 1j, x + True

    return [f(np.arange(67).astype(t)) for t in ("u1", "i4", "f2", "f4", "f8")]


@case(whole=True, exact=True)
def numpy_scalars_and_zero_dim_arrays_are_strong(jit):
    f = jit(lambda x, h: x * (2.0 * h))
    x = noise(67, np.float32)
    return [f(x, h) for h in (0.1, np.float64(0.1), np.float32(0.1), np.array(0.1), np.int64(3))]


@case(whole=True, exact=True)
def python_scalar_argument_stays_weak_as_it_changes(jit):
    f = jit(lambda x, h: 1.0 - (x * x) / (h * h))
    x = noise(67, np.float32)
    return [f(x, h) for h in (0.1, 0.7, 1e-3, 5.0, 0.3)]


@case(whole=True, exact=True)
def python_int_that_does_not_fit_raises(jit):
    add = jit(lambda x, k: x + k)
    literal = jit(lambda x: x + 300)
    small = np.arange(250, 256, dtype=np.uint8)
    by_argument = [outcome(add, small, k) for k in (3, 255, 300, -1, 4)]
    return by_argument, literal(small.astype(np.int16)), outcome(literal, small)


@case(whole=True, exact=True)
def comparison_with_python_int_out_of_range(jit):
    @jit
    def f(x):
        return x < 300, x == -1, x > -1, x != 256, x >= 2**63, x < 2**70

    return [f(extremes(t)) for t in (np.uint8, np.int8, np.uint64, np.int64)]


@case(whole=True, exact=True)
def float32_is_compared_with_the_rounded_python_float(jit):
    f = jit(lambda x: (x == 0.1, x > 0.1, x == np.float64(0.1), x == 16777217, x * 1e300))
    return f(repeated([0.1, 0.2, 16777216.0, 0.0], np.float32))


@case(whole=True, exact=True)
def signed_mixed_with_unsigned(jit):
    f = jit(lambda a, b: (a + b, a * b, a < b, a == b, np.maximum(a, b)))
    pairs = [("i1", "u1"), ("i2", "u4"), ("i4", "u4"), ("i8", "u8")]
    results = [f(extremes(s), extremes(u)[::-1].copy()) for s, u in pairs]
    near = np.arange(2**62, 2**62 + 5)
    return results, f(near, near[::-1].astype(np.uint64))


@case(whole=True, exact=True)
def integers_mixed_with_floats(jit):
    f = jit(lambda i, x: (i + x, i / i[5], np.where(i > 3, i, x), np.sqrt(np.abs(i[2:6]))))
    pairs = [("i1", "f2"), ("i2", "f2"), ("i2", "f4"), ("i4", "f4"), ("u8", "f4")]
    return [f(extremes(i), noise(131, x)) for i, x in pairs]


@case(whole=True, exact=True)
def boolean_arithmetic(jit):
    @jit
    def f(p, q):
        return p + q, p * q, p ^ q, ~p, p + 1, p * 2.5, p.sum(), (p + q).sum(), abs(p), p > q

    p, q = all_pairs([0, 1], [0, 1], bool)
    subtract, negate = jit(lambda a, b: a - b), jit(lambda a: -a)
    return f(p, q), outcome(subtract, p, q), outcome(negate, p)


@case(whole=True, exact=True)
def where_promotes_its_branches(jit):
    @jit
    def f(x):
        keep = x > 3
        both_scalar = np.where(keep, 1, 0), np.where(x, 1, 2.0)
        return np.where(keep, x, 0), np.where(keep, x, 0.5), both_scalar

    return [f(np.arange(67).astype(t)) for t in ("u1", "i4", "f4")]


@case(whole=True, exact=True)
def small_integers_widen_in_reductions(jit):
    @jit
    def f(x):
        return x.sum(), x[3:6].prod(), np.cumsum(x), x.max(), x.any(), np.square(x), x.mean()

    return [f(extremes(t)) for t in (np.int8, np.uint8, np.int16, np.uint32)]


# Kinds of scalar


@case(whole=True, exact=True)
def numpy_scalar_or_zero_dim_or_python_scalar(jit):
    @jit
    def f(x, z):
        numpy_scalars = x[0], x.max(), z + 1, -z, z[()], np.sqrt(4.0), np.add(1, 2)
        zero_dim = x[0, ...], z.copy(), np.asarray(x[1]), np.where(z > 0, z, z), x[:1].reshape(())
        python_scalars = x[0].item(), float(z), int(x[2]), len(x), x.size, x.shape[0] / 2
        return numpy_scalars, zero_dim, python_scalars

    return f(np.arange(5, dtype=np.float32), np.array(2.5))


@case(whole=True)
def numpy_bool_is_not_python_bool(jit):
    @jit
    def f(x, n):
        return x[0] > 0, x.any(), n > 0, bool(x[1]), not x[0], np.isnan(1.0), x.ndim == 1

    return [(flag, type(flag) is bool) for flag in f(np.arange(3.0), 2)]


@case(whole=True, exact=True)
def accumulator_takes_the_element_type(jit):
    @jit
    def total(x):
        s = 0
        for i in range(len(x)):
            s += x[i]
        return s

    inputs = [noise(67, np.float32), extremes(np.uint8), np.ones(67, bool), np.zeros(0)]
    return [total(x) for x in inputs]


@case(whole=True, exact=True)
def scalar_division_by_zero_depends_on_the_kind_of_scalar(jit):
    f = jit(lambda a, b: (a / b, a // b, a % b))
    numpy_scalars = [f(t(7), t(0)) for t in (np.float64, np.int64)]
    return numpy_scalars, f(7.0, np.float32(0)), outcome(f, 7.0, 0.0), outcome(f, 7, 0)


# Integers


@case(whole=True, exact=True)
def wraparound_happens_at_every_step(jit):
    @jit
    def f(x):
        return (x + x).astype(np.float64), x + 1 > x, x * 2 // 2, -x < 4, abs(x), (x * x) >> 1, ~x

    return [f(extremes(t)) for t in ("i1", "u1", "u2", "i4", "i8", "u8")]


@case(whole=True, exact=True)
def integer_floor_division_signs(jit):
    @jit
    def f(a, b):
        return a // b, a % b, divmod(a, b), np.fmod(a, b), a // 4, a % 4, a // -3, a % -3

    values = [-128, -8, -7, -1, 0, 1, 7, 8, 127]
    return [f(*all_pairs(values, [-7, -2, 1, 2, 7], t)) for t in ("i1", "i4", "i8")]


@case(whole=True, exact=True)
def integer_division_by_zero(jit):
    f = jit(lambda a, b: (a // b, a % b, a / b, np.fmod(a, b), a // 0, a % 0))
    return [f(*all_pairs([0, 1, 100], [0, 3], t)) for t in ("u1", "i4", "i8", "u8")]


@case(whole=True, exact=True)
def most_negative_integer_divided_by_minus_one(jit):
    f = jit(lambda a, b: (a // b, a % b, np.divmod(a, b), a // -1, a[0] // b[0], a[0] % b[0]))
    return [f(extremes(t), np.full(131, -1, t)) for t in ("i1", "i2", "i4", "i8")]


@case(whole=True, exact=True)
def shifts_by_the_width_or_more(jit):
    f = jit(lambda a, n: (a << n, a >> n, a << 64, a >> 64, 1 << n))
    counts = [0, 1, 7, 8, 31, 32, 33, 63, 64, 65, 127]
    signed = [f(*all_pairs([-100, -1, 1, 100], counts, t)) for t in ("i1", "i4", "i8")]
    return signed, [f(*all_pairs([1, 255], counts, t)) for t in ("u1", "u8")]


@case(whole=True, exact=True)
def integer_power(jit):
    f = jit(lambda a, n: (a**n, a**2, a**0, 2**n, a**39))
    base, exponent = all_pairs([-3, -1, 0, 1, 3, 10_000], [0, 1, 5, 39, 70], np.int64)
    good = f(base, exponent), f(base.astype(np.int32), exponent.astype(np.int32))
    exponent[-1] = -1
    return good, outcome(f, base, exponent), outcome(jit(lambda a: a**-1), base)


@case(whole=True, exact=True)
def large_integers_never_pass_through_a_float(jit):
    @jit
    def f(x):
        return x // 3, x % 1000, x.max(), x.argmin(), np.clip(x, 0, 2**62 + 9), np.sign(x), x.sum()

    return f(2**62 + np.arange(67)[::-1] * 3)


@case(whole=True, exact=True)
def integer_helpers(jit):
    @jit
    def f(a, b):
        return np.gcd(a, b), np.lcm(a, b), np.bitwise_count(a), a & b | ~a ^ b, np.logical_xor(a, b)

    return f(*all_pairs([-12, -1, 0, 9, 30], [-18, 0, 1, 4, 45], np.int32))


# Special values


@case(whole=True, exact=True)
def float_floor_division_and_remainder(jit):
    f = jit(lambda a, b: (a // b, a % b, np.divmod(a, b), np.fmod(a, b), a / b))
    left, right = [*SPECIALS, 1.0, 1e18, -1e-20], [*SPECIALS, 0.1, 3.0]
    return [f(*all_pairs(left, right, t)) for t in (np.float32, np.float64)]


@case(whole=True, exact=True)
def nan_in_minimum_maximum_and_clip(jit):
    @jit
    def f(a, b):
        pairwise = np.minimum(a, b), np.maximum(a, b), np.fmin(a, b), np.fmax(a, b)
        return pairwise, np.clip(a, -1, 1), np.clip(a, b, 2), np.clip(a, 2, 1), np.maximum(a, 0)

    values = [np.nan, np.inf, -np.inf, 1.5, -0.5]
    return [f(*all_pairs(values, values, t)) for t in (np.float32, np.float64)]


@case(whole=True, exact=True)
def nan_wins_reductions_wherever_it_sits(jit):
    f = jit(lambda x: (x.max(), x.min(), x.argmax(), x.argmin(), np.ptp(x)))
    results = []
    for size, holes in [(131, [0]), (131, [70, 9]), (131, [130]), (LARGE, [900_001, 400_000])]:
        x = noise(size, np.float32)
        x[holes] = np.nan
        results.append(f(x))
    return results


@case(whole=True, exact=True)
def argmax_picks_the_first_of_equals(jit):
    flat = jit(lambda x: (x.argmax(), x.argmin(), (x > 3).argmax()))
    grid = jit(lambda m: (m.argmax(axis=0), m.argmin(axis=1), m.T.argmax(), (m + 1).T.argmin()))
    ties = (np.arange(LARGE) + 2) % 7
    table = np.random.default_rng(0).integers(0, 40, (9, 67)).astype(np.float32)
    return flat(ties), flat(np.full(67, -np.inf)), grid(table)


@case(whole=True, exact=True)
def builtin_min_and_max_depend_on_argument_order(jit):
    @jit
    def f(a, b):
        out = np.zeros((len(a), 2))
        for i in range(len(a)):
            out[i, 0] = min(a[i], b[i])
            out[i, 1] = max(a[i], b[i])
        return out

    return f(*all_pairs(SPECIALS, SPECIALS, np.float64))


@case(whole=True, exact=True)
def identities_that_floats_do_not_obey(jit):
    @jit
    def f(x):
        compared = x == x, ~(x < 1)
        return compared, x * 0, x + 0.0, 0.0 - x, -x, x - x, x / x, 1 / (np.ceil(x) + 0)

    return [f(repeated(SPECIALS, t)) for t in (np.float32, np.float64)]


@case(whole=True, exact=True)
def sign_and_classification(jit):
    @jit
    def f(x):
        signs = np.sign(x), np.signbit(x), np.copysign(2, x), abs(x), np.heaviside(x, 0.5)
        return signs, np.isnan(x), np.isinf(x), np.isfinite(x), np.nan_to_num(x), x.astype(bool)

    return [f(repeated(SPECIALS, t)) for t in (np.float16, np.float32, np.float64)]


@case(whole=True, exact=True)
def where_selects_and_does_not_blend(jit):
    f = jit(lambda x: (np.where(x > 0, x, -0.0), np.where(x != 0, 1 / x, 0), np.where(x, 1, 2)))
    return f(repeated(SPECIALS))


@case(whole=True, exact=True)
def nan_sorts_last(jit):
    @jit
    def f(x):
        ordered = np.sort(x, kind="stable")
        return ordered, np.argsort(x, kind="stable"), np.searchsorted(ordered, x), np.median(x)

    return [f(repeated(SPECIALS, t)) for t in (np.float32, np.float64)]


@case(whole=True, exact=True)
def subnormals_are_not_flushed(jit):
    f = jit(lambda x: (x / 4, x * x, x + x, x > 0, np.sqrt(x), np.nextafter(x, -1), np.frexp(x)))
    tiny = [repeated([0, 1, 3, 1000], t) * np.finfo(t).smallest_subnormal for t in ("f4", "f8")]
    return [f(x) for x in tiny], tiny[1] * 2


# Rounding


@case(whole=True, exact=True)
def halves_round_to_even(jit):
    @jit
    def f(x):
        whole = np.round(x), np.rint(x), np.floor(x), np.ceil(x), np.trunc(x), np.modf(x)
        return whole, np.round(x, 2), x.round(-1), round(x[7])

    values = [*SPECIALS, 0.5, 3.5, -2.5, 0.49999999999999994, 2.675, 25.0, 2.0**52 + 1]
    return [f(repeated(values, t)) for t in (np.float32, np.float64)]


@case(whole=True, exact=True)
def float16_rounds_after_every_operation(jit):
    f = jit(lambda a, b: ((a + 1024) - 1024, a * b + a, (a / b) * b == a, a * 300 * 300 / 300))
    return f(noise(131, np.float16), noise(131, np.float16, seed=1))


@case(whole=True, exact=True)
def multiply_and_add_round_separately(jit):
    f = jit(lambda a, b, c: (a * b + c, a * b - b * a, a * a - c * c, c - a * b))
    return [f(*noise((3, n), t)) for n, t in [(131, "f4"), (131, "f8"), (LARGE, "f4")]]


@case(whole=True, exact=True)
def expressions_are_not_rearranged(jit):
    @jit
    def f(x, y):
        return (x + y) - x, x / 3, x / 10 * 10, x * 0.1 * 0.7, x * y + x * 3, np.sqrt(x * x)

    return [f(noise(131, t) * big, noise(131, t, 1)) for t, big in [("f4", 1e19), ("f8", 1e154)]]


@case(whole=True, exact=True)
def compensated_summation_keeps_its_correction(jit):
    @jit
    def kahan(x):
        total = lost = x.dtype.type(0)
        for value in x:
            corrected = value - lost
            bumped = total + corrected
            lost = (bumped - total) - corrected
            total = bumped
        return total, lost

    return [kahan(noise(2001, t) + 100) for t in (np.float32, np.float64)]


@case(whole=True, exact=True)
def written_out_sum_keeps_its_order(jit):
    @jit
    def dot(a, b):
        total = 0.0
        for i in range(a.size):
            total += a[i] * b[i]
        return total

    return [dot(*noise((2, 5003), t)) for t in (np.float32, np.float64)]


@case(whole=True, rtol=2e-6)
def float32_reductions_over_ten_million(jit):
    f = jit(lambda x: (x.sum(), x.mean(), x.var(), x.std(), (x * x).sum()))
    return f(np.random.default_rng(0).random(10_000_019, dtype=np.float32) + 1)


@case(whole=True, rtol=1e-6)
def variance_far_from_zero(jit):
    return jit(lambda x: (x.var(), x.std(axis=1), np.var(x, axis=0)))(noise((67, 131)) + 1e8)


@case(whole=True)
def float16_reductions_do_not_stall(jit):
    return jit(lambda x: (x.sum(), x.mean(), (x * 100).mean()))(np.ones(5001, np.float16))


@case(whole=True, exact=True)
def casts_between_integers(jit):
    @jit
    def f(x):
        narrowed = x.astype(np.uint8), x.astype(np.int8), x.astype(np.int16).astype(np.int64)
        return narrowed, x.astype(np.uint64), x.astype(bool), x.astype("f4"), x.astype("f8")

    return [f(extremes(t)) for t in ("i1", "i4", "i8", "u8")], f(np.array([256, 2**60 + 2**36 + 1]))


@case(whole=True, exact=True)
def casts_from_floats(jit):
    @jit
    def f(x):
        round_trips = x.astype("f2").astype("f8"), x.astype("f4").astype("f8") - x
        return round_trips, x.astype(np.int32), abs(x).astype(np.uint64), np.int64(x[1])

    return f(repeated([0.9, -1.9, -0.0, 0.1, 65519.9, 65520.0, 1e-7, 1 + 2.0**-11 + 2.0**-40]))


# Transcendental functions


@case(whole=True)
def trigonometry_of_large_arguments(jit):
    f = jit(lambda x: (np.sin(x), np.cos(x)))
    values = [1e4, -123456.0, 1e7, 3e9, 1e15, -1e22, 1e37, np.inf]
    return [f(repeated(values, t)) for t in (np.float32, np.float64)]


@case(whole=True)
def small_arguments_keep_relative_accuracy(jit):
    @jit
    def f(x):
        return np.expm1(x), np.log1p(x), np.tanh(x), np.sinh(x), np.arcsinh(x), np.arctanh(x)

    x = np.geomspace(1e-25, 0.5, 67) * (-1) ** np.arange(67)
    return [one_by_one(f(x.astype(t))) for t in (np.float32, np.float64)]


@case(whole=True)
def edges_of_domain_and_range(jit):
    @jit
    def f(x):
        growth = np.exp(x), np.tanh(x), np.cosh(x), np.logaddexp(x, x), np.hypot(x, x)
        return *growth, np.log(x), np.log10(x), np.arccos(x), np.cbrt(x), np.arctan2(x, -0.0)

    values = [*SPECIALS, 1.0, -1.0, 88.5, 89.2, -80.0, 709.5, 710.2, 1e30, -1e30]
    return [one_by_one(f(repeated(values, t))) for t in (np.float32, np.float64)]


@case(whole=True)
def float_power(jit):
    f = jit(lambda a, b: (a**b, a**3, a**-2, a**0, a**0.5, a ** (1 / 3), 2**b))
    exponents = [np.nan, np.inf, 0, 1, -1, 2, 3, 0.5]
    return [one_by_one(f(*all_pairs([*SPECIALS, 1, -1], exponents, t))) for t in ("f4", "f8")]


@case(whole=True)
def complex_arithmetic(jit):
    @jit
    def f(z, w):
        parts = z.real * w.imag, abs(z), np.angle(z), z.conj(), z == w, z.sum(), z.var()
        return parts, z * w, z / w, z**2, z**w, np.exp(z), np.log(z), z * 2.0, 1j * z.real

    z, w = noise((2, 67)) + 1j * noise((2, 67), seed=1)
    return f(z, w), f(z.astype(np.complex64), w.astype(np.complex64))


@case(whole=True)
def complex_branch_cuts_and_extreme_magnitudes(jit):
    f = jit(lambda z: (np.sqrt(z), np.log(z), abs(z), z / z, 1 / z))
    cut = [complex(-4, 0.0), complex(-4, -0.0)]
    return one_by_one(f(np.array([*cut, 1e200 + 1e200j, 1e-200 - 1e-200j, -1e60 + 0j, 0j])))


# Errors and warnings


@case(whole=True, exact=True)
def errstate_set_by_the_caller_raises(jit):
    f = jit(lambda a, b: a / b * a)
    fine, zeros, huge = np.ones(67), np.zeros(67), np.full(67, 1e200)
    seen = [f(fine, zeros)]
    for kind, a, b in [("divide", fine, zeros), ("invalid", zeros, zeros), ("over", huge, fine)]:
        with np.errstate(**{kind: "raise"}):
            seen += [f(fine, fine), outcome(f, a, b), outcome(f, fine, zeros)]
    return seen, f(fine, zeros)


@case(whole=True)
def errstate_inside_the_function(jit):
    @jit
    def f(x, y):
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = x / y
        with np.errstate(invalid="raise"):
            return ratio, np.sqrt(x)

    x, y = np.arange(67.0), np.zeros(67)
    return warned(f, x, y), outcome(f, x - 1, y), np.geterr()


@case(whole=True)
def runtime_warning_on_every_call_that_earns_it(jit):
    f = jit(lambda x: np.log(x) + np.exp(x))
    results = []
    for size, last in [(67, 1.0), (67, 0.0), (67, -1.0), (67, 1e4), (67, 1.0), (LARGE, 0.0)]:
        x = np.ones(size)
        x[-1] = last
        results.append(warned(f, x))
    return results


@case(whole=True)
def no_warning_that_numpy_would_not_give(jit):
    @jit
    def guarded(x):
        out = np.zeros_like(x)
        for i in range(len(x)):
            if x[i] > 0:
                out[i] = np.log(x[i]) + 1 / x[i]
        return out

    quiet_nans = jit(lambda x: (x < 1, np.maximum(x, 1), x + 1, np.exp(-abs(x) * 1e4)))
    return warned(guarded, np.arange(-33.0, 34)), warned(quiet_nans, repeated([np.nan, 1.0]))


@case(whole=True, exact=True)
def integer_overflow_warns_for_scalars_only(jit):
    double, quotient = jit(lambda x: x + x), jit(lambda a, b: a // b)
    x = np.full(67, 100, np.int8)
    return warned(double, x), warned(double, x[0]), warned(quotient, x, x), warned(quotient, x, 0)


@case(whole=True, exact=True)
def empty_reductions(jit):
    @jit
    def with_identity(x):
        return x.sum(), x.prod(), x.all(), x.any(), x.mean(), x.sum(axis=0), x.max(initial=-1)

    peak, where_peak = jit(lambda x: x.max(axis=0)), jit(lambda x: x.argmax())
    inputs = [np.ones((2, 3)), np.ones((4, 3)), np.ones((0, 3)), np.ones((3, 0))]
    return [(with_identity(x), outcome(peak, x), outcome(where_peak, x)) for x in inputs]
