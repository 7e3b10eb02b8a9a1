"""Ways in which padding could make a loss out of rows that have none alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchloom.batching.names import IDS, LABELS
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import config_value
from batchloom.running.axes import Frame
from batchloom.running.engine import Engine
from batchloom.running.failures import blame
from batchloom.running.loss import GIVEN, OWN, Terms, copies_input


class LossChecks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._labels_are_a_sequence_of_their_own = bool(config_value(engine.model, "is_encoder_decoder"))
        self._may_assume_loss: bool | None = None
        self._first_row: dict[bool, int] = {}

    def has_loss(self, terms: Terms, frame: Frame) -> bool:
        """Whether the batch has a loss. All batches with labels must agree, or the total would skip rows."""
        batch = frame.batch
        if terms and OWN not in terms and GIVEN not in terms:
            if self._may_assume_loss is None:
                self._may_assume_loss = hasattr(self._engine.objective, "targets") or not copies_input(batch)
                if not self._may_assume_loss:
                    warn("the step returns no loss, and the labels may need shifting, so none is reported. Pass loss=.")
            if not self._may_assume_loss:
                return False
        if LABELS in batch and batch.row_ids is not None:
            self._first_row.setdefault(bool(terms), batch.row_ids[self._misaligned(frame) or 0])
            self._refuse_partial_loss()
        if terms and GIVEN not in terms:
            self._refuse_misaligned(frame)
        return bool(terms)

    def join(self, share: Callable[[Any], list[Any]]) -> None:
        """Take in what every rank has seen."""
        self._first_row = {has: row for theirs in share(self._first_row) for has, row in theirs.items()}
        self._refuse_partial_loss()

    def _refuse_partial_loss(self) -> None:
        if len(self._first_row) == 2:
            raise BatchError(
                f"its batch has no loss, but that of dataset row {self._first_row[True]} has one. "
                "Check that the row's labels match its outputs in shape.",
                field=LABELS,
                row=self._first_row[False],
            )

    def _misaligned(self, frame: Frame) -> int | None:
        """The position of a row with more or fewer labels than tokens."""
        labels, tokens = frame.placements.get((LABELS,)), frame.placements.get((IDS,))
        if labels is None or tokens is None or not labels.layout.ndim == tokens.layout.ndim == 1:
            return None
        differs = labels.layout.shapes[:, 0] != tokens.layout.shapes[:, 0]
        if labels.present is not None:
            differs &= labels.present
        return int(differs.argmax()) if differs.any() else None

    def _refuse_misaligned(self, frame: Frame) -> None:
        """Such a row fails alone, but in a batch its labels are padded and seem to fit."""
        if self._labels_are_a_sequence_of_their_own or (position := self._misaligned(frame)) is None:
            return
        if frame.widths[(LABELS,), 0] != frame.widths[(IDS,), 0]:
            return
        row = frame.batch.select([position], multiple_of=1)
        try:
            has_loss = bool(self._engine.run(row).terms)
        except Exception as error:
            raise blame(self._engine.run, self._engine.model, row, error) from error
        if not has_loss:
            problem = f"has {row[LABELS].shape[1]} labels for {row[IDS].shape[1]} tokens. Fix the row."
            raise BatchError(problem, field=LABELS, position=position).locate(frame.batch.row_ids)
        self._labels_are_a_sequence_of_their_own = True
