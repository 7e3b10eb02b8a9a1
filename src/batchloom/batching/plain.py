"""The short way to the commonest batch: token ids, beside other flat lists, numbers and text, with nothing missing.

It refuses nothing. Whatever needs an error, a cut or a `Field` is left to the general way, whose batch this one equals.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from batchloom.batching.batch import Batch, Meta
from batchloom.batching.names import DECODER, IDS, LABELS, MASK, PER_TOKEN, label_alias
from batchloom.batching.placement import Placement, round_up
from batchloom.batching.plain_values import Columns, Lists, NotPlainError
from batchloom.batching.reading import as_objects
from batchloom.core.layout import Array, Bools, Ints, Layout, length_mask, offsets_of
from batchloom.core.ragged import pad_flat, pad_spans
from batchloom.core.tree import Path

if TYPE_CHECKING:
    from batchloom.batching.collator import Collator


class _Part(NamedTuple):
    """A tensor of the batch. Lists of the same lengths are one `group`; a column of numbers has none."""

    path: tuple[str]
    source: Path | None
    fill: int
    group: int | None
    values: Any


class PlainRows:
    """Columns, and all that can be decided of their batches before it is known which rows those take."""

    def __init__(self, columns: Columns, collator: Collator) -> None:
        tokens = columns[IDS]
        if not isinstance(tokens, Lists):
            raise NotPlainError
        self._left, self._multiple = collator.padding_side == "left", collator.multiple_of or 1
        self._max_length, self._lengths = collator.max_length, [tokens.lengths]
        self._parts: list[_Part] = []
        self._objects: list[tuple[Path, Any]] = []
        self._starts: list[Ints] = []
        pads, alias, groups = collator.pad_values(), label_alias(columns), {tokens.lengths.tobytes(): 0}
        for source, column in columns.items():
            name = LABELS if source == alias else source
            if isinstance(column, Lists):
                group = groups.setdefault(column.lengths.tobytes(), len(groups))
                self._lengths[group : group + 1] = [column.lengths]
                if group and name in PER_TOKEN:
                    raise NotPlainError
                if (self._left or self._multiple > 1) and (group or _goes_its_own_way(name, collator)):
                    raise NotPlainError
                self._parts.append(_Part((name,), (source,), pads.get(name, 0), group, column.values))
            elif isinstance(column, np.ndarray):
                self._parts.append(_Part((name,), (source,), pads.get(name, 0), None, column))
            else:
                self._objects.append(((source,), column))
            if name == IDS and not isinstance(columns.get(MASK), (Lists, np.ndarray)):
                self._parts.append(_Part((MASK,), None, 0, 0, None))

    def batch(self, ids: Ints | None = None) -> Batch:
        """Of the rows with these indices, or else of all."""
        left, multiple, batch = self._left, self._multiple, Batch()
        frames = [self._frame(lengths if ids is None else lengths[ids]) for lengths in self._lengths]
        for path, source, fill, group, values in self._parts:
            if group is None:
                values = values if ids is None else values[ids]
                placement = Placement(Layout(np.empty((len(values), 0), np.int64)), (), fill, None, False, 1, "python")
            else:
                layout, real = frames[group]
                values = self._padded(values, group, ids, real, fill)
                placement = Placement(layout, real.shape[1:], fill, 0, left, multiple, "python" if source else "torch")
            placement.source, placement.derived = source, source is None
            batch[path[0]], batch.known_placements[path] = torch.from_numpy(values), placement
        if self._objects:
            batch.meta = Meta((path, as_objects(own if ids is None else own.take(ids))) for path, own in self._objects)
        batch.known_num_rows = len(frames[0][1])
        return batch

    def _frame(self, lengths: Ints) -> tuple[Layout, Bools]:
        longest = lengths.item(lengths.argmax())  # `max` takes three times as long.
        if not longest or (self._max_length is not None and longest > self._max_length):
            raise NotPlainError
        return Layout(lengths[:, None]), length_mask(lengths, round_up(longest, self._multiple), self._left)

    def _padded(self, values: Any, group: int, ids: Ints | None, real: Bools, fill: int) -> Array:
        if values is None:
            return np.where(real, np.int64(1), fill) if fill else real.astype(np.int64)
        dtype = np.float32 if values.dtype.kind == "f" else np.int64  # Integers stay narrow until here.
        if ids is None:
            return pad_flat(values, real, fill, dtype)
        self._starts = self._starts or list(map(offsets_of, self._lengths))
        return pad_spans(values, self._starts[group][ids], real, fill, dtype, self._left)


def _goes_its_own_way(name: str, collator: Collator) -> bool:
    """Whether a field that is as long as the tokens may still pad on another side, or to another width."""
    is_target = name in DECODER or (name == LABELS and getattr(collator.objective, "has_decoder", False))
    return is_target or (name,) in collator.not_per_token
