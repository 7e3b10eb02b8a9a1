"""The totals of an evaluation: loss, right choices, tokens, padding and batches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from batchloom.batching.names import IDS
from batchloom.core.errors import count, dataset_row, option, warn
from batchloom.core.layout import Array, Ints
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
    # Rows that ran as a tree of prefixes, and the tokens that were not computed, less those of the tree's checks.
    shared_rows: int = 0
    saved_tokens: int = 0
    # Of rows of choices: those that have a label and those that got it right, by log-probability and by its mean
    # over the characters. The sum of the log-probabilities tells a resumed run whether its model is the same.
    labelled: int = 0
    right: int = 0
    labelled_with_text: int = 0
    right_by_character: int = 0
    log_prob_sum: float | Fraction = 0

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

    def note_choices(self, row_ids: list[int], scores: Array, labels: Ints, lengths: list[list[int] | None]) -> Array:
        """`scores` is padded with minus infinity, and a row without a label has -1.

        Gives whether each row is right, plainly and by character: 1, 0, NaN, or -1 where it is not scored.
        """
        is_broken = np.isnan(scores).any(1)
        broken = np.compress(is_broken, row_ids).tolist()
        self.nonfinite_rows, self.first_nonfinite_rows = len(broken), sorted(broken)[:_ROWS_NAMED]
        self.log_prob_sum = float(scores[np.isfinite(scores)].sum())
        right = np.stack([np.where(labels >= 0, scores.argmax(1) == labels, -1.0), np.full(len(labels), -1.0)])
        for row, (own, label, characters) in enumerate(zip(scores, labels, lengths, strict=True)):
            if label >= 0 and characters is not None:
                with np.errstate(divide="ignore", invalid="ignore"):
                    right[1, row] = (own[: len(characters)] / characters).argmax() == label
        self.labelled, self.labelled_with_text = (right >= 0).sum(1).tolist()
        self.right, self.right_by_character = (right > 0).sum(1).tolist()
        return np.where(is_broken, np.nan, right)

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
        if self.labelled:
            right = {"accuracy": self.right}
            right |= {"accuracy_norm": self.right_by_character} if self.labelled_with_text == self.labelled else {}
            return {name: math.nan if self.nonfinite_rows else rows / self.labelled for name, rows in right.items()}
        if self.loss_weight == 0:
            return {"loss": math.nan} if self.nonfinite_rows else {}
        loss = float(self.loss_sum / self.loss_weight)
        if self.other_losses:
            return {"loss": loss}
        return {"loss": loss, "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}

    def stats(self, window: tuple[int, int] | None, scores_language: bool) -> dict[str, Any]:
        tokens = {"tokens": self.real_positions, "computed_tokens": self.real_positions - self.saved_tokens}
        return (tokens if scores_language else {}) | {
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
            what = "a choice's log_prob" if self.log_prob_sum or self.labelled else "the loss"
            warn(
                f"{what} is NaN or infinite for {_named(self.first_nonfinite_rows, self.nonfinite_rows)}, and so the "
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
