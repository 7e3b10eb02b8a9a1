"""Rows to checked columns, by their `Field` options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Meta
from batchloom.batching.column import Column
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import DECODER, IDS, LABEL_ALIASES, LABELS, PER_TOKEN, label_alias
from batchloom.batching.placement import Placement
from batchloom.batching.reading import Rows, among, as_objects, raw_columns, read_column
from batchloom.batching.sequences import Entry
from batchloom.batching.shapes import fill_absent, settle
from batchloom.core.errors import BatchError, warn
from batchloom.core.layout import Layout
from batchloom.core.ragged import Ragged, fill_value
from batchloom.core.tree import Path, is_under, name_of


def read_entries(rows: Rows, fields: Mapping[str, Field], pads: Mapping[str, float]) -> tuple[dict[Path, Entry], Meta]:
    """The numeric fields, and the others. `pads` has the padding value of each name that does not pad with 0."""
    columns = dict(raw_columns(rows, fields))
    _add_declared(fields, columns, len(rows))
    alias = (label_alias([str(path[0]) for path in columns if len(path) == 1]),)
    entries, objects = {}, []
    for source, values in columns.items():
        path = (LABELS,) if source == alias else source
        try:
            entry = _read_field(values, path, field_for(fields, source), pads)
        except BatchError as error:
            error.field = error.field or name_of(source)
            raise
        if entry is None:
            objects.append((source, as_objects(values)))
        else:
            entry.placement.source = source
            entries[path] = entry
    meta = Meta(objects)
    if len(meta) < len(objects):
        raise BatchError("a field with a dot in its name has the same dotted name as a nested one. Rename it.")
    return entries, meta


def _add_declared(fields: Mapping[str, Field], columns: dict[Path, Any], num_rows: int) -> None:
    """A declared field that no row has is missing from them all, or else its name is a slip."""
    for name, field in fields.items():
        names = (name, *LABEL_ALIASES) if name == LABELS else (name,)
        if field.meta or any(is_under(path, known) for path in columns for known in names):
            continue
        path: Path = tuple(name.split("."))
        blank_parent = next((known for known in columns if path[: len(known)] == known), None)
        if field.shape is not None or field.mask is not None:
            if blank_parent is not None and all(value is None for value in as_objects(columns[blank_parent])):
                del columns[blank_parent]
            columns[path] = [None] * num_rows
        elif not field.optional:
            warn(f"fields= names {name!r}, but the rows have only {[name_of(path) for path in columns]}.")


def _read_field(values: Any, path: Path, field: Field, pads: Mapping[str, float]) -> Entry | None:
    if field.meta:
        return None
    column = read_column(values, field.dtype)
    if column is None:
        if field == Field() or any(value is not None for value in as_objects(values)):
            _refuse_tensor_options(values, field)
            return None
        if field.optional and field.shape is None:
            return None
        column = _absent_column(len(values), field, path)
    present = column.present
    if present is not None and isinstance(values, list) and field == Field() and _may_be_text(column, path):
        return None
    if present is not None and not field.optional:
        raise BatchError(
            "missing or None, but the field is numeric. Fix the row, or allow that with Field(optional=True).",
            position=int(present.argmin()),
        )
    try:
        ragged, vary = settle(column, field)
    except BatchError as error:
        raise among(error, present) from None
    pad = pads.get(str(path[-1]), 0) if field.pad is None else field.pad
    if present is not None:
        fill_value(pad, ragged.values.dtype)
        ragged = fill_absent(ragged, present, vary, pad)
    return Entry(ragged, vary, field, Placement(ragged.layout, (), pad, form=column.form, present=present))


def _may_be_text(column: Column, path: Path) -> bool:
    """Empty lists beside `None` could be of strings. If other batches show numbers, the loader refuses this one."""
    is_known = path[-1] in (LABELS, *PER_TOKEN, *DECODER)
    return column.form == "python" and not column.ragged.values.numel() and not is_known


def _refuse_tensor_options(values: Any, field: Field) -> None:
    """Objects go to `meta`, unless the field's options only make sense for numbers."""
    if replace(field, optional=False) != Field():
        position, value = next((row, value) for row, value in enumerate(as_objects(values)) if value is not None)
        raise BatchError(
            f"holds a {type(value).__name__} that is not numbers, but its Field has options for a tensor. "
            "Convert the values, or use Field(meta=True).",
            position=position,
        )


def _absent_column(num_rows: int, field: Field, path: Path) -> Column:
    """A column that no row has. It holds one blank row of the declared shape, which no row points to."""
    shape = [size or 0 for size in field.shape or ()]
    dtype = field.dtype or (torch.int64 if path[-1] in (IDS, LABELS) else torch.float32)
    ragged = Ragged(torch.zeros(int(np.prod(shape)), dtype=dtype), Layout.uniform(1, shape))
    return Column(ragged, "torch", np.zeros(num_rows, bool))
