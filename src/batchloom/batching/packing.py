"""Packs: a batch's rows end to end in one row, kept apart by positions that start again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.batching.column import row_of
from batchloom.batching.names import IDS, MASK
from batchloom.batching.placement import Placement
from batchloom.batching.sequences import Entry
from batchloom.core.errors import BatchError
from batchloom.core.layout import offsets_of, ranges
from batchloom.core.tree import Path

# What a pack holds besides its rows' fields.
PACK_ITEMS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")


@dataclass(frozen=True)
class Packing:
    cu_seq_lens: bool = False
    seq_idx: bool = False

    def describe(self, items: dict[str, Any], placements: dict[Path, Placement]) -> None:
        """Add what tells the model where each row starts. Padding at the end counts as one more sequence."""
        tokens, device = placements[IDS,], items[IDS].device
        lengths = tokens.layout.shapes[:, 0]
        lengths = np.append(lengths, tokens.widths[0] - lengths.sum())
        lengths = lengths[lengths > 0]
        made = {"position_ids": ranges(np.zeros_like(lengths), lengths)}
        if self.seq_idx:
            made["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        for name, values in made.items():
            items[name] = torch.from_numpy(values[None]).to(device)
            placements[name,] = tokens.but(pad=0, source=None, derived=True)
        if self.cu_seq_lens:
            starts = offsets_of(lengths)
            items["cu_seq_lens_q"] = items["cu_seq_lens_k"] = torch.from_numpy(starts.astype(np.int32)).to(device)
            items["max_length_q"] = items["max_length_k"] = int(lengths.max(initial=0))
        # With a cache, transformers ignores the restarts and lets every row see those before it.
        items["use_cache"] = False


def mark_packed(entries: dict[Path, Entry]) -> None:
    """Pack the fields that have one entry a token. The attention mask goes, since it would join the rows."""
    tokens = entries.get((IDS,))
    if tokens is None or tokens.ragged.layout.ndim != 1:
        raise BatchError("pack=True needs one list of token ids in each row. Tokenise the rows first.", field=IDS)
    if (positions := entries.pop(("position_ids",), None)) is not None:
        lengths = tokens.ragged.layout.shapes[:, 0]
        if (odd := positions.ragged.values.numpy() != ranges(np.zeros_like(lengths), lengths)).any():
            problem = "does not count up from 0, as the positions of a packed row must. Leave it out, or do not pack."
            raise BatchError(problem, field="position_ids", position=row_of(tokens.ragged.layout, int(odd.argmax())))
    if (mask := entries.pop((MASK,), None)) is not None and not (kept := mask.ragged.values.numpy() != 0).all():
        position = row_of(mask.ragged.layout, int(kept.argmin()))
        problem = "has zeros, but a pack has no mask to hide them. Tokenise without padding."
        raise BatchError(problem, field=MASK, position=position)
    for entry in entries.values():
        entry.placement.left = False
        shapes = entry.ragged.layout.shapes
        is_even = entry.ragged.layout.levels is None and (shapes.shape[1] < 2 or (shapes[:, 1:] == shapes[0, 1:]).all())
        entry.placement.packed = bool(
            entry.follows_tokens and is_even and np.array_equal(shapes[:, :1], tokens.ragged.layout.shapes)
        )
