"""Comparing a row's results in its batch with its results alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.core.compare import agree, difference, is_half


def sees_padding(batched: Any, alone: Any, with_other_padding: Callable[[], Any], half: bool) -> bool:
    if not agree(batched, alone, half):
        return True
    if not (half or is_half(batched)):
        return False
    # In half precision a leak is as small as the rounding between shapes. At one shape there is no such noise, so
    # other contents in the padding change nothing in a sound model. One that finds its padding by the pad id is
    # sound too, and changes far more than it differs from the row alone.
    gap = difference(batched, alone)
    return gap > 0 and 0 < difference(batched, with_other_padding()) <= 8 * gap


def refill_padding(batch: Batch) -> Batch:
    """The batch with other values in the padding of its ids and float inputs, taken from its own real ones."""
    changed = batch.to(copy=True)
    for path, (tensor, placement) in changed.placements().items():
        if path[-1] == IDS or (tensor.is_floating_point() and placement.pad == 0):
            real = torch.from_numpy(placement.mask())
            others = tensor[real & (tensor != placement.pad)]
            if len(others):
                tensor[~real] = others[len(others) // 2]
    return changed
