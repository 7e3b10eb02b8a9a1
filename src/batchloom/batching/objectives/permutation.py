"""Predicting hidden spans in a random order, as XLNet does."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.objectives.base import put
from batchloom.batching.objectives.masking import Masking, require_share
from batchloom.core.errors import require_positive
from batchloom.core.layout import Bools, Layout


class PermutationLM(Masking):
    """Hides short spans, and adds the `perm_mask` and `target_mapping` that XLNet takes. Rows may have any length.

        Collator(tokenizer, objective=PermutationLM(seed=0))

    Every position sees the tokens that are not hidden. A hidden one also sees those before it in a random order. At
    least one token of each row is not hidden.

    Args:
        rate: The share of tokens to hide: a span of n tokens lies somewhere in a stretch of n / rate.
        max_span: The longest span.
        seed: As for `MaskedLM`.
        mask_id: The mask token, if the tokenizer does not say.
        special_ids: Tokens that are never hidden, if the tokenizer does not say.
    """

    def __init__(
        self,
        rate: float = 1 / 6,
        *,
        max_span: int = 5,
        seed: int | None = None,
        mask_id: int | None = None,
        special_ids: Iterable[int] | None = None,
    ) -> None:
        super().__init__(seed, mask_id, special_ids)
        require_share(rate=rate)
        require_positive(max_span=max_span)
        self.rate, self.max_span = rate, max_span

    def __call__(self, batch: Batch) -> Batch:
        tokens, may_hide, keys = self.read(batch)
        hidden, lengths = np.zeros_like(may_hide), tokens.placement.layout.shapes[:, 0].tolist()
        hidden[tokens.placement.mask()] = np.concatenate(list(map(self._spans, lengths, keys.tolist())))
        hidden &= may_hide
        order = tokens.draws(keys) | np.uint32(1)
        # With nothing to see, a position's attention spreads over all the others, padding included. So where a whole
        # row is chosen, the token that comes first in the order stays in sight.
        if len(blind := np.flatnonzero(hidden.any(axis=1) & (hidden == tokens.real).all(axis=1))):
            hidden[blind, np.where(hidden[blind], order[blind].astype(np.int64), 2**32).argmin(axis=1)] = False
        self.hide(batch, tokens, np.flatnonzero(hidden), self.mask_id or 0)

        # A hidden token's turn in the order is positive; all other tokens have their turn before any of them.
        turn = np.where(hidden, order, np.uint32(0))
        unseen = (turn[:, :, None] <= turn[:, None, :]) & (turn[:, None, :] > 0)
        rows, width = len(tokens.real), tokens.width
        square = {"layout": Layout(tokens.placement.layout.shapes.repeat(2, axis=1)), "widths": (width, width)}
        for name, tensor in (
            ("perm_mask", torch.from_numpy(unseen)),
            ("target_mapping", torch.eye(width).repeat(rows, 1, 1)),
        ):
            put(batch, name, tensor.float(), tokens.placement, 0, square=True, derived=True, **square)
        return batch

    def _spans(self, length: int, key: int) -> Bools:
        random, hidden, start = np.random.default_rng(key), np.zeros(length, bool), 0
        while self.rate and start < length:
            span = int(random.integers(1, self.max_span + 1))
            stretch = round(span / self.rate)
            first = start + int(random.integers(stretch - span + 1))
            hidden[first : first + span] = True
            start += stretch
        return hidden
