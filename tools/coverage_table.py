#!/usr/bin/env python3
"""Writes docs/coverage.rst: what becomes of each NumPy function, on the CPU and on the GPU.

Each function that has a rule is traced on sample arguments, and each backend is asked about the
primitives that come out.
"""

import contextlib
import operator
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

from framefuse.backends.c.host.build import _supports as supported_in_c
from framefuse.backends.triton.support import target as triton_target
from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.types import ArrayType, contiguous_strides
from framefuse.tracer.dialects.numpy import DIALECT, catalogue, ufuncs
from framefuse.tracer.dialects.numpy.callbacks import POLYFILLS
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS

LOWERED, LIBRARY, BREAK = "lowered", "library call", "break"
PAGE = Path(__file__).resolve().parents[1] / "docs" / "coverage.rst"

INTRODUCTION = """\
.. Written by tools/coverage_table.py; run that instead of editing this page.

NumPy coverage
==============

Each call is handled in one of three ways, and each gives NumPy's results.

lowered
   It becomes loops that fuse with their neighbours, or costs nothing at all.
library call
   It stays in the graph, loops included, and NumPy or CuPy runs it.
break
   The graph ends, the interpreter runs the call, and a new graph starts after it.

The tables are for NumPy {version} and for each function's common form on real numbers. An unusual
option makes a lowered function a library call, as do most functions of complex numbers on the GPU
(see :doc:`gpu`). So does an array of strings, dates, records or long doubles, or one that is
unaligned or byte-swapped. So does a result that depends on NumPy's order of work: the largest of
some complex numbers, or a float16 sum across rows. An array subclass or an object array among the
arguments is a break. Every ufunc that is not listed is a library call.

The functions of ``numpy.strings``, ``numpy.emath``, ``numpy.polynomial`` (but for its ``polyval``)
and the rest of ``scipy.special`` are library calls. Inside a loop on the CPU, some library calls on
short operands are made without Python: see :doc:`internals/host`.

Lowered in part
---------------

Outside these limits each is a library call.

==============================  ================================================================
``convolve``, ``correlate``     Real vectors. The filter has up to 16 taps, or is under a quarter
                                as long as the signal.
``histogram``, ``histogram2d``  Given edges need as many samples, and in ``histogram`` no
                                weights. ``histogram2d`` takes float64.
``searchsorted``, ``digitize``  A rising table of under 65,536 entries, and at least as many keys.
``interp``                      Finite knots: up to 127 and at least as many points, or more with
                                32 points for each.
``max``, ``min`` and their kin  Real numbers.
``isin``                        Up to 16 candidates.
``median``                      Along axes with up to 27 elements, of an array with other axes.
``sort``                        Likewise, up to 9 elements.
``pad``                         Modes ``constant``, ``edge``, ``wrap``, ``reflect``, ``symmetric``.
``add.at`` and its kin          Values that need no wider dtype than the target's.
``insert``                      At one position.
``delete``                      One position, or several along the first axis.
``linalg.inv``, ``solve``       Float64 matrices up to 4 x 4, one or a stack, not nearly singular.
                                They agree with LAPACK to rounding.
``linalg.det``                  A stack of such matrices.
==============================  ================================================================

NumPy's ``einsum``, ``vdot``, ``convolve``, ``correlate``, ``inv`` and ``solve``, and its weighted
``bincount`` and ``histogram``, do not warn of overflow or invalid values. Lowered, they do only in
a kernel that they share with arithmetic that would. They never raise for it.

Callbacks
---------

The function given to ``fromfunction``, ``piecewise``, ``apply_along_axis``, ``apply_over_axes`` or
``mask_indices`` is compiled with its caller, and so is the iterator given to ``fromiter``.

A ``vectorize`` object becomes a loop. It is a break with a ``signature``, ``excluded`` or
``cache``, with several results, or on arrays out of C order. The loop does not report float errors
of Python's own arithmetic, which NumPy does as "encountered in f (vectorized)".
"""


def array(*shape, dtype=np.float64):
    return ArrayType(np.dtype(dtype), shape, contiguous_strides(shape))


VECTOR, MATRIX, CUBE = array(6), array(6, 6), array(6, 6, 6)
INTEGERS, MASK = array(6, dtype=np.int64), array(6, dtype=bool)
# A function is tried on each of these, unless EXAMPLES has its arguments.
ARGUMENTS = (
    *((MATRIX,), (VECTOR,), (INTEGERS,), (MATRIX, MATRIX), (VECTOR, VECTOR), (INTEGERS, INTEGERS)),
    *((MATRIX, 1), (CUBE, 1), (MATRIX, 0, 1), (VECTOR, INTEGERS), ([MATRIX, MATRIX],)),
    *((6,), (6, 1.0), (0.0, 1.0), ((6, 6),), (MATRIX, (6, 6)), (MATRIX, np.float32)),
    *((MASK, VECTOR, VECTOR), (VECTOR, INTEGERS, VECTOR), (INTEGERS, INTEGERS, INTEGERS)),
)
EXAMPLES = {
    "cross": (array(3), array(3)),
    "linalg.cross": (array(3), array(3)),
    "einsum": ("ij,ij->i", MATRIX, MATRIX),
    "ldexp": (VECTOR, INTEGERS),
    "imag": (array(6, dtype=complex),),
    "linalg.inv": (array(3, 3),),
    "linalg.solve": (array(3, 3), array(3)),
    "linalg.det": (array(6, 3, 3),),
    "linalg.matrix_power": (MATRIX, 3),
    "linalg.multi_dot": ([MATRIX] * 3,),
    "ravel_multi_index": ((INTEGERS, INTEGERS), (6, 6)),
    "vander": (VECTOR, 3),
    "logical_or.at": (MASK, INTEGERS, MASK),
    "ndarray.item": (VECTOR, 0),
    "put_along_axis": (VECTOR, INTEGERS, 0.0, 0),
    "putmask": (VECTOR, MASK, 0.0),
    "select": ([MASK], [VECTOR]),
    "take_along_axis": (VECTOR, INTEGERS, 0),
    "unravel_index": (array(dtype=np.int64), (6, 6)),
    "where": (MASK, VECTOR, VECTOR),
}
SUBSCRIPTS = {
    "x[i, j]": (operator.getitem, MATRIX, (0, 1)),
    "x[a:b:c]": (operator.getitem, VECTOR, slice(1, 5, 2)),
    "x[indices]": (operator.getitem, VECTOR, INTEGERS),
    "x[mask]": (operator.getitem, VECTOR, MASK),
    "x[a:b:c] = y": (operator.setitem, VECTOR, slice(None), VECTOR),
    "x[indices] = y": (operator.setitem, VECTOR, INTEGERS, VECTOR),
    "x[mask] = y": (operator.setitem, VECTOR, MASK, 0.0),
    **{
        f"{name}[...]": (operator.getitem, getattr(np, name), slice(6))
        for name in ("mgrid", "ogrid")
    },
    **{
        f"{name}[...]": (operator.getitem, getattr(np, name), (VECTOR, VECTOR))
        for name in ("r_", "c_")
    },
}


def expansion(function, arguments, library):
    """The primitives of a call, or None if it has none."""

    def operand(leaf):
        if not isinstance(leaf, ArrayType):
            return leaf
        device = "cuda" if library == "cupy" else "cpu"
        return Value(ArrayType(leaf.dtype, leaf.shape, leaf.strides, library, device))

    builder = Builder()
    with contextlib.suppress(NoRule, WouldRaise):
        DIALECT.call(builder, function, map_leaves(operand, arguments), {})
        if all(node.call.expansion is not None for node in builder.nodes):
            return [primitive for node in builder.nodes for primitive in node.call.expansion]
    return None


def levels_of_call(function, arguments):
    primitives = expansion(function, arguments, "numpy")
    if primitives is None:
        return None
    has_arrays = any(isinstance(leaf, ArrayType) for leaf in leaves(arguments))
    on_device = expansion(function, arguments, "cupy") if has_arrays else None
    library = "numpy" if on_device is None else "cupy"
    supported_in_triton = triton_target(library, inlines_matmul=lambda product: False).supports
    verdicts = (
        all(map(supported_in_c, primitives)),
        all(map(supported_in_triton, on_device or primitives)),
    )
    return tuple(LOWERED if verdict else LIBRARY for verdict in verdicts)


def levels(function):
    """On the CPU and on the GPU."""
    if function in POLYFILLS:
        return LOWERED, LOWERED
    entry = catalogue.identify(function)
    if entry is None or entry.name in catalogue.REFUSED:
        return BREAK, BREAK
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    if ufuncs.is_lowered(entry.name) if is_elementwise else entry.name in EXPANSIONS:
        for arguments in [EXAMPLES[entry.name]] if entry.name in EXAMPLES else ARGUMENTS:
            if found := levels_of_call(function, arguments):
                return found
    return LIBRARY, LIBRARY


def public_callables(owner):
    names = getattr(owner, "__all__", dir(owner))
    found = {name: getattr(owner, name) for name in names if not name.startswith("_")}
    return {name: item for name, item in found.items() if callable(item)}


def sections():
    """Each table's title, and the levels of each of its names."""
    everything = public_callables(np)
    functions = {name: item for name, item in everything.items() if not isinstance(item, type)}
    methods = {
        f"{name}.{method}": getattr(getattr(np, name), method)
        for name in "add subtract multiply divide maximum logical_or hypot logaddexp".split()
        for method in ("reduce", "accumulate", "outer", "at", "reduceat")
    }
    groups = {
        "Ufuncs": {name: f for name, f in functions.items() if isinstance(f, np.ufunc)},
        "Methods of ufuncs": methods,
        "Functions": {name: f for name, f in functions.items() if not isinstance(f, np.ufunc)},
        "Methods of arrays": public_callables(np.ndarray),
    }
    for module in (np.linalg, np.fft, np.random, np.lib.stride_tricks):
        groups[module.__name__] = {
            name: item
            for name, item in public_callables(module).items()
            if not isinstance(item, type)
        }
    groups["Methods of numpy.random.Generator"] = public_callables(np.random.Generator)
    with contextlib.suppress(ImportError):
        from scipy import special

        groups["scipy.special"] = {
            name: getattr(special, name)
            for name in special.__all__
            if ufuncs.is_lowered(f"special.{name}") or f"special.{name}" in EXPANSIONS
        }
    yield "Subscripts", {k: levels_of_call(call[0], call[1:]) for k, call in SUBSCRIPTS.items()}
    for title, members in groups.items():
        yield title, {name: levels(members[name]) for name in sorted(members)}


def table(title, found):
    rows = defaultdict(list)
    for name, pair in found.items():
        rows[pair].append(f"``{name}``".replace(" ", "\N{NO-BREAK SPACE}"))
    lines = [title, "-" * len(title), "", ".. list-table::", "   :header-rows: 1"]
    lines += ["   :widths: 12 12 76", "", "   * - CPU", "     - GPU", "     - Names"]
    for cpu, gpu in sorted(rows, reverse=True):
        names = textwrap.wrap(", ".join(rows[cpu, gpu]), 93, break_on_hyphens=False)
        lines += [f"   * - {cpu}", f"     - {gpu}", "     - " + "\n       ".join(names)]
    return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ") + "\n"


def page():
    version = ".".join(np.__version__.split(".")[:2])
    return "\n".join([INTRODUCTION.format(version=version), *(table(*s) for s in sections())])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
