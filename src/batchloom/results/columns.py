"""One column of a shard: to Arrow arrays, and read back from them a row at a time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.core import codec
from batchloom.core.layout import Ints, Layout, offsets_of, take_spans
from batchloom.core.ragged import Ragged, as_numpy, as_tensor
from batchloom.core.tree import Path, name_of, path_from_json, path_to_json
from batchloom.results.chunk import Cells, StoredCells
from batchloom.results.soundness import damage_in

# A column's kind: ("tensor", dtype, ndim), ("text",) or ("json",).
StoredType = tuple[Any, ...]


def make_storable(cells: Cells) -> tuple[StoredType, Ragged | pa.Array]:
    """The column's kind, and its values in a form whose writing cannot fail on a value."""
    if isinstance(cells, Ragged) and cells.layout.levels is None:
        return ("tensor", codec.dtype_name(cells.values.dtype), cells.layout.ndim), cells
    values = [cells[row] for row in range(len(cells))]
    if all(value is None or type(value) is str for value in values):
        try:
            return ("text",), pa.array(values, pa.large_string())
        except UnicodeEncodeError:  # Half of a surrogate pair, which JSON can spell.
            pass
    return ("json",), pa.array(list(map(codec.dumps, values)), pa.large_string())


def to_arrow(path: Path, kind: StoredType, parts: Sequence[Any]) -> list[tuple[pa.Field, pa.Array]]:
    """The Arrow columns for several batches' parts of one column: its values and, for tensors, its shapes."""
    metadata = {"path": json.dumps(path_to_json(path)), "kind": kind[0]}
    if kind[0] != "tensor":
        return [(pa.field(name_of(path), pa.large_string(), metadata=metadata), pa.concat_arrays(parts))]
    values = parts[0].values if len(parts) == 1 else torch.cat([part.values for part in parts])
    shapes = np.concatenate([part.layout.shapes for part in parts])
    offsets = Layout(shapes).offsets()
    if values.is_complex():
        values, offsets = torch.view_as_real(values).reshape(-1), 2 * offsets
    flat = as_numpy(values)
    # Bytes, not Arrow's bits, so that a row of booleans can be mapped like any other.
    lists = pa.LargeListArray.from_arrays(offsets, flat.view(np.uint8) if flat.dtype == bool else flat)
    shape_lists = pa.LargeListArray.from_arrays(offsets_of(np.full(len(shapes), kind[2])), shapes.reshape(-1))
    return [
        (pa.field(name_of(path), lists.type, metadata={**metadata, "dtype": kind[1]}), lists),
        (pa.field(f"{name_of(path)}:shape", shape_lists.type), shape_lists),
    ]


def from_arrow(table: pa.RecordBatch, source: str = "a rank's message") -> dict[Path, StoredCells]:
    columns: dict[Path, StoredCells] = {}
    for place, field in enumerate(table.schema):
        metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
        if "path" not in metadata:
            continue
        path = path_from_json(json.loads(metadata["path"]))
        if metadata["kind"] == "tensor":
            columns[path] = _MappedTensors(table[place], table[place + 1], codec.dtype_named(metadata["dtype"]))
        else:
            columns[path] = _MappedObjects(table[place], metadata["kind"] == "json", source)
    return columns


class _MappedTensors(StoredCells):
    """Rows are copied out of the mapped file, so they can be edited and outlive it."""

    holds_tensors = True

    def __init__(self, lists: pa.Array, shapes: pa.Array, dtype: torch.dtype) -> None:
        self._values, self._offsets, self._dtype = lists.values.to_numpy(), lists.offsets.to_numpy(), dtype
        self._shapes = shapes.values.to_numpy().reshape(len(shapes), -1)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, row: int) -> torch.Tensor:
        flat = codec.from_bytes(self._values[self._offsets[row] : self._offsets[row + 1]], self._dtype)
        return flat.view(self._shapes[row].tolist())

    def load(self, start: int = 0, stop: int | None = None) -> Ragged:
        flat = self._values[self._offsets[start] : self._offsets[len(self) if stop is None else stop]]
        return Ragged(codec.from_bytes(flat, self._dtype), Layout(self._shapes[start:stop].copy()))

    def take(self, positions: Ints) -> Ragged:
        flat = take_spans(self._values, self._offsets, positions)
        values = as_tensor(flat, self._dtype) if len(flat) else torch.zeros(0, dtype=self._dtype)
        return Ragged(values, Layout(self._shapes[positions]))

    def row_bytes(self) -> Ints:
        return np.asarray(np.diff(self._offsets) * self._values.itemsize, np.int64)


class _MappedObjects(StoredCells):
    def __init__(self, texts: pa.Array, is_json: bool, source: str) -> None:
        self._texts, self._is_json, self._source = texts, is_json, source

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, row: int) -> Any:
        text = self._texts[int(row)].as_py()
        return self._decoded([text])[0] if self._is_json else text

    def load(self, start: int = 0, stop: int | None = None) -> list[Any]:
        texts: list[Any] = self._texts[start:stop].to_pylist()
        return self._decoded(texts) if self._is_json else texts

    def take(self, positions: Ints) -> list[Any]:
        texts: list[Any] = self._texts.take(positions).to_numpy(zero_copy_only=False).tolist()
        return self._decoded(texts) if self._is_json else texts

    def row_bytes(self) -> Ints:
        offsets: Ints = np.frombuffer(self._texts.buffers()[1], np.int64, len(self) + 1, 8 * self._texts.offset)
        return offsets[1:] - offsets[:-1]

    def _decoded(self, texts: list[str]) -> list[Any]:
        with damage_in(self._source):
            return list(map(codec.loads, texts))
