"""Flat batches: the tokens of a padded batch in one row, for a pack of choices or with each common prefix once.

Only the tokens move. Labels, masks and all other fields stay padded by row, since a shared token has several of each.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, MASK, PLACES, POSITIONS
from batchloom.batching.packing import PACK_ITEMS, Packing
from batchloom.batching.placement import Placement, round_up
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout, length_mask
from batchloom.core.prefixes import Tree
from batchloom.core.tree_masks import TreeMasks


class _NotAMask(BatchError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` stays a harmless question."""


class Branches:
    """A shared batch's tree, from which `log_probs` makes the masks that suit its model.

    It stands in place of the attention mask, so that `model(**batch)` fails. It would join the branches in silence.
    """

    def __init__(self, depths: Ints, ends: Ints) -> None:
        self.depths, self.ends = depths, ends

    def masks(self, maker: TreeMasks) -> Any:
        return maker.tree_masks(len(self.ends), np.arange(len(self.ends)), self.depths, self.ends)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotAMask(
            "a batch made with share=True was given straight to a model, which cannot keep its rows apart. "
            "Write log_probs(model, batch), or leave out share=True."
        )


class FlatBatch(Batch):
    """`token_places` has the padded shape of the tokens, and says where in the one row of `input_ids` each lies."""

    pad_id, multiple = 0, 1

    @classmethod
    def of(cls, padded: Batch, packing: Packing, share: bool, multiple: int) -> FlatBatch:
        """From a batch that is padded on the right."""
        if POSITIONS in padded:
            problem = "positions on several axes cannot be shared, or packed by choice. Use pack=False."
            raise BatchError(problem, field=POSITIONS)
        tokens, device = padded.known_placements[IDS,], padded[IDS].device
        real, lengths = tokens.mask(), tokens.layout.as_levels()[-1]
        ids, lengths = padded[IDS].numpy(force=True)[real], lengths[lengths > 0]
        batch = cls({name: value for name, value in padded.items() if name != MASK})
        vars(batch).update(vars(padded.copy()), packing=packing, pad_id=tokens.pad, multiple=multiple)
        places = np.zeros(real.shape, np.int64)
        if share and len(ids):
            is_token = length_mask(lengths, real.shape[-1], False)
            sequences = np.zeros(is_token.shape, np.int64)
            sequences[is_token] = ids
            tree = Tree.of(sequences, lengths, ids[:0])
            ids, places[real] = tree.tokens, tree.nodes[is_token[:, : lengths.max()]]
        else:
            places[real] = np.arange(len(ids))
        padding = np.arange(len(ids), round_up(max(len(ids), 1), multiple))
        batch[IDS] = torch.from_numpy(np.append(ids, np.full(len(padding), int(tokens.pad)))[None]).to(device)
        if share and len(ids):  # Each position of the padding is a root, and sees only itself.
            batch[MASK] = Branches(np.append(tree.depths, 0 * padding), np.append(tree.ends, padding + 1))
            batch.update(position_ids=torch.tensor(batch[MASK].depths[None], device=device), use_cache=False)
        else:
            pack = Placement(Layout(lengths[:, None]), (batch[IDS].shape[1],), packed=True)
            packing.describe(batch, {(IDS,): pack})
        batch[PLACES] = torch.from_numpy(places).to(device)
        batch.known_placements[PLACES,] = tokens.but(pad=0, source=None, derived=True)
        return batch

    def padded(self) -> Batch:
        """The batch that this one was made from."""
        batch = Batch({name: value for name, value in self.items() if name not in (*PACK_ITEMS, PLACES)})
        vars(batch).update(vars(self.copy()), packing=None)
        places = batch.known_placements.pop((PLACES,))
        real = torch.from_numpy(places.mask()).to(self[IDS].device)
        batch.update({IDS: self[IDS][0, self[PLACES]].masked_fill(~real, self.pad_id), MASK: real.long()})
        batch.known_placements.setdefault((MASK,), places)
        return batch

    def rows(self) -> list[dict[str, Any]]:
        return self.padded().rows()

    def select(self, indices: Iterable[int] | slice, *, multiple_of: int | None = None) -> Batch:
        assert self.packing is not None
        return self.of(self.padded().select(indices), self.packing, MASK in self, multiple_of or self.multiple)

    def padded_on(self, side: str) -> Batch:
        return self.padded().padded_on(side)
