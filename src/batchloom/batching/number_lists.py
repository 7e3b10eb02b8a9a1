"""Python lists of numbers to one flat array, without a Python step for each number."""

from __future__ import annotations

import array
import functools
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchloom.core.layout import Array


@functools.lru_cache(maxsize=8192)
def _packer(length: int, code: str) -> Callable[..., bytes]:
    return struct.Struct(f"{length}{code}").pack


def pack_lists(lists: Sequence[Any]) -> Array | None:
    """Lists of plain ints or floats in one C call each, or else `None`. Integers may come back in a narrow dtype.

    Every call checks types, so 2.75 is never cut to 2.
    """
    first: Any = next(filter(None, lists), [None])[0]
    if type(first) is int:
        # The narrower the type, the quicker its converter. Each refuses what does not fit, and the next one is tried.
        packers = _INT_PACKERS[0 if first in (0, 1) else 1 if first > 0 else 2 :]
    else:
        packers = _FLOAT_PACKERS if type(first) is float else []
    for pack in packers:
        try:
            return pack(lists)
        except (TypeError, ValueError, OverflowError, RuntimeError, struct.error):
            continue
    return None


def _pack_bytes(lists: Sequence[Any]) -> Array:
    return np.frombuffer(b"".join(map(bytearray, lists)), np.uint8)


def _pack_unsigned(lists: Sequence[Any]) -> Array:
    unsigned = array.array("I")
    deque(map(unsigned.fromlist, lists), maxlen=0)
    return np.frombuffer(unsigned, np.uintc)


def _pack_wide(lists: Sequence[Any], code: str) -> Array:
    return np.frombuffer(bytearray().join([_packer(len(items), code)(*items) for items in lists]), code)


_Packers = list[Callable[[Sequence[Any]], Array]]
_INT_PACKERS: _Packers = [_pack_bytes, _pack_unsigned, functools.partial(_pack_wide, code="q")]
_FLOAT_PACKERS: _Packers = [functools.partial(_pack_wide, code="d")]
