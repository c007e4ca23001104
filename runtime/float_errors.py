"""Whether a floating-point error in NumPy would do more than the warnings that kernels issue."""

from __future__ import annotations

import sys
import warnings

import numpy as np
from numpy._core._ufunc_config import _extobj_contextvar  # type: ignore[attr-defined]

from framefuse.runtime import _dispatch
from framefuse.runtime._dispatch import float_errors_raise as float_errors_raise


def _decide() -> bool:
    state = np.geterr()
    if state["under"] != "ignore":  # kernels do not look for underflow
        return True
    modes = set(state.values())
    return bool(modes - {"ignore", "warn"}) or ("warn" in modes and _runtime_warnings_raise())


def _runtime_warnings_raise() -> bool:
    """Errs towards yes: a filter for certain messages or modules might match."""
    filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    for action, message, category, module, line in filters:
        if issubclass(RuntimeWarning, category):
            if action == "error":
                return True
            if message is None and module is None and not line:
                return False
    return getattr(warnings, "defaultaction", "default") == "error"


# Native code remembers the answer for as long as np.errstate and warnings.filters stay the same.
# It cannot when the filters live in a context variable, which is an option from Python 3.14 on.
_dispatch.set_float_error_rule(
    _decide,
    _extobj_contextvar,
    {} if getattr(sys.flags, "context_aware_warnings", False) else vars(warnings),
)
