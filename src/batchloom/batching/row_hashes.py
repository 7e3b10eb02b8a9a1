"""A number for each row's value in each field, to tell whether two runs had the same rows. It is stored."""

from __future__ import annotations

import functools
import hashlib
import re
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from batchloom.batching.reading import Rows, as_objects, check_rows, raw_columns, read_column
from batchloom.core import codec
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import name_of

# A picture or a sound is told from another by this many of its values.
_MOST_VALUES = 1024


def columns_to_digest(rows: Rows) -> dict[str, Any]:
    try:
        return {name_of(path): values for path, values in raw_columns(check_rows(rows), {})}
    except BatchError:  # Rows for another collator need not be mappings.
        return {"": list(rows)}


def stand_in(value: Any) -> str:
    """For an object such as a picture: its bytes if it has any, and otherwise its text without memory addresses."""
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()[:16]
    return re.sub(
        r"0x[0-9a-fA-F]+", "", repr(sorted(map(repr, value)) if isinstance(value, (set, frozenset)) else value)
    )


def hash_fields(rows: Rows) -> dict[str, Array]:
    """`hash_values` of each field. Another collator may take rows that have no bytes, and then there are none."""
    with suppress(Exception):
        return {name: hash_values(values) for name, values in columns_to_digest(rows).items()}
    return {}


def hash_values(values: Any) -> Array:
    """An int32 for each value, the same from a list as from Arrow. It is 0 for `None` and for an empty list."""
    with suppress(BatchError):
        is_text = isinstance(values, list) and type(values[0]) is str
        if not is_text and (column := read_column(values, exact=True)) is not None:
            hashes = np.zeros(len(values), np.int32)
            hashes[slice(None) if column.present is None else column.present] = _hash_numbers(column.ragged)
            return hashes
    return np.fromiter(map(_hash_value, as_objects(values)), np.int32, len(values))


def _hash_value(value: Any) -> int:
    if value is None:
        return 0
    if not isinstance(value, str):
        with suppress(BatchError):  # Numbers beside text in other rows.
            if (column := read_column([value], exact=True)) is not None:
                return int(_hash_numbers(column.ragged)[0])
        value = codec.dumps(value, stand_in)
    return zlib.crc32(value.encode(errors="surrogatepass")) - 2**31


def _hash_numbers(rows: Ragged) -> Array:
    values, offsets = rows.values, rows.offsets
    is_real, lengths = values.is_floating_point() or values.is_complex(), offsets[1:] - offsets[:-1]
    counts = np.minimum(lengths, _MOST_VALUES) if is_real or rows.layout.ndim > 1 else lengths
    ends = offsets if counts is lengths else offsets_of(counts)
    places = np.arange(ends[-1]) - ends[:-1].repeat(counts)
    if len(places) < len(values):
        values = values[offsets[:-1].repeat(counts) + places * lengths.repeat(counts) // counts.repeat(counts)]
    if is_real:  # 1.0 is 1, and a fraction is what float32 makes of it, so that the rows' dtypes do not matter.
        real = values.real.double()
        values = torch.where((real.frac() == 0) & (real.abs() < 2**62), real.long(), real.float().view(torch.int32))
    terms = values.numpy().astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    sums = np.zeros(len(terms) + 1, np.uint64)
    (terms * _factors(int(counts.max()).bit_length())[places]).cumsum(out=sums[1:])
    return ((sums[ends[1:]] - sums[ends[:-1]]) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)).astype(np.int32)


@functools.lru_cache(32)
def _factors(bits: int) -> Array:
    """An odd number for each place in a row, every bit of which depends on every bit of the place."""
    numbers = np.arange(1, 2**bits + 1, dtype=np.uint64) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(31)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ numbers >> np.uint64(29) | np.uint64(1)
