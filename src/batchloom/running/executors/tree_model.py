"""A causal transformers model called on a piece of a tree, and whether it can be."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, MASK
from batchloom.batching.objectives.causal import CausalLM
from batchloom.core.compare import agree, difference
from batchloom.core.layout import Bools, Ints
from batchloom.core.model import text_config
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.unbatch.outputs import CACHE_NAMES, named_outputs

# The keys and values of each layer.
Past = list[tuple[torch.Tensor, torch.Tensor]]

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Other tokens go to other experts, which changes the rounding of those that stay the same.
_ROUNDING_BY_EXPERTS = 0.02


def why_not_shared(executor: ForwardExecutor) -> str | None:
    """What stands against sharing prefixes, as far as that shows before any row runs."""
    if not (isinstance(executor, LanguageExecutor) and isinstance(executor.objective, CausalLM)):
        return "that is for CausalLM() and Choices() with a decoder-only model, and with no step or loss of your own"
    model, config = executor.model, text_config(executor.model.inner)
    if not executor.collator.is_ours:
        return "the collator is not a plain Collator"
    if not (model.is_transformers and model.shifts_labels and model.vocabulary) or model.is_compiled:
        return "the model is not an uncompiled causal transformers model"
    if not executor.needs_only_scores:
        return "more than losses and log-probabilities is kept or scored"
    if model.prompt_tokens:
        return "the model has a tuned prompt"
    takes = executor.step.names
    if not (all(map(takes, (MASK, "position_ids", "use_cache"))) and any(map(takes, CACHE_NAMES))):
        return "the model takes no positions or no cache"
    if getattr(config, "alibi", None):
        return "the model takes its positions from a mask of rows"
    kinds = {*(getattr(config, "layer_types", None) or ()), *(getattr(config, "attention_layers", None) or ())}
    if others := sorted(kinds - {_FULL, _SLIDING, "global"}):
        return f"the model has layers of the kind {others[0]!r}"
    return None


class TreeModel:
    """`most_slots` is how many keys a pass may have."""

    def __init__(self, plain: LanguageExecutor) -> None:
        self._plain, self._model, config = plain, plain.model, text_config(plain.model.inner)
        # A mask of our own takes the place of the model's sliding window, so it must hold that too.
        # Moshi has one in its cache only, and not in a pass over a row.
        window = None if config.model_type == "moshi" else getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
        self._windows = {kind: window if kind == _SLIDING else None for kind in kinds}
        # Older models cut their causal mask out of a table.
        tables = (table.shape[-1] for table in plain.model.inner.buffers() if table.ndim == 4)
        self.most_slots: int = min((size for size in tables if size == self._model.context), default=sys.maxsize)

    def run(self, tokens: Ints, nodes: Ints, depths: Ints, ends: Ints, past: Past) -> torch.Tensor:
        """The head's input for `tokens`, which are the last of `nodes`. The others are in `past`, which grows."""
        return self._run(
            tokens, depths[len(nodes) - len(tokens) :], self._masks(len(tokens), nodes, depths, ends), past
        )

    def _masks(self, count: int, *columns: Ints) -> Any:
        nodes, depths, ends = torch.from_numpy(np.stack(columns)).to(self._plain.transfer.device)
        own = nodes[-count:, None]
        is_ancestor, masks = (nodes <= own) & (own < ends), {}
        dtype = self._model.inner.get_input_embeddings().weight.dtype
        for kind, window in self._windows.items():
            seen = is_ancestor if window is None else is_ancestor & (depths > depths[-count:, None] - window)
            hidden = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=seen.device)
            masks[kind] = hidden.masked_fill_(seen, 0)[None, None]
        return masks if len(masks) > 1 else masks.popitem()[1]

    def _run(self, tokens: Ints, positions: Ints, masks: Any, past: Past) -> torch.Tensor:
        from transformers import DynamicCache

        # Without the config, no layer drops the keys that are out of its window: they are not the oldest here.
        cache, slots = DynamicCache(), len(tokens) + (past[0][0].shape[-2] if past else 0)
        for layer in range(len(past)):
            cache.update(*past.pop(0), layer)
        name = next(filter(self._plain.step.names, CACHE_NAMES))
        states = self._states(tokens, positions, {MASK: masks, name: cache, "use_cache": True})
        past.extend((layer[0], layer[1]) for layer in cache)
        if not past or any(part is None or part.shape[-2] != slots for layer in past for part in layer):
            raise ValueError("its cache does not hold one key and value for each token")
        return states

    def _states(self, tokens: Ints, positions: Ints | None, others: dict[str, Any]) -> torch.Tensor:
        given = {IDS: tokens} if positions is None else {IDS: tokens, "position_ids": positions}
        inputs = self._plain.transfer.to_device(
            Batch({name: torch.from_numpy(own)[None] for name, own in given.items()})
        )
        inputs.update(others)
        self._model.forget_widths()
        states = self._plain.head.inputs(lambda: named_outputs(self._plain.step(self._model.model, inputs)))[1]
        if states.shape[:2] != (1, len(tokens)):
            raise ValueError("its head does not get one state for each token")
        return states[0]

    @staticmethod
    def keep(past: Past, slots: Bools) -> None:
        if not slots.all():
            index = torch.from_numpy(np.flatnonzero(slots))
            for layer, (keys, values) in enumerate(past):
                index = index.to(keys.device)
                past[layer] = keys.index_select(-2, index), values.index_select(-2, index)

    def try_out(self) -> str | None:
        """Why the model gets a small tree wrong, if it does.

        In half precision a leak is as small as the rounding between shapes, but at one shape there is no such noise.
        """
        a, b, c, x, y = (np.arange(5) + (self._model.vocabulary or 0) // 2).tolist()
        depths, own = np.array([0, 1, 2, 1, 2]), [0, 3, 4]
        masks = self._masks(5, np.arange(5), depths, np.array([5, 3, 3, 5, 5]))
        with self._plain.transfer.precision.watching(), _Attention() as attention:
            alone, followed = (self._states(np.array([a, b, c, last]), None, {})[:3].cpu() for last in (x, y))
        if not attention.takes_mask:  # Flash attention would read lengths from it, and could end the process.
            return "the model's attention takes no mask, as eager and sdpa attention do"
        shared, beside, moved = (
            self._run(np.array([a, other, other, b, c]), positions, masks, [])[own].cpu()
            for other, positions in ((x, depths), (y, depths), (x, np.array([0, 1, 2, 6, 7])))
        )
        is_coarse = self._plain.transfer.is_coarse(self._model)

        def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
            most = _ROUNDING_BY_EXPERTS if self._model.has_experts else 0
            return difference(first, second) <= most if is_coarse else agree(first, second)

        if not is_same(alone, followed):
            return "the model sees later tokens, or is random"
        if torch.equal(shared, moved):
            return "the model does not use position_ids"
        if not (is_same(shared, beside) and agree(shared, alone, is_coarse)):
            return "the model does not keep to the mask and the positions that it is given"
        return None


class _Attention(TorchFunctionMode):
    takes_mask = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        self.takes_mask |= name == "scaled_dot_product_attention" or (name == "softmax" and _has_heads(args[0]))
        return func(*args, **(kwargs or {}))


def _has_heads(scores: torch.Tensor) -> bool:
    """A router's scores for one row have none."""
    return scores.ndim > 2 and scores.shape[:-2].numel() > 1
