"""Predicting each next token."""

from __future__ import annotations

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IGNORE, LABELS
from batchloom.batching.objectives.base import Objective, attended, put


class CausalLM(Objective):
    """Labels for a decoder-only model, which shifts them itself.

        Collator(tokenizer, objective=CausalLM())

    A row's own `labels` are kept; otherwise they are its `input_ids`. Padding is ignored by its place, not by its id,
    so an end token that doubles as the pad token is still scored. With left padding, `position_ids` are added.

    Args:
        completion_mask: The field that, where rows have it, is 1 for the tokens to score.
    """

    loss_form, shift = "next-token cross-entropy", 1

    def __init__(self, completion_mask: str = "completion_mask") -> None:
        self.completion_mask = completion_mask

    def __call__(self, batch: Batch) -> Batch:
        ids, tokens = self.tokens(batch)
        own, completion = self.per_token(batch, LABELS), self.per_token(batch, self.completion_mask)
        real = attended(batch, tokens)
        scored = real.copy()
        # A row's first token has nothing to be predicted from: before it lies padding or, in a pack, another row.
        if tokens.packed:
            scored &= batch["position_ids"].numpy() != 0
        else:
            scored[:, 1:] &= real[:, :-1]
        if completion is not None:
            scored &= completion.numpy() != 0
            del batch[self.completion_mask]
        labels = np.where(scored, (ids if own is None else own).numpy().astype(np.int64, copy=False), IGNORE)
        put(batch, LABELS, torch.from_numpy(labels), tokens, IGNORE)
        starts_late = not tokens.packed and real.size and (real.any(axis=1) & ~real[:, 0]).any()
        if (tokens.left or starts_late) and "position_ids" not in batch:
            put(batch, "position_ids", torch.from_numpy((real.cumsum(1) - 1).clip(0)), tokens, 0, derived=True)
        return batch
