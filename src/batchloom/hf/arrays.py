"""Results as the padded arrays that code written for the stock trainer expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction

from batchloom.batching.names import IGNORE
from batchloom.core.tree import Path, map_leaves
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, one_or_tuple
from batchloom.results.chunk import Chunk, Contents, as_cells
from batchloom.results.keeper import Keeper
from batchloom.results.results import Results
from batchloom.running.outputs import is_empty

Leaves = list[tuple[Path, Any]]


class Arrays:
    """Padding is -100, but in token ids that will be decoded it is `pad_id`."""

    def __init__(self, prediction_names: Sequence[str], generated: bool, pad_id: int) -> None:
        self._names, self._generated, self._pad_id = prediction_names, generated, pad_id

    def tensors(self, results: Results) -> dict[str, Any]:
        """The arguments of an `EvalPrediction`."""
        kept = results.names
        fill = self._pad_id if self._generated else IGNORE
        predictions = one_or_tuple([results.padded(name, fill) for name in self._names]) if self._names else None
        labels = results.padded(LABEL_IDS, IGNORE) if LABEL_IDS in kept else None
        if self._generated and torch.is_tensor(predictions) and predictions.ndim == 3:  # Several sequences a row.
            predictions = predictions.flatten(0, 1)
        if self._generated and all(torch.is_tensor(ids) and ids.ndim == 2 for ids in (predictions, labels)):
            predictions, labels = _as_wide(predictions, labels, fill), _as_wide(labels, predictions, IGNORE)
        inputs = None
        if INPUTS in kept:
            is_ids = not results.column(INPUTS)[0].is_floating_point()
            inputs = results.padded(INPUTS, self._pad_id if is_ids else IGNORE)
        losses = next((results.padded(name).float() for name in ("loss", LOSSES) if name in kept), None)
        return {"predictions": predictions, "label_ids": labels, "inputs": inputs, "losses": losses}

    def whole(self, results: Results) -> EvalPrediction:
        return with_results(_numpy(self.tensors(results)), results)

    def by_batch(self, batches: Iterator[Results], results: Results) -> EvalPrediction:
        """For `eval_do_concat_batches=False`: lists with one array a batch."""
        parts = [_numpy(self.tensors(batch)) for batch in batches]
        lists = {name: [part[name] for part in parts] for name in parts[0]}
        return with_results({name: None if is_empty(tuple(each)) else each for name, each in lists.items()}, results)


def with_results(arrays: dict[str, Any], results: Results) -> EvalPrediction:
    prediction = EvalPrediction(**arrays)
    prediction.results = results  # type: ignore[attr-defined]
    return prediction


def _as_wide(ids: Any, other: Any, fill: int) -> torch.Tensor:
    return torch.nn.functional.pad(ids, (0, max(other.shape[1] - ids.shape[1], 0)), value=fill)


def _numpy(tree: Any) -> Any:
    def convert(_: Path, leaf: Any) -> Any:
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy() if torch.is_tensor(leaf) else leaf

    return map_leaves(convert, tree)


def results_of(rows: Sequence[Leaves]) -> Results:
    by_path = [dict(leaves) for leaves in rows]
    paths = dict.fromkeys(path for row in by_path for path in row)
    columns = {path: as_cells([row.get(path) for row in by_path]) for path in paths}
    return Results(Contents.of([Chunk(np.arange(len(rows)), columns)], len(rows)))


class Relay(Keeper):
    """For `batch_eval_metrics`: hands rows on in input order, `size` at a time, as `take(batch, is_last)`.

    It keeps nothing unless it is given a keeper, so memory does not grow with the data.
    """

    def __init__(self, size: int, take: Callable[[Results, bool], None], keeper: Keeper | None) -> None:
        self._size, self._take, self._keeper = size, take, keeper
        self._waiting: dict[int, Leaves] = {}
        self._next = 0

    def add(self, chunk: Chunk) -> None:
        if self._keeper is not None:
            self._keeper.add(chunk)
        for position, row in enumerate(chunk.row_ids.tolist()):
            self._waiting[row] = [(path, cells[position]) for path, cells in chunk.columns.items()]
        # One row more than a batch, to know that the batch is not the last.
        while all(row in self._waiting for row in range(self._next, self._next + self._size + 1)):
            self._hand_on(self._size, is_last=False)

    def _hand_on(self, rows: int, is_last: bool) -> None:
        self._take(results_of([self._waiting.pop(self._next + place) for place in range(rows)]), is_last)
        self._next += rows

    def contents(self, num_rows: int) -> Contents:
        if self._waiting:
            self._hand_on(len(self._waiting), is_last=True)
        return Contents.of([], num_rows) if self._keeper is None else self._keeper.contents(num_rows)

    def discard(self) -> None:
        if self._keeper is not None:
            self._keeper.discard()
