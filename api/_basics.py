"""The part of the public interface that does not need NumPy. `framefuse` loads it on first use."""

# ruff: noqa: F401
from framefuse.runtime.config import config
from framefuse.runtime.errors import (
    BackendCompilerFailed,
    FramefuseError,
    FramefuseWarning,
    GradientError,
    Unsupported,
)
from framefuse.runtime.logs import set_logs
