"""The dialect of PyTorch. Imported only once the user has imported torch.

Every call is first tried on stand-in tensors (`probing`), so dtypes, layouts, aliases, writes and
errors are torch's own answers. A rule adds what a trial cannot tell: how the result's shape follows
from symbolic sizes, and the primitives that compute it. Rules are written in the terms of the NumPy
dialect, and importing their modules enters them in the table of `registry`.
"""

from framefuse.tracer.dialects.torch import constants, pointwise, reductions, views  # noqa: F401
from framefuse.tracer.dialects.torch.dispatch import TorchDialect

__all__ = ["TorchDialect"]
