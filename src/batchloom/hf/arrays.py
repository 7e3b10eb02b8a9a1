"""Results as the padded arrays that code written for the stock trainer expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import EvalPrediction

from batchloom.batching.names import IGNORE
from batchloom.core.tree import Path, map_leaves
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, one_or_tuple
from batchloom.results.results import Results
from batchloom.running.outputs import is_empty


class Arrays:
    """Padding is -100, but in token ids that will be decoded it is `pad_id`.

    Args:
        beside: The step's other outputs. A column of the dataset may have the name of one that is not among them.
    """

    def __init__(self, prediction_names: Sequence[str], beside: Sequence[str], generated: bool, pad_id: int) -> None:
        self._names, self._beside, self._generated, self._pad_id = prediction_names, beside, generated, pad_id
        self.can_score = bool(prediction_names) and LABEL_IDS in beside

    def tensors(self, results: Results) -> dict[str, Any]:
        """The arguments of an `EvalPrediction`."""
        kept = self._beside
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
