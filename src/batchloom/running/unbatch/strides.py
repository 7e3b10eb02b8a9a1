"""Finding by experiment how many frames a model makes of an input of any length.

Convolutions, pooling, framing and strided slices all make `(length + offset) // stride` of it, and so does any chain of
them. Two neighbouring lengths at which the count goes up give both numbers.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable

# The search starts at so many frames, or as near as the row allows. Fewer may be too few for the model.
_FIRST_FRAMES = 8


def find_stride(frames: Callable[[int], int], longest: int) -> tuple[int, int] | None:
    """The stride and the offset, if they fit. `frames(length)` runs a row cut to that length; it is 0 if that fails."""
    if not (most := frames(longest)):
        return None
    guess = -(-longest // most)
    start = max(min(_FIRST_FRAMES * guess, longest - 2 * guess - 1), 1)

    def next_step(length: int) -> int:
        # Padding adds frames, so the stride can be up to twice the guess.
        return bisect_right(range(longest + 1), frames(length), length, min(length + 2 * guess, longest), key=frames)

    second = next_step(first := next_step(start))
    if not frames(start) or second == first:
        return None
    stride = second - first
    offset = frames(first) * stride - first
    # More than padding explains: something is joined to the frames, and the padding may lie in between.
    if offset > stride or offset == stride == 1:
        return None
    last = most * stride - offset  # A stride that is nearly right is furthest off here.
    lengths = [start, first - 1, second - 1, second, longest, last - 1, last]
    fits = all(0 < length <= longest and frames(length) == (length + offset) // stride for length in lengths)
    return (stride, offset) if fits else None
