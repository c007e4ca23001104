"""What is known of a value before the graph runs.

A symbol is bound by the first value, in program order, whose type has it as a whole dimension or
stride, or whose `size` it is. No other mechanism passes sizes around.

Types are exact for as long as every check passes and every library call returns what its rule
said. Replay never reads them, so compiled code hands over to replay when either fails.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from framefuse.graph.sizes import Size, product

PYTHON_SCALARS = (bool, int, float, complex)


def contiguous_strides(
    shape: Sequence[Size], order: Sequence[int] | None = None
) -> tuple[Size, ...]:
    """Strides of a dense array; `order` lists the axes from slowest to fastest (default: C)."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


@attrs.frozen
class ArrayType:
    """An aligned array of a native numeric dtype. Strides count elements.

    The stride of an axis of length 1, and those of an empty array, mean nothing.
    """

    dtype: np.dtype[Any]
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    library: str = "numpy"
    device: str = "cpu"
    writeable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)


@attrs.frozen
class TensorType(ArrayType):
    """A strided tensor of PyTorch's. `dtype` is what primitives compute on it in.

    cls: its class, if that is known.
    element, place: its `torch.dtype` and its `torch.device`.
    """

    cls: type | None = None
    element: Any = None
    place: Any = None
    requires_grad: bool = False


@attrs.frozen
class ScalarType:
    """A Python number or a NumPy scalar, of exactly the class `cls`."""

    cls: type

    @property
    def dtype(self) -> np.dtype[Any]:
        """How compiled code holds it: a Python int is an int64 until a check says otherwise."""
        return np.dtype(self.cls)

    @property
    def is_python(self) -> bool:
        return self.cls in PYTHON_SCALARS


@attrs.frozen
class ObjectType:
    """A Python object that compiled code only passes on, of exactly `cls` if that is known.

    An `inert` one is plain data (arrays of any dtype but object, numbers, strings, and lists and
    tuples of these), so NumPy's functions and operators run no user code on it.
    """

    cls: type | None = None
    inert: bool = False


Type: TypeAlias = ArrayType | ScalarType | ObjectType

BOOL, INT, FLOAT, COMPLEX = map(ScalarType, PYTHON_SCALARS)
OBJECT = ObjectType()
INERT = ObjectType(inert=True)
STRING = ObjectType(str, inert=True)


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether arrays and scalars of this dtype have an `ArrayType` or a `ScalarType`."""
    return dtype.char in "?bhilqBHILQefdFD" and dtype.isnative and dtype.metadata is None


def scalar_type_of(constant: Any) -> ScalarType | None:
    """The type of a number that compiled code can hold."""
    cls = type(constant)
    if cls in PYTHON_SCALARS:
        fits = not isinstance(constant, int) or -(2**63) <= constant < 2**63
        return ScalarType(cls) if fits else None
    if issubclass(cls, np.generic) and cls is constant.dtype.type:
        return ScalarType(cls) if is_native(constant.dtype) else None
    return None
