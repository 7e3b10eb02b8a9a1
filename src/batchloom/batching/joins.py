"""Fields that are not padded: those joined end to end, and those that reach the model as a list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from batchloom.batching.column import Column, Form, report_rounding
from batchloom.batching.field import Field, field_for, optional_advice
from batchloom.batching.reading import among, read_column
from batchloom.batching.shapes import check_shapes
from batchloom.core.errors import BatchError, ShapeError
from batchloom.core.layout import Ints, Layout, offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Children, Path, map_leaves, name_of

EDGES_PROBLEM = (
    "rows have different numbers of edges, and padding would add false ones. "
    "Use Field(join='concat', axis=1, offset_by='x'), where x is the field of the nodes, which has join='concat' too."
)


def is_undeclared_edge_list(path: Path, field: Field) -> bool:
    return str(path[-1]).endswith("edge_index") and field.varying is None and field.shape is None and field.pad is None


def rows_to_join(column: Column, field: Field) -> Ragged:
    """Every row of the batch. One that has no entries, however it says so, gets the shape of the others."""
    ragged, axis = column.ragged, field.axis
    layout, has = ragged.layout, np.ones(len(ragged), bool) if column.present is None else column.present
    is_filled = np.diff(layout.offsets()) > 0 if has.any() else np.zeros(0, bool)
    places = np.flatnonzero(has)[is_filled]
    if is_filled.any():
        if layout.ndim <= axis:
            found = f"shape {tuple(layout.shapes[is_filled][0].tolist())}"
            raise ShapeError(f"{found}, which has no axis {axis} to join on. Fix the row.", position=int(places[0]))
        filled = Ragged(ragged.values, layout.take(np.flatnonzero(is_filled)))
        try:
            layout = check_shapes(Column(filled, column.form), field)[0].layout
        except BatchError as error:
            raise among(error, np.isin(np.arange(len(has)), places)) from None
    blank = [size or 0 for size in field.shape] if field.shape and not len(places) else layout.widths()
    blank = [
        0 if at in (field.varying or ()) else size for at, size in enumerate(blank + [0] * (axis + 1 - len(blank)))
    ]
    joined = Layout.uniform(len(places) + 1, blank)
    if len(places):
        joined.shapes[:-1] = layout.shapes
        if layout.levels is not None:
            levels = zip(layout.levels, Layout.uniform(1, blank).as_levels(), strict=True)
            joined.levels = tuple(map(np.concatenate, levels))
    order = np.full(len(has), len(places))
    order[places] = np.arange(len(places))
    return Ragged(ragged.values[: int(joined.offsets()[-1])], joined.take(order))


def check_offsets(ragged: Ragged, counts: Ints, of: str) -> None:
    """An index past its own row's entries would point at the next row's, where no model can notice it."""
    values = ragged.values
    if not values.numel():
        return
    if values.is_floating_point() or values.dtype == torch.bool:
        raise BatchError("offset_by= is for whole numbers. Fix the row.", position=ragged.layout.row_of(0))
    sizes = np.diff(ragged.offsets)
    if (is_past := values.numpy() >= np.repeat(counts, sizes)).any():
        row = ragged.layout.row_of(first := int(is_past.argmax()))
        problem = f"holds the index {values[first].item()}, but the row has {counts[row]} of {of!r}, counted from 0."
        raise BatchError(f"{problem} Fix the row.", position=row)
    if (values.numpy() + np.repeat(offsets_of(counts)[:-1], sizes)).max() > torch.iinfo(values.dtype).max:
        raise BatchError(f"{values.dtype} cannot hold the indices of a whole batch. Use Field(dtype=torch.int64).")


@dataclass(frozen=True)
class Listed:
    """A field that is a list with one entry a row. `forms` says of each tensor in an entry how its row had it."""

    source: Path
    forms: list[dict[Path, Form]]

    def fits(self, value: Any) -> bool:
        return isinstance(value, list) and len(value) == len(self.forms)

    def take(self, positions: list[int]) -> Listed:
        return replace(self, forms=[self.forms[position] for position in positions])

    def values(self, entries: list[Any]) -> list[Any]:
        """Each row's value, in the form in which it came."""

        def as_given(leaf: Any, form: Form | None) -> Any:
            if not torch.is_tensor(leaf):
                return leaf
            leaf = leaf.detach().cpu().clone()
            is_array = form == "numpy" and leaf.dtype != torch.bfloat16
            return leaf.tolist() if form == "python" else leaf.numpy() if is_array else leaf

        return [
            map_leaves(lambda path, leaf: as_given(leaf, forms.get(path)), entry, _mappings)  # noqa: B023
            for entry, forms in zip(entries, self.forms, strict=True)
        ]


def read_list(values: list[Any], source: Path, fields: Mapping[str, Field]) -> tuple[list[Any], Listed]:
    """Each row's value with its numbers as tensors. Rows are read one by one, so none changes another's dtype."""
    forms: list[dict[Path, Form]] = []

    def convert(inside: Path, leaf: Any) -> Any:
        path = (*source, *inside)
        field = field_for(fields, path)
        try:
            if field.meta or (column := read_column([leaf], field.dtype)) is None:
                return leaf
            ragged = column.ragged if field.shape is None else check_shapes(column, field)[0]
        except BatchError as error:
            error.field, error.position = name_of(path), len(forms) - 1
            raise
        if column.is_rounded:
            report_rounding(name_of(path))
        forms[-1][inside] = column.form
        return ragged[0]

    entries = []
    for value in values:
        if value is None and not field_for(fields, source).optional:
            raise BatchError(f"missing or None. {optional_advice()}", name_of(source), position=len(forms))
        forms.append({})
        entries.append(map_leaves(convert, value, _mappings))
    return entries, Listed(source, forms)


def _mappings(_: Path, node: Any) -> Children:
    return list(node.items()) or None if isinstance(node, Mapping) else None
