"""The terms of a batch's loss: the model's own, the user's, or each known formula at each position."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.base import shifted
from batchloom.batching.objectives.causal import CausalLM
from batchloom.running.forward import StepError

LossFunction = Callable[[Any, Batch], tuple[Any, Any]]
Terms = dict[str, Any]

# Up to this many classes, logits are widened to float64. For a vocabulary that would double the largest tensor.
_DOUBLE_UP_TO = 1024
_IN_A_PACK = "A pack holds its rows end to end; each starts where position_ids is 0. Add up by row, or do not pack."
_SLICE_ELEMENTS = 2**22
LOSS_NAMES = ("loss", "loss_weight", "log_prob", "token_log_probs")
NEXT_TOKEN = CausalLM.loss_form
OWN, GIVEN, SCORED = "own", "given", "scored"


def loss_terms(
    returned: Any,
    outputs: Mapping[str, Any],
    batch: Batch,
    function: LossFunction | None,
    objective: Any,
    shifts: bool = False,
) -> Terms:
    """On the device, without waiting for it: the model's own loss, and each known loss that the shapes allow."""
    if function is not None:
        return {GIVEN: _call(function, returned, batch)}
    own, logits, labels = outputs.get("loss"), outputs.get("logits"), batch.get(LABELS)
    terms: Terms = {} if own is None else {OWN: torch.as_tensor(own)}
    if not torch.is_tensor(labels) or (len(labels) != batch.num_rows and batch.packing is None):
        return terms
    declared = objective.targets(batch) if hasattr(objective, "targets") else None
    real = _real_labels(batch) if declared is None else declared != IGNORE
    if own is not None:
        terms[SCORED] = real
        if shifts and declared is None and real.ndim == 2 and not terms[OWN].ndim:  # A row's first label is no target.
            terms[SCORED] = real & (torch.arange(real.shape[1], device=real.device) > 0)
    if torch.is_tensor(logits) and logits.is_floating_point():
        logits = logits.unsqueeze(0) if logits.ndim == 0 else logits
        labels, real = labels.to(logits.device), real.to(logits.device)
        if declared is None:
            terms.update(_known_losses(logits, labels, real, checked=own is not None))
        elif logits.shape[:-1] == declared.shape:
            losses = -log_probabilities(logits, declared.to(logits.device), log_normaliser(logits))
            terms[getattr(objective, "loss_form", "cross-entropy")] = losses, real
    return terms


def _call(function: LossFunction, returned: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    pair = function(returned, batch)
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise StepError(f"loss= must return each row's (sum, weight), but it returned a {type(pair).__name__}.")
    sums, weights = (part if torch.is_tensor(part) else torch.tensor(part, dtype=torch.float64) for part in pair)
    if sums.shape != (batch.num_rows,) or weights.shape not in (sums.shape, ()):
        raise StepError(
            f"loss= must return a sum and a weight for each of the {batch.num_rows} rows, but they have the shapes "
            f"{tuple(sums.shape)} and {tuple(weights.shape)}. "
            + (_IN_A_PACK if batch.packing else "Reduce over every axis but the first.")
        )
    return sums, weights.expand(sums.shape)


def _real_labels(batch: Batch) -> torch.Tensor:
    labels, placement = batch.placements()[(LABELS,)]
    if not labels.is_floating_point() and placement.pad == IGNORE:
        return labels != IGNORE
    real = placement.mask()
    if placement.present is not None:
        real[~placement.present] = False
    mask = torch.from_numpy(real).to(labels.device)
    return mask & (labels != IGNORE) if marks_ignored(batch) else mask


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
