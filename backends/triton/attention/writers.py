"""The writer for each kind of attention kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from framefuse.backends.triton.attention import backward
from framefuse.backends.triton.attention.blocks import BlockWriter
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.attention.render import AttentionWriter
from framefuse.backends.triton.tiling import Tuning

WRITERS: Mapping[type[Attention], Callable[[Any, Tuning, str], BlockWriter]] = {
    Attention: AttentionWriter,
    backward.QueryGradient: backward.QueryGradientWriter,
    backward.KeyGradient: backward.KeyGradientWriter,
}
