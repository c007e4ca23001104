"""``framefuse.reset``."""

from framefuse.runtime.errors import forget_warnings
from framefuse.runtime.stats import reset_stats


def reset() -> None:
    """Forget all compiled code in this process, and zero the counters. The disk cache stays."""
    from framefuse.runtime.cache import reset_caches

    reset_caches()
    reset_stats()
    forget_warnings()
