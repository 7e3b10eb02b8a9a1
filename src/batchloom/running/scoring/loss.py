"""Each row's loss as a sum and a weight, so that the total does not depend on how rows were batched.

`loss_terms` runs on the device. It gives the user's loss, or the model's own beside each known formula by position.
`row_loss` then finds the formula that agrees with the model, and adds it up by row. Other losses are replayed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.base import shifted
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError
from batchloom.core.layout import Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, map_leaves

LossFunction = Callable[[Any, Batch], tuple[Any, Any]]
Terms = dict[str, Any]

# Up to this many classes, logits are widened to float64. For a vocabulary that would double the largest tensor.
_DOUBLE_UP_TO = 1024
_IN_A_PACK = "A pack holds its rows end to end; each starts where position_ids is 0. Add up by row, or do not pack."
_SLICE_ELEMENTS = 2**22
_MOST_ROUNDING = 5e-4
_LOGITS_SEEN, _LEAST_SCALE = 64, 0.5
GREEDY = "is_greedy"
LOSS_NAMES = ("loss", "loss_weight", "log_prob", "token_log_probs", GREEDY)
NEXT_TOKEN = CausalLM.loss_form
OWN, GIVEN, REPLAYED, OF_THE_BATCH = "own", "given", "replayed", "of the batch"
# Among the terms: the scored positions at which the model finds another token likelier than the target.
MISSES = "misses"
_SCORED, _SOME_LOGITS = "scored", "some logits"
# A model's own loss may not be the objective's: BART's causal model expects labels that are shifted already, and a
# tuned prompt predicts a row's first token too.
_OTHER_TARGETS = "cross-entropy of other targets"
_NO_FORMULAS = (OWN, REPLAYED, MISSES, _SCORED, _SOME_LOGITS)
_NOT_BY_LABEL = (OWN, REPLAYED, _SOME_LOGITS)


def loss_terms(
    returned: Any,
    outputs: Mapping[str, Any],
    batch: Batch,
    function: LossFunction | None,
    objective: Any,
    shifts: bool = False,
    finds_misses: bool = False,
) -> Terms:
    """On the device, without waiting for it: the model's own loss, and each known loss that the shapes allow."""
    if function is not None:
        return {GIVEN: _call(function, returned, batch)}
    own, logits, labels = outputs.get("loss"), outputs.get("logits"), batch.get(LABELS)
    terms: Terms = {} if own is None else {OWN: torch.as_tensor(own)}
    if not torch.is_tensor(labels) or not labels.ndim:
        return terms
    joined = _joined_labels(batch)
    # Another collator may join them, as those of a graph's nodes, and leave no trace of where each row's lie.
    if joined.join_axis if joined else len(labels) != batch.num_rows and batch.packing is None:
        return terms | ({_SCORED: (labels != IGNORE)[None]} if terms and batch.num_rows == 1 else {})
    declared = objective.targets(batch) if hasattr(objective, "targets") else None
    real = _real_labels(batch) if declared is None else declared != IGNORE
    if own is not None:
        terms[_SCORED] = real
        if shifts and declared is None and real.ndim == 2 and not terms[OWN].ndim:  # A row's first label is no target.
            terms[_SCORED] = real & (torch.arange(real.shape[1], device=real.device) > 0)
    if torch.is_tensor(logits) and logits.is_floating_point():
        # A model that calls `squeeze()` loses a row axis of one.
        is_squeezed = logits.ndim == 0 or (logits.ndim == 1 and labels.shape == (1,) and len(logits) > 1)
        logits = logits.unsqueeze(0) if is_squeezed else logits
        labels, real = labels.to(logits.device), real.to(logits.device)
        if own is not None and logits.numel():
            terms[_SOME_LOGITS] = logits[(0,) * (logits.ndim - 1)][:_LOGITS_SEEN].clone()
        # Prompt tuning puts tokens of its own in front.
        has_prompt = shifts and (logits.ndim, labels.ndim) == (3, 2) and logits.shape[1] > labels.shape[1]
        if has_prompt and own is not None:
            before = logits.shape[1] - labels.shape[1], 0
            labels, real = functional.pad(labels, before, value=IGNORE), functional.pad(real, before)
            declared = None if declared is None else functional.pad(declared, before, value=IGNORE)
        if declared is None:
            terms.update(_known_losses(logits, labels, real, checked=own is not None))
        elif logits.shape[:-1] == declared.shape:
            form, normaliser = getattr(objective, "loss_form", "cross-entropy"), log_normaliser(logits)
            terms[form] = -log_probabilities(logits, declared.to(logits.device), normaliser), real
            if finds_misses:
                terms[MISSES] = real & (logits.argmax(-1) != declared.to(logits.device))
            if own is not None and form == NEXT_TOKEN:
                targets = shifted(labels.long(), has_prompt)
                terms[_OTHER_TARGETS] = -log_probabilities(logits, targets, normaliser), targets != IGNORE
    return terms


def _call(function: LossFunction, returned: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    pair = function(returned, batch)
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise BatchError(f"loss= must return each row's (sum, weight), but it returned a {type(pair).__name__}.")
    sums, weights = (part if torch.is_tensor(part) else torch.tensor(part, dtype=torch.float64) for part in pair)
    if sums.shape != (batch.num_rows,) or weights.shape not in (sums.shape, ()):
        raise BatchError(
            f"loss= must return a sum and a weight for each of the {batch.num_rows} rows, but they have the shapes "
            f"{tuple(sums.shape)} and {tuple(weights.shape)}. "
            + (_IN_A_PACK if batch.packing else "Reduce over every axis but the first.")
        )
    return sums, weights.expand(sums.shape)


def _real_labels(batch: Batch) -> torch.Tensor:
    labels, placement = batch.placed(LABELS)  # type: ignore[misc]
    if not labels.is_floating_point() and placement.pad == IGNORE:
        return labels != IGNORE
    real = placement.mask()
    if placement.present is not None and placement.join_axis is None:
        real[~placement.present] = False
    mask = torch.from_numpy(real).to(labels.device)
    return mask & (labels != IGNORE) if marks_ignored(batch) else mask


def label_counts(batch: Batch) -> list[int]:
    """How many labels each row has, where it has them in a tensor."""
    if batch.placed(LABELS) is None:
        return []
    real = _real_labels(batch) if batch.packing is None else _unpacked(_real_labels(batch), batch)
    real = joined.extract(real).pad() if (joined := _joined_labels(batch)) else real
    return real.reshape(len(real), -1).sum(1).tolist()


def marks_ignored(batch: Batch) -> bool:
    """Whether -100 in the labels means "no label". As a row's regression target, it is a number like any other."""
    labels, ids = batch[LABELS], batch.get(IDS)
    return not labels.is_floating_point() or (torch.is_tensor(ids) and labels.shape[: ids.ndim] == ids.shape)


def _known_losses(
    logits: torch.Tensor, labels: torch.Tensor, real: torch.Tensor, checked: bool
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each position's loss and whether it counts. With no loss to check against, only cross-entropy is assumed."""
    found = {}
    is_index = not labels.is_floating_point() and labels.dtype != torch.bool
    if is_index and labels.ndim > 2 and (len(logits), *logits.shape[2:]) == labels.shape:
        logits = logits.movedim(1, -1)  # Over an image, torch has the classes first.
    if is_index and labels.shape == (*logits.shape[:-1], 1) and logits.shape[-1] > 1:
        labels, real = labels[..., 0], real[..., 0]
    if is_index and logits.shape[:-1] == labels.shape and logits.shape[-1] > 1:
        targets = {"cross-entropy": torch.where(real, labels.long(), IGNORE)}
        if labels.ndim == 2 and checked:
            targets[NEXT_TOKEN] = shifted(targets["cross-entropy"], 1)
        normaliser = log_normaliser(logits)
        for form, wanted in targets.items():
            found[form] = -log_probabilities(logits, wanted, normaliser), wanted != IGNORE
    elif checked and logits.numel() == labels.numel() and logits.squeeze().shape == labels.squeeze().shape:
        scores = _widen(logits).reshape(labels.shape)
        values = labels.to(scores.dtype)
        found["squared error"] = (scores - values) ** 2, real
        found["binary cross-entropy"] = (
            functional.binary_cross_entropy_with_logits(scores, values, reduction="none"),
            real,
        )
        if labels.ndim > 1 and labels.shape[-1] > 1:
            found["soft cross-entropy"] = -values * scores.log_softmax(-1) * labels.shape[-1], real
    return found


def _widen(logits: torch.Tensor) -> torch.Tensor:
    is_small = logits.shape[-1] <= _DOUBLE_UP_TO and logits.device.type != "mps"
    return logits.double() if is_small or logits.dtype == torch.float64 else logits.float()


def log_normaliser(logits: torch.Tensor) -> torch.Tensor:
    """`logsumexp` of the last axis, a slice at a time, so that no second tensor of the logits' size is made."""
    if logits.numel() <= _SLICE_ELEMENTS:
        return _widen(logits).logsumexp(-1)
    slices = torch.split(logits.reshape(-1, logits.shape[-1]), max(_SLICE_ELEMENTS // logits.shape[-1], 1))
    return torch.cat([_widen(part).logsumexp(-1) for part in slices]).view(logits.shape[:-1])


def log_probabilities(logits: torch.Tensor, targets: torch.Tensor, normaliser: torch.Tensor) -> torch.Tensor:
    """Of each target. One that is no class gives NaN, which is then reported, where indexing would crash a GPU."""
    safe = targets.clamp(0, logits.shape[-1] - 1)
    picked = logits.gather(-1, safe.unsqueeze(-1)).squeeze(-1).to(normaliser.dtype)
    return torch.where(safe == targets, picked - normaliser, math.nan)


def copies_input(batch: Batch) -> bool:
    """Whether the labels are the input ids, as for a causal model, whose loss shifts them."""
    labels, ids = batch.get(LABELS), batch.get(IDS)
    if not (torch.is_tensor(labels) and torch.is_tensor(ids) and labels.ndim == 2 and labels.shape == ids.shape):
        return False
    scored = labels != IGNORE
    return bool(scored.sum() > 3 and (labels == ids)[scored].all())


class RowLoss(NamedTuple):
    """float64, one entry a row. `form` names the formula, or is `None` where that is not known."""

    sums: torch.Tensor
    weights: torch.Tensor
    form: str | None
    by_position: tuple[torch.Tensor, torch.Tensor] | None = None  # Each position's loss, and whether it counts.
    misses: torch.Tensor | None = None

    def evenly(self, weight: float) -> RowLoss:
        """With the same weight for every row that has a loss."""
        weights = weight * (self.weights > 0).double()
        return self._replace(sums=self.sums / self.weights.clamp(min=1) * weights, weights=weights)


def batch_value(terms: Terms) -> float:
    """The loss of the whole batch."""
    if GIVEN in terms:
        return float(terms[GIVEN][0].double().sum() / terms[GIVEN][1].double().sum())
    return float(terms[OWN].double().mean())


def rounding_of(terms: Terms) -> float:
    """By what share the model's own loss may be off, for the dtypes in which it was computed."""
    own, logits = terms.get(OWN), terms.get(_SOME_LOGITS)
    rounding = 4 * torch.finfo(own.dtype).eps if own is not None and own.is_floating_point() else 0.0
    # CUDA's autocast leaves `log_softmax` in half precision, though the loss and often the logits end as float32.
    for dtype in (torch.bfloat16, torch.float16):
        if logits is not None and torch.equal(logits.to(dtype).to(logits.dtype), logits):
            return max(rounding, torch.finfo(dtype).eps)
    return rounding


def row_loss(terms: Terms, batch: Batch) -> RowLoss | None:
    """On the CPU: the rows' losses, or `None` if it takes a batch of one row to know them."""
    if GIVEN in terms:
        sums, weights = terms[GIVEN]
        return RowLoss(sums.double(), weights.double(), GIVEN)
    if batch.packing is not None:
        terms = map_leaves(lambda _, leaf: _unpacked(leaf, batch), terms)
    if (joined := _joined_labels(batch)) and not joined.join_axis:
        terms = map_leaves(lambda path, leaf: leaf if path[0] in _NOT_BY_LABEL else _unjoined(leaf, joined), terms)
    own = terms.get(OWN)
    formulas = ((form, term) for form, term in terms.items() if form not in _NO_FORMULAS)
    known = [_by_row(term[0], term[1], form)._replace(misses=terms.get(MISSES)) for form, term in formulas]
    if own is None:
        return known[0]
    if own.numel() == 1 and (own.ndim == 0 or batch.num_rows > 1 or known):
        closest = min(known, key=lambda loss: _gap(loss, float(own)), default=None)
        gap = math.inf if closest is None else _gap(closest, float(own))
        # A replay is exact, and rounding this coarse could hide a little label smoothing.
        if closest is not None and (
            gap <= _tolerance(closest, float(own)) or (REPLAYED not in terms and gap <= rounding_of(terms))
        ):
            return (
                next(loss for loss in known if loss.form == NEXT_TOKEN) if closest.form == _OTHER_TARGETS else closest
            )
    scored = terms.get(_SCORED, torch.ones(batch.num_rows, dtype=torch.bool))
    if own.ndim > 1 and own.shape == scored.shape:
        return _by_row(own, scored, OWN)
    weights = scored.reshape(batch.num_rows, -1).sum(1).double()
    if (replayed := terms.get(REPLAYED)) is not None:
        means, form = replayed.losses.double(), REPLAYED
        weights = weights if replayed.counts is None else replayed.counts.double()
    elif own.shape == (batch.num_rows,):
        means, form = own.double(), OWN
    elif batch.num_rows == 1:
        means, form = own.double().mean().reshape(1), None
    else:
        return None
    # A row without labels may have a loss all the same, as silence has under CTC. A mean of nothing is NaN.
    weights = torch.where((weights == 0) & (means.nan_to_num(0) != 0) & (form == REPLAYED), 1, weights)
    return RowLoss(torch.where(weights > 0, means * weights, 0), weights, form)


def _unpacked(tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    tokens = batch.known_placements[IDS,]
    return tokens.extract(tensor).pad() if tokens.fits(tensor) else tensor


def _joined_labels(batch: Batch) -> Placement | None:
    """The labels' placement if they are joined, without index offsets, so that it suits any tensor of their shape."""
    labels = batch.known_placements.get((LABELS,))
    is_joined = labels is not None and labels.join_axis is not None and labels.fits(batch.get(LABELS))
    return labels.but(counts=None) if labels and is_joined else None


def _unjoined(tensor: torch.Tensor, labels: Placement) -> torch.Tensor:
    return pad_sequence(list(torch.split(tensor, labels.layout.shapes[:, 0].tolist())), batch_first=True)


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


def checked_losses(loss: RowLoss) -> dict[Path, Ragged]:
    """For the check: each row's loss, and its losses by position where they are known, since errors can cancel.

    A loss near zero is the difference of larger numbers and carries their rounding. So a constant is appended to each
    row, which keeps the relative tolerance from shrinking to nothing.
    """
    rows = len(loss.sums)
    means = functional.pad((loss.sums / loss.weights.where(loss.weights != 0, 1))[:, None], (0, 1), value=_LEAST_SCALE)
    found: dict[Path, Ragged] = {("loss",): Ragged(means.flatten(), Layout.uniform(rows, (2,)))}
    if loss.by_position is not None:
        losses, counts = (part.reshape(rows, -1) for part in loss.by_position)
        losses = functional.pad(losses, (0, 1), value=float("entropy" in str(loss.form)))
        counts = functional.pad(counts, (0, 1), value=True)
        found["loss", loss.form] = Ragged(losses[counts], Layout(counts.sum(1, keepdim=True).numpy()))
    return found


def loss_column(name: str, loss: RowLoss) -> Ragged | None:
    """One of `LOSS_NAMES` for each row, if this loss has it."""
    rows = Layout.uniform(len(loss.sums), ())
    if name in ("loss", "loss_weight"):
        return Ragged(loss.sums / loss.weights if name == "loss" else loss.weights, rows)
    if loss.by_position is None or loss.form not in ("cross-entropy", NEXT_TOKEN):
        return None
    losses, counts = (part.reshape(len(loss.sums), -1) for part in loss.by_position)
    if name == GREEDY:
        return None if loss.misses is None else Ragged(~loss.misses.reshape(counts.shape).any(1) & counts.any(1), rows)
    if name == "log_prob":
        return Ragged(0 - torch.where(counts, losses.double(), 0).sum(1), rows)
    return Ragged(-losses[counts].float(), Layout(counts.sum(1, keepdim=True).numpy()))
