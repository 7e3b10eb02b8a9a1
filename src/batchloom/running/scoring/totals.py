"""The totals of an evaluation: loss, padding and batches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from batchloom.batching.names import IDS
from batchloom.core.errors import count, dataset_row, option, warn
from batchloom.running.scoring.loss import NEXT_TOKEN, RowLoss
from batchloom.running.unbatch.axes import BatchAxes

_ROWS_NAMED, _OTHER_ROWS_NAMED = 20, 5
_LARGEST_EXPONENT = 709
# The key of a batch's totals among its notes, which are part of the stored format.
TOTALS = "tally"


@dataclass
class Totals:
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
    unscored_rows: int = 0
    first_unscored_rows: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls, inputs: BatchAxes, loss: RowLoss | None, scores_language: bool, window: tuple[int, int] | None
    ) -> Totals:
        totals = cls(inputs.num_rows, 1, truncated_rows=len(inputs.batch.truncated_rows))
        tokens = inputs.placements.get((IDS,))
        for placement in [tokens] if tokens else [p for p in inputs.placements.values() if p.widths and not p.derived]:
            real, total = placement.positions()
            totals.real_positions += real
            totals.positions += total
        if window is not None and tokens is not None:
            totals.windowed_rows = int((tokens.layout.shapes[:, 0] > window[0]).sum())
        if loss is not None:
            totals.loss_sum, totals.loss_weight = float(loss.sums.sum()), float(loss.weights.sum())
            is_language = loss.form == NEXT_TOKEN or (scores_language and loss.form == "cross-entropy")
            totals.other_losses = int(not is_language and totals.loss_weight != 0)
            if not math.isfinite(totals.loss_sum + totals.loss_weight):
                broken = (~(loss.sums + loss.weights).isfinite()).nonzero()[:, 0].tolist()
                totals.nonfinite_rows = len(broken)
                totals.first_nonfinite_rows = sorted((inputs.batch.row_ids or [])[place] for place in broken)[
                    :_ROWS_NAMED
                ]
        return totals

    def note_unscored(self, row_ids: list[int]) -> None:
        self.unscored_rows, self.first_unscored_rows = len(row_ids), sorted(row_ids)[:_ROWS_NAMED]

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def add(self, batch: Mapping[str, Any]) -> None:
        """Add a batch's `to_json()`."""
        for name, value in batch.items():
            exact = Fraction(value) if isinstance(value, float) and math.isfinite(value) else value
            setattr(self, name, getattr(self, name) + exact)
        self.first_nonfinite_rows = sorted(self.first_nonfinite_rows)[:_ROWS_NAMED]
        self.first_unscored_rows = sorted(self.first_unscored_rows)[:_ROWS_NAMED]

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
                f"{unstated_window[0]} tokens with a stride of {unstated_window[1]}. "
                f"Choose another with {option('stride')}."
            )
        if self.nonfinite_rows:
            warn(
                f"the loss is NaN or infinite for {_named(self.first_nonfinite_rows, self.nonfinite_rows)}, and so the "
                "total is too. Check those rows' inputs and labels."
            )
        if self.unscored_rows:
            warn(
                f"log_prob is NaN for {_named(self.first_unscored_rows, self.unscored_rows)}, since no token is left "
                f"to score. Check those rows' labels and masks, or raise {option('max_length')} if they were cut."
            )


def _named(first_rows: list[int], total: int) -> str:
    first, *others = first_rows
    named = "; ".join(map(dataset_row, others[:_OTHER_ROWS_NAMED]))
    return dataset_row(first) + (f" and {count(total - 1, 'other row')} ({named})" if others else "")
