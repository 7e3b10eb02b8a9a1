"""Feeding metric objects, and finishing all metrics."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from batchloom.batching.names import IGNORE
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, map_leaves
from batchloom.results.chunk import PREDICTIONS, TARGETS, TOKEN_COUNTS, Cells, Chunk
from batchloom.results.results import Results


class Scores(NamedTuple):
    """One batch's input to the metric objects. `name` is the output that the predictions come from."""

    predictions: Cells
    targets: Cells
    token_counts: Ints | None
    name: str
    may_be_logits: bool
    loss_form: str | None

    def attach(self, chunk: Chunk) -> None:
        """Put these into the chunk, so that a resumed run can feed its metrics without the model."""
        chunk.columns |= {PREDICTIONS: self.predictions, TARGETS: self.targets}
        if self.token_counts is not None:
            counts = torch.from_numpy(self.token_counts.copy())
            chunk.columns[TOKEN_COUNTS] = Ragged(counts, Layout.uniform(len(counts), ()))
        chunk.notes["scores"] = {"name": self.name, "may_be_logits": self.may_be_logits, "loss_form": self.loss_form}

    @classmethod
    def read(cls, columns: Mapping[Path, Any], notes: Mapping[str, Any]) -> Scores:
        counts = columns[TOKEN_COUNTS].values.numpy() if TOKEN_COUNTS in columns else None
        return cls(columns[PREDICTIONS], columns[TARGETS], counts, **notes["scores"])


class Metrics:
    """The user's metrics. Objects are cloned and reset, so the user's own keep their state."""

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise BatchError(f"metrics= takes a dict from names to metrics, but got a {type(metrics).__name__}.")
        self._all = dict(metrics.items()) if metrics is not None else {}
        self.objects: dict[str, Any] = {}
        for name, metric in self._all.items():
            if hasattr(metric, "update") and hasattr(metric, "compute") and not isinstance(metric, type):
                self.objects[name] = _fresh(metric)
            elif not callable(metric) or isinstance(metric, type):
                raise BatchError(
                    f"the metric {name!r} must be a function of the results, or an object with update() and "
                    f"compute(), but it is {metric!r}."
                )
        self._fed = False
        self._vector_size: int | None = None
        self._got_probabilities: bool | None = None

    def fresh(self) -> Metrics:
        return Metrics(self._all)

    def update(self, scores: Scores) -> None:
        """Feed one batch."""
        if self._vector_size is None:
            self._vector_size = _vector_size(scores)
        pair = _pair(scores.predictions, scores.targets, self._vector_size)
        if pair is None:
            return
        self._fed = True
        for name, metric in self.objects.items():
            guesses, wanted = pair
            if torch.is_tensor(guesses):
                width = getattr(metric, "num_labels", None) or getattr(metric, "num_outputs", None) or 1
                if width > 1 and guesses.shape == wanted.shape:
                    guesses, wanted = guesses.reshape(-1, width), wanted.reshape(-1, width)
                if scores.may_be_logits and guesses.is_floating_point():
                    guesses, wanted = self._for_metric(metric, guesses, wanted, scores.name, scores.loss_form)
            try:
                metric.update(guesses, wanted)
            except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
                raise BatchError(
                    f"the metric {name!r} refused {_describe(guesses)} as predictions and {_describe(wanted)} as "
                    f"targets: {error}\nCheck its options, or choose its inputs with predictions= and targets=.",
                    field=scores.name,
                ) from error

    def _for_metric(
        self, metric: Any, scores: torch.Tensor, targets: torch.Tensor, name: str, loss_form: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores = scores if scores.dtype == torch.float64 else scores.float()
        modules = {kind.__module__.rpartition(".")[0] for kind in type(metric).__mro__}
        classifies = "torchmetrics.classification" in modules
        if scores.ndim == targets.ndim + 1 and scores.shape[-1] == 1:
            scores = scores[..., 0]
        if "torchmetrics.regression" in modules:
            return scores, targets
        if scores.ndim == targets.ndim + 1 and not targets.is_floating_point():
            scores = self._probabilities(scores, name, exclusive=True)
            if (
                classifies
                and scores.shape[-1] == 2
                and any(k.__name__.startswith("Binary") for k in type(metric).__mro__)
            ):
                return scores[..., 1], targets
            # A question with fewer choices than the metric has classes: the absent ones can never win.
            absent = (getattr(metric, "num_classes", None) or 0) - scores.shape[-1]
            return functional.pad(scores, (0, absent)) if absent > 0 and scores.shape[-1] else scores, targets
        if scores.shape == targets.shape and loss_form == "soft cross-entropy":
            scores = self._probabilities(scores, name, exclusive=True)
            return scores, targets.argmax(-1) if classifies else targets
        if scores.shape == targets.shape and (classifies or loss_form == "binary cross-entropy"):
            is_whole = classifies and bool((targets == targets.long()).all())
            return self._probabilities(scores, name, exclusive=False), targets.long() if is_whole else targets
        return scores, targets

    def _probabilities(self, scores: torch.Tensor, name: str, exclusive: bool) -> torch.Tensor:
        """torchmetrics guesses for each batch whether it has logits. Here the guess is made once, and held to."""
        if "logit" not in name:
            look = bool(((scores >= 0) & (scores <= 1)).all())
            look = look and (not exclusive or bool(((scores.sum(-1) - 1).abs() < 0.02).all()))
            if self._got_probabilities is None:
                self._got_probabilities = look
            if self._got_probabilities and not look:
                raise BatchError(
                    "held probabilities in the first batch, but does not now. If it holds logits, return it from the "
                    "step under the name 'logits'.",
                    field=name,
                )
            if self._got_probabilities:
                return scores
        return scores.softmax(-1) if exclusive else scores.sigmoid()

    def finish(self, results: Results) -> None:
        """Add each metric to `results.metrics`. One that saw no rows has no value, and is left out."""
        for name, metric in self._all.items():
            if name in self.objects and self._fed:
                results.metrics[name] = _plain(self.objects[name].compute())
            elif name not in self.objects and len(results):
                results.metrics[name] = _plain(metric(results))


def _fresh(metric: Any) -> Any:
    clone = copy.deepcopy(metric)
    if hasattr(clone, "reset"):
        clone.reset()
    return clone.to("cpu") if isinstance(clone, torch.nn.Module) else clone


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else f"a list of {len(value)} rows"


def _vector_size(scores: Scores) -> int:
    """How many targets each row has, if they are one vector (several labels or outputs) and not one a token; or 0."""
    predictions, targets, token_counts = scores[:3]
    if not (isinstance(predictions, Ragged) and isinstance(targets, Ragged) and predictions.values.is_floating_point()):
        return 0
    shapes = targets.layout.shapes
    if shapes.shape[1] != 1 or predictions.layout.ndim != 1 or (shapes != shapes[0]).any() or shapes[0, 0] < 2:
        return 0
    return 0 if token_counts is not None and (token_counts == shapes[:, 0]).all() else int(shapes[0, 0])


def _pair(predictions: Cells, targets: Cells, vector_size: int) -> tuple[Any, Any] | None:
    """Tensors with one entry a scored position if the two line up, and otherwise lists with one entry a row."""
    if isinstance(predictions, Ragged) and isinstance(targets, Ragged):
        pair = _positions(predictions, targets)
        if pair is not None:
            scores, wanted = pair
            if vector_size and (targets.layout.shapes == vector_size).all():
                scores, wanted = scores.view(-1, vector_size), wanted.view(-1, vector_size)
            scored = (
                (wanted != IGNORE).reshape(len(wanted), -1).any(1) if wanted.numel() else wanted.new_zeros(0).bool()
            )
            return (scores[scored], wanted[scored]) if scored.any() else None
    rows = [(predictions[row], targets[row]) for row in range(len(targets)) if targets[row] is not None]
    if not rows:
        return None
    return [guess for guess, _ in rows], [_without_ignored(wanted) for _, wanted in rows]


def _positions(predictions: Ragged, targets: Ragged) -> tuple[torch.Tensor, torch.Tensor] | None:
    ours, theirs = predictions.layout.shapes, targets.layout.shapes
    depth = theirs.shape[1]
    if depth == 1 and ours.shape[1] == 1 and (theirs == 1).all() and (ours > 1).all():
        theirs, depth = theirs[:, :0], 0  # A class label written as a list of one.
    if targets.layout.levels or ours.shape[1] < depth or (ours[:, :depth] != theirs).any():
        return None
    inner = ours[:, depth:]
    if (inner != inner[0]).any():
        return None
    return predictions.values.view(len(targets.values), *inner[0].tolist()), targets.values


def _without_ignored(wanted: Any) -> Any:
    return wanted[wanted != IGNORE] if torch.is_tensor(wanted) and wanted.ndim == 1 else wanted


def _plain(value: Any) -> Any:
    """Python numbers and lists in place of tensors, so that metrics print and serialise."""
    return map_leaves(
        lambda _, leaf: leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)) else leaf, value
    )
