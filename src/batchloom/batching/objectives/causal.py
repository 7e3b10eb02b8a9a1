"""Predicting each next token."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import COMPLETION, GRIDS, IGNORE, LABELS
from batchloom.batching.objectives.base import Objective, attended, put
from batchloom.core.errors import BatchError
from batchloom.core.layout import offsets_of

# The second is the name that `apply_chat_template` gives it.
_USUAL_MASKS = (COMPLETION, "assistant_masks")
_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


class CausalLM(Objective):
    """Labels for a decoder-only model, which shifts them itself.

        Collator(tokenizer, objective=CausalLM())

    A row's own `labels` are kept; otherwise they are its `input_ids`. Padding is ignored by its place, not by its id,
    so an end token that doubles as the pad token is still scored. Tokens that stand for a picture or a sound are never
    scored. With left padding, `position_ids` are added, unless the model makes them from a picture's grid.

    Args:
        completion_mask: The field that is 1 for the tokens to score. By default `completion_mask` and
            `assistant_masks`, where rows have them. Rows must have a field of any other name.
    """

    loss_form, shift = "next-token cross-entropy", 1
    _placeholder_ids: frozenset[int] = frozenset()
    _needs_mask = True

    def __init__(self, completion_mask: str = "completion_mask") -> None:
        self.completion_mask = completion_mask

    @property
    def read_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return _USUAL_MASKS if self.completion_mask == _USUAL_MASKS[0] else (self.completion_mask,)

    def bound(self, tokenizer: Any, model: Any) -> CausalLM:
        bound, config = super().bound(tokenizer, model), getattr(model, "config", None)
        # A tokenizer logs an error for each special token that it is asked for and lacks.
        knows = [source for source in (config, tokenizer) if not hasattr(source, "get_vocab")]
        ids = (getattr(source, name, None) for source in knows for name in _PLACEHOLDERS)
        bound._placeholder_ids |= {*getattr(tokenizer, "placeholders", ())}  # noqa: SLF001
        bound._placeholder_ids |= {id_ for id_ in ids if isinstance(id_, int)}  # noqa: SLF001
        return bound

    def for_generation(self) -> CausalLM:
        bound = self.bound(None, None)
        bound._needs_mask = False  # noqa: SLF001
        return bound

    def __call__(self, batch: Batch) -> Batch:
        ids, tokens = self.tokens(batch)
        own, masks = self.per_token(batch, LABELS), {name: self.per_token(batch, name) for name in self.read_fields}
        if self._needs_mask and self.read_fields is not _USUAL_MASKS and masks[self.completion_mask] is None:
            raise BatchError(
                f"completion_mask= names it, but the rows have only {[*batch, *batch.meta]}, or it is not numbers. "
                "Correct the name, or leave it out to score every token.",
                field=self.completion_mask,
            )
        real = attended(batch, tokens)
        scored = real.copy()
        # A row's first token has nothing to be predicted from: before it lies padding or, in a pack, another row.
        if tokens.packed:
            scored[:, offsets_of(tokens.layout.shapes[:, 0])[:-1][tokens.layout.shapes[:, 0] > 0]] = False
        else:
            scored[:, 1:] &= real[:, :-1]
        for name, mask in masks.items():
            if mask is not None:
                scored &= mask.numpy() != 0
                del batch[name]
        if self._placeholder_ids:
            scored &= ~np.isin(ids.numpy(), list(self._placeholder_ids))
        labels = np.where(scored, (ids if own is None else own).numpy().astype(np.int64, copy=False), IGNORE)
        put(batch, LABELS, torch.from_numpy(labels), tokens, IGNORE)
        starts_late = not tokens.packed and real.size and (real.any(axis=1) & ~real[:, 0]).any()
        if (tokens.left or starts_late) and "position_ids" not in batch and GRIDS.isdisjoint(batch):
            put(batch, "position_ids", torch.from_numpy((real.cumsum(1) - 1).clip(0)), tokens, 0, derived=True)
        return batch
