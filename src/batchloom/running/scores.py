"""A batch's predictions and targets, and how they line up for a metric object."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.batching.names import IGNORE
from batchloom.core.layout import Ints, Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path
from batchloom.results.chunk import PREDICTIONS, TARGETS, TOKEN_COUNTS, Cells, Chunk, as_cells


class Scores(NamedTuple):
    """One batch's input to the metric objects. `name` is the output that the predictions come from."""

    predictions: Cells
    targets: Cells
    token_counts: Ints | None
    name: str
    may_be_logits: bool
    loss_form: str | None
    marks_ignored: bool = True

    def attach(self, chunk: Chunk) -> None:
        """Put these into the chunk, so that a resumed run can feed its metrics without the model."""
        chunk.columns |= {PREDICTIONS: self.predictions, TARGETS: self.targets}
        if self.token_counts is not None:
            counts = torch.from_numpy(self.token_counts.copy())
            chunk.columns[TOKEN_COUNTS] = Ragged(counts, Layout.uniform(len(counts), ()))
        chunk.notes["scores"] = dict(zip(self._fields[3:], self[3:], strict=True))

    @classmethod
    def read(cls, columns: Mapping[Path, Any], notes: Mapping[str, Any]) -> Scores:
        counts = columns[TOKEN_COUNTS].values.numpy() if TOKEN_COUNTS in columns else None
        return cls(columns[PREDICTIONS], columns[TARGETS], counts, **notes["scores"])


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
