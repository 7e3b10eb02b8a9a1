"""What a model's loss is, found by running a few rows alone, together and twice over."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchloom.batching.names import IDS
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.scoring.loss import RowLoss, label_counts
from batchloom.running.scoring.replay import Replayed


class Trial(NamedTuple):
    """A batch's loss, and its rows' if they are known. `rounding` is by what share it may differ from an equal one."""

    loss: float
    rounding: float
    rows: RowLoss | None
    replayed: Replayed | None

    def is_near(self, other: float) -> bool:
        return math.isclose(self.loss, other, rel_tol=self.rounding, abs_tol=self.rounding / 100) or (
            math.isnan(self.loss) and math.isnan(other)
        )


class LossKind(NamedTuple):
    """What `find_kind` learnt of the loss.

    Attributes:
        couples_rows: A row's loss depends on the others in its batch, as with in-batch negatives.
        is_sum: It is a sum over rows, and not a mean.
        replays: `LossRecorder` gives each row's loss. `over_tokens` is for that.
    """

    couples_rows: bool = False
    is_sum: bool = False
    replays: bool = False
    over_tokens: frozenset[int] = frozenset()


# Runs a batch. `None` if that fails or gives no loss: the batch is not the user's, so that blames no row.
Attempt = Callable[[PreparedBatch], Trial | None]


def find_kind(attempt: Attempt, rows: PreparedBatch) -> LossKind | None:
    """`None` if these rows cannot tell, because their loss is the same however they run."""
    singles = [rows.unpadded([position]) for position in range(len(rows))]
    alone = {position: trial for position, row in enumerate(singles) if (trial := attempt(row)) is not None}
    if not alone:
        return None
    # Fewer, if so many do not fit in memory or their collator cannot join them.
    for positions in (list(alone), list(alone)[:2], list(alone)[:1]):
        once, twice = attempt(rows.take(positions)), attempt(rows.take(positions * 2))
        if once is not None and twice is not None:
            break
    else:
        return LossKind()
    # Rows that a collator joins into one sequence may see each other's tokens, but a loss for each token is their own.
    if rows.axes.is_flattened and all(trial.rows and trial.rows.by_position for trial in alone.values()):
        return LossKind()
    first = alone[positions[0]]
    if all(trial.is_near(first.loss) for trial in alone.values()):
        if len(positions) > 1 and not (once.is_near(first.loss) or once.is_near(first.loss * len(positions))):
            return LossKind(couples_rows=True)
        if twice.is_near(once.loss) and once.is_near(0):
            return None
    # Every row twice has the same padding. That leaves any mean as it is, and doubles a sum.
    if not (twice.is_near(once.loss) or twice.is_near(2 * once.loss)):
        again = attempt(rows.take(positions))
        if again is not None and again.is_near(once.loss):  # Otherwise the loss is random.
            return LossKind(couples_rows=True)
    is_sum = twice.is_near(2 * once.loss) and not twice.is_near(once.loss)
    replays = [trial.replayed for trial in alone.values() if trial.replayed is not None]
    if len(replays) < len(alone) or once.replayed is None or twice.replayed is None:
        return LossKind(is_sum=is_sum)
    # A replay cannot see a number of rows or of labels that the model holds as a plain number, but two copies show it.
    position = max(alone, key=lambda position: abs(alone[position].loss) if math.isfinite(alone[position].loss) else 0)
    pair = attempt(rows.unpadded([position, position]))
    if pair is None or pair.replayed is None or not all(map(alone[position].is_near, pair.replayed.losses.tolist())):
        return LossKind(is_sum=is_sum)
    widths = [singles[position].axes.widths.get(((IDS,), 0)) for position in alone]
    by_call = zip(*(replayed.classes for replayed in replays), strict=False)
    over_tokens = frozenset(number for number, classes in enumerate(by_call) if list(classes) == widths)
    return LossKind(is_sum=is_sum, replays=True, over_tokens=over_tokens)


def unlike_pair(*batches: PreparedBatch) -> PreparedBatch | None:
    """Of these batches' rows with labels, one with the fewest and one with the most, unless all have as many."""
    rows = [(count, rows, at) for rows in batches for at, count in enumerate(label_counts(rows.batch)) if count]
    if len({count for count, _, _ in rows}) < 2:
        return None
    (_, first, low), (_, second, high) = (extreme(rows, key=lambda row: row[0]) for extreme in (min, max))
    return first.take([low, high]) if first is second else first.unpadded([low]).after(second, high)


def is_mean_of_rows(trial: Trial, rows: list[RowLoss]) -> bool | None:
    """Whether the loss is a mean of rows, not of scored labels. `None` if the two cannot be told apart here."""
    sums = np.array([value for part in rows for value in part.sums.tolist()])
    weights = np.array([value for part in rows for value in part.weights.tolist()])
    if (weights > 0).sum() < 2:
        return None
    of_rows = trial.is_near((sums[weights > 0] / weights[weights > 0]).mean())
    return None if of_rows == trial.is_near(sums.sum() / weights.sum()) else of_rows
