"""Each row's loss as a sum and a weight, so that the total does not depend on how rows were batched."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.core.layout import Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import map_leaves
from batchloom.running.loss import GIVEN, NEXT_TOKEN, OWN, SCORED, Terms

_MOST_ROUNDING = 5e-4


class RowLoss(NamedTuple):
    """float64, one entry a row. `form` names the formula, or is `None` where that is not known."""

    sums: torch.Tensor
    weights: torch.Tensor
    form: str | None
    by_position: tuple[torch.Tensor, torch.Tensor] | None = None  # Each position's loss, and whether it counts.


def row_loss(terms: Terms, batch: Batch) -> RowLoss | None:
    """On the host: the rows' losses, or `None` if it takes a batch of one row to know them."""
    if GIVEN in terms:
        sums, weights = terms[GIVEN]
        return RowLoss(sums.double(), weights.double(), GIVEN)
    if batch.packing is not None:
        terms = map_leaves(lambda _, leaf: _unpacked(leaf, batch), terms)
    own = terms.get(OWN)
    known = [_by_row(term[0], term[1], form) for form, term in terms.items() if form not in (OWN, SCORED)]
    if own is None:
        return known[0]
    if own.numel() == 1 and (own.ndim == 0 or batch.num_rows > 1 or known):
        closest = min(known, key=lambda loss: _gap(loss, float(own)), default=None)
        precision = torch.finfo(own.dtype).eps if own.is_floating_point() else 0
        if closest is not None and _gap(closest, float(own)) <= max(4 * precision, _tolerance(closest, float(own))):
            return closest
    scored = terms.get(SCORED, torch.ones(batch.num_rows, dtype=torch.bool))
    if own.ndim > 1 and own.shape == scored.shape:
        return _by_row(own, scored, OWN)
    if own.shape == (batch.num_rows,):
        means, form = own.double(), OWN
    elif batch.num_rows == 1:
        means, form = own.double().mean().reshape(1), None
    else:
        return None
    weights = scored.reshape(batch.num_rows, -1).sum(1).double()
    return RowLoss(torch.where(weights > 0, means * weights, 0), weights, form)


def _unpacked(tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    tokens = batch.known_placements[IDS,]
    return tokens.extract(tensor).pad() if tokens.fits(tensor) else tensor


def _by_row(losses: torch.Tensor, counts: torch.Tensor, form: str) -> RowLoss:
    rows = len(losses)
    sums = torch.where(counts, losses.double(), 0).reshape(rows, losses.numel() // rows).sum(1)
    return RowLoss(sums, counts.reshape(rows, counts.numel() // rows).sum(1).double(), form, (losses, counts))


def _tolerance(loss: RowLoss, own: float) -> float:
    """Few classes are summed in float64. A vocabulary is not, and its rounding does not shrink with the loss."""
    over_vocabulary = loss.by_position is not None and loss.by_position[0].dtype == torch.float32
    return max(1e-5, _MOST_ROUNDING / max(abs(own), 0.1) if over_vocabulary and math.isfinite(own) else 0)


def _gap(loss: RowLoss, own: float) -> float:
    """How far the batch's mean is from the model's own. With nothing to score, models give NaN or 0."""
    if not loss.weights.any():
        return 0.0 if math.isnan(own) or own == 0 else math.inf
    mean = float(loss.sums.sum() / loss.weights.sum())
    if mean == own or (math.isnan(mean) and math.isnan(own)):
        return 0.0
    gap = abs(mean - own) / max(abs(own), 0.1)
    return math.inf if math.isnan(gap) else gap


def loss_column(name: str, loss: RowLoss) -> Ragged | None:
    """One of `LOSS_NAMES` for each row, if this loss has it."""
    rows = Layout.uniform(len(loss.sums), ())
    if name in ("loss", "loss_weight"):
        return Ragged(loss.sums / loss.weights if name == "loss" else loss.weights, rows)
    if loss.by_position is None or loss.form not in ("cross-entropy", NEXT_TOKEN):
        return None
    if name == "log_prob":
        return Ragged(0 - loss.sums, rows)
    losses, counts = loss.by_position
    return Ragged(-losses[counts].float(), Layout(loss.weights.long().numpy()[:, None]))
