"""The masks with which a causal transformers model runs a tree of tokens as one row, and whether it can."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from batchloom.core.compare import agree, difference
from batchloom.core.layout import Ints
from batchloom.core.model import ModelInfo, parameters_of, text_config
from batchloom.core.precision import Precision

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Other tokens go to other experts, which changes the rounding of those that stay the same.
_ROUNDING_BY_EXPERTS = 0.02


def why_no_tree_masks(model: ModelInfo) -> str | None:
    """What stands against them, as far as that shows before the model runs."""
    if not (model.is_transformers and model.shifts_labels and model.vocabulary and model.head is not None):
        return "the model is not a causal transformers model"
    if model.prompt_tokens:
        return "the model has a tuned prompt"
    config, named = text_config(model.inner), parameters_of(model.inner.forward)[0].keys()
    if not named >= {"attention_mask", "position_ids", "use_cache"}:
        return "the model takes no positions or no cache"
    if getattr(config, "alibi", None):
        return "the model takes its positions from a mask of rows"
    kinds = {*(getattr(config, "layer_types", None) or ()), *(getattr(config, "attention_layers", None) or ())}
    if others := sorted(kinds - {_FULL, _SLIDING, "global"}):
        return f"the model has layers of the kind {others[0]!r}"
    if config.model_type == "moshi":
        return "the model slides its window in its cache, but not in a pass over a row"
    return None


class TreeMasks:
    """Nodes have their depths as positions, and a mask that shows each its ancestors.

    Attributes:
        most_keys: How many keys a pass may have.
        windows: For each kind of layer, how far back it sees. A mask of our own takes the place of the model's window.
    """

    def __init__(self, model: ModelInfo, device: torch.device) -> None:
        self._model, self._device, config = model, device, text_config(model.inner)
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
        self.windows = {kind: window if kind == _SLIDING else None for kind in kinds}
        # Older models cut their causal mask out of a table.
        tables = (table.shape[-1] for table in model.inner.buffers() if table.ndim == 4)
        self.most_keys: int = min((size for size in tables if size == model.context), default=sys.maxsize)

    def tree_masks(self, count: int, nodes: Ints, depths: Ints, ends: Ints) -> Any:
        """For a pass over the last `count` of these nodes, which are its keys."""
        keys, key_depths, key_ends = torch.from_numpy(np.stack([nodes, depths, ends])).to(self._device)
        own = keys[None, None, -count:, None]
        return self.masks((keys <= own) & (own < key_ends), key_depths[-count:, None], key_depths)

    def masks(self, seen: torch.Tensor, positions: torch.Tensor, key_positions: torch.Tensor) -> Any:
        """What is `seen` and within the window, for each kind of layer if there are several."""
        dtype, masks = self._model.inner.get_input_embeddings().weight.dtype, {}
        for kind, window in self.windows.items():
            hidden = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=seen.device)
            masks[kind] = hidden.masked_fill_(
                seen if window is None else seen & (key_positions > positions - window), 0
            )
        return masks if len(masks) > 1 else masks.popitem()[1]

    def why_wrong(
        self, as_row: Callable[[Ints], torch.Tensor], as_tree: Callable[..., torch.Tensor], precision: Precision
    ) -> str | None:
        """How the model gets a small tree wrong, if it does. `as_tree` takes tokens, positions and masks.

        In half precision a leak is as small as the rounding between shapes, but at one shape there is no such noise.
        """
        a, b, c, x, y = (np.arange(5) + (self._model.vocabulary or 0) // 2).tolist()
        depths, own = np.array([0, 1, 2, 1, 2]), [0, 3, 4]
        masks = self.tree_masks(5, np.arange(5), depths, np.array([5, 3, 3, 5, 5]))
        with precision.watching(), _Attention() as attention:
            alone, followed = (as_row(np.array([a, b, c, last]))[:3].cpu() for last in (x, y))
        if not attention.takes_mask:  # Flash attention would read lengths from it, and could end the process.
            return "the model's attention takes no mask, as eager and sdpa attention do"
        shared, beside, moved = (
            as_tree(np.array([a, other, other, b, c]), positions, masks)[own].cpu()
            for other, positions in ((x, depths), (y, depths), (x, np.array([0, 1, 2, 6, 7])))
        )
        is_coarse = precision.is_coarse(self._model.uses_cudnn)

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
