"""The check that a model keeps packed rows apart, or the branches of shared ones."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS, MASK
from batchloom.core.adapters import swapped
from batchloom.core.compare import agree, difference, is_half
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints
from batchloom.core.model import Borrowed, ModelInfo, parameters_of, text_config, unwrap, vocabulary_size
from batchloom.core.precision import Precision, uncompiled
from batchloom.core.tree import walk
from batchloom.core.tree_masks import TreeMasks, why_no_tree_masks

# For each model, the kinds of batch with which it has passed.
_passed: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()


def check_isolation(model: Any, pack: Any, share: bool) -> None:
    """Refuse a model in which a packed row's outputs depend on its neighbours, or on its place in the pack.

    `pack` is a collator of plain packs. A model that cannot run any row yet, as under flash attention on the CPU or in
    float32, is checked at its first pass.
    """
    # A sharded model is where it will run already, and a pass that fails on one rank leaves it out of step.
    may_wait = isinstance(model, nn.Module) and not any(hasattr(module, "unshard") for module in model.modules())
    try:
        _check(model, pack, share, may_wait)
    except _CannotRunError:
        _AtFirstPass(model, partial(_check, pack=pack, share=share, may_wait=False))


def require_isolation(model: nn.Module, pack: Any, share: bool) -> None:
    """The same for a model that is about to run, unless it has passed already."""
    if (pack.packing, share) not in _passed.get(unwrap(model), ()):
        _check(model, pack, share, may_wait=False)


@contextmanager
def on_trial(model: Any) -> Iterator[Borrowed]:
    """For a few passes without gradients, which leave nothing behind that training would trip over."""
    units: list[Any] = (
        [module for module in model.modules() if hasattr(module, "reshard")] if isinstance(model, nn.Module) else []
    )
    sharded = [unit for unit in units if all(hasattr(weight, "full_tensor") for weight in unit.parameters())]
    borrowed = Borrowed(model, None, None)
    try:
        with borrowed.active(), uncompiled():
            yield borrowed
    finally:
        torch.clear_autocast_cache()  # Its copies of the weights have no gradients.
        for unit in sharded:  # FSDP leaves the root gathered, and an optimiser would be given those weights.
            unit.reshard()


class _CannotRunError(Exception):
    pass


class _FailsError(Exception):
    pass


class _AtFirstPass:
    """By then the model has its device and its precision. The check runs before the pass returns its outputs."""

    def __init__(self, model: nn.Module, check: Callable[[nn.Module], None]) -> None:
        self._check, self._after = check, list[Any]()
        self._before = model.register_forward_pre_hook(self._begin)

    def _begin(self, model: nn.Module, _: Any) -> None:
        # Registered only now, to come after the hooks with which FSDP ends a pass.
        end = torch.compiler.disable(self._end)  # type: ignore[no-untyped-call]
        self._after = self._after or [model.register_forward_hook(end)]

    def _end(self, model: nn.Module, *_: Any) -> None:
        for hook in (self._before, *self._after):
            hook.remove()
        try:
            self._check(model)
        except BatchError:
            _AtFirstPass(model, self._check)  # A caller that tries again must not get through.
            raise


def _check(model: Any, pack: Any, share: bool, may_wait: bool) -> None:
    info = ModelInfo.of(model)
    with on_trial(model) as borrowed:
        if not share:
            _check_packs(info, borrowed, pack, may_wait)
        elif reason := why_no_tree_masks(info) or _why_not_shared(info, borrowed, may_wait):
            setting = "pack=False"
            with suppress(BatchError, _CannotRunError):
                _check_packs(info, borrowed, pack, may_wait)
                setting = "pack=True without share=True"
            raise BatchError(
                f"share=True cannot be used with this {type(info.inner).__name__}: {reason}. Use {setting}."
            )
    if isinstance(info.inner, nn.Module):
        _passed.setdefault(info.inner, set()).add((pack.packing, share))


def _why_not_shared(info: ModelInfo, borrowed: Borrowed, may_wait: bool) -> str | None:
    precision = Precision(borrowed.device, borrowed.input_dtype)

    def logits(tokens: Ints, positions: Ints | None = None, masks: Any = None) -> torch.Tensor:
        given = {IDS: tokens} if positions is None else {IDS: tokens, "position_ids": positions}
        inputs = {name: torch.from_numpy(values)[None].to(borrowed.device) for name, values in given.items()}
        try:
            found: torch.Tensor = info.model(**inputs, **{MASK: masks}, use_cache=False, return_dict=True).logits[0]
        except BatchError:
            raise
        except Exception as error:
            if may_wait and positions is None:
                raise _CannotRunError from error
            raise _FailsError(f"it fails on a tree with {type(error).__name__}: {error}") from error
        return found.cpu()

    try:
        masks = TreeMasks(info, borrowed.device)
        if (reason := masks.why_wrong(logits, logits, precision)) or not any(masks.windows.values()):
            return reason
        # No row is compared with its run alone later, so the window is tried now, at a size that a few tokens pass.
        with swapped(text_config(info.inner), sliding_window=2):
            nodes = np.arange(8)
            tokens, path = nodes + (info.vocabulary or 0) // 2, (nodes, nodes, np.full(8, 8))
            ours, own = logits(tokens, nodes, TreeMasks(info, borrowed.device).tree_masks(8, *path)), logits(tokens)
    except _FailsError as error:
        return str(error)
    is_same = agree(ours, own, precision.is_coarse(info.uses_cudnn))
    return None if is_same else "its layers do not keep to the sliding_window of its config"


def _check_packs(info: ModelInfo, borrowed: Borrowed, pack: Callable[[Any], Batch], may_wait: bool) -> None:
    inner = info.inner
    named, has_kwargs = parameters_of(getattr(inner, "forward", inner))
    size = vocabulary_size(inner) or 10
    # Ordinary tokens, well clear of the special ones at either end of a vocabulary.
    first, other, last = ([size // 3 + (start + 3 * n) % max(size // 3, 1) for n in range(5)] for start in (0, 1, 2))
    precision = Precision(borrowed.device, borrowed.input_dtype)

    def outputs(*rows: list[int]) -> torch.Tensor:
        batch = pack([{"input_ids": ids} for ids in rows]).to(borrowed.device)
        inputs = {name: value for name, value in batch.items() if name != LABELS and (has_kwargs or name in named)}
        if len(rows) == 1:  # As the row would run without packing: RoBERTa's own positions do not start at 0.
            inputs = {name: value for name, value in inputs.items() if name == IDS or _is_required(named.get(name))}
        try:
            returned = info.model(**inputs)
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
