"""Reverse-mode differentiation, as a pass over a graph. docs/gradients.rst has an outline."""

from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.passes import Request, backward, differentiate
from framefuse.graph.autodiff.rules.elementwise import PARTIALS

__all__ = ["PARTIALS", "NotDifferentiable", "Request", "backward", "differentiate"]
