"""Documents joined end to end and cut into equal blocks."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from batchloom.batching.names import IDS, LABELS, PER_TOKEN
from batchloom.batching.reading import Rows, check_rows, raw_columns, read_column
from batchloom.core.errors import BatchError, require_positive, warn
from batchloom.core.layout import Array
from batchloom.core.tree import name_of
from batchloom.loading.sources import ArrowRows, DatasetRows, Source, Stream, is_instance, open_source, tell_epoch

_BLOCK_ROWS, _STREAM_BLOCK_ROWS = 4096, 64


def chunk(data: Any, size: int, *, remainder: Literal["keep", "drop"] = "keep") -> Any:
    """Join the rows' tokens and cut them into blocks of `size`.

        blocks = chunk(tokenised, 512)

    Every field with one entry a token is cut alike. Other fields belong to no one block, and are left out with a
    warning. A `datasets.Dataset` or an Arrow table gives another of its kind, a stream gives a stream that is read as
    it is used, and anything else gives a list.

    Args:
        data: As for `loader`.
        size: The tokens in a block.
        remainder: "keep" the last, shorter block, or "drop" it.
    """
    require_positive(size=size)
    if remainder not in ("keep", "drop"):
        raise BatchError(f"remainder is 'keep' or 'drop', but got {remainder!r}.")
    source = open_source(data)
    blocks = Blocks(source, size, remainder == "keep")
    if isinstance(source, Stream):
        return blocks
    if not isinstance(source, (ArrowRows, DatasetRows)) and not is_instance(data, "datasets", "Dataset"):
        return list(blocks)
    tables = list(blocks.tables()) or [pa.table({IDS: pa.array([], pa.list_(pa.int64()))})]
    table = pa.concat_tables(tables, promote_options="permissive")
    if not is_instance(data, "datasets", "Dataset"):
        return table
    import datasets

    # Without a fingerprint, `datasets` would make one by hashing every value.
    return datasets.Dataset(table, fingerprint=uuid.uuid4().hex)


class Blocks:
    """A stream of blocks. It can be read again if its source can."""

    def __init__(self, source: Source, size: int, keeps_remainder: bool) -> None:
        self._source, self._size, self._keeps_remainder = source, size, keeps_remainder

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for table in self.tables():
            yield from table.to_pylist()

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self._source.data, epoch)

    def tables(self) -> Iterator[pa.Table]:
        joiner = _Joiner()
        held: list[dict[str, Array]] = []
        tokens = 0
        for rows in self._documents():
            if part := joiner.flatten(rows):
                held.append(part)
                tokens += len(part[IDS])
            # Joined only when a block is due, so that no token is copied more than twice.
            if tokens >= self._size:
                joined, whole = _join(held), tokens - tokens % self._size
                yield self._table({name: values[:whole] for name, values in joined.items()})
                held, tokens = [{name: values[whole:] for name, values in joined.items()}], tokens - whole
        if tokens and self._keeps_remainder:
            yield self._table(_join(held))

    def _documents(self) -> Iterator[Rows]:
        if isinstance(self._source, Stream):
            reader = self._source.open()
            while len(held := reader.read(_STREAM_BLOCK_ROWS)):
                yield held.data
        else:
            step = min(self._source.block_rows, _BLOCK_ROWS)
            for start in range(0, len(self._source), step):
                yield self._source.span(start, min(start + step, len(self._source)))

    def _table(self, flat: dict[str, Array]) -> pa.Table:
        total = len(flat[IDS])
        offsets = pa.array(np.append(np.arange(0, total, self._size), total), pa.int32())
        return pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in flat.items()})


def _join(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class _Joiner:
    """Reads the per-token fields of some rows after others. The first rows with any tokens decide which those are."""

    def __init__(self) -> None:
        self._names: list[str] | None = None
        self._rows_done = 0

    def flatten(self, rows: Rows) -> dict[str, Array]:
        first, self._rows_done = self._rows_done, self._rows_done + len(rows)
        try:
            return self._flatten({name_of(path): values for path, values in raw_columns(check_rows(rows), {})})
        except BatchError as error:
            error.locate(range(first, self._rows_done)).position = None
            raise

    def _flatten(self, columns: dict[str, Any]) -> dict[str, Array]:
        ids, lengths = _flat(IDS, columns.get(IDS), None)
        if not len(ids):
            return {}
        flat = {IDS: ids}
        for name in self._names or columns:
            try:
                flat[name] = ids if name == IDS else _flat(name, columns.get(name), lengths)[0]
            except BatchError:
                if self._names is not None or name in PER_TOKEN or (name == LABELS and _is_lists(columns[name])):
                    raise
        if self._names is None and (left_out := [name for name in columns if name not in flat]):
            warn(f"chunk left out the fields {left_out}, which do not have one number for each token.")
        self._names = list(flat)
        return flat


def _is_lists(values: Any) -> bool:
    column = read_column(values, exact=True)
    return column is not None and column.ragged.layout.ndim > 0


def _flat(name: str, values: Any, lengths: Array | None) -> tuple[Array, Array]:
    try:
        column = None if values is None else read_column(values, exact=True)
    except BatchError as error:
        error.field = name
        raise
    if column is None or column.ragged.layout.ndim != 1 or column.present is not None:
        position = 0 if column is None or column.present is None else int(column.present.argmin())
        raise BatchError("chunk needs a list of numbers here. Tokenise the rows first.", name, None, position)
    own = column.ragged.layout.shapes[:, 0]
    if lengths is not None and (differs := own != lengths).any():
        row = int(differs.argmax())
        raise BatchError(f"length {own[row]}, but the row has {lengths[row]} tokens. Fix the row.", name, None, row)
    flat: Array = column.ragged.values.numpy()
    if not isinstance(values, list) and pa.types.is_integer(values.type.value_type):
        flat = flat.astype(values.type.value_type.to_pandas_dtype())  # Masks stay one byte a token.
    return flat, own
