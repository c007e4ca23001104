"""Why a gradient cannot be taken."""

from __future__ import annotations

from framefuse.graph.ir import Location


class NotDifferentiable(Exception):
    """why, remedy: for the user, each a phrase with no capital or full stop."""

    def __init__(self, why: str, location: Location | None, remedy: str = "") -> None:
        super().__init__(why)
        self.why, self.location, self.remedy = why, location, remedy
