"""A causal transformers model run on a tree of tokens, a piece at a time, and whether it can be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from batchloom.batching.names import IDS, MASK
from batchloom.core.layout import Bools, Ints
from batchloom.core.model import ModelInfo, parameters_of
from batchloom.core.prefixes import Tree
from batchloom.core.tree_masks import TreeMasks, why_no_tree_masks
from batchloom.running.executors.base import NotSharedError
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.vocabulary_head import Head
from batchloom.running.unbatch.outputs import CACHE_NAMES, named_outputs

# The keys and values of each layer.
Past = list[tuple[torch.Tensor, torch.Tensor]]

# Attention within a piece grows with its square. A GPU needs large pieces to be busy.
_CPU_PIECE, _GPU_PIECE, _SMALLEST_PIECE = 512, 2048, 16


def why_no_trees(model: ModelInfo) -> str | None:
    """What stands against it, as far as that shows before the model runs."""
    if model.is_compiled:
        return "the model is not an uncompiled causal transformers model"
    if reason := why_no_tree_masks(model):
        return reason
    has_cache = not parameters_of(model.inner.forward)[0].keys().isdisjoint(CACHE_NAMES)
    return None if has_cache else "the model takes no positions or no cache"


class TreeModel(TreeMasks):
    """A pass has one row of at most `piece` nodes."""

    def __init__(self, model: ModelInfo, transfer: Transfer, head: Head, max_tokens: int | None) -> None:
        super().__init__(model, transfer.device)
        self._transfer, self._head = transfer, head
        usual = _CPU_PIECE if transfer.device.type == "cpu" else _GPU_PIECE
        self.piece = min(usual, max_tokens or usual)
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
            masks = self.tree_masks(len(nodes), keys, tree.depths[keys], tree.ends[keys])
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
        """Refuse a model that gets a small tree wrong. The result is that tree's keys and values."""
        pasts: list[Past] = []

        def as_tree(tokens: Ints, positions: Ints, masks: Any) -> torch.Tensor:
            pasts.append([])
            return self._run(tokens, positions, masks, pasts[-1])

        if reason := self.why_wrong(self.states, as_tree, self._transfer.precision):
            raise NotSharedError(reason)
        return pasts[0]
