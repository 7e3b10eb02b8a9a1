"""Roughly how much memory a value takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchloom.core.tree import MAX_DEPTH, split_containers

# A Python number and the pointer to it.
_NUMBER_BYTES = 32


def rough_bytes(value: Any, depth: int = 0) -> int:
    """It goes by the contents alone, so every process gets the same figure. A list of numbers is not looked through."""
    if isinstance(value, (str, bytes, bytearray)):
        return _NUMBER_BYTES + len(value)
    if isinstance(value, (list, tuple)) and value and type(value[0]) is type(value[-1]) in (int, float, bool):
        return _NUMBER_BYTES * len(value)
    if isinstance(size := getattr(value, "nbytes", None), int):
        return _NUMBER_BYTES + size
    if hasattr(value, "getbands"):  # A picture of Pillow's.
        return int(value.width * value.height * len(value.getbands()))
    children = value.items() if isinstance(value, Mapping) else split_containers((), value)
    return _NUMBER_BYTES + sum(rough_bytes(child, depth + 1) for _, child in children or () if depth < MAX_DEPTH)
