"""Keeping an index that is out of range from an accelerator's kernels.

A CPU raises for one, and the row is then looked for. A GPU fails every later call, or reads other memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.core.errors import BatchError, option
from batchloom.core.model import ModelInfo, config_value, parameters_of
from batchloom.core.precision import uncompiled
from batchloom.running.executors.model_call import ModelCall, refuse_unknown_ids


def guard_bounds(
    model: ModelInfo, step: Any, batch: Batch, window: tuple[int, int] | None, growth: int
) -> AbstractContextManager[Any]:
    """For a batch that is still on the CPU: refuse it, or give the context in which its step can safely run.

    What is sure to fail is refused. A value that only may, since a step can cut a row or leave its label out and many
    models run past their context, has its pass checked call by call. Any other batch runs as it is.
    """
    is_plain = isinstance(step, ModelCall)
    if is_plain and not step.passes(LABELS):
        batch = without_labels(batch)
    if is_plain and model.has_position_table:
        _refuse_long_row(model, batch, window)
    try:
        refuse_unknown_ids(model, batch)
    except BatchError:
        if is_plain:
            raise
        return _checking()
    is_long = model.context is not None and _positions(batch, window) + growth > model.context
    return _checking() if is_long or _has_other_doubts(model, batch) else nullcontext()


def without_labels(batch: Batch) -> Batch:
    batch = batch.copy()
    batch.pop(LABELS, None)
    return batch


def too_long(length: int, model: ModelInfo) -> str:
    return (
        f"{length} tokens, but the model takes at most {model.context}. "
        f"Shorten it, or use Collator(max_length={model.context}, overflow='truncate'). "
        f"With an output for each token, {option('context', model.context)} runs it in windows."
    )


def _refuse_long_row(model: ModelInfo, batch: Batch, window: tuple[int, int] | None) -> None:
    placed, limit = batch.placed(IDS), model.context
    if placed is None or limit is None or not placed[1].layout.ndim or _positions(batch, window) <= limit:
        return
    lengths = placed[1].layout.shapes[:, -1]
    if lengths.max() > limit:
        raise BatchError(too_long(lengths.max(), model), field=IDS, position=int(lengths.argmax()))


def _positions(batch: Batch, window: tuple[int, int] | None) -> int:
    """How many positions the model needs for the batch."""
    given = batch.get("position_ids")
    if torch.is_tensor(given) and given.numel():
        most = int(given.max()) + 1
    else:
        sequences = (batch.get(name) for name in (IDS, LABELS, "decoder_input_ids"))
        most = max((ids.shape[-1] for ids in sequences if torch.is_tensor(ids) and ids.ndim > 1), default=0)
    return min(most, window[0]) if window is not None else most


def _has_other_doubts(model: ModelInfo, batch: Batch) -> bool:
    sizes = {"token_type_ids": config_value(model.inner, "type_vocab_size"), "decoder_input_ids": model.classes}
    return any(
        size and torch.is_tensor(ids := batch.get(name)) and _first_outside(ids, 0, size) is not None
        for name, size in sizes.items()
    )


def _first_outside(index: torch.Tensor, least: int, size: int) -> int | None:
    index = index.long()
    outside = index[(index < least) | (index >= size)]
    return int(outside[0]) if len(outside) else None


@contextmanager
def _checking() -> Iterator[None]:
    with uncompiled(), _Checked():
        yield


class _Checked(TorchFunctionMode):
    """Raises as a CPU would. It waits for the device at each lookup."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, least, size in _lookups(func, args, kwargs):
            if (found := _first_outside(index, least, size)) is not None:
                raise IndexError(f"index {found} is out of range for a size of {size}, in {func.__name__}")
        return func(*args, **kwargs)


def _lookups(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """The call's tensors of indices, each with the least that it may hold and the size of what it points into."""
    if func in (functional.embedding, functional.cross_entropy, functional.nll_loss):
        given = dict(zip(parameters_of(func)[0], args, strict=False)) | kwargs
        if func is functional.embedding:
            yield given["input"], 0, len(given["weight"])
        elif not (target := given["target"]).is_floating_point():
            classes = given["input"].shape[min(given["input"].ndim - 1, 1)]
            yield target[target != given.get("ignore_index", IGNORE)], 0, classes
    elif func in (torch.gather, torch.Tensor.gather, torch.index_select, torch.Tensor.index_select):
        given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
        if given["input"].ndim:
            yield given["index"], 0, given["input"].shape[given["dim"]]
    elif func is torch.Tensor.__getitem__:
        for index, size in zip(args[1] if isinstance(args[1], tuple) else args[1:], args[0].shape, strict=False):
            if torch.is_tensor(index) and index.dtype in (torch.int32, torch.int64):
                yield index, -size, size
            elif type(index) not in (slice, int):  # After a mask or a new axis, places and axes no longer match.
                break
