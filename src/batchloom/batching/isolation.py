"""The check that a model keeps packed rows apart."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.core.compare import agree, difference, is_half
from batchloom.core.errors import BatchError
from batchloom.core.model import Borrowed, ModelInfo, parameters_of, vocabulary_size
from batchloom.core.precision import Precision
from batchloom.core.tree import walk


def check_isolation(model: Any, pack: Callable[[Any], Batch]) -> None:
    """Refuse a model in which a packed row's outputs depend on its neighbours, or on its place in the pack.

    One that cannot run any row yet, as under flash attention on the CPU or in float32, is checked at its first pass.
    """
    # A sharded model is where it will run already, and a pass that fails on one rank leaves it out of step.
    may_wait = isinstance(model, nn.Module) and not any(hasattr(module, "unshard") for module in model.modules())
    try:
        _check(model, pack, may_wait)
    except _CannotRunError:
        _AtFirstPass(model, pack)


class _CannotRunError(Exception):
    pass


class _AtFirstPass:
    """By then the model has its device and its precision. The check runs before the pass returns its outputs."""

    def __init__(self, model: nn.Module, pack: Callable[[Any], Batch]) -> None:
        self._pack, self._after = pack, list[Any]()
        self._before = model.register_forward_pre_hook(self._begin)

    def _begin(self, model: nn.Module, _: Any) -> None:
        # Registered only now, to come after the hooks with which FSDP ends a pass.
        end = torch.compiler.disable(self._end)  # type: ignore[no-untyped-call]
        self._after = self._after or [model.register_forward_hook(end)]

    def _end(self, model: nn.Module, *_: Any) -> None:
        for hook in (self._before, *self._after):
            hook.remove()
        try:
            _check(model, self._pack, may_wait=False)
        except BatchError:
            _AtFirstPass(model, self._pack)  # A caller that tries again must not get through.
            raise


def _check(model: Any, pack: Callable[[Any], Batch], may_wait: bool) -> None:
    info = ModelInfo.of(model)
    inner = info.inner
    named, has_kwargs = parameters_of(getattr(inner, "forward", inner))
    size = vocabulary_size(inner) or 10
    # Ordinary tokens, well clear of the special ones at either end of a vocabulary.
    first, other, last = ([size // 3 + (start + 3 * n) % max(size // 3, 1) for n in range(5)] for start in (0, 1, 2))
    borrowed = Borrowed(model, None, None)
    precision = Precision(borrowed.device, borrowed.input_dtype)

    def outputs(*rows: list[int]) -> torch.Tensor:
        batch = pack([{"input_ids": ids} for ids in rows]).to(borrowed.device)
        inputs = {name: value for name, value in batch.items() if name != LABELS and (has_kwargs or name in named)}
        if len(rows) == 1:  # As the row would run without packing: RoBERTa's own positions do not start at 0.
            inputs = {name: value for name, value in inputs.items() if name == IDS or _is_required(named.get(name))}
        try:
            with borrowed.active():
                returned = model(**inputs)
        except BatchError:
            raise
        except Exception as error:
            # A `TypeError` is about the arguments, which no device changes.
            if may_wait and len(rows) == 1 and not (info.is_encoder_decoder or isinstance(error, TypeError)):
                raise _CannotRunError from error
            raise _refusal(inner, f"it fails on a pack with {type(error).__name__}: {error}") from error
        found = next((leaf for _, leaf in walk(returned) if torch.is_tensor(leaf) and leaf.ndim), None)
        if found is None or found.ndim < 2 or found.shape[:2] != batch["input_ids"].shape:
            raise _refusal(inner, "it gives one prediction for a whole pack, not one for each token")
        return found[0, : sum(map(len, rows))].cpu()

    with precision.watching():
        alone = outputs(last)
    packed = outputs(first, last)
    is_coarse = precision.is_coarse(info.uses_cudnn) or is_half(packed)
    # At one shape nothing but a leak can change the result, apart from the rounding in a mixture of experts.
    noise = 0.02 if is_coarse and info.has_experts else 1e-6
    if max(difference(packed[5:], outputs(other, last)[5:]), difference(packed[:5], outputs(first, other)[:5])) > noise:
        raise _refusal(inner, "its rows see each other in a pack")
    if not agree(packed[5:], alone, half=is_coarse):
        raise _refusal(inner, "a row's outputs depend on its place in the pack")
    if difference(packed[:4], outputs([*first[:4], other[4]], last)[:4]) > noise:
        raise _refusal(inner, "its tokens see later ones, so it is not causal")


def _is_required(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and parameter.default is parameter.empty


def _refusal(model: Any, reason: str) -> BatchError:
    return BatchError(
        f"pack=True cannot be used with this {type(model).__name__}: {reason}. "
        "Packing needs a causal language model that starts a new sequence where position_ids start again. "
        "Use pack=False; a token budget leaves little padding."
    )
