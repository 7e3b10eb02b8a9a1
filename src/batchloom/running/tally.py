"""The running totals of an evaluation: loss, padding and batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchloom.batching.names import IDS
from batchloom.core.errors import count, warn
from batchloom.running.axes import Frame
from batchloom.running.loss import NEXT_TOKEN, RowLoss

_ROWS_NAMED = 20
_LARGEST_EXPONENT = 709


@dataclass
class Tally:
    rows: int = 0
    batches: int = 0
    real_positions: int = 0
    positions: int = 0
    truncated_rows: int = 0
    loss_sum: float = 0.0
    loss_weight: float = 0.0
    scores_language: bool = False
    is_cross_entropy: bool = True
    window: tuple[int, int] | None = None
    windowed_rows: int = 0
    nonfinite_rows: int = 0
    first_nonfinite_rows: list[int] = field(default_factory=list)

    def add(self, frame: Frame, row_ids: Sequence[int], loss: RowLoss | None) -> None:
        self.rows += frame.num_rows
        self.batches += 1
        self.truncated_rows += len(frame.batch.truncated_rows)
        tokens = frame.placements.get((IDS,))
        for placement in [tokens] if tokens else [p for p in frame.placements.values() if p.widths and not p.derived]:
            real, total = placement.positions()
            self.real_positions += real
            self.positions += total
        if loss is not None:
            self.is_cross_entropy &= loss.form in ("cross-entropy", NEXT_TOKEN)
            self.scores_language |= loss.form == NEXT_TOKEN
            self.loss_sum += float(loss.sums.sum())
            self.loss_weight += float(loss.weights.sum())
            broken = (~(loss.sums + loss.weights).isfinite()).nonzero()[:, 0].tolist()
            self.nonfinite_rows += len(broken)
            self.first_nonfinite_rows = sorted(self.first_nonfinite_rows + [row_ids[p] for p in broken])[:_ROWS_NAMED]

    def metrics(self) -> dict[str, Any]:
        if self.loss_weight == 0:
            return {"loss": math.nan} if self.nonfinite_rows else {}
        loss = self.loss_sum / self.loss_weight
        if not (self.scores_language and self.is_cross_entropy):
            return {"loss": loss}
        return {"loss": loss, "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}

    def stats(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "padding": 1 - self.real_positions / self.positions if self.positions else 0.0,
            "truncated_rows": self.truncated_rows,
            "nonfinite_loss_rows": self.first_nonfinite_rows,
            "loss_weight": self.loss_weight,
            "windowed_rows": self.windowed_rows,
            "stride": self.window[1] if self.window and self.windowed_rows else None,
        }

    def report(self, states_stride: bool) -> None:
        if self.window and self.windowed_rows and states_stride:
            warn(
                f"scored {count(self.windowed_rows, 'row')} longer than the model's context by a sliding window of "
                f"{self.window[0]} tokens with a stride of {self.window[1]}. Choose another with stride=."
            )
        if self.nonfinite_rows:
            first, *others = self.first_nonfinite_rows
            rest = f" and {count(self.nonfinite_rows - 1, 'other row')}, among them {others}" if others else ""
            warn(
                f"the loss is NaN or infinite for dataset row {first}{rest}, and so the total is too. "
                "Check those rows' inputs and labels."
            )
