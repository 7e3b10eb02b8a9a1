"""Sliding windows over a row that is longer than the model's context."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import DECODER, LABELS
from batchloom.batching.packing import PACK_ITEMS
from batchloom.batching.placement import Placement


class Window(NamedTuple):
    """The positions of the row that the model sees, and those that are scored here and in no other window."""

    seen: list[int]
    scored: range


def causal_windows(length: int, context: int, stride: int) -> Iterator[Window]:
    """A window starts every `stride` tokens, and scores the tokens that the one before did not reach."""
    start, done = 0, 1
    while done < length:
        stop = min(start + context, length)
        yield Window(list(range(start, stop)), range(done - 1, stop - 1))
        start, done = start + stride, stop


def masked_windows(ids: list[int], context: int, stride: int, special_ids: Collection[int]) -> Iterator[Window]:
    """Each window has the row's opening and closing special tokens, and scores its middle: that sees both sides."""
    first, last = int(ids[0] in special_ids), len(ids) - int(ids[-1] in special_ids)
    room = context - first - (len(ids) - last)
    stride = min(stride, room)
    start, done = first, 0
    while done < len(ids):
        stop = min(start + room, last)
        until = len(ids) if stop == last else stop - (room - stride) // 2
        yield Window([*range(first), *range(start, stop), *range(last, len(ids))], range(done, until))
        start, done = start + stride, until


def crop(row: Batch, places: list[int], decoder_only: bool = False) -> Batch:
    """A batch of one row, with its sequences (or just its decoder's) reduced to these places. Positions start anew."""
    placed = row.placements()
    length = placed[LABELS,][1].widths[0]
    cropped = Batch({name: value for name, value in row.items() if name not in PACK_ITEMS})
    for (name, *inside), (tensor, placement) in placed.items():
        follows = name in (LABELS, *DECODER) if decoder_only else placement.widths[:1] == (length,)
        if follows and not inside and name in cropped and placement.sequence_axis == 0:
            index = torch.tensor(places, device=tensor.device)
            cropped[str(name)] = tensor[:, index][:, :, index] if placement.square else tensor[:, index]
    made = (path for path, (_, placement) in placed.items() if placement.derived and len(path) == 1)
    for path in (path for path in made if path[0] in cropped):
        cropped.known_placements[path] = Placement.whole(cropped[str(path[0])]).but(derived=True)
    return cropped
