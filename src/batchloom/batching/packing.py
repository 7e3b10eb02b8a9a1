"""Packs: a batch's rows end to end in one row, kept apart by positions that start again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.batching.names import GRIDS, IDS
from batchloom.batching.placement import Placement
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
        """Add what tells the model where each row starts. Padding at the end counts as further sequences.

        They are no longer than the longest row, since a pack may have more positions than the model has.
        """
        tokens, device = placements[IDS,], items[IDS].device
        lengths = tokens.layout.shapes[:, 0]
        longest = int(lengths.max(initial=1))
        whole, rest = divmod(tokens.widths[0] - int(lengths.sum()), longest)
        lengths = np.append(lengths, [*[longest] * whole, rest])
        lengths = lengths[lengths > 0]
        made = {"position_ids": ranges(np.zeros_like(lengths), lengths)}
        if (own := placements.get(("position_ids",))) is not None and not own.derived:
            del made["position_ids"]  # Those with several axes are the rows' own, and are packed with them.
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


def refuse_marked_pictures(items: dict[str, Any], placements: dict[Path, Placement]) -> None:
    """A pack's positions replace those that Qwen2-VL gives a picture's tokens, and Gemma3 masks them otherwise in one.

    The check of a model's packs has only text, so it sees neither.
    """
    has_own_positions = ("position_ids",) in placements and not placements["position_ids",].derived
    marks = [] if has_own_positions else sorted(GRIDS.intersection(items))
    if marks := marks or ["token_type_ids"] * ({"token_type_ids", "pixel_values"} <= items.keys()):
        problem = "makes the model treat a picture's tokens in a way of their own, which a pack changes. Do not pack."
        raise BatchError(problem, field=marks[0])
