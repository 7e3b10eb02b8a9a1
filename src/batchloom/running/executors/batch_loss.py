"""A batch's loss by row: by a known formula, by replaying the model's own, or else from each row alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.core.errors import BatchError, dataset_row, option, warn
from batchloom.core.model import ModelInfo
from batchloom.running.executors.base import CannotBatchError, CoupledLossError
from batchloom.running.executors.loss_kind import LossKind, Trial, find_kind, is_mean_of_rows, unlike_pair
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.scoring.loss import (
    GIVEN,
    OF_THE_BATCH,
    OWN,
    REPLAYED,
    RowLoss,
    Terms,
    batch_value,
    copies_input,
    rounding_of,
    row_loss,
)
from batchloom.running.scoring.replay import LossRecorder
from batchloom.running.unbatch.axes import BatchAxes

# As a share of the loss: what two runs of the same rows may differ by, in float32 and in less.
_ROUNDING, _COARSE_ROUNDING = 2e-4, 0.03


class BatchLoss:
    """Splits each batch's loss into its rows', and runs the step again where it must learn what kind of loss it is.

    Args:
        run: Runs the step once more, and gives its terms.
        is_coarse: Says whether the model computes in less than float32.
        is_stock: The loss is that of a transformers model, whose known formulas are means of the scored labels.

    Attributes:
        sample: Gives a few rows from across the data, the same on every rank, for experiments.
        is_of_the_batch: Each row gets its batch's loss, since it has none of its own.
    """

    def __init__(
        self,
        model: ModelInfo,
        collator: CollatorInfo,
        run: Callable[[PreparedBatch], Terms],
        is_coarse: Callable[[], bool],
        is_stock: bool,
    ) -> None:
        self._run, self._is_coarse, self._is_stock, self._objective = run, is_coarse, is_stock, collator.objective
        self._may_differ_in_length, self._may_record = model.is_encoder_decoder, not model.is_compiled
        self._may_assume_loss: bool | None = None
        self._first_row: dict[bool, int] = {}
        self.sample: Callable[[], PreparedBatch] | None = None
        self.is_of_the_batch = False
        self._kind: LossKind | None = None
        self._is_experimenting = self._is_by_formula = False
        # What every row weighs, or 0 where each weighs as its scored labels. While all rows have as many labels, the
        # two come to the same. `_usual` is then one of those rows, and its weight.
        self._row_weight: float | None = None
        self._usual: tuple[PreparedBatch, float] | None = None

    def recorder(self, batch: Batch) -> LossRecorder | None:
        """What the step must run inside, if anything."""
        kind = self._kind or LossKind(replays=self._is_experimenting)
        is_wanted = (
            kind.replays
            and not self.is_of_the_batch
            and self._may_record
            and (batch.packing is None or batch.num_rows == 1)
        )
        return LossRecorder(batch, kind.over_tokens) if is_wanted else None

    def of(self, terms: Terms, batch: PreparedBatch) -> RowLoss | None:
        if not self._has_loss(terms, batch):
            return None
        loss = row_loss(terms, batch.batch)
        # A loss that only a formula gave never depends on the batch.
        if self.is_of_the_batch and (OWN in terms or GIVEN in terms):
            ones = torch.ones(len(batch), dtype=torch.float64)
            sums, weights = loss[:2] if loss and loss.form in (GIVEN, OWN) else (batch_value(terms) * ones, ones)
            return RowLoss(sums, weights, OF_THE_BATCH)
        self._is_by_formula = loss is not None and loss.by_position is not None
        if loss is None or loss.form is None:
            self.examine(batch)
            if self.recorder(batch.batch) is not None and REPLAYED not in terms:
                loss = row_loss(self._run(batch), batch.batch)
        is_alone = batch.is_alone or (len(batch) == 1 and not batch.axes.padded_groups and batch.batch.packing is None)
        if (loss is None or loss.form is None) and not is_alone:
            reason = f"the loss cannot be split into its rows' (to run in batches, pass {option('loss')})"
            raise CannotBatchError(reason, needs_alone=batch.batch.packing is None)
        if loss is not None and OWN in terms and self._row_weight is None and loss.weights.any():
            self._find_weights(terms, loss, batch)
        return self._weighed(loss)

    def of_probe(self, terms: Terms, batch: PreparedBatch) -> RowLoss | None:
        loss = row_loss(terms, batch.batch) if terms else None
        return None if loss is None or self.is_of_the_batch else self._weighed(loss)

    def _weighed(self, loss: RowLoss | None) -> RowLoss | None:
        return loss.evenly(self._row_weight) if loss is not None and self._row_weight else loss

    # Experiments.

    def examine(self, batch: PreparedBatch) -> None:
        """Find out what the loss is, if that is not known yet. Raises `CoupledLossError` if rows have none alone."""
        if self.is_of_the_batch or (self._is_stock and self._is_by_formula):
            return
        if self._kind is None:
            self._is_experimenting = True
            kind = None if self.sample is None else find_kind(self._attempt, self.sample())
            self._kind = kind or find_kind(self._attempt, batch) or LossKind()
            self._row_weight = 1.0 if self._kind.is_sum else self._row_weight
        if self._kind.couples_rows:
            raise CoupledLossError

    def _attempt(self, batch: PreparedBatch) -> Trial | None:
        try:
            terms = self._run(batch)
        except Exception:
            return None
        return self._trial(terms, batch) if OWN in terms or GIVEN in terms else None

    def _trial(self, terms: Terms, batch: PreparedBatch) -> Trial:
        rounding = _COARSE_ROUNDING if self._is_coarse() or rounding_of(terms) > _ROUNDING else _ROUNDING
        return Trial(batch_value(terms), rounding, row_loss(terms, batch.batch), terms.get(REPLAYED))

    def _find_weights(self, terms: Terms, loss: RowLoss, batch: PreparedBatch) -> None:
        """Tell a mean of rows from a mean of scored labels, before rows with unequal numbers of them are added up."""
        labels = batch.batch.get(LABELS)
        is_known = loss.form == OWN or (self._is_stock and self._is_by_formula)
        if is_known or not torch.is_tensor(labels) or labels.ndim < 2:
            self._row_weight = 0.0
            return
        weight = 1.0 if self._usual is None else self._usual[1]
        is_of_rows = self._is_mean_of_rows(self._trial(terms, batch)._replace(rows=loss), batch)
        if is_of_rows is None:
            others = [self._usual[0]] if self._usual else [] if self.sample is None else [self.sample()]
            if (pair := unlike_pair(batch, *others)) is None:
                self._usual = self._usual or (batch.unpadded([int(loss.weights.argmax())]), float(loss.weights.max()))
                return
            is_of_rows = (trial := self._attempt(pair)) is not None and self._is_mean_of_rows(trial, pair)
        self._row_weight = weight if is_of_rows else 0.0

    def _is_mean_of_rows(self, trial: Trial, batch: PreparedBatch) -> bool | None:
        if trial.rows is not None:  # They come from the same pass, so they differ by less rounding.
            return is_mean_of_rows(trial._replace(rounding=trial.rounding / 4), [trial.rows])
        alone = (self._attempt(batch.unpadded([position])) for position in range(len(batch)))
        return is_mean_of_rows(trial, [row.rows for row in alone if row is not None and row.rows is not None])

    # Whether there is a loss.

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
        seen = share((self._first_row, self._row_weight, self._row_weight or (self._usual and self._usual[1])))
        self._first_row = {has: row for theirs, _, _ in seen for has, row in theirs.items()}
        self._refuse_partial_loss()
        if any(even for _, even, _ in seen) and len({weight for _, _, weight in seen if weight}) > 1:
            raise BatchError(f"the loss is a mean of rows, which not every rank could see. Pass {option('loss')}.")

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
