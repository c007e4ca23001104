"""Which callables are NumPy's or CuPy's, what each is called, and what it may do."""

from __future__ import annotations

import abc
import functools
import inspect
import operator
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from framefuse.tracer.dialects.numpy.operators import IN_PLACE

_SERIES = ("polynomial", "chebyshev", "legendre", "laguerre", "hermite", "hermite_e")
_SUBMODULES = (
    *("linalg", "fft", "random", "lib.stride_tricks", "lib.scimath", "lib.array_utils"),
    *("strings", "polynomial"),
    *(f"polynomial.{series}" for series in _SERIES),
)
_BUILTINS = (len, abs, divmod, pow, round, bool, int, float, complex, getattr, setattr)
# Objects that are called by subscript, as in `np.mgrid[:3, :3]`.
SUBSCRIPTED = {"mgrid": np.mgrid, "ogrid": np.ogrid, "r_": np.r_, "c_": np.c_, "s_": np.s_}
_PLAIN = (bool, int, float, complex, str, bytes, range, type(None), type(...))
_PLAIN_IN_NUMPY = (np.generic, np.dtype, np.finfo, np.iinfo, *map(type, SUBSCRIPTED.values()))
# Classes whose instances hold plain data, by where NumPy exports them.
_DATA_CLASSES = frozenset(
    """
    ndarray dtype finfo iinfo broadcast poly1d polynomial.Polynomial polynomial.Chebyshev
    polynomial.Legendre polynomial.Laguerre polynomial.Hermite polynomial.HermiteE
    random.Generator random.RandomState random.SeedSequence random.MT19937 random.PCG64
    random.PCG64DXSM random.Philox random.SFC64
    """.split()
)

# These do I/O, use global state, wrap a Python function, or reshape an object in place.
REFUSED = frozenset(
    """
    load save savez savez_compressed savetxt loadtxt genfromtxt fromfile fromregex
    seterr geterr seterrcall geterrcall setbufsize getbufsize set_printoptions get_printoptions
    printoptions array2string array_repr array_str info show_config show_runtime get_include test
    frompyfunc nested_iters special.geterr special.seterr
    ndarray.tofile ndarray.dump ndarray.resize ndarray.setflags
    random.get_bit_generator random.set_bit_generator
    """.split()
)
# These change their first argument; some only when an option says so.
_MUTATORS = frozenset(
    """
    copyto put putmask place put_along_axis fill_diagonal operator.setitem operator.delitem
    operator.setattr flat.setitem ndarray.fill ndarray.put ndarray.sort ndarray.partition
    ndarray.setfield ndarray.byteswap
    """.split()
)
# The dtype, rank or class of their results depends on the values of their arguments.
_VALUE_TYPED = frozenset(
    """
    linalg.eig linalg.eigvals poly real_if_close min_scalar_type trim_zeros
    squeeze ndarray.squeeze
    """.split()
)
# With constant arguments they are run while tracing. So are ufuncs, operators and scalar types.
_FOLDED = frozenset(
    """
    dtype finfo iinfo issubdtype isdtype result_type promote_types can_cast min_scalar_type
    isscalar iterable ndim shape size iscomplexobj isrealobj broadcast_shapes typename s_
    lib.array_utils.normalize_axis_index lib.array_utils.normalize_axis_tuple
    prod sum max min amax amin mean any all round around clip isclose allclose real imag
    """.split()
)


class Entry(NamedTuple):
    """A callable under NumPy's name for it. `twin` is NumPy's own, for one of CuPy's."""

    name: str
    twin: Any
    library: str = "numpy"

    @property
    def is_random(self) -> bool:
        return self.name.startswith("random.")

    @property
    def is_value_typed(self) -> bool:
        name = self.name
        return name in _VALUE_TYPED or name.startswith("lib.scimath.") or name.endswith("roots")

    @property
    def is_scalar_type(self) -> bool:
        return isinstance(self.twin, type) and issubclass(self.twin, np.generic)

    @property
    def is_folded(self) -> bool:
        if self.library != "numpy":
            return False
        if self.is_scalar_type:
            return self.twin is not np.datetime64  # which can read the clock
        if self.name.startswith(("operator.", "ndarray.", "dtype.")):
            return self.name not in _MUTATORS and self.name not in REFUSED
        return isinstance(self.twin, np.ufunc) or self.name in _FOLDED


def is_plain_constant(constant: Any) -> bool:
    """Whether NumPy can be given it without running any code of the user's."""
    if isinstance(constant, type):
        return constant in (*_PLAIN, object, np.ndarray) or _belongs_to_library(constant)
    return type(constant) in _PLAIN or isinstance(constant, _PLAIN_IN_NUMPY)


def as_operator(target: Any) -> Any:
    """The operator that a special method of arrays stands for, or else `target`."""
    if type(target) is not types.WrapperDescriptorType or target.__objclass__ is not np.ndarray:
        return target
    return len if target.__name__ == "__len__" else getattr(operator, target.__name__, target)


def is_library_code(target: Any) -> bool:
    """Whether it is a function of NumPy or CuPy, catalogued or not."""
    if not _is_library_callable(target) or not _belongs_to_library(target):
        return False
    # The tracer takes a bound method apart, and an object such as a `poly1d` has state to guard.
    cls = type(target)
    return cls is not types.MethodType and type(cls.__call__) is not types.FunctionType


def _belongs_to_library(target: Any) -> bool:
    owner = getattr(target, "__objclass__", target)
    module = getattr(owner, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] in ("numpy", "cupy", "cupyx")


def identify(target: Any) -> Entry | None:
    """The entry of a function, a method or a class that deals in plain data."""
    cls = type(target)
    if cls is np.ufunc:
        return _ufunc(target)
    if cls is types.BuiltinFunctionType and type(target.__self__) is np.ufunc:
        owner = _ufunc(target.__self__)
        return owner and Entry(f"{owner.name}.{target.__name__}", target)
    if not (cls in (type, abc.ABCMeta, types.BuiltinFunctionType) or _is_library_callable(target)):
        return None
    name = getattr(target, "__name__", "")
    if any(target is builtin for builtin in _BUILTINS) or getattr(operator, name, None) is target:
        return Entry(f"operator.{name}", target)
    entry = _exported(target, name) or _special(target, name) or _method(target, name)
    if entry and isinstance(target, type) and not entry.is_scalar_type:
        return entry if entry.name in _DATA_CLASSES else None
    return entry


def _is_library_callable(target: Any) -> bool:
    # The class is asked first, so that no attribute of a user's object is touched.
    cls = type(target)
    plain = cls in (types.FunctionType, types.MethodType, types.MethodDescriptorType)
    cython = cls.__name__ in ("cython_function_or_method", "fused_cython_function")
    return plain or cython or (_belongs_to_library(cls) and callable(target))


def _ufunc(ufunc: np.ufunc) -> Entry | None:
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return Entry(name, ufunc)
    if entry := _special(ufunc, name):
        return entry
    if ufunc.types and all("O" in loop for loop in ufunc.types):
        return None  # it wraps a Python function
    return Entry(f"ufunc.{name}", ufunc)


def _special(target: Any, name: str) -> Entry | None:
    module = sys.modules.get("scipy.special")
    is_exported = module is not None and vars(module).get(name) is target
    return Entry(f"special.{name}", target) if is_exported else None


def _exported(target: Any, name: str) -> Entry | None:
    name = name.removeprefix("cupy_")  # as its ufuncs are named after their kernels
    for library in ("numpy", "cupy"):
        for path in ("", *_SUBMODULES):
            module = sys.modules.get(f"{library}.{path}" if path else library)
            if module is not None and vars(module).get(name) is target:
                twin = getattr(operator.attrgetter(path)(np) if path else np, name, None)
                if twin is None or (library == "cupy" and path == "random"):
                    return None
                name = twin.__name__
                return Entry(f"{path}.{name}" if path else name, twin, library)
    return None


def generator_classes() -> tuple[type, ...]:
    random = sys.modules.get("numpy.random")
    names = ("Generator", "RandomState")  # which are missing while the module is being imported
    return tuple(filter(None, (getattr(random, name, None) for name in names)))


def _method(target: Any, name: str) -> Entry | None:
    if name.startswith("_") and name not in ("__array__", "__deepcopy__"):
        return None
    owner = getattr(target, "__objclass__", None)
    if owner is np.ndarray or (isinstance(owner, type) and issubclass(owner, np.generic)):
        return Entry(f"ndarray.{name}", target)
    if owner is np.dtype:
        return Entry(f"dtype.{name}", target)
    if any(vars(cls).get(name) is target for cls in generator_classes()):
        return Entry(f"random.{name}", target)
    cupy = sys.modules.get("cupy")
    if cupy is not None and getattr(cupy.ndarray, name, None) is target:
        twin = getattr(np.ndarray, name, None)
        return twin and Entry(f"ndarray.{name}", twin, "cupy")
    return None


def written_arguments(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call may change."""
    name, twin = entry.name, entry.twin
    if isinstance(twin, np.ufunc):
        return [*args[twin.nin :], kwargs.get("out")]
    if name.startswith("operator."):
        return list(args[:1]) if name in IN_PLACE or name in _MUTATORS else []
    if name in _MUTATORS or name.endswith(".at") or name == "random.shuffle":
        return [*args[: 2 if entry.is_random else 1], *kwargs.values()]
    parameters = positional_parameters(twin)
    if name in SUBSCRIPTED:
        return []
    if parameters is None:
        return [*args[1:], kwargs.get("out")]
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    overwrites = given.get("overwrite_input", False) is not False or (
        name == "nan_to_num" and given.get("copy", True) is not True
    )
    return [given.get("out"), given.get(parameters[0]) if overwrites else None]


@functools.cache
def positional_parameters(function: Any) -> tuple[str, ...] | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # functions written in C have a signature from NumPy 2.4
        return None
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
