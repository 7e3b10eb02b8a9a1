"""Best-fit-decreasing bin packing."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from batchloom.core.layout import Ints


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """The pack of each row, for `lengths` sorted from the longest down. A row over the capacity gets its own.

    Each row goes to the fullest pack that has room. Rows of one length, and packs with the same room, are alike, so
    they are moved as arrays: the Python work grows with the number of distinct lengths, not of rows.
    """
    lengths = lengths.clip(1, capacity)
    pack_of = np.empty(len(lengths), np.int64)
    waiting: dict[int, list[Ints]] = {}
    rooms: list[int] = []
    opened = 0

    def shelve(packs: Ints, room: int) -> None:
        if len(packs) and room:
            if room not in waiting:
                insort(rooms, room)
            waiting.setdefault(room, []).append(packs)

    starts = np.flatnonzero(np.diff(lengths, prepend=0)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True):
        length = int(lengths[start])
        while start < stop:
            if (place := bisect_left(rooms, length)) < len(rooms):
                room = rooms[place]
                packs = waiting[room].pop()
                if not waiting[room]:
                    del waiting[room], rooms[place]
            else:
                room = capacity
                packs = np.arange(opened, opened - (start - stop) // (room // length))
                opened += len(packs)
            # A pack that took a row is now the fullest with room, so it takes rows until no more fit.
            each = room // length
            taken = min(stop - start, each * len(packs))
            pack_of[start : start + taken] = np.repeat(packs[: -(-taken // each)], each)[:taken]
            full, rest = divmod(taken, each)
            shelve(packs[:full], room - each * length)
            shelve(packs[full : full + bool(rest)], room - rest * length)
            shelve(packs[full + bool(rest) :], room)
            start += taken
    return pack_of
