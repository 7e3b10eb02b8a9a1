"""Digests of rows and of weights, to tell whether two runs or two ranks have the same."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from batchloom.batching.reading import Rows, as_objects, read_column
from batchloom.batching.row_hashes import columns_to_digest, stand_in
from batchloom.core import codec
from batchloom.core.errors import BatchError
from batchloom.loading.sources import IndexedRows

# Digests are part of the stored format: with another block size, old folders could not resume.
BLOCK_ROWS = 256
# A sample of rows that are at hand, and of those that a dataset has to make.
_STORED_ROWS, _STORED_BYTES, _MADE_ROWS, _FEW_ROWS = 16384, 64 * 2**20, 32, 8


def short_hex(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def digest_rows(rows: Rows) -> str:
    """Of the values alone, so that a list and an Arrow table of the same rows agree."""
    digest = hashlib.sha256()
    for name, values in sorted(columns_to_digest(rows).items()):
        digest.update(name.encode(errors="backslashreplace"))
        for part in _as_bytes(values):
            digest.update(part)
    return short_hex(digest)


def digest_fields(rows: Rows) -> dict[str, str]:
    """A digest for each field."""
    return _digest_blocks([rows])[0]


def digest_sample(source: IndexedRows) -> dict[str, str]:
    """`digest_fields` of rows at even steps: all of them, if they are at hand and not very many."""
    if not len(source):
        return {}
    number, step = _MADE_ROWS, _FEW_ROWS
    if source.is_stored:
        row_bytes = _digest_blocks([source.sample(_FEW_ROWS)])[1] // _FEW_ROWS + 1
        number, step = min(max(_STORED_BYTES // row_bytes, _FEW_ROWS), _STORED_ROWS), BLOCK_ROWS
    ids = source.spread(number)
    with same_draws():
        return _digest_blocks(source.take(ids[start : start + step]) for start in range(0, len(ids), step))[0]


@contextmanager
def same_draws() -> Iterator[None]:
    """Inside, the global generators draw alike in every process. Afterwards they go on as if it had not been."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _digest_blocks(blocks: Iterable[Rows]) -> tuple[dict[str, str], int]:
    """Also gives how many bytes that covered."""
    digests, size = dict[str, Any](), 0
    for rows in blocks:
        for name, values in columns_to_digest(rows).items():
            digest = digests.setdefault(name, hashlib.sha256())
            with suppress(Exception):  # Another collator may take values that have no bytes, such as sparse tensors.
                for part in _as_bytes(values):
                    digest.update(part)
                    size += len(part)
    return {name: short_hex(digests[name]) for name in sorted(digests)}, size


def _as_bytes(values: Any) -> list[Any]:
    try:
        column = read_column(values, exact=True)
    except BatchError:
        column = None
    if column is None:
        return [codec.dumps(as_objects(values), stand_in).encode()]
    layout, numbers = column.ragged.layout, column.ragged.values
    shapes = (*(layout.levels or [layout.shapes]), *([] if column.present is None else [column.present]))
    return [
        *(np.ascontiguousarray(part).tobytes() for part in shapes),
        str(numbers.dtype).encode(),
        codec.raw_bytes(numbers),
    ]


def digest_tensors(digest: Any, tensors: Iterable[Any]) -> None:
    """Add a model's weights to a digest. All ranks must read sharded ones together."""
    for stored in tensors:
        tensor = stored.full_tensor() if hasattr(stored, "full_tensor") else stored
        if torch.is_tensor(tensor) and not tensor.is_meta:
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(codec.raw_bytes(tensor.dequantize() if tensor.is_quantized else tensor.to_dense()))
