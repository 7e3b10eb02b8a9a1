"""A batch's predictions and targets, lined up and put into the form that a metric object expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from batchloom.batching.names import DETECTIONS, IGNORE
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path
from batchloom.results.chunk import PREDICTIONS, QUERIES, TARGETS, TOKEN_COUNTS, Cells, Chunk, as_cells


class Scores(NamedTuple):
    """One batch's input to the metric objects. `name` is the output that the predictions come from."""

    predictions: Cells
    targets: Cells
    token_counts: Ints | None
    name: str
    may_be_logits: bool
    loss_form: str | None
    marks_ignored: bool = True
    queries: Cells | None = None

    def attach(self, chunk: Chunk) -> None:
        """Put these into the chunk, so that a resumed run can feed its metrics without the model."""
        chunk.columns |= {PREDICTIONS: self.predictions, TARGETS: self.targets}
        if self.token_counts is not None:
            counts = torch.from_numpy(self.token_counts.copy())
            chunk.columns[TOKEN_COUNTS] = Ragged(counts, Layout.uniform(len(counts), ()))
        if self.queries is not None:
            chunk.columns[QUERIES] = self.queries
        chunk.notes["scores"] = dict(zip(self._fields[3:-1], self[3:-1], strict=True))

    @classmethod
    def read(cls, columns: Mapping[Path, Any], notes: Mapping[str, Any]) -> Scores:
        counts = columns[TOKEN_COUNTS].values.numpy() if TOKEN_COUNTS in columns else None
        return cls(columns[PREDICTIONS], columns[TARGETS], counts, queries=columns.get(QUERIES), **notes["scores"])


def vector_size_of(scores: Scores) -> int:
    """How many targets each row has, if they are one vector (several labels or outputs) and not one a token; or 0."""
    predictions, targets, token_counts = scores[:3]
    if not (isinstance(predictions, Ragged) and isinstance(targets, Ragged) and predictions.values.is_floating_point()):
        return 0
    shapes = targets.layout.shapes
    if shapes.shape[1] != 1 or predictions.layout.ndim != 1 or (shapes != shapes[0]).any() or shapes[0, 0] < 2:
        return 0
    as_many_as_tokens = token_counts is not None and (token_counts == shapes[:, 0]).all()
    return 0 if as_many_as_tokens and not targets.values.is_floating_point() else int(shapes[0, 0])


def pair_up(scores: Scores, vector_size: int) -> tuple[Any, Any] | None:
    """Tensors with one entry a scored position if the two line up, and otherwise lists with one entry a row."""
    predictions, targets = scores[:2]
    if isinstance(predictions, Ragged) and isinstance(targets, Ragged):
        ours, theirs = predictions.layout.shapes, targets.layout.shapes
        if theirs.shape[1] > 1 and np.array_equal(ours[:, 1:], theirs):  # Over an image, torch has the classes first.
            predictions = as_cells([predictions[row].movedim(0, -1) for row in range(len(ours))])
        elif theirs.shape[1] > 2 and np.array_equal(ours, theirs) and (theirs == theirs[0]).all():  # Whole images.
            return predictions.pad(), targets.pad()
        if isinstance(predictions, Ragged) and (pair := _positions(predictions, targets)) is not None:
            guesses, wanted = pair
            if vector_size and (theirs == vector_size).all():
                guesses, wanted = guesses.view(-1, vector_size), wanted.view(-1, vector_size)
            scored = (wanted != IGNORE) | (not scores.marks_ignored)
            scored = scored.any(1) if scored.ndim > 1 else scored
            return (guesses[scored], wanted[scored]) if scored.any() else None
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


class MetricInputs:
    """`got_probabilities` is what the first predictions looked like, if their name left it open."""

    def __init__(self) -> None:
        self.got_probabilities: bool | None = None

    def prepare(
        self, metric: Any, scores: Scores, guesses: torch.Tensor, wanted: torch.Tensor, as_one_row: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`guesses` and `wanted` have one entry a scored position."""
        if _is_perplexity(metric) and guesses.ndim == 2:  # It takes logits, for rows of positions.
            if scores.may_be_logits and "logit" not in scores.name:
                guesses = self._probabilities(guesses, scores.name, exclusive=True).log()
            return (guesses if guesses.dtype == torch.float64 else guesses.float())[None], wanted.long()[None]
        width = _option(metric, "num_labels") or _option(metric, "num_outputs") or 1
        if width > 1 and guesses.shape == wanted.shape:
            guesses, wanted = guesses.reshape(-1, width), wanted.reshape(-1, width)
        if scores.may_be_logits and guesses.is_floating_point():
            guesses, wanted = self._for_metric(metric, guesses, wanted, scores.name, scores.loss_form)
        if sums_numbers(metric):
            guesses, wanted = guesses.double(), wanted.double()
        if as_one_row and width == 1:
            guesses, wanted = guesses.movedim(0, -1)[None], wanted[None]
        return guesses, wanted

    def _for_metric(
        self, metric: Any, scores: torch.Tensor, targets: torch.Tensor, name: str, loss_form: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores = scores if scores.dtype == torch.float64 else scores.float()
        kinds = [kind for part in _parts(metric) for kind in type(part).__mro__]
        modules = {kind.__module__.rpartition(".")[0] for kind in kinds}
        classifies = "torchmetrics.classification" in modules
        if scores.ndim == targets.ndim + 1 and scores.shape[-1] == 1:
            scores = scores[..., 0]
        if "torchmetrics.regression" in modules:
            return scores, targets
        if scores.ndim == targets.ndim + 1 and not targets.is_floating_point():
            scores = self._probabilities(scores, name, exclusive=True)
            if classifies and scores.shape[-1] == 2 and any(k.__name__.startswith("Binary") for k in kinds):
                return scores[..., 1], targets
            # A question with fewer choices than the metric has classes: the absent ones can never win.
            absent = (_option(metric, "num_classes") or 0) - scores.shape[-1]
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
            if self.got_probabilities is None:
                self.got_probabilities = look
            if self.got_probabilities and not look:
                raise BatchError(
                    "held probabilities in the first batch, but does not now. If it holds logits, return it from the "
                    "step under the name 'logits'.",
                    field=name,
                )
            if self.got_probabilities:
                return scores
        return scores.softmax(-1) if exclusive else scores.sigmoid()


def _parts(metric: Any) -> list[Any]:
    """The metric and, for a collection or a wrapper, those inside it."""
    return list(metric.modules()) if isinstance(metric, torch.nn.Module) else [metric]


def _option(metric: Any, name: str) -> Any:
    return (
        next((value for part in _parts(metric) if (value := vars(part).get(name))), None)
        if hasattr(metric, "__dict__")
        else None
    )


def require_corners(metric: Any, scores: Scores) -> None:
    if scores.name == DETECTIONS and (form := _option(metric, "box_format")) not in (None, "xyxy"):
        raise BatchError(f"its boxes are corners, but the metric has box_format={form!r}. Leave that out.", DETECTIONS)


def scores_sequences(metric: Any) -> bool:
    """Whether the metric judges a row's positions together, so that it must not get them all in one heap."""
    is_exact = any(type(part).__name__ == "MulticlassExactMatch" for part in _parts(metric))
    return is_exact or _option(metric, "multidim_average") == "samplewise"


def sums_numbers(metric: Any) -> bool:
    """These run in float64. In float32 their sums depend on the batches, and R2 of large targets loses every digit."""
    inner = [part for part in _parts(metric) if len(_parts(part)) == 1]
    return all(type(part).__module__.startswith("torchmetrics.regression") for part in inner)


def _is_perplexity(metric: Any) -> bool:
    kinds = (kind for part in _parts(metric) for kind in type(part).__mro__)
    return any(kind.__name__ == "Perplexity" and kind.__module__.startswith("torchmetrics.") for kind in kinds)
