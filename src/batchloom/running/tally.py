"""The running totals of an evaluation: loss, padding and batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchloom.batching.names import IDS
from batchloom.core.errors import count, warn
from batchloom.running.axes import Frame
from batchloom.running.loss import RowLoss

_ROWS_NAMED = 20


@dataclass
class Tally:
    rows: int = 0
    batches: int = 0
    real_positions: int = 0
    positions: int = 0
    truncated_rows: int = 0
    loss_sum: float = 0.0
    loss_weight: float = 0.0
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
            self.loss_sum += float(loss.sums.sum())
            self.loss_weight += float(loss.weights.sum())
            broken = (~(loss.sums + loss.weights).isfinite()).nonzero()[:, 0].tolist()
            self.nonfinite_rows += len(broken)
            self.first_nonfinite_rows = sorted(self.first_nonfinite_rows + [row_ids[p] for p in broken])[:_ROWS_NAMED]

    def metrics(self) -> dict[str, Any]:
        if self.loss_weight == 0:
            return {"loss": math.nan} if self.nonfinite_rows else {}
        return {"loss": self.loss_sum / self.loss_weight}

    def stats(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "padding": 1 - self.real_positions / self.positions if self.positions else 0.0,
            "truncated_rows": self.truncated_rows,
            "nonfinite_loss_rows": self.first_nonfinite_rows,
        }

    def report(self) -> None:
        if self.nonfinite_rows:
            first, *others = self.first_nonfinite_rows
            rest = f" and {count(self.nonfinite_rows - 1, 'other row')}, among them {others}" if others else ""
            warn(
                f"the loss is NaN or infinite for dataset row {first}{rest}, and so the total is too. "
                "Check those rows' inputs and labels."
            )
