"""Every rule of the NumPy dialect against NumPy itself.

A row is a line of code over the names of `samples`. It runs with several dtypes, layouts and
kinds of size.
"""

import itertools
import re
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from compare import Comparison
from expansions import check_row

import framefuse
from framefuse.tracer.dialects.numpy import catalogue
from framefuse.tracer.dialects.numpy.terms import NUMPY_VERSION

SHAPES = {
    **dict.fromkeys("vw", (6,)),
    **dict.fromkeys("ab", (4, 6)),
    **dict.fromkeys("tu", (3, 4, 6)),
    "c": (6, 5),
    "q": (6, 6),
    "p": (4, 3),
    "col": (4, 1),
    "z": (),
    "none": (0, 3),
    "deep": (2, 3, 4, 6),
}
LAYOUTS = {
    "C": lambda x: x,
    "F": lambda x: x.copy("F"),
    "rolled": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
    "gapped": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}
FIXED = {
    "i": lambda: np.array([2, 0, -1]),
    "j": lambda: np.array([[1], [-2]], np.int32),
    "wild": lambda: np.array([-9, 3, 25]),
    "m": lambda: np.array([1, 0, 1, 1, 0, 0], bool),
    "rows": lambda: np.array([0, 1, 1, 0], bool),
    "holes": lambda: np.array([[1, np.nan, 3], [np.nan, -0.5, 2], [7, 8, np.inf]]),
    "odd": lambda: np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2.5, -3]),
    "frozen": lambda: np.broadcast_to(np.arange(6.0), (4, 6)),
    "wave": lambda: np.exp(1j * np.arange(6)),
    "spd": lambda: np.eye(12) * 3 + 0.1,
    "tall": lambda: np.random.default_rng(0).random((20, 12)),
    "long": lambda: np.random.default_rng(1).random(20),
    "rng": lambda: np.random.default_rng(2),
    "legacy": lambda: np.random.RandomState(2),
    "n": lambda: 3,
    "k": lambda: -2,
    "big": lambda: 300,
    "f": lambda: 1.5,
    "g": lambda: 0.5 + 2j,
    "e": lambda: np.int32(2),
}
VARIANTS = [
    ("f8", "C", "static"),
    ("f4", "F", "symbolic"),
    ("i8", "rolled", "data"),
    ("u1", "gapped", "symbolic"),
    ("c16", "reversed", "static"),
    ("f2", "rolled", "static"),
    ("i2", "C", "symbolic"),
    ("?", "F", "static"),
]


def samples(dtype, layout):
    def draw(name, shape):
        real, imaginary = np.random.default_rng(zlib.crc32(name.encode())).uniform(
            -4, 4, (2, *shape)
        )
        data = {"c": real + 1j * imaginary, "u": abs(real) * 9, "b": real > 0, "i": real * 3}
        return np.array(data.get(np.dtype(dtype).kind, real)).astype(dtype)

    def make(name):
        if name in FIXED:
            return FIXED[name]()
        if name in "rs":
            return draw(name, ())[()]
        array = draw(name, SHAPES[name])
        return LAYOUTS[layout](array) if array.ndim else array

    return lambda names: {name: make(name) for name in names if name in (*FIXED, *SHAPES, "r", "s")}


def rows(name):
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def check_variants(row, *, lowered):
    for dtype, layout, sizes in VARIANTS:
        try:
            check_row(row, samples(dtype, layout), sizes, lowered=lowered and dtype == "f8")
        except Exception as error:
            error.add_note(f"with {dtype} arrays in {layout} layout and {sizes} sizes")
            raise


@pytest.mark.parametrize("row", rows("lowered.txt"))
def test_lowered(row):
    if row.startswith("a < 300") and NUMPY_VERSION < (2, 2):
        pytest.skip("NumPy itself can crash, comparing strided bytes with an int out of range")
    check_variants(row, lowered=True)


@pytest.mark.parametrize("row", rows("library.txt"))
def test_left_to_the_library(row):
    check_variants(row, lowered=False)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("row", rows("sharing.txt"))
def test_fused_code_sees_what_the_library_writes(row):
    make_samples = samples("f8", "C")
    names = list(make_samples(re.findall(r"\b[a-z]+\b", row)))
    *statements, result = row.split("; ")
    namespace = {"np": np}
    exec(f"def f({', '.join(names)}): {'; '.join(statements)}; return {result}", namespace)
    arrays = [name for name in names if name not in ("rng", "legacy")]
    compiled = framefuse.compile(namespace["f"], backend="c", fullgraph=True)
    theirs, ours = make_samples(names), make_samples(names)
    Comparison().check(namespace["f"](**theirs), compiled(**ours))
    Comparison().check([theirs[name] for name in arrays], [ours[name] for name in arrays])
    assert framefuse.stats().kernels > 0


UFUNCS = {u.__name__: u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}


@pytest.mark.parametrize("name", sorted(UFUNCS))
def test_ufunc(name):
    operands = ["a", "s", "odd"] if UFUNCS[name].nin == 1 else ["a, v", "2, a", "a, f", "s, r"]
    for given in operands:
        check_variants(f"np.{name}({given})", lowered=False)


@pytest.mark.parametrize("symbol", "+ * / // < ==".split())
def test_promotion(symbol):
    for left, right in itertools.product("? i1 u1 i4 u8 i8 f2 f4 c8".split(), repeat=2):

        def operands(names, left=left, right=right):
            return {
                "x": np.array([-1, 100, 3]).astype(left),
                "y": np.array([-1, 2, 5]).astype(right),
            }

        check_row(f"x {symbol} y, x[1] {symbol} y[1], x[0] {symbol} y", operands, lowered=True)


@pytest.mark.parametrize("sizes", ["static", "symbolic", "data"])
def test_slice_bounds(sizes):
    for start, stop, step in itertools.product(
        (-9, -2, 0, 3, 9), (-9, -1, 0, 4, 9), (1, 2, -1, -3)
    ):

        def operands(names, start=start, stop=stop):
            return {"x": np.arange(7.0), "start": start, "stop": stop}

        row = f"x[start:stop:{step}], x[start::{step}], x[:stop:{step}]"
        check_row(row, operands, sizes, lowered=True)


def test_special_functions():
    special = pytest.importorskip("scipy.special")
    for name in "erf erfc expit log_expit logit ndtr gammaln cbrt log1p entr".split():
        for operand in ("a", "odd", "odd * 400", "np.arange(-1.0, 11) / 10", "long**99"):
            row = f"special.{name}({operand})"
            check_row(row, samples("f8", "F"), lowered=True, names={"special": special})
    for row in ("special.xlogy(odd[:, None], odd)", "special.xlog1py(a, b)", "special.jv(2, a)"):
        check_row(row, samples("f4", "F"), names={"special": special})
    for name in ("softmax", "log_softmax", "logsumexp"):
        for operands in ("a", "t, 1", "t, axis=(0, 2)", "odd[:, None] + np.zeros(2), 1"):
            row = f"special.{name}({operands})"
            check_row(row, samples("f4", "C"), "symbolic", lowered=True, names={"special": special})


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="added in NumPy 2.2")
def test_newer_functions():
    check_variants("np.matvec(t, a[:3]), np.matvec(a, v), np.vecmat(v, c)", lowered=True)
    check_variants("np.vecmat(a[:3, :4].copy(), t), np.cumulative_sum(v)", lowered=True)
    check_variants("np.cumulative_prod(t, axis=1, include_initial=True)", lowered=True)


@pytest.mark.skipif(not hasattr(np, "minmax"), reason="added in NumPy 2.6")
def test_newest_functions():
    check_variants("np.minmax(t), np.minmax(t, 1), np.minmax(odd, keepdims=True)", lowered=True)
    check_variants("np.top_k(a, 2), np.sort(a, descending=True)", lowered=False)


def _accepted(row, make_samples):
    """Whether NumPy takes the call without complaint."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            eval(row, {"np": np, **make_samples(re.findall(r"\w+", row))})
        except Exception:
            return False
    return True


@pytest.mark.parametrize("module", ["np", "np.linalg", "np.fft", "np.random"])
def test_every_function_on_arguments_that_it_accepts(module):
    make_samples, checked = samples("f8", "C"), 0
    for name in eval(module).__all__:
        entry = catalogue.identify(getattr(eval(module), name))
        if entry is None or entry.name in (*catalogue.REFUSED, "empty", "empty_like"):
            continue
        if name == "default_rng" or (isinstance(entry.twin, type) and not entry.is_scalar_type):
            continue  # what these make cannot be compared
        for arguments in ("long", "spd", "n", "i", "tall, tall", "long, n", "tall, 1", "f, f, n"):
            if _accepted(row := f"{module}.{name}({arguments})", make_samples):
                check_row(row, make_samples, "symbolic")
                checked += 1
    assert checked > 20
