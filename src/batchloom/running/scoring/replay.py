"""Each row's loss from a model that returns only its batch's, by doing the model's own last steps again for each row.

A loss ends in reductions to one number, such as `cross_entropy(...)` or `.sum()`, and some arithmetic on those numbers.
They are recorded while the step runs. Applied to one row's part of their inputs, they give that row's loss alone.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.core.tree import map_leaves, walk

_OVER_CLASSES = {functional.cross_entropy, functional.nll_loss}
_AGAINST_TARGETS = {
    *_OVER_CLASSES,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.huber_loss,
    functional.kl_div,
    functional.l1_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
}
_OF_ONE_TENSOR = {torch.sum, torch.mean, torch.Tensor.sum, torch.Tensor.mean}


class Replayed(NamedTuple):
    """
    Attributes:
        counts: How many targets each row's largest cross-entropy scored, if the loss has one.
        classes: For each cross-entropy that the step computed, how many classes it had.
    """

    losses: torch.Tensor
    counts: torch.Tensor | None
    classes: list[int]


class _Call:
    """A reduction; or else arithmetic, whose arguments hold the calls that made its operands."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any, is_reduction: bool) -> None:
        self.function, self.args, self.kwargs, self.is_reduction = function, args, kwargs, is_reduction
        self.result = result  # While it lives, no other tensor can have its `id`.


class LossRecorder(TorchFunctionMode):
    """Run the step inside it, and then call `replay`.

    Args:
        over_tokens: The numbers of the cross-entropies whose classes are the row's tokens, as for an answer's start.
    """

    def __init__(self, batch: Batch, over_tokens: Collection[int]) -> None:
        super().__init__()
        self._rows, self._over_tokens, self._tokens = batch.num_rows, over_tokens, batch.known_placements.get((IDS,))
        self._made: dict[int, _Call] = {}
        self._entropies: list[_Call] = []
        self._counts: dict[int, list[torch.Tensor]] = {}  # By the size of a row's targets.
        # Entries that were picked by a mask come in other numbers than these, and cannot be dealt out evenly.
        shapes = (leaf.shape for _, leaf in walk(batch) if torch.is_tensor(leaf) and leaf.shape[:1] == (self._rows,))
        sizes = {1, *(math.prod(shape[1:end]) for shape in shapes for end in range(2, len(shape) + 1))}
        self._entries_a_row = {size - shift for size in sizes for shift in (0, 1)}
        # Nor can those of a joined field, whose total may happen to divide by the number of rows.
        for path, placement in batch.known_placements.items():
            if placement.join_axis is not None and np.ptp(lengths := placement.layout.shapes[:, placement.join_axis]):
                self._entries_a_row -= {lengths.mean()} - (set() if path == (LABELS,) else {1})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or (result.ndim and not self._made):
            return result
        tensors = [leaf for _, leaf in walk([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        is_reduction = func in _AGAINST_TARGETS or func in _OF_ONE_TENSOR or func is functional.ctc_loss
        if tensors and all(id(tensor) in self._made for tensor in tensors):
            args, kwargs = map_leaves(lambda _, leaf: self._made.get(id(leaf), leaf), [args, kwargs])
            self._made[id(result)] = _Call(func, args, kwargs, result, False)
        elif is_reduction and not result.ndim and args:
            self._made[id(result)] = call = _Call(func, args, kwargs, result, True)
            self._entropies += [call] * (func in _OVER_CLASSES)
        else:
            self._made.pop(id(result), None)  # It may have been changed in place.
        return result

    def replay(self, loss: Any) -> Replayed | None:
        """`None` if the loss has a term that was not recorded, or one that cannot be dealt out to rows."""
        if (made := self._made.get(id(loss))) is None:
            return None
        try:
            losses = torch.stack([self._of_row(made, row).reshape(()) for row in range(self._rows)])
        except (ValueError, RuntimeError, IndexError, TypeError):
            return None
        counts = torch.stack(self._counts[max(self._counts)]) if self._counts else None
        return Replayed(losses, counts, [call.args[0].shape[min(1, call.args[0].ndim - 1)] for call in self._entropies])

    def _of_row(self, call: _Call, row: int) -> Any:
        if not call.is_reduction:
            args, kwargs = map_leaves(
                # A copy, since `+=` would change an operand that is used twice.
                lambda _, leaf: self._of_row(leaf, row).clone() if isinstance(leaf, _Call) else leaf,
                [call.args, call.kwargs],
            )
            return call.function(*args, **kwargs)
        if call.function in _OF_ONE_TENSOR:
            return call.function(_widened(self._part(call.args[0], row)), *call.args[1:], **call.kwargs)
        options = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
        if call.function is functional.ctc_loss:
            options = self._ctc_row(options, row)
        else:
            options |= {name: self._part(options[name], row) for name in ("input", "target")}
        if call.function in _OVER_CLASSES and not options["target"].is_floating_point():
            self._score_classes(call, options, row)
        return call.function(**{name: _widened(value) for name, value in options.items()})

    def _part(self, tensor: torch.Tensor, row: int) -> torch.Tensor:
        if self._rows == 1:
            return tensor
        size, rest = divmod(len(tensor), self._rows)
        if rest or size not in self._entries_a_row:
            raise ValueError
        return tensor[row * size : (row + 1) * size]

    def _score_classes(self, call: _Call, options: dict[str, Any], row: int) -> None:
        target, ignored = options["target"], options["ignore_index"]
        if self._entropies.index(call) in self._over_tokens and self._tokens is not None:
            length = int(self._tokens.layout.shapes[row, 0])
            options["input"] = options["input"][:, :length]
            options["target"] = target = torch.where(target < length, target, ignored)
        counts = self._counts.setdefault(target.numel(), [])
        counts += [(target != ignored).sum()] * (len(counts) == row)

    def _ctc_row(self, options: dict[str, Any], row: int) -> dict[str, Any]:
        frames, lengths = (torch.as_tensor(options[name]).tolist() for name in ("input_lengths", "target_lengths"))
        if not isinstance(lengths, list) or len(lengths) != self._rows:
            raise ValueError
        targets, start = options["targets"], [0, *itertools.accumulate(lengths)][row]
        return options | {
            "log_probs": options["log_probs"][:, row : row + 1],
            "targets": targets[row : row + 1] if targets.ndim == 2 else targets[start : start + lengths[row]],
            "input_lengths": frames[row : row + 1],
            "target_lengths": lengths[row : row + 1],
        }


def _widened(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.float16, torch.bfloat16) else leaf
