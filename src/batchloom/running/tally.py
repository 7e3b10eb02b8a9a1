"""The totals of an evaluation: loss, padding and batches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from batchloom.batching.names import IDS
from batchloom.core.errors import count, warn
from batchloom.running.axes import Frame
from batchloom.running.loss import NEXT_TOKEN
from batchloom.running.row_loss import RowLoss

_ROWS_NAMED = 20
_LARGEST_EXPONENT = 709


@dataclass
class Tally:
    """One batch's numbers, or the total of many. The loss adds up in exact fractions, so their order cannot matter."""

    rows: int = 0
    batches: int = 0
    real_positions: int = 0
    positions: int = 0
    truncated_rows: int = 0
    windowed_rows: int = 0
    loss_sum: float | Fraction = 0
    loss_weight: float | Fraction = 0
    # Batches with a loss that is not a language model's cross-entropy, and so has no perplexity.
    other_losses: int = 0
    nonfinite_rows: int = 0
    first_nonfinite_rows: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, frame: Frame, loss: RowLoss | None, scores_language: bool) -> Tally:
        tally = cls(frame.num_rows, 1, truncated_rows=len(frame.batch.truncated_rows))
        tokens = frame.placements.get((IDS,))
        for placement in [tokens] if tokens else [p for p in frame.placements.values() if p.widths and not p.derived]:
            real, total = placement.positions()
            tally.real_positions += real
            tally.positions += total
        if loss is not None:
            tally.loss_sum, tally.loss_weight = float(loss.sums.sum()), float(loss.weights.sum())
            is_language = loss.form == NEXT_TOKEN or (scores_language and loss.form == "cross-entropy")
            tally.other_losses = int(not is_language and tally.loss_weight != 0)
            if not math.isfinite(tally.loss_sum + tally.loss_weight):
                broken = (~(loss.sums + loss.weights).isfinite()).nonzero()[:, 0].tolist()
                tally.nonfinite_rows = len(broken)
                tally.first_nonfinite_rows = sorted((frame.batch.row_ids or [])[place] for place in broken)[
                    :_ROWS_NAMED
                ]
        return tally

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def add(self, batch: Mapping[str, Any]) -> None:
        """Add a batch's `to_json()`."""
        for name, value in batch.items():
            exact = Fraction(value) if isinstance(value, float) and math.isfinite(value) else value
            setattr(self, name, getattr(self, name) + exact)
        self.first_nonfinite_rows = sorted(self.first_nonfinite_rows)[:_ROWS_NAMED]

    def metrics(self) -> dict[str, Any]:
        if self.loss_weight == 0:
            return {"loss": math.nan} if self.nonfinite_rows else {}
        loss = float(self.loss_sum / self.loss_weight)
        if self.other_losses:
            return {"loss": loss}
        return {"loss": loss, "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}

    def stats(self, window: tuple[int, int] | None) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "padding": 1 - self.real_positions / self.positions if self.positions else 0.0,
            "truncated_rows": self.truncated_rows,
            "nonfinite_loss_rows": self.first_nonfinite_rows,
            "loss_weight": float(self.loss_weight),
            "windowed_rows": self.windowed_rows,
            "stride": window[1] if window and self.windowed_rows else None,
        }

    def report(self, unstated_window: tuple[int, int] | None) -> None:
        if unstated_window and self.windowed_rows:
            warn(
                f"scored {count(self.windowed_rows, 'row')} longer than the model's context by a sliding window of "
                f"{unstated_window[0]} tokens with a stride of {unstated_window[1]}. Choose another with stride=."
            )
        if self.first_nonfinite_rows:
            first, *others = self.first_nonfinite_rows
            rest = f" and {count(self.nonfinite_rows - 1, 'other row')}, among them {others}" if others else ""
            warn(
                f"the loss is NaN or infinite for dataset row {first}{rest}, and so the total is too. "
                "Check those rows' inputs and labels."
            )
