"""A batch's loss by row, unless padding has made one out of rows that have none alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from batchloom.batching.names import IDS, LABELS
from batchloom.core.errors import BatchError, dataset_row, warn
from batchloom.core.model import ModelInfo
from batchloom.running.executors.base import CannotBatchError
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.scoring.loss import GIVEN, OWN, RowLoss, Terms, copies_input, row_loss
from batchloom.running.unbatch.axes import BatchAxes


class BatchLoss:
    """`run(batch)` runs the step once more, and gives its terms."""

    def __init__(self, model: ModelInfo, collator: CollatorInfo, run: Callable[[PreparedBatch], Terms]) -> None:
        self._run, self._objective = run, collator.objective
        self._may_differ_in_length = model.is_encoder_decoder
        self._may_assume_loss: bool | None = None
        self._first_row: dict[bool, int] = {}

    def of(self, terms: Terms, batch: PreparedBatch) -> RowLoss | None:
        if not self._has_loss(terms, batch):
            return None
        loss = row_loss(terms, batch.batch)
        if (loss is None or loss.form is None) and not batch.is_alone:
            reason = "the model's loss is not one that batchloom can recompute from the logits (pass loss= for speed)"
            raise CannotBatchError(reason, needs_alone=True)
        return loss

    def _has_loss(self, terms: Terms, batch: PreparedBatch) -> bool:
        """All batches with labels must agree, or the total would skip rows."""
        if terms and OWN not in terms and GIVEN not in terms:
            if self._may_assume_loss is None:
                self._may_assume_loss = hasattr(self._objective, "targets") or not copies_input(batch.batch)
                if not self._may_assume_loss:
                    warn("the step returns no loss, and the labels may need shifting, so none is reported. Pass loss=.")
            if not self._may_assume_loss:
                return False
        if LABELS in batch.batch and bool(terms) not in self._first_row:
            self._first_row[bool(terms)] = batch.row_ids[_misaligned(batch.axes) or 0]
            self._refuse_partial_loss()
        if terms and GIVEN not in terms:
            self._refuse_misaligned(batch)
        return bool(terms)

    def join(self, share: Callable[[Any], list[Any]]) -> None:
        """Take in what every rank has seen."""
        self._first_row = {has: row for theirs in share(self._first_row) for has, row in theirs.items()}
        self._refuse_partial_loss()

    def _refuse_partial_loss(self) -> None:
        if len(self._first_row) == 2:
            raise BatchError(
                f"its batch has no loss, but that of {dataset_row(self._first_row[True])} has one. "
                "Check that the row's labels match its outputs in shape.",
                field=LABELS,
                row=self._first_row[False],
            )

    def _refuse_misaligned(self, batch: PreparedBatch) -> None:
        """Such a row fails alone, but in a batch its labels are padded and seem to fit."""
        if self._may_differ_in_length or (position := _misaligned(batch.axes)) is None:
            return
        if batch.axes.widths[(LABELS,), 0] != batch.axes.widths[(IDS,), 0]:
            return
        # Another collator may itself pad a lone row's labels to its tokens, which makes it a sound row.
        row = replace(batch.unpadded([position]), rounded=None) if batch.may_cut else batch.take([position])
        try:
            has_loss, cause = bool(self._run(row)), None
        except Exception as error:
            has_loss, cause = False, error
        if not has_loss:
            labels, tokens = (batch.axes.lengths(((name,), 0))[position] for name in (LABELS, IDS))
            problem = f"has {labels} labels for {tokens} tokens. Fix the row."
            raise BatchError(problem, field=LABELS, position=position).locate(batch.row_ids) from cause
        self._may_differ_in_length = True


def _misaligned(axes: BatchAxes) -> int | None:
    """The position of a row with more or fewer labels than tokens."""
    labels, tokens = axes.placements.get((LABELS,)), axes.placements.get((IDS,))
    if labels is None or tokens is None or not labels.layout.ndim == tokens.layout.ndim == 1:
        return None
    differs = labels.layout.shapes[:, 0] != tokens.layout.shapes[:, 0]
    if labels.present is not None:
        differs &= labels.present
    return int(differs.argmax()) if differs.any() else None
