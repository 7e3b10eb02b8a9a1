"""Equal weight for every scored token of an optimiser step, across its batches and its ranks.

The stock trainer leaves this to models that take `num_items_in_batch`, which many take and ignore. Here each batch's
loss is a plain mean, and is scaled by the batch's share of the step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.core.hosts import swapped


def scored_count(batch: Mapping[str, Any], label_names: Sequence[str]) -> int:
    """How many terms the mean in a batch's loss has."""
    names = ("shift_labels", LABELS, *label_names)
    labels, ids = next((batch[name] for name in names if torch.is_tensor(batch.get(name))), None), batch.get(IDS)
    if labels is None:
        return next((len(value) for value in batch.values() if torch.is_tensor(value) and value.ndim), 1)
    scored = labels != IGNORE
    is_like_ids = torch.is_tensor(ids) and labels.ndim == 2 and labels.shape == ids.shape
    # Labels that copy the inputs are a causal model's, which has nothing to predict the first of them from.
    return int((scored[:, 1:] if is_like_ids and (labels == ids)[scored].all() else scored).sum())


def shares_of(trainer: Any, batches: Sequence[Any]) -> dict[int, tuple[int, float]]:
    """By each batch's `id`: its count, and the factor for its mean loss given that ranks' gradients are averaged."""
    counts = [scored_count(batch, trainer.label_names) for batch in batches]
    weights = [count * getattr(batch, "weight", 1) for batch, count in zip(batches, counts, strict=True)]
    total, ranks = int(sum(weights)), trainer.args.world_size
    if ranks > 1 and batches:
        total = int(trainer.accelerator.reduce(torch.tensor(total, device=trainer.args.device), "sum"))
    return {
        id(batch): (count, weight * ranks / max(total, 1))
        for batch, count, weight in zip(batches, counts, weights, strict=True)
    }


def weighted_step(trainer: Any, step: Callable[[torch.Tensor], Any], count: int, factor: float) -> Any:
    """Run the host's `step(num_items_in_batch)` with its own scaling turned off, and the loss times `factor`."""
    compute_loss = trainer.compute_loss

    def scaled(*args: Any, **kwargs: Any) -> Any:
        returned = compute_loss(*args, **kwargs)
        loss, *rest = returned if isinstance(returned, tuple) else (returned,)
        loss = loss * factor if factor else loss.nan_to_num() * 0  # A mean of nothing is NaN.
        return (loss, *rest) if rest else loss

    with (
        swapped(trainer, compute_loss=scaled, current_gradient_accumulation_steps=1),
        swapped(trainer.args, gradient_accumulation_steps=1, average_tokens_across_devices=False),
    ):
        return step(torch.tensor(max(count, 1), device=trainer.args.device))
