"""What a run sets aside about each row, so that it can be sliced and compared without the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchloom.core.layout import Array, Ints
from batchloom.core.tree import Path
from batchloom.results.chunk import FIELDS, HASHES, LOSSES, RIGHT, SCORES, Chunk, cell_bytes
from batchloom.results.shard import Shard, batches_in
from batchloom.results.soundness import damage_in

# How much of the metric objects' inputs is held beside results in memory, and how much is read from a folder.
HELD_BYTES, _READ_BYTES = 128 * 2**20, 2 * 2**30
# Logits over a vocabulary would soon pass any limit, so not even the first are held.
_HELD_BYTES_A_ROW, _CHUNK_BYTES = 2**16, 2048
# What a row without these has: no weight, and no label.
_ABSENT: dict[Any, int] = {LOSSES: 0, RIGHT: -1}


def bytes_to_hold(chunk: Chunk) -> float:
    size = sum(cell_bytes(chunk.columns[path]) for path in SCORES if path in chunk.columns)
    return np.inf if size > _HELD_BYTES_A_ROW * len(chunk.row_ids) else size + _CHUNK_BYTES


class RowScores:
    """
    Attributes:
        is_hashed: Whether every batch had hashes. Those of format version 1 have none.
        scored: The batches' inputs to metric objects that are held in memory, or `None` if they were too large.
    """

    def __init__(self) -> None:
        self.is_hashed, self._room = True, float(HELD_BYTES)
        self.scored: list[Chunk] | None = []
        self._shards: Sequence[Shard] = ()
        self._numbers: dict[Path | str, Array] = {}  # By row id. A text is the name of a field.

    @classmethod
    def read(cls, shards: Sequence[Shard]) -> RowScores:
        found = cls()
        room = _READ_BYTES
        for shard in shards:
            columns = shard.columns
            room -= sum(int(columns[path].row_bytes().sum()) for path in SCORES if path in columns)
            with damage_in(shard.file):
                found._add_pairs(shard.row_ids, {path: columns[path].load() for path in _ABSENT if path in columns})
                for start, stop, notes in batches_in(shard.table):
                    hashes = columns[HASHES].load(start, stop) if HASHES in columns else None
                    found._add_hashes(shard.row_ids[start:stop], hashes, notes)
            shard.close()  # Verifying it has brought all its pages in.
        found.scored, found._shards = None if room < 0 else [], shards
        return found

    def scored_batches(self) -> Iterator[Chunk]:
        """A folder's are read anew, so that its files are mapped only as long as the caller holds them."""
        yield from self.scored or ()
        for shard in () if self.scored is None else self._shards:
            with damage_in(shard.file):
                for start, stop, notes in batches_in(shard.table):
                    if "scores" in notes:
                        own = {path: shard.columns[path].load(start, stop) for path in SCORES if path in shard.columns}
                        yield Chunk(shard.row_ids[start:stop], dict(own), {"scores": notes["scores"]})
            shard.close()

    def add(self, chunk: Chunk) -> None:
        self._add_pairs(chunk.row_ids, chunk.columns)
        self._add_hashes(chunk.row_ids, chunk.columns.get(HASHES), chunk.notes)
        if "scores" in chunk.notes and self.scored is not None:
            own = {path: chunk.columns[path] for path in SCORES if path in chunk.columns}
            self._room -= bytes_to_hold(chunk) if own else np.inf
            self.scored.append(Chunk(chunk.row_ids, own, {"scores": chunk.notes["scores"]}))
            self.scored = self.scored if self._room >= 0 else None

    def _add_pairs(self, ids: Ints, columns: Mapping[Path, Any]) -> None:
        for path in _ABSENT.keys() & columns.keys():
            self._put(path, ids, columns[path].values.numpy().reshape(-1, 2))

    def _add_hashes(self, ids: Ints, cells: Any, notes: Mapping[str, Any]) -> None:
        self.is_hashed &= cells is not None
        if self.is_hashed:
            for name, hashes in zip(notes[FIELDS], cells.values.numpy().reshape(len(ids), -1).T, strict=True):
                self._put(name, ids, hashes)

    def _put(self, key: Path | str, ids: Ints, values: Array) -> None:
        held = self._numbers.setdefault(key, values[:0])
        if (needed := int(ids.max()) + 1) > len(held):
            self._numbers[key] = held = self._first(key, max(needed, len(held) * 3 // 2))
        held[ids] = values

    def _first(self, key: Path | str, num_rows: int) -> Array:
        held = self._numbers[key][:num_rows]
        found = np.full((num_rows, *held.shape[1:]), _ABSENT.get(key, 0), held.dtype)
        found[: len(held)] = held
        return found

    def pairs(self, path: Path, num_rows: int) -> Array | None:
        """The two numbers that each row has in `LOSSES` or `RIGHT`, if any row has them."""
        return self._first(path, num_rows).T if path in self._numbers else None

    def hashes(self, num_rows: int) -> dict[str, Array]:
        """By input field."""
        return {key: self._first(key, num_rows) for key in self._numbers if self.is_hashed and isinstance(key, str)}
