"""What the objectives that hide tokens share: the vocabulary, and random numbers that belong to a row."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.base import Objective, attended, put
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError
from batchloom.core.layout import Bools, Ints

Bits = NDArray[np.uint64]
Self = TypeVar("Self", bound="Masking")

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(bits: Bits) -> Bits:
    """The output function of SplitMix64: numbers that differ in any bit come out unrelated."""
    bits = bits + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


class Tokens:
    """A batch's ids, and `places`: each position's index in its row, on whichever side the padding is."""

    def __init__(self, batch: Batch, ids: torch.Tensor, placement: Placement) -> None:
        self.placement, self.real = placement, attended(batch, placement)
        self.ids: Ints = ids.numpy().astype(np.int64, copy=False)
        self.width: int = self.ids.shape[1]
        self.places: Ints = np.arange(self.width)
        if placement.left:
            self.places = (self.places - (self.width - placement.layout.shapes)).clip(0)

    def draws(self, row_keys: Bits) -> NDArray[np.uint32]:
        """32 random bits for each position, from its row's key and its place. The steps are MurmurHash3's last."""
        # The first step can act on each of the two alone, which spares two passes over the batch.
        bits: NDArray[np.uint32] = _folded(row_keys)[:, None] ^ _folded_by_place(self.width)[self.places]
        for factor, shift in ((0x85EBCA6B, 13), (0xC2B2AE35, 16)):
            bits *= np.uint32(factor)
            bits ^= bits >> np.uint32(shift)
        return bits


@functools.lru_cache(maxsize=256)
def _by_place(width: int) -> Bits:
    return scramble(np.arange(width, dtype=np.uint64)) | np.uint64(1)


def _folded(keys: Bits) -> NDArray[np.uint32]:
    low = keys.astype(np.uint32)
    return low ^ low >> np.uint32(16)


@functools.lru_cache(maxsize=256)
def _folded_by_place(width: int) -> NDArray[np.uint32]:
    return _folded(_by_place(width))


class Masking(Objective):
    def __init__(self, seed: int | None, mask_id: int | None, special_ids: Iterable[int] | None) -> None:
        self.seed, self.mask_id = seed, mask_id
        self.special_ids = None if special_ids is None else tuple(special_ids)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """The epoch is in shared memory, so that persistent loader workers see it too."""
        self._epoch.fill_(epoch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def bound(self: Self, tokenizer: Any, model: Any) -> Self:
        bound = copy.copy(self)
        if bound.mask_id is None:
            bound.mask_id = getattr(tokenizer, "mask_token_id", None)
        if bound.mask_id is None:
            raise self._needs("a mask token", "mask_id")
        if bound.special_ids is None:
            bound.special_ids = tuple(getattr(tokenizer, "all_special_ids", ()))
        return bound

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "special_ids": sorted(self.special_ids or ()), "epoch": int(self._epoch)}

    def _needs(self, what: str, option: str) -> BatchError:
        name = type(self).__name__
        return BatchError(f"{name} needs {what}. Give the Collator a tokenizer that has it, or pass {name}({option}=).")

    def for_evaluation(self: Self) -> Self:
        if self.seed is not None:
            return self
        seeded = copy.copy(self)
        Masking.__init__(seeded, 0, self.mask_id, self.special_ids)
        return seeded

    def read(self, batch: Batch) -> tuple[Tokens, Bools, Bits]:
        """The batch's tokens, which of them may be hidden, and a random key for each row."""
        if self.mask_id is None:
            raise self._needs("a mask token", "mask_id")
        tokens = Tokens(batch, *self.tokens(batch))
        self.per_token(batch, LABELS)
        may_hide = _all_but(self.special_ids or ()).take(tokens.ids, mode="clip")
        may_hide &= tokens.real
        if (special := batch.pop("special_tokens_mask", None)) is not None:
            may_hide &= special.numpy() == 0
        return tokens, may_hide, self._row_keys(tokens)

    def _row_keys(self, tokens: Tokens) -> Bits:
        if self.seed is None:
            return torch.randint(2**63 - 1, (len(tokens.ids),)).numpy().view(np.uint64)
        terms = (tokens.ids + 1).view(np.uint64) * _by_place(tokens.width)[tokens.places]
        salt = scramble(scramble(np.array([self.seed % 2**64], np.uint64)) + np.uint64(int(self._epoch) % 2**64))
        return scramble(terms.sum(axis=1, where=tokens.real) ^ salt)

    def hide(self, batch: Batch, tokens: Tokens, chosen: Ints, shown: Ints | int) -> None:
        """Make the tokens at these flat positions the targets, and put `shown` in their place."""
        ids, labels = tokens.ids.flatten(), np.empty(tokens.ids.size, np.int64)
        labels.fill(IGNORE)
        labels[chosen], ids[chosen] = ids[chosen], shown
        batch[IDS] = torch.from_numpy(ids.reshape(tokens.ids.shape))
        put(batch, LABELS, torch.from_numpy(labels.reshape(tokens.ids.shape)), tokens.placement, IGNORE)


@functools.lru_cache(maxsize=16)
def _all_but(special_ids: tuple[int, ...]) -> Bools:
    """A table by token id. Its last entry stands for all larger ids."""
    table = np.ones(max(special_ids, default=0) + 2, bool)
    table[list(special_ids)] = False
    return table


def require_share(**shares: float) -> None:
    for name, share in shares.items():
        if not 0 <= share <= 1:
            raise BatchError(f"{name} is a share from 0 to 1, but got {share!r}.")
