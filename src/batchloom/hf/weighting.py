"""Equal weight for every scored token of an optimiser step, across its batches and its ranks.

The stock trainer leaves this to models that take `num_items_in_batch`, which many take and ignore. Here each batch's
loss is a plain mean, and is scaled by the batch's share of the step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from batchloom.batching.names import IDS, IGNORE, LABELS, PLACES
from batchloom.batching.objectives.base import Objective
from batchloom.core.adapters import swapped
from batchloom.core.errors import warn
from batchloom.core.model import shifts_labels
from batchloom.core.tree import map_leaves
from batchloom.distributed.collectives import gather
from batchloom.hf.subclasses import has_own_loss, uses_xla


class LabelCounter:
    """Counts the terms of the mean in a batch's loss."""

    def __init__(self, trainer: Any) -> None:
        self._names, self._device = ("shift_labels", LABELS, *trainer.label_names), trainer.args.device
        objective, self._is_asked = getattr(trainer.data_collator, "objective", None), has_own_loss(trainer)
        self._shifts = bool(objective.shift) if isinstance(objective, Objective) else shifts_labels(trainer.model)

    def scored(self, batch: Mapping[str, Any]) -> int:
        name = next((name for name in self._names if torch.is_tensor(batch.get(name))), None)
        if name is None and PLACES in batch:
            return len(batch[PLACES])
        if name is None:
            return next((len(value) for value in batch.values() if torch.is_tensor(value) and value.ndim), 1)
        labels, ids, shifts = batch[name], batch.get(IDS), self._shifts
        scored = labels != IGNORE
        if shifts is None:  # Of a plain module, only the labels can tell: a causal model's copy its inputs.
            shifts = torch.is_tensor(ids) and labels.shape == ids.shape and bool((labels == ids)[scored].all())
        return int((scored[:, 1:] if shifts and name == LABELS and labels.ndim == 2 else scored).sum())

    def num_items(self, count: int) -> torch.Tensor | None:
        """The user's own loss may need `num_items_in_batch`. Without it, a model takes the mean by itself."""
        return torch.tensor(max(count, 1), device=self._device) if self._is_asked else None


def shares_of(
    trainer: Any, counter: LabelCounter, batches: Sequence[Any]
) -> dict[int, tuple[torch.Tensor | None, float]]:
    """By each batch's `id`: its `num_items`, and the factor for its mean loss given that the ranks are averaged."""
    counts = list(map(counter.scored, batches))
    weights = [count * getattr(batch, "weight", 1) for batch, count in zip(batches, counts, strict=True)]
    total, ranks = int(sum(weights)), trainer.args.world_size
    if ranks > 1 and batches:
        total = int(trainer.accelerator.reduce(torch.tensor(total, device=trainer.args.device), "sum"))
    if batches and not total and not trainer.state.global_step:
        warn("the first step has no label to learn from. Text needs a completion, or messages of the assistant's.")
    return {
        id(batch): (counter.num_items(count), weight * ranks / max(total, 1))
        for batch, count, weight in zip(batches, counts, weights, strict=True)
    }


def _on_one_device(trainer: Any) -> AbstractContextManager[Any]:
    """`DataParallel` cannot cut a pack or a count, and weighs its parts alike however many tokens each has."""
    wrappers = (trainer.model_wrapped, *trainer.model_wrapped.children())  # `torch.compile` may be around it.
    parallel = next((module for module in wrappers if isinstance(module, torch.nn.DataParallel)), None)
    if parallel is None:
        return nullcontext()
    if len(parallel.device_ids) > 1 and not trainer.state.global_step:
        warn(
            f"training uses one of the {len(parallel.device_ids)} GPUs, since DataParallel can neither cut a pack nor "
            "weigh tokens equally. To use them all, launch with torchrun or accelerate launch."
        )
    return swapped(parallel, device_ids=[])  # It then calls its module, under the same mixed precision.


def _with_uneven_gathers(trainer: Any) -> AbstractContextManager[Any]:
    """Under a budget the ranks have different numbers of rows, and trl's step gathers a value for each."""
    even = trainer.accelerator.gather

    def uneven(_: Any, leaf: Any) -> Any:
        if not (torch.is_tensor(leaf) and leaf.ndim):
            return even(leaf)
        return torch.stack(rows) if (rows := gather(leaf)) else leaf

    if trainer.args.world_size == 1 or uses_xla(trainer):
        return nullcontext()
    return swapped(trainer.accelerator, gather=lambda tensor: map_leaves(uneven, tensor))


def weighted_step(trainer: Any, step: Callable[[], Any], factor: float, compute_loss: Callable[..., Any]) -> Any:
    """Run the stock trainer's step with its own scaling turned off, and this loss times `factor`."""

    def scaled(*args: Any, **kwargs: Any) -> Any:
        returned = compute_loss(*args, **kwargs)
        loss, *rest = returned if isinstance(returned, tuple) else (returned,)
        loss = loss * factor if factor else loss.nan_to_num() * 0  # A mean of nothing is NaN.
        return (loss, *rest) if rest else loss

    with (
        _on_one_device(trainer),
        _with_uneven_gathers(trainer),
        swapped(trainer, compute_loss=scaled, current_gradient_accumulation_steps=1),
        swapped(trainer.args, gradient_accumulation_steps=1, average_tokens_across_devices=False),
    ):
        return step()
