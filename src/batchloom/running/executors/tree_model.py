"""A causal transformers model run on a tree of tokens, a piece at a time, and whether it can be."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from batchloom.batching.names import IDS, MASK
from batchloom.core.compare import agree, difference
from batchloom.core.layout import Bools, Ints
from batchloom.core.model import ModelInfo, parameters_of, text_config
from batchloom.core.prefixes import Tree
from batchloom.running.executors.base import NotSharedError
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.vocabulary_head import Head
from batchloom.running.unbatch.outputs import CACHE_NAMES, named_outputs

# The keys and values of each layer.
Past = list[tuple[torch.Tensor, torch.Tensor]]

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Attention within a piece grows with its square. A GPU needs large pieces to be busy.
_CPU_PIECE, _GPU_PIECE, _SMALLEST_PIECE = 512, 2048, 16
# Other tokens go to other experts, which changes the rounding of those that stay the same.
_ROUNDING_BY_EXPERTS = 0.02


def why_no_trees(model: ModelInfo) -> str | None:
    """What stands against it, as far as that shows before the model runs."""
    is_causal = model.is_transformers and model.shifts_labels and model.vocabulary and model.head is not None
    if not is_causal or model.is_compiled:
        return "the model is not an uncompiled causal transformers model"
    if model.prompt_tokens:
        return "the model has a tuned prompt"
    config, named = text_config(model.inner), parameters_of(model.inner.forward)[0].keys()
    if not named >= {MASK, "position_ids", "use_cache"} or named.isdisjoint(CACHE_NAMES):
        return "the model takes no positions or no cache"
    if getattr(config, "alibi", None):
        return "the model takes its positions from a mask of rows"
    kinds = {*(getattr(config, "layer_types", None) or ()), *(getattr(config, "attention_layers", None) or ())}
    if others := sorted(kinds - {_FULL, _SLIDING, "global"}):
        return f"the model has layers of the kind {others[0]!r}"
    if config.model_type == "moshi":
        return "the model slides its window in its cache, but not in a pass over a row"
    return None


class TreeModel:
    """A piece is one row of nodes, with their depths as positions and a mask that shows each node its ancestors.

    Attributes:
        piece, most_keys: How many nodes, and how many keys, a pass may have.
        windows: For each kind of layer, how far back it sees. A mask of our own takes the place of the model's window.
    """

    def __init__(self, model: ModelInfo, transfer: Transfer, head: Head, max_tokens: int | None) -> None:
        self._model, self._transfer, self._head, config = model, transfer, head, text_config(model.inner)
        usual = _CPU_PIECE if transfer.device.type == "cpu" else _GPU_PIECE
        self.piece = min(usual, max_tokens or usual)
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
        self.windows = {kind: window if kind == _SLIDING else None for kind in kinds}
        # Older models cut their causal mask out of a table.
        tables = (table.shape[-1] for table in model.inner.buffers() if table.ndim == 4)
        self.most_keys: int = min((size for size in tables if size == model.context), default=sys.maxsize)
        self._cache_name = next(name for name in CACHE_NAMES if name in parameters_of(model.inner.forward)[0])
        self._options = {} if getattr(model.inner.config, "return_dict", True) else {"return_dict": True}

    def shrink(self) -> bool:
        """Halve the pieces, if they are not small already."""
        can_shrink = self.piece >= 2 * _SMALLEST_PIECE
        self.piece //= 1 + can_shrink
        return can_shrink

    def feed(self, tree: Tree, past: Past, known: torch.Tensor | None, kept: Ints) -> tuple[torch.Tensor, Ints]:
        """The head's input for every node. The first nodes' are `known`, and `past` has their keys and values.

        Afterwards `past` has those of the `kept` nodes. For the check, the second result tells how each node lay: its
        depth, its place in the pass, how far that is from its depth and from its ancestors, and if they were cached.
        """
        start, total = 0 if known is None else len(known), len(tree.tokens)
        keys, states = np.arange(start), [] if known is None else [known]
        layout, needed_until = np.zeros((5, total), np.int64), tree.ends.copy()
        needed_until[kept] = total + 1
        while True:
            self.keep(past, is_needed := needed_until[keys] > start)
            keys = keys[is_needed]
            if start == total:
                return torch.cat(states), layout
            even = math.ceil((total - start) / math.ceil((total - start) / self.piece))
            nodes = np.arange(start, start + max(min(even, self.most_keys - len(keys)), 1))
            keys, depths, roots = np.append(keys, nodes), tree.depths[nodes], tree.roots[nodes]
            masks = self._tree_masks(len(nodes), keys, tree.depths[keys], tree.ends[keys])
            states.append(self._run(tree.tokens[nodes], depths, masks, past))
            places = np.arange(len(keys) - len(nodes), len(keys))
            layout[:, nodes] = (
                depths,
                places,
                places - depths,
                places - depths - keys.searchsorted(roots),
                roots < start,
            )
            start += len(nodes)

    @staticmethod
    def keep(past: Past, is_kept: Bools) -> None:
        if not is_kept.all():
            index = torch.from_numpy(np.flatnonzero(is_kept))
            for layer, (keys, values) in enumerate(past):
                index = index.to(keys.device)
                past[layer] = keys.index_select(-2, index), values.index_select(-2, index)

    def _tree_masks(self, count: int, *columns: Ints) -> Any:
        nodes, depths, ends = torch.from_numpy(np.stack(columns)).to(self._transfer.device)
        own = nodes[None, None, -count:, None]
        return self.masks((nodes <= own) & (own < ends), depths[-count:, None], depths)

    def masks(self, seen: torch.Tensor, positions: torch.Tensor, key_positions: torch.Tensor) -> Any:
        """What is `seen` and within the window, for each kind of layer if there are several."""
        dtype, masks = self._model.inner.get_input_embeddings().weight.dtype, {}
        for kind, window in self.windows.items():
            hidden = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=seen.device)
            masks[kind] = hidden.masked_fill_(
                seen if window is None else seen & (key_positions > positions - window), 0
            )
        return masks if len(masks) > 1 else masks.popitem()[1]

    def call(self, tokens: torch.Tensor, positions: torch.Tensor | None, masks: Any, cache: Any) -> dict[str, Any]:
        given = {IDS: tokens, "position_ids": positions, MASK: masks, self._cache_name: cache}
        inputs = {name: value for name, value in given.items() if value is not None}
        self._model.forget_widths()
        return named_outputs(self._model.model(**inputs, use_cache=cache is not None, **self._options))

    def states(self, tokens: Ints, positions: Ints | None = None, masks: Any = None, cache: Any = None) -> torch.Tensor:
        """The head's input for one row."""
        ids, places = (
            None if own is None else torch.from_numpy(own)[None].to(self._transfer.device)
            for own in (tokens, positions)
        )
        states = self._head.inputs(lambda: self.call(ids, places, masks, cache))[1]  # type: ignore[arg-type]
        if states.shape[:2] != (1, len(tokens)):
            raise ValueError("its head does not get one state for each token")
        return states[0]

    def _run(self, tokens: Ints, positions: Ints, masks: Any, past: Past) -> torch.Tensor:
        from transformers import DynamicCache

        # Without the config, no layer drops the keys that are out of its window: they are not the oldest here.
        cache, keys = DynamicCache(), len(tokens) + (past[0][0].shape[-2] if past else 0)
        for layer in range(len(past)):
            cache.update(*past.pop(0), layer)
        states = self.states(tokens, positions, masks, cache)
        past.extend((layer[0], layer[1]) for layer in cache)
        if not past or any(part is None or part.shape[-2] != keys for layer in past for part in layer):
            raise ValueError("its cache does not hold one key and value for each token")
        return states

    def try_out(self) -> Past:
        """Refuse a model that gets a small tree wrong. The result is that tree's keys and values.

        In half precision a leak is as small as the rounding between shapes, but at one shape there is no such noise.
        """
        a, b, c, x, y = (np.arange(5) + (self._model.vocabulary or 0) // 2).tolist()
        depths, own, past = np.array([0, 1, 2, 1, 2]), [0, 3, 4], Past()
        masks = self._tree_masks(5, np.arange(5), depths, np.array([5, 3, 3, 5, 5]))
        with self._transfer.precision.watching(), _Attention() as attention:
            alone, followed = (self.states(np.array([a, b, c, last]))[:3].cpu() for last in (x, y))
        if not attention.takes_mask:  # Flash attention would read lengths from it, and could end the process.
            raise NotSharedError("the model's attention takes no mask, as eager and sdpa attention do")
        shared, beside, moved = (
            self._run(np.array([a, other, other, b, c]), positions, masks, cache)[own].cpu()
            for other, positions, cache in ((x, depths, past), (y, depths, []), (x, np.array([0, 1, 2, 6, 7]), []))
        )
        is_coarse = self._transfer.is_coarse(self._model)

        def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
            most = _ROUNDING_BY_EXPERTS if self._model.has_experts else 0
            return difference(first, second) <= most if is_coarse else agree(first, second)

        if not is_same(alone, followed):
            raise NotSharedError("the model sees later tokens, or is random")
        if torch.equal(shared, moved):
            raise NotSharedError("the model does not use position_ids")
        if not (is_same(shared, beside) and agree(shared, alone, is_coarse)):
            raise NotSharedError("the model does not keep to the mask and the positions that it is given")
        return past


class _Attention(TorchFunctionMode):
    takes_mask = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        self.takes_mask |= name == "scaled_dot_product_attention" or (name == "softmax" and _has_heads(args[0]))
        return func(*args, **(kwargs or {}))


def _has_heads(scores: torch.Tensor) -> bool:
    """A router's scores for one row have none."""
    return scores.ndim > 2 and scores.shape[:-2].numel() > 1
