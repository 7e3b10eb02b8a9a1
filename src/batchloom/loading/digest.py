"""Digests of rows and of weights, to tell whether two runs or two ranks have the same."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from batchloom.batching.reading import Rows, as_objects, check_rows, raw_columns, read_column
from batchloom.core import codec
from batchloom.core.errors import BatchError
from batchloom.core.tree import name_of

# Digests are part of the stored format: with another block size, old folders could not resume.
BLOCK_ROWS = 256


def short_hex(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def digest_rows(rows: Rows) -> str:
    """Of the values alone, so that a list and an Arrow table of the same rows agree."""
    digest = hashlib.sha256()
    try:
        columns = {name_of(path): values for path, values in raw_columns(check_rows(rows), {})}
    except BatchError:  # Rows for another collator need not be mappings.
        columns = {"": list(rows)}
    for name in sorted(columns):
        try:
            column = read_column(columns[name], exact=True)
        except BatchError:
            column = None
        digest.update(name.encode(errors="backslashreplace"))
        if column is None:
            digest.update(codec.dumps(as_objects(columns[name]), _stand_in).encode())
        else:
            layout = column.ragged.layout
            for part in (*(layout.levels or [layout.shapes]), *([] if column.present is None else [column.present])):
                digest.update(np.ascontiguousarray(part).tobytes())
            digest.update(str(column.ragged.values.dtype).encode())
            digest.update(codec.raw_bytes(column.ragged.values))
    return short_hex(digest)


def digest_tensors(digest: Any, tensors: Iterable[Any]) -> None:
    """Add a model's weights to a digest. All ranks must read sharded ones together."""
    for stored in tensors:
        tensor = stored.full_tensor() if hasattr(stored, "full_tensor") else stored
        if torch.is_tensor(tensor) and not tensor.is_meta:
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(codec.raw_bytes(tensor.dequantize() if tensor.is_quantized else tensor.to_dense()))


def _stand_in(value: Any) -> str:
    """For an object such as a picture: its bytes if it has any, and otherwise its text without memory addresses."""
    if hasattr(value, "tobytes"):
        return short_hex(hashlib.sha256(value.tobytes()))
    return re.sub(
        r"0x[0-9a-fA-F]+", "", repr(sorted(map(repr, value)) if isinstance(value, (set, frozenset)) else value)
    )
