"""Telling a real difference between two results from rounding."""

from __future__ import annotations

from typing import Any

import torch

from batchloom.core.tree import Children, Path, is_numbers, split_containers, split_except_numbers, walk

HALF = (torch.float16, torch.bfloat16)
# As a share of the largest value. Rounding in float32 stays ten times below the first, even in deep models.
_TOLERANCE, _HALF_TOLERANCE = 2e-4, 0.1
# A value as large as this that is equal on both sides is a mask, such as -1e9, and says nothing of the scale.
_MASK_SIZE = 1e4
_SLICE_ELEMENTS = 2**20


def difference(first: Any, second: Any) -> float:
    """The largest difference between two results, as a share of their largest value; infinite if they are unlike."""
    ours, theirs = dict(walk(first, _split)), dict(walk(second, _split))
    if ours.keys() != theirs.keys():
        return float("inf")
    return max(_leaf_difference(ours[path], theirs[path]) for path in ours)


def _split(path: Path, node: Any) -> Children:
    return None if _is_floats(node) else split_containers(path, node)


def _is_floats(value: Any) -> bool:
    return isinstance(value, float) or (is_numbers(value) and set(map(type, value)) == {float})


def _leaf_difference(first: Any, second: Any) -> float:
    if _is_floats(first) and _is_floats(second):
        first, second = torch.tensor(first), torch.tensor(second)
    if not (torch.is_tensor(first) and torch.is_tensor(second)):
        comparable = isinstance(first, (str, bytes, int, type(None), list))
        return float("inf") if comparable and first != second else 0.0
    if first.shape != second.shape:
        return float("inf")
    if torch.equal(first, second):
        return 0.0
    if not first.is_floating_point():
        return float("inf")
    # Values that are all near zero are often what is left of a sum of larger ones, and carry its rounding.
    gap, scale = 0.0, 0.01
    # A slice at a time, since each step here makes a copy, and logits over a vocabulary are large.
    for ours, theirs in zip(*(torch.split(whole.flatten(), _SLICE_ELEMENTS) for whole in (first, second)), strict=True):
        ours, theirs = ours.float(), theirs.float()
        if (unequal := (ours != theirs) & ~(ours.isnan() & theirs.isnan())).any():
            gap = max(gap, float(torch.where(unequal, ours - theirs, 0).abs().nan_to_num(float("inf")).max()))
        sizes = theirs.nan_to_num(0, 0, 0).abs()
        scale = max(scale, float(torch.where(unequal | (sizes < _MASK_SIZE), sizes, 0).max()))
    return gap / scale


def is_half(value: Any) -> bool:
    return any(torch.is_tensor(leaf) and leaf.dtype in HALF for _, leaf in walk(value, split_except_numbers))


def tolerance(half: bool) -> float:
    return _HALF_TOLERANCE if half else _TOLERANCE


def agree(first: Any, second: Any, half: bool = False) -> bool:
    return difference(first, second) <= tolerance(half or is_half(first))
