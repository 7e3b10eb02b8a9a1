"""The cache of decoding: a slot for each live sequence, written in place, beside one copy of their common prefix."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from batchloom.running.executors.tree_model import Past


class Slots(DynamicCache):
    """The live sequences have the first slots. Each slot holds what follows `common`, from its first column on.

    Args:
        like: Keys and values with the heads and the dtype of each layer.
    """

    def __init__(self, like: Past, count: int, width: int, common: Past) -> None:
        super().__init__()
        self._layers = [[part.new_zeros(count, part.shape[1], width, part.shape[3]) for part in own] for own in like]
        self._common, self._width = common, 0
        self._places: tuple[torch.Tensor, torch.Tensor]
        self._handed: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self.layers_joined = 0

    def fill(self, slot: int, past: Past, nodes: torch.Tensor) -> None:
        for layer, own in zip(self._layers, past, strict=True):
            for stored, part in zip(layer, own, strict=True):
                stored[slot, :, : len(nodes)] = part[0].index_select(1, nodes.to(part.device))

    def move(self, source: int, slot: int, length: int) -> None:
        for stored in (stored for layer in self._layers for stored in layer):
            stored[slot, :, :length] = stored[source, :, :length]

    def begin_step(self, columns: torch.Tensor, width: int) -> None:
        """`columns` has the place of each live sequence's next token, and `width` is past them all."""
        self._places = torch.arange(len(columns), device=columns.device), columns
        self._width, self.layers_joined = width, 0

    @property
    def has_joined_all(self) -> bool:
        return self.layers_joined == len(self._layers)

    # What the model calls.

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        slots, columns = (index.to(keys.device) for index in self._places)
        for stored, new in zip(self._layers[layer_idx], (keys, values), strict=True):
            stored[slots, :, columns] = new[:, :, 0].to(stored.dtype)
        keys, values = (stored[: len(slots), :, : self._width] for stored in self._layers[layer_idx])
        self._handed = layer_idx, keys, values
        return keys, values

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self._width - 1

    def attend(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **options: Any) -> Any:
        """Attention over the common prefix and each slot, or `None` if the model has changed what it was handed."""
        if self._handed is None or keys is not self._handed[1] or values is not self._handed[2]:
            return None
        common_keys, common_values = (part[0] for part in self._common[self._handed[0]])
        slots, heads, _, size = keys.shape
        grouped = (query * (options.get("scale") or size**-0.5)).reshape(slots, heads, -1, size)
        before = _times_common(grouped, common_keys.mT)
        # A CPU is quicker with the many keys on the left.
        scores = torch.cat([before, (keys @ grouped.mT).mT + options["attn_mask"].to(before.dtype)], -1)
        weights = scores.softmax(-1, dtype=torch.float32).to(values.dtype)
        before, own = weights[..., : -self._width], weights[..., -self._width :]
        mixed = _times_common(before, common_values)
        self._handed, self.layers_joined = None, self.layers_joined + 1
        return (own @ values + mixed).reshape(*query.shape[:-1], -1)


def _times_common(by_slot: torch.Tensor, common: torch.Tensor) -> torch.Tensor:
    """One product for all slots, so that the prefix is read once."""
    return torch.unflatten(by_slot.transpose(0, 1).flatten(1, 2) @ common, 1, (len(by_slot), -1)).transpose(0, 1)


class CommonPrefix(TorchFunctionMode):
    """Inside, the model's attention sees the common prefix too."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self._slots = slots

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and len(args) == 3 and kwargs.get("attn_mask") is not None:
            made = self._slots.attend(*args, **kwargs)
            return func(*args, **kwargs) if made is None else made
        return func(*args, **kwargs)
