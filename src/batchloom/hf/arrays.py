"""Results as the padded arrays that code written for the stock trainer expects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import EvalPrediction

from batchloom.batching.names import IGNORE
from batchloom.core.errors import BatchError
from batchloom.core.tree import Path, map_leaves
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, one_or_tuple
from batchloom.results.results import Results
from batchloom.running.unbatch.outputs import is_empty


class Arrays:
    """Padding is -100, but in token ids that will be decoded it is `pad_id`.

    Args:
        beside: The step's other outputs. A column of the dataset may have the name of one that is not among them.
        alone: What the step returns for a row or two alone, which shows where the stock loop has other structures.
        joins_rows: Whether the collator joins rows end to end. An output of many entries a row is then joined too.
    """

    def __init__(
        self,
        prediction_names: Sequence[str],
        beside: Sequence[str],
        generated: bool,
        pad_id: int,
        alone: Mapping[str, Sequence[Any]],
        joins_rows: bool,
    ) -> None:
        self._alone, self._joins_rows = alone, joins_rows
        self._names, self._beside, self._generated, self._pad_id = list(prediction_names), beside, generated, pad_id
        self.is_empty = not (prediction_names or beside)
        self.can_score = bool(prediction_names) and LABEL_IDS in beside

    def tensors(self, results: Results) -> dict[str, Any]:
        """The arguments of an `EvalPrediction`."""
        kept = self._beside
        fill = self._pad_id if self._generated else IGNORE
        predictions = one_or_tuple([self._stock(results, name, fill) for name in self._names]) if self._names else None
        labels = self._stock(results, LABEL_IDS, IGNORE) if LABEL_IDS in kept else None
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

    def _stock(self, results: Results, name: str, fill: int, alone: Sequence[Any] | None = None) -> Any:
        """One output of all rows, in the structure that the stock loop gives it."""
        alone = self._alone.get(name, [None]) if alone is None else alone
        if isinstance(alone[0], list) and len(alone[0]) == 1:  # One entry a row, such as the targets of detection.
            return list(results.column(name))
        if type(alone[0]) is tuple and any(isinstance(part, list) for part in alone[0]):
            parts = enumerate(zip(*alone, strict=True))
            return tuple(self._stock(results, f"{name}.{place}", fill, part) for place, part in parts)
        if self._joins_rows and any(torch.is_tensor(own) and own.shape[:1] not in ((), (1,)) for own in alone):
            # A row of one entry may have lost that axis, as a row axis.
            return torch.cat([row if row.ndim == alone[0].ndim else row[None] for row in results.column(name)])
        try:
            return results.padded(name, fill)
        except BatchError:  # Its parts differ from row to row, as when there is one for each picture.
            return list(results.column(name))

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
