"""Every row's results, in input order."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import operator
import os
import pathlib
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching.reading import read_column
from batchloom.core.errors import BatchError, option, warn
from batchloom.core.ragged import Ragged, as_numpy, as_tensor, fill_value
from batchloom.core.tree import Path, is_under, name_of, nest
from batchloom.results import export
from batchloom.results.chunk import Chunk, Contents, loaded
from batchloom.results.joining import joined
from batchloom.results.opening import open_folder
from batchloom.results.reader import ColumnReader
from batchloom.results.record import Record
from batchloom.results.scorecard import Column, Scorecard

# So many values are padded at a time, which a processor's cache holds.
_PADDED_AT_ONCE = 2**16


class Results(Sequence[dict[str, Any]]):
    """What `evaluate` returns: a sequence with one dict of unpadded values for each input row.

        results.metrics["loss"]
        results[17]["hidden_states"][-1]
        results.padded("logits")

    Attributes:
        metrics: The loss and each metric, by name.
        stats: How the run went: `seconds`, `batches`, `batching` (how rows were put together), `padding`
            (its share of all positions), `truncated_rows` and `model` (its name).
    """

    def __init__(self, contents: Contents) -> None:
        self.metrics: dict[str, Any] = {}
        self.stats: dict[str, Any] = {}
        self.record = Record()
        self._contents = contents

    @classmethod
    def open(cls, folder: str | os.PathLike[str], *, partial: bool = False) -> Results:
        """The results that `evaluate(out=folder)` wrote. Rows are read from the mapped files as they are asked for.

        With `partial`, an unfinished or damaged folder opens too. It then has no metrics, and holds the sound rows
        only, in input order, each with its `row_id`.
        """
        contents, manifest = open_folder(pathlib.Path(folder).absolute(), partial)
        results = cls(contents)
        if manifest is not None:
            results.metrics, results.stats = manifest.figures()
            results.record = Record(manifest.about, manifest.fingerprint)
        return results

    @property
    def names(self) -> list[str]:
        """The names of what was kept."""
        return list(dict.fromkeys(str(path[0]) for path in self._contents.paths))

    @property
    def row_ids(self) -> Sequence[int]:
        """Each row's index in the dataset: `range(len(results))`, unless the results are partial."""
        present = self._contents.present
        return range(len(self)) if present is None else present.tolist()

    def __len__(self) -> int:
        return self._contents.num_rows

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, str):
            raise BatchError(
                f"results are indexed by row. Write results.column({index!r}) or results.metrics[{index!r}]."
            )
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index} in results of {len(self)} rows")
        row = nest(self._contents.leaves(index, self._contents.paths))
        return row if self._contents.present is None else {"row_id": int(self._contents.present[index]), **row}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Results(rows={len(self)}, names={self.names}, metrics={self.metrics})"

    def column(self, name: str) -> Sequence[Any]:
        """One entry a row: a list, or on disk a sequence that reads them when asked. The name may be dotted."""
        column = _Column(self._contents, name, self._find(name))
        return list(column) if all(isinstance(chunk, Chunk) for chunk in self._contents.chunks) else column

    def padded(self, name: str, fill: float = 0) -> Any:
        """One tensor whose first axis is rows, padded on the right. A nested name gives a tree of such tensors."""
        paths = self._find(name)
        return _below(name, [(path, self._padded(path, fill)) for path in paths]) if paths else torch.zeros(0)

    def by(self, column: Column, *, metrics: Mapping[str, Any] | None = None) -> dict[Any, dict[str, Any]]:
        """For each value of a column, the number of its `rows` and the metrics of evaluating those rows alone.

            results.by("source")   # {"news": {"rows": 412, "loss": 4.7}, ...}

        Args:
            column: A name that was kept, or a sequence with a value for each row.
            metrics: As for `evaluate`: more metrics, or those that a folder cannot hold, such as functions.
        """
        card = scorecard_of(self, metrics)
        for name, reason in card.unmeasured.items():
            warn(f"the slices lack {name!r}, since {reason}.")
        return {value: {"rows": len(rows), **card.values(rows)} for value, rows in card.slices(column).items()}

    def to_arrow(self) -> pa.Table:
        """A table in memory: `row_id`, then a column for each kept leaf under its dotted name."""
        return export.to_reader(self._contents).read_all()

    def join(self, data: Any, prefix: str = "") -> Any:
        """The rows that were evaluated, each with its results as further fields, whose names start with `prefix`.

        A table, a `DataFrame` and a `datasets.Dataset` each give another of their kind. Other data gives a list.
        """
        if self._contents.present is not None or not self.names:
            raise BatchError(f"only finished results can be joined, and they need something in {option('keep')}.")
        table = self.to_arrow().remove_column(0)
        return joined(data, table.rename_columns([prefix + name for name in table.column_names]))

    def to_pandas(self) -> Any:
        """`to_arrow()` as a `pandas.DataFrame`."""
        _require("pandas")
        return self.to_arrow().to_pandas()

    def to_dataset(self, file: str | os.PathLike[str] | None = None) -> Any:
        """`to_arrow()` as a `datasets.Dataset`. With `file`, it is streamed there and mapped, not held in memory."""
        datasets = _require("datasets")
        if file is None:
            return datasets.Dataset(self.to_arrow(), fingerprint=uuid.uuid4().hex)
        export.export(self._contents, pathlib.Path(file), export.write_arrow_stream)
        return datasets.Dataset.from_file(os.fspath(file))

    def export(self, file: str | os.PathLike[str], column: str | None = None) -> None:
        """Stream the table to a `.parquet`, `.jsonl` or `.csv` file, or one column of tensors to a `.npy` file.

        With `column`, the others are left out. For `.npy` it is by default `embedding`, or the only one of floats.
        """
        contents = self._contents if column is None else dataclasses.replace(self._contents, paths=self._find(column))
        export.export(contents, pathlib.Path(file))

    def _find(self, name: str) -> list[Path]:
        paths = [path for path in self._contents.paths if is_under(path, name)]
        if not paths and len(self):
            raise BatchError(f"was not kept; the results hold {self.names}. Add it to {option('keep')}.", field=name)
        return paths

    def _padded(self, path: Path, fill: float) -> torch.Tensor:
        # Two passes, so that results on disk are never all in memory beside their padded copy.
        def parts() -> Iterator[tuple[Any, Ragged]]:
            return (part for chunk in self._contents.chunks if (part := _numeric(path, chunk)) is not None)

        seen = [(ragged.values.numel() > 0, ragged.values.dtype, ragged.layout.widths()) for _, ragged in parts()]
        seen = [entry for entry in seen if entry[0]] or seen
        if len({len(widths) for _, _, widths in seen}) != 1:
            raise BatchError("its rows are not numbers with one number of axes. Use column().", field=name_of(path))
        widths = np.max([widths for _, _, widths in seen], axis=0).astype(int).tolist()
        dtype = functools.reduce(torch.promote_types, {dtype for _, dtype, _ in seen})
        # The rows land all over it. NumPy asks for large pages, with which that costs less.
        padded = as_tensor(np.empty((len(self), *widths), as_numpy(torch.empty(0, dtype=dtype)).dtype), dtype)
        unfilled, step = np.ones(len(self), bool), max(_PADDED_AT_ONCE // max(math.prod(widths), 1), 1)
        for ids, ragged in parts():
            rows = ids if self._contents.present is None else np.searchsorted(self._contents.present, ids)
            for start in range(0, len(rows), step) if ragged.values.numel() else ():
                some = np.arange(start, min(start + step, len(rows)))
                values = ragged.values[ragged.offsets[start] : ragged.offsets[some[-1] + 1]].to(dtype)
                as_numpy(padded)[rows[some]] = as_numpy(Ragged(values, ragged.layout.take(some)).pad(fill, widths))
                unfilled[rows[some]] = False
        if unfilled.any():
            as_numpy(padded)[unfilled] = fill_value(fill, dtype)
        return padded


def plain_column(results: Results, name: str) -> Iterable[Any]:
    """A leaf's values as Python's own, read a block at a time."""
    return ColumnReader(results._contents, (name,))  # noqa: SLF001


def scorecard_of(results: Results, metrics: Mapping[str, Any] | None = None, **given: Any) -> Scorecard:
    contents = results._contents  # noqa: SLF001
    return Scorecard(contents, results.metrics, results.stats, results.record, Results, metrics, **given)


class _Column(Sequence[Any]):
    def __init__(self, contents: Contents, name: str, paths: list[Path]) -> None:
        self._contents, self._name, self._paths = contents, name, paths

    def __len__(self) -> int:
        return self._contents.num_rows

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return [self[row] for row in rows]
        leaves = self._contents.leaves(rows, self._paths)
        return _below(self._name, leaves) if leaves else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<column {self._name!r} of {len(self)} rows, on disk>"


def _require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise BatchError(f"this needs the package {package}. Install it with: pip install {package}") from None


def _numeric(path: Path, chunk: Any) -> tuple[Any, Ragged] | None:
    """The chunk's rows that have a value at this path, and those values."""
    cells = loaded(chunk.columns[path]) if path in chunk.columns else []
    if isinstance(cells, Ragged):
        return chunk.row_ids, cells
    if all(value is None for value in cells):
        return None
    column = read_column(cells, exact=True)
    if column is None:
        raise BatchError("holds strings or other objects, which cannot be padded. Use column().", field=name_of(path))
    return chunk.row_ids if column.present is None else chunk.row_ids[column.present], column.ragged


def _below(name: str, leaves: list[tuple[Path, Any]]) -> Any:
    """The tree of these leaves, seen from the node with this dotted name."""
    path, leaf = leaves[0]
    depth = next(end for end in range(1, len(path) + 1) if name_of(path[:end]) == name)
    if depth == len(path):
        return leaf
    return nest(((name, *path[depth:]), leaf) for path, leaf in leaves)[name]
