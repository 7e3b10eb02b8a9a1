"""Sequences of tokens as a tree, in which a prefix that several have in common stands once.

In sorted order, each sequence adds only what follows its common prefix with the one before. That numbers the tree's
nodes depth first, so the descendants of node `i` are the nodes from `i` up to `ends[i]`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchloom.core.layout import Array, Bools, Ints, length_mask, offsets_of, windows_of

# Sequences are compared in steps of about so many tokens in all.
_STEP_TOKENS, _SHORTEST_STEP, _LONGEST_STEP = 2**18, 8, 1024


class Sequences:
    """Tokens end to end, to be sorted and compared."""

    def __init__(self, parts: list[Array]) -> None:
        self.tokens = np.concatenate([*parts, np.zeros(_LONGEST_STEP, np.int32)], dtype=np.int32, casting="unsafe")

    def order(self, offsets: Ints) -> Ints:
        """An order of the runs between these offsets in which those with a common prefix stand together."""
        buffers = [None, pa.py_buffer(offsets * self.tokens.itemsize), pa.py_buffer(self.tokens)]
        runs = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        return pc.sort_indices(runs).to_numpy().astype(np.int64)  # type: ignore[no-any-return]

    def common(self, starts: Ints, lengths: Ints) -> Ints:
        """How many tokens each run has in common with the one before it."""
        most = np.minimum(lengths, np.append(0, lengths[:-1]))
        found, live = np.zeros_like(most), np.flatnonzero(most)
        while len(live):
            step = min(max(_STEP_TOKENS // len(live), _SHORTEST_STEP), _LONGEST_STEP, int(most[live].max()))
            windows = windows_of(self.tokens, step)
            differs = windows[starts[live] + found[live]] != windows[starts[live - 1] + found[live]]
            goes_on = ~differs.any(1)
            found[live] += np.where(goes_on, step, differs.argmax(1))
            live = live[goes_on & (found[live] < most[live])]
        return np.minimum(found, most)  # type: ignore[no-any-return]


class Tree(NamedTuple):
    """
    Attributes:
        tokens, depths, ends, roots: For each node.
        nodes: For each sequence and position, its node. Past a sequence's length, it means nothing.
        last: The sequence that comes last in the tree.
    """

    tokens: Ints
    depths: Ints
    ends: Ints
    roots: Ints
    nodes: Ints
    last: int

    @classmethod
    def of(cls, padded: Ints, lengths: Ints, first: Ints) -> Tree:
        """The tree of the `first` sequence, whose nodes come first, and of the others, which must not be empty."""
        sequences = Sequences([first, padded[length_mask(lengths, padded.shape[1], False)]])
        offsets = offsets_of(np.append(len(first), lengths))
        order = np.append(0, 1 + sequences.order(offsets[1:]))
        starts, lengths = offsets[order], np.diff(offsets)[order]
        width = int(lengths.max())
        real = length_mask(lengths, width, False)
        is_new: Bools = real & ~length_mask(sequences.common(starts, lengths), width, False)
        owners, depths = is_new.nonzero()
        nodes = np.zeros(real.shape, np.int64)
        nodes[is_new] = np.arange(len(depths))
        np.maximum.accumulate(nodes, axis=0, out=nodes)
        ends = np.zeros(len(depths), np.int64)
        # A node gets the end of the last sequence that passes through it.
        ends[nodes[real]] = np.repeat(is_new.sum(1).cumsum(), lengths)
        tokens = sequences.tokens[starts[owners] + depths].astype(np.int64)
        return cls(tokens, depths, ends, nodes[owners, 0], nodes[order.argsort()[1:]], int(order[-1]) - 1)
