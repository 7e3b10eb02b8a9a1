"""How much of a token budget each row takes, read without converting its values."""

from __future__ import annotations

import copy
import inspect
import math
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import IDS, LABELS, PLACES
from batchloom.batching.reading import Rows, as_objects, check_rows, own_copy, raw_columns
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints, Layout
from batchloom.core.model import Borrowed
from batchloom.core.tree import Path, is_under, name_of, walk
from batchloom.loading.sources import ArrowRows, DatasetRows, IndexedRows, Source

Lengths = str | Sequence[float] | Callable[[Mapping[str, Any]], float] | None

_TOKEN_FIELDS = (IDS, LABELS, "decoder_input_ids")
_COLLATED_ROWS, _REREAD_ROWS = 16, 64


class RowSizer:
    """Measures rows as `(sequences, length)`: a row of three choices, the longest of 20 tokens, is `(3, 20)`.

    Sizes are integers. Those from `lengths` are floats, since they may be seconds.
    """

    def __init__(self, collator: Any, lengths: Lengths, new_tokens: int = 0, copies: int = 1) -> None:
        """In generation a row grows by `new_tokens`, and beams make `copies` of it."""
        self.collator, self._new_tokens, self._copies = collator, new_tokens, copies
        self.packs = getattr(collator, "packing", None) is not None
        self._fields: Mapping[str, Field] = getattr(collator, "fields", {})
        self._max_length = collator.max_length if getattr(collator, "overflow", None) == "truncate" else None
        self._has_decoder = getattr(getattr(collator, "objective", None), "has_decoder", False)
        self.multiple: int = (
            getattr(collator, "multiple_of", None) or getattr(collator, "pad_to_multiple_of", None) or 1
        )
        if getattr(collator, "padding", None) == "max_length":  # A stock collator that pads every row to one width.
            self.multiple = collator.max_length or collator.tokenizer.model_max_length
        self.lengths = lengths
        self._is_listed = not (lengths is None or isinstance(lengths, str) or callable(lengths))
        self.dtype: Any = np.int64 if lengths is None else np.float64
        self._takes_mappings_only = isinstance(collator, Collator)
        self._may_add_tokens = lengths is None and not _only_pads(inspect.unwrap(collator))
        self._has_collated, self._most_sequences = False, 1
        self.joins = False  # Whether all that is counted lies end to end, so that a batch costs the sum of its rows.
        self.saw_tokens = lengths is not None
        # Another collator may tokenise text, which leaves nothing here to measure.
        self.can_measure = lengths is not None or self._takes_mappings_only

    def measure(self, source: IndexedRows, start: int, stop: int, first_id: int, *, collate: bool = False) -> Array:
        """The sizes of the source's rows from `start` to `stop`, the first of which is dataset row `first_id`.

        With `collate`, a collator that may make more tokens than the rows hold is called to find out.
        """
        if self._is_listed and first_id + stop - start > len(listed := self.lengths):  # type: ignore[arg-type]
            raise BatchError(f"lengths= has {len(listed)} entries, but the data has more rows.")  # type: ignore[arg-type]
        sizes, source = np.ones((stop - start, 2), self.dtype), self._to_read(source)
        for done in range(0, len(sizes), step := len(sizes) or 1 if self._is_listed else source.block_rows):
            try:
                if self._is_listed:
                    sizes[:, 1] = self._as_lengths(self.lengths[first_id : first_id + step])  # type: ignore[index]
                else:
                    rows = source.span(start + done, min(start + done + step, stop))
                    sizes[done : done + step] = self._measure(rows, collate)
            except BatchError as error:
                error.locate(range(first_id + done, first_id + done + step)).position = None
                raise
        return self._as_run(sizes)

    def with_room_to_vary(self, source: IndexedRows, sizes: Array) -> Array:
        """The sizes of all the source's rows, raised to what they may reach if they differ from one read to the next.

        The batches are planned before their rows are read, and their number must hold, so a random crop or a random
        prompt has to be allowed for.
        """
        source = self._to_read(source)
        is_stored = isinstance(source, (ArrowRows, DatasetRows)) or type(source.data) in (list, tuple)
        if self._is_listed or not len(sizes) or (is_stored and not self._has_collated):
            return sizes
        ids = _spread(len(sizes), _REREAD_ROWS)
        with Borrowed(None, None, None).active():  # The user's random numbers do not depend on this second look.
            blocks = (ids[start : start + source.block_rows] for start in range(0, len(ids), source.block_rows))
            again = self._as_run(np.concatenate([self._measure(source.take(some), True) for some in blocks]))
        change = np.abs(again - sizes[ids]).max(axis=0)
        if not change.any():
            return sizes
        largest = np.maximum(sizes.max(axis=0), again.max(axis=0))
        # The fewer the reads, the further their largest is from the largest possible.
        limit = (largest + 4 * change / (len(sizes) + len(ids))).astype(self.dtype)
        sizes = np.minimum(sizes + 2 * change, limit)
        return sizes if self.packs else self._rounded_up(sizes)

    def passes(self, batch: Any, max_tokens: int, num_rows: int | None = None) -> int | None:
        """The positions of a collated batch, if it has several rows and more positions than the budget allows."""
        if self.lengths is not None or not isinstance(batch, Mapping):  # The user's lengths may count anything.
            return None
        num_rows = batch.known_num_rows if num_rows is None and isinstance(batch, Batch) else num_rows
        for sequences, length in self._collated_sizes(batch):
            positions = sequences * self._copies * (length + self._new_tokens)
            if positions > max_tokens and (sequences > self._most_sequences if num_rows is None else num_rows > 1):
                return positions
        return None

    def _to_read(self, source: IndexedRows) -> IndexedRows:
        """The user's function, or another collator, may go by a row's values. The outline of a chat has only tokens."""
        source = source.in_blocks_for(self.collator)
        has_media = getattr(self.collator, "media", None) is not None
        needs_values = callable(self.lengths) or self._may_add_tokens or (has_media and self.lengths is not None)
        return source if needs_values else source.for_measuring()

    def _as_run(self, sizes: Array) -> Array:
        sizes = sizes if self.packs else self._rounded_up(sizes)
        self._most_sequences = max(self._most_sequences, int(sizes[:, 0].max(initial=1)))
        sizes[:, 1] += self._new_tokens
        sizes[:, 0] *= self._copies
        return sizes

    def _rounded_up(self, sizes: Array) -> Array:
        if self.multiple > 1:
            sizes[:, 1] += -sizes[:, 1] % self.multiple
        return sizes

    def _as_lengths(self, values: Any, field: str | None = None) -> Array:
        """Lengths that the user gave, as far as the collator leaves them uncut."""
        try:
            lengths = np.asarray(values, np.float64).reshape(len(values))
        except (TypeError, ValueError):
            lengths = np.array([float(value) if isinstance(value, (int, float)) else math.nan for value in values])
        if (wrong := ~(np.isfinite(lengths) & (lengths >= 0))).any():
            position = int(wrong.argmax())
            found = reprlib.repr(list(values)[position])
            raise BatchError(f"lengths= must give a number of 0 or more, but it gives {found}.", field, None, position)
        return np.minimum(lengths, self._max_length or math.inf)

    def _measure(self, rows: Rows, collate: bool) -> Array:
        sizes = np.zeros((len(rows), 2), self.dtype)
        sizes[:, 0] = 1
        if callable(self.lengths):
            sizes[:, 1] = self._as_lengths(list(map(self.lengths, as_objects(rows))))
            return sizes
        if self._takes_mappings_only or not isinstance(rows, list) or all(isinstance(row, Mapping) for row in rows):
            columns = self._counted(dict(raw_columns(check_rows(rows, tuples=True), self._fields)))
            self.saw_tokens |= any(path[-1] == IDS for path in columns)
            counted = [path for path, values in columns.items() if self._count(path, values, sizes)]
            if counted:
                self.joins = all(field_for(self._fields, path).join == "concat" for path in counted)
        return self._as_collated(rows, sizes) if collate and self._may_add_tokens else sizes

    def _count(self, path: Path, values: Any, sizes: Array) -> bool:
        """Raise the rows' sizes to those of one of their fields. Returns whether it has any axes."""
        shapes = shapes_of(values)
        if not shapes.shape[1]:
            if self.lengths is not None:  # A column of lengths, or of texts or words.
                given = [len(value) if isinstance(value, (str, list)) else value for value in as_objects(values)]
                if not (field_for(self._fields, path).optional and all(value is None for value in given)):
                    np.maximum(sizes[:, 1], self._as_lengths(given, name_of(path)), out=sizes[:, 1])
            return False
        self.can_measure = True
        *outer, last = self._axes(path, shapes)
        # The collator cuts tokens, or without tokens any first axis, but never the input of an encoder of sound.
        is_cut = path[-1] in _TOKEN_FIELDS or not (last or self._has_decoder or field_for(self._fields, path).join)
        lengths = shapes[:, last].clip(max=self._max_length) if is_cut and self._max_length else shapes[:, last]
        np.maximum(sizes[:, 0], shapes[:, outer].prod(axis=1), out=sizes[:, 0])
        np.maximum(sizes[:, 1], lengths, out=sizes[:, 1])
        return True

    def _axes(self, path: Path, shapes: Ints) -> list[int]:
        """The axes of a field that the budget counts."""
        field, ndim = field_for(self._fields, path), shapes.shape[1]
        declared = field.varying or [axis for axis, size in enumerate(field.shape or ()) if size is None]
        if axes := [axis % ndim for axis in declared if -ndim <= axis < ndim]:
            return axes
        if path[-1] == IDS or ndim == 1:
            return list(range(ndim))
        filled = shapes[shapes[:, 0] > 0]
        differs = (filled != filled[:1]).any(axis=0)
        # Whisper's features are (bins, frames), and all of one shape. Those of other models are (frames, bins).
        has_frames_last = path[-1] == "input_features" and (filled[:, -1] > filled[:, 0]).all()
        return list(range(1, ndim)) if not differs[0] and (differs.any() or has_frames_last) else [0]

    def _counted(self, columns: dict[Path, Any]) -> dict[Path, Any]:
        """The token fields if there are any, and otherwise every field that may vary."""
        if isinstance(self.lengths, str):
            named = {path: values for path, values in columns.items() if is_under(path, self.lengths)}
            if not named:
                raise BatchError(f"lengths= names {self.lengths!r}, but the rows have {list(map(name_of, columns))}.")
            return named
        columns = {path: values for path, values in columns.items() if _may_vary(field_for(self._fields, path))}
        if any(path[-1] == IDS for path in columns):
            return {path: values for path, values in columns.items() if path[-1] in _TOKEN_FIELDS}
        return columns

    # What the collator makes of the rows.

    def _as_collated(self, rows: Rows, sizes: Array) -> Array:
        """If a few rows come out of the collator with more tokens than they hold, each row is collated alone.

        trl's collator for preferences, say, makes two sequences of a row, and each starts with the prompt.
        """
        collator = copy.copy(self.collator)  # Some make their random generator at their first call, in each worker.

        def alone(position: int) -> Array:
            row = own_copy([rows[position]]) if isinstance(rows, list) else rows.slice(position, 1).to_pylist()
            try:
                batch = collator(row)
            except Exception:  # The error is raised again, with its row number, when that row's batch is made.
                batch = None
            found = self._collated_sizes(batch) if isinstance(batch, Mapping) else []
            self.can_measure |= bool(found)
            return np.max([sizes[position], *found], axis=0)  # type: ignore[no-any-return]

        with Borrowed(None, None, None).active(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sample = [*_spread(len(rows), _COLLATED_ROWS), int(sizes[:, 1].argmax())]
            if (np.array(list(map(alone, sample))) <= self._rounded_up(sizes[sample])).all():
                return sizes
            self._has_collated = True
            return np.array(list(map(alone, range(len(rows)))))

    def _collated_sizes(self, batch: Mapping[str, Any]) -> list[tuple[int, int]]:
        """The sequences in all, and their width, of each counted field. Only our own may count without tokens."""
        if isinstance(batch, Batch) and IDS not in batch and batch.known_placements:
            known = self._counted({path: at for path, at in batch.known_placements.items() if at.source and at.widths})
            widths = [[at.widths[axis] for axis in self._axes(path, at.layout.shapes)] for path, at in known.items()]
            rows = [batch.num_rows if at.join_axis is None else 1 for at in known.values()]
            return [(number * math.prod(own[:-1]), own[-1]) for number, own in zip(rows, widths, strict=True)]
        # A flat batch's labels stay padded, and cost no tokens.
        labels = None if PLACES in batch else batch.get(LABELS)
        leaves = [((IDS,), batch[IDS]), ((LABELS,), labels)] if IDS in batch else walk(dict(batch))
        return [
            (math.prod(leaf.shape[:-1]), leaf.shape[-1])
            for path, leaf in leaves
            if isinstance(leaf, (torch.Tensor, np.ndarray)) and _may_vary(field_for(self._fields, path))
            if (str(path[-1]).endswith(IDS) and leaf.ndim > 1) or (IDS in batch and leaf.ndim == 2)
        ]


def check_lengths(lengths: Lengths, source: Source) -> None:
    if lengths is None or isinstance(lengths, str) or callable(lengths) or not isinstance(source, IndexedRows):
        return
    if len(lengths) != len(source):
        raise BatchError(f"lengths= has {len(lengths)} entries, but the data has {len(source)} rows.")


def _only_pads(collator: Any) -> bool:
    if type(collator).__call__ is Collator.__call__:
        return collator.objective is None or type(collator.objective).__module__.startswith("batchloom.")
    return type(collator).__module__.startswith("transformers.")


def _spread(number: int, most: int) -> list[int]:
    return np.linspace(0, number - 1, min(most, number)).round().astype(int).tolist()  # type: ignore[no-any-return]


def _may_vary(field: Field) -> bool:
    return not field.meta and (field.shape is None or None in field.shape or bool(field.varying))


def shapes_of(values: Any) -> Ints:
    return _python_shapes(values) if isinstance(values, list) else _arrow_shapes(values)


def _python_shapes(values: list[Any]) -> Ints:
    """Each value's bounding box. Bad values are left for the collator, which explains them."""
    if set(map(type, values)) == {list} and all(type(value[0]) in (int, float) for value in values if value):
        return np.fromiter(map(len, values), np.int64, len(values))[:, None]
    boxes = [_box(value, 0) for value in values]
    ndim = max(map(len, boxes))
    return np.array([(*box, *[0] * (ndim - len(box))) for box in boxes], np.int64).reshape(len(values), ndim)


def _box(value: Any, depth: int) -> tuple[int, ...]:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return tuple(value.shape)
    if not isinstance(value, (list, tuple, range)) or depth > 3 or (value and isinstance(value[0], (str, Mapping))):
        return ()
    if not value or not isinstance(value[0], (list, tuple, np.ndarray, torch.Tensor)):
        return (len(value),)
    return (len(value), *map(max, zip_longest(*(_box(item, depth + 1) for item in value), fillvalue=0)))


def _arrow_shapes(array: pa.Array) -> Ints:
    num_rows, levels = len(array), []
    while arrow_values.is_numeric(array.type) and arrow_values.is_list(array.type):
        levels.append(arrow_values.list_lengths(array))
        if pa.types.is_primitive(array.type.value_type):
            break
        array = arrow_values.unwrap(array.flatten())
    return Layout.from_levels(num_rows, levels).shapes
