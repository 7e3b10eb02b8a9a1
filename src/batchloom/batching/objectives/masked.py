"""Predicting hidden tokens from both sides."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, WORD_IDS
from batchloom.batching.objectives.masking import Masking, Tokens, require_share, scramble
from batchloom.core.errors import BatchError
from batchloom.core.layout import Bools, Ints


class MaskedLM(Masking):
    """Hides a share of each row's tokens and makes them the labels. Padding and special tokens are never chosen.

        Collator(tokenizer, objective=MaskedLM(0.15, whole_word=True, seed=0))

    Args:
        rate: The chance that a token (or word) is chosen.
        mask_share: The share of chosen tokens that become the mask token.
        random_share: The share that become a random ordinary token. The rest stay as they are.
        whole_word: Choose all of a word's tokens together. Words come from the rows' `word_ids`, or else from the
            tokenizer's marks (`##`, `Ġ`, `▁`).
        seed: With a seed, a row's mask depends only on it, the epoch and the row's tokens. Without, masks are fresh.
        mask_id: The mask token, if the tokenizer does not say.
        vocab_size: Random tokens are below this, if neither the tokenizer nor the model says.
        special_ids: Tokens that are never chosen or drawn, if the tokenizer does not say.
    """

    def __init__(
        self,
        rate: float = 0.15,
        *,
        mask_share: float = 0.8,
        random_share: float = 0.1,
        whole_word: bool = False,
        seed: int | None = None,
        mask_id: int | None = None,
        vocab_size: int | None = None,
        special_ids: Iterable[int] | None = None,
    ) -> None:
        super().__init__(seed, mask_id, special_ids)
        require_share(rate=rate, mask_share=mask_share, random_share=random_share)
        if mask_share + random_share > 1 + 1e-9:
            raise BatchError(f"mask_share and random_share add up to {mask_share + random_share:g}. Lower one of them.")
        self.rate, self.mask_share, self.random_share = rate, mask_share, random_share
        self.whole_word, self.vocab_size = whole_word, vocab_size
        self.meta_fields = (WORD_IDS,)
        self.ordinary_ids = np.zeros(0, np.int64)
        self.continues_word: Bools | None = None

    def bound(self, tokenizer: Any, model: Any) -> MaskedLM:
        bound = super().bound(tokenizer, model)
        sizes = [len(tokenizer) if hasattr(tokenizer, "__len__") else getattr(tokenizer, "vocab_size", None)]
        sizes.append(getattr(getattr(model, "config", None), "vocab_size", None))
        bound.vocab_size = self.vocab_size or min(filter(None, sizes), default=None)
        if bound.vocab_size is None and self.random_share:
            raise self._needs("the size of the vocabulary", "vocab_size")
        bound.ordinary_ids = np.setdiff1d(np.arange(bound.vocab_size or 0), [*(bound.special_ids or ()), bound.mask_id])
        if self.whole_word and hasattr(tokenizer, "get_vocab"):
            bound.continues_word = _continuations(tokenizer.get_vocab())
        return bound

    def __call__(self, batch: Batch) -> Batch:
        tokens, may_hide, keys = self.read(batch)
        draws = by_word = tokens.draws(keys).reshape(-1)
        if self.whole_word:
            # Each token takes the draw of its word's first token, so a word is also masked or kept as a whole.
            starts = self._word_starts(batch, tokens, may_hide).reshape(-1)
            by_word = draws[np.flatnonzero(starts)[starts.cumsum() - 1]]
        limit = round(self.rate * 2**32)
        chosen = (may_hide.reshape(-1) & (by_word < np.uint32(limit) if limit < 2**32 else True)).nonzero()[0]
        # Among the chosen, the draws are again uniform, below the limit.
        fate = by_word[chosen] / max(limit, 1)
        shown = np.where(fate < self.mask_share, self.mask_id or 0, tokens.ids.take(chosen))
        replaced = ((fate >= self.mask_share) & (fate < self.mask_share + self.random_share)).nonzero()[0]
        if len(replaced):
            if not len(self.ordinary_ids):
                raise self._needs("the size of the vocabulary", "vocab_size")
            picks = scramble(draws[chosen[replaced]].astype(np.uint64)) % np.uint64(len(self.ordinary_ids))
            shown[replaced] = self.ordinary_ids[picks]
        self.hide(batch, tokens, chosen, shown)
        return batch

    def _word_starts(self, batch: Batch, tokens: Tokens, may_hide: Bools) -> Bools:
        if WORD_IDS in batch.meta:
            starts = np.diff(_word_numbers(batch, tokens), prepend=-1) != 0
        elif self.continues_word is not None:
            starts = ~self.continues_word.take(tokens.ids, mode="clip")
            starts[:, 1:] |= ~may_hide[:, :-1]
        else:
            raise BatchError(f"whole_word needs a tokenizer that marks words, or a {WORD_IDS!r} field in each row.")
        return np.asarray(starts | (tokens.places == 0))


def _word_numbers(batch: Batch, tokens: Tokens) -> Ints:
    flat, lengths = [], tokens.placement.layout.shapes[:, 0].tolist()
    for position, (words, length) in enumerate(zip(batch.meta[WORD_IDS], lengths, strict=True)):
        if words is None or (len(words) != length and not (position in batch.truncated_rows and len(words) > length)):
            problem = f"needs one entry for each of the row's {length} {IDS}. Fix the row."
            raise BatchError(problem, field=WORD_IDS, position=position)
        flat += [-1 if word is None else int(word) for word in words[:length]]
    numbers = np.full(tokens.ids.shape, -1, np.int64)
    numbers[tokens.placement.mask()] = flat
    return numbers


def _continuations(vocabulary: dict[str, int]) -> Bools | None:
    """Which tokens go on with a word. WordPiece marks those; byte-level BPE and SentencePiece mark the others."""
    marks = {mark: sum(token.startswith(mark) and token != mark for token in vocabulary) for mark in ("##", "Ġ", "▁")}
    mark = max(marks, key=marks.__getitem__)
    if not marks[mark]:
        return None
    continues = np.zeros(max(vocabulary.values()) + 2, bool)
    continues[[id_ for token, id_ in vocabulary.items() if token.startswith(mark) == (mark == "##")]] = True
    return continues
