"""Elements a few apart in memory, such as the channels of pixels, moved by shuffles of bytes.

Every vector instruction set can pick bytes within each 16 of a vector. So a vector is taken as
such *parts*, and each part is filled from, or spread over, the 16-byte *pieces* of memory that hold
its lanes. Narrow elements are widened and narrowed by the same shuffles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from framefuse.backends.c.kernels.spelling import DType
from framefuse.backends.c.kernels.vectors import Vectors
from framefuse.backends.c.kernels.writer import Writer
from framefuse.graph.sizes import Size

_PIECE = 16
_NOTHING = 128  # picks a zero
_MAX_STEP = 4
_BYTES = "ff_vector_u8"


def can_shuffle(step: Size | None, dtype: DType, vectors: Vectors) -> bool:
    """Whether lanes hold the bits of the dtype, and a vector of them spans half a piece."""
    if not isinstance(step, int) or not 1 <= abs(step) <= _MAX_STEP or step == 1:
        return False
    same_bits = dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize == vectors.width > 2)
    spans_piece = (abs(step) * (vectors.count - 1) + 1) * dtype.itemsize >= _PIECE // 2
    return vectors.machine.picks_bytes and same_bits and spans_piece


def load(address: str, step: int, dtype: DType, vectors: Vectors) -> str:
    """Every `step`-th element, widened with zeros. Only what lies between the ends is read."""
    size, width = dtype.itemsize, vectors.width
    # For each byte of the vector, the one in memory that it comes from.
    sources = [
        lane * step * size + byte if byte < size else None
        for lane in range(vectors.count)
        for byte in range(width)
    ]
    wanted = [source for source in sources if source is not None]
    end = max(wanted) + 1
    length = _PIECE if end - min(wanted) >= _PIECE else _PIECE // 2
    parts = [sources[first : first + _PIECE] for first in range(0, len(sources), _PIECE)]
    covers = [list(_cover((s for s in part if s is not None), end, length)) for part in parts]
    picked = []
    for starts in zip(*covers, strict=True):
        picks = [
            source - start if source is not None and 0 <= source - start < length else _NOTHING
            for part, start in zip(parts, starts, strict=True)
            for source in part
        ]
        function = "ff_vload_pieces" if length == _PIECE else "ff_vload_half_pieces"
        pieces = f"{function}({address}, (const int[]){{{', '.join(map(str, starts))}}})"
        picked.append(_pick(pieces, picks))
    return f"({' | '.join(picked)})"


def _cover(wanted: Iterable[int], end: int, length: int) -> Iterator[int]:
    """The starts of pieces that hold these bytes, and do not go past `end`."""
    covered = None
    for byte in sorted(wanted):
        if covered is None or byte >= covered:
            covered = byte + length
            yield min(byte, end - length)


def store(
    writer: Writer, address: str, channels: Sequence[str], dtype: DType, vectors: Vectors
) -> None:
    """The first lane of each of the `channels` in turn, then the second, and so on."""
    size, width, step = dtype.itemsize, vectors.width, len(channels)
    parts = vectors.machine.vector_bytes // _PIECE
    span = _PIECE // width * step * size  # the memory that one part of the channels fills
    length = min(span, _PIECE)
    for start in _cover(range(span), span, length):
        picks = [[_NOTHING] * _PIECE for _ in channels]
        for place in range(length):
            element, byte = divmod(start + place, size)
            lane, channel = divmod(element, step)
            picks[channel][place] = lane * width + byte
        picked = [
            _pick(f"({_BYTES}){channel}", own * parts)
            for channel, own in zip(channels, picks, strict=True)
            if min(own) < _NOTHING
        ]
        pieces = writer.let(_BYTES, " | ".join(picked))
        writer.line(f"ff_vstore_pieces((char *)({address}) + {start}, {pieces}, {span}, {length});")


def _pick(vector: str, picks: Iterable[int]) -> str:
    return f"ff_vpick_bytes({vector}, ({_BYTES}){{{','.join(map(str, picks))}}})"
