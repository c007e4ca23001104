"""How a scalar operation, and a whole fused kernel, are written in C."""

from framefuse.backends.c.kernels.elementwise import expression, supports
from framefuse.backends.c.kernels.helpers import FLAGS, prelude
from framefuse.backends.c.kernels.render import KernelCode, render_kernel
from framefuse.backends.c.kernels.spelling import c_type, constant, render_size

__all__ = [
    "FLAGS",
    "KernelCode",
    "c_type",
    "constant",
    "expression",
    "prelude",
    "render_kernel",
    "render_size",
    "supports",
]
