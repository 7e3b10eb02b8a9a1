"""A batch as a table for a terminal, and as a picture of its padding and masks for a notebook."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import torch

from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.placement import Placement
from batchloom.core.errors import count
from batchloom.core.layout import Ints, offsets_of
from batchloom.core.markup import as_html, tag
from batchloom.core.text import aligned, shortened
from batchloom.core.tree import Path, name_of, walk

_HEADER = ("field", "shape", "dtype", "padding")
_MOST_FIELDS, _MOST_PICTURES, _MOST_ROWS, _MOST_COLUMNS = 40, 6, 32, 128
_WIDTH = 560

# What a position shows, with colours that stand out from a light page and from a dark one.
_PADDING, _REAL, _NEXT_ROW, _OFF, _SCORED = range(5)
_LEGEND = (
    ("padding", "#88888833"),
    ("real", "#3b82d6"),
    ("the next row of a pack", "#8fbdf0"),
    ("ignored (mask 0, label -100)", "#e8a33d"),
    ("scored", "#2fa37c"),
)


class Overview(NamedTuple):
    """What is shown of a batch. Every tensor that fits `pack` is shown as a pack, whatever its placement says."""

    title: str
    fields: Mapping[str, Any]
    meta: Mapping[str, list[Any]]
    placements: dict[Path, tuple[torch.Tensor, Placement]]
    pack: Placement | None


def as_text(batch: Overview) -> str:
    rows = [cells for cells, _ in _lines(batch)]
    return "\n".join([batch.title, *(aligned([_HEADER, *rows]) if rows else ())])


def as_picture(batch: Overview) -> str:
    """Styles are inline and shapes are plain SVG, so that nothing leaks into the notebook or depends on it."""
    cell = "padding:4px 16px 4px 0;text-align:left;vertical-align:top;white-space:nowrap;border:0"
    row_style = "background:none;border-top:1px solid #88888844"
    rows, drawn, shown, is_cut = [], 0, set(), False
    for cells, placed in _lines(batch):
        picture = None
        if placed is not None and drawn < _MOST_PICTURES and (states := _states(*placed)) is not None:
            picture, drawn = _draw(states), drawn + 1
            shown.update(np.unique(states).tolist())
            is_cut |= placed[1].shape[1:2] != states.shape[1:] or len(placed[1]) > len(states)
        texts = (tag("td", shortened(text, 60), style=cell) for text in cells)
        rows.append(tag("tr", *texts, tag("td", picture, style=cell), style=row_style))
    header = tag("tr", *(tag("th", name, style=cell) for name in (*_HEADER, "")), style="background:none")
    legend = [
        tag("span", tag("span", "\N{BLACK SQUARE} ", style=f"color:{colour}"), f"{name} ", style="margin-right:10px")
        for state, (name, colour) in enumerate(_LEGEND)
        if state in shown
    ]
    limits = f"Drawn: at most {_MOST_ROWS} rows and {_MOST_COLUMNS} evenly spaced positions." if is_cut else None
    table = tag("table", header, *rows, style="border-collapse:collapse;margin:6px 0;font:inherit;color:inherit")
    whole = tag("div", tag("b", batch.title), table, tag("div", *legend, limits))
    whole.set("style", "font:13px system-ui,sans-serif;overflow-x:auto")
    return as_html(whole)


def _lines(batch: Overview) -> Iterator[tuple[tuple[str, ...], tuple[Path, torch.Tensor, Placement] | None]]:
    """The cells of each line of the table, and for a padded field what it takes to draw it."""
    placements, leaves = dict(batch.placements), [(path, leaf) for path, leaf in walk(batch.fields, _split) if path]
    if (pack := batch.pack) is not None:
        placements |= {path: (leaf, pack) for path, leaf in leaves if pack.fits(leaf)}
    for path, leaf in leaves[:_MOST_FIELDS]:
        if not torch.is_tensor(leaf):
            yield (name_of(path), "", type(leaf).__name__, _brief(leaf)), None
            continue
        dtype = str(leaf.dtype).removeprefix("torch.") + ("" if leaf.device.type == "cpu" else f" on {leaf.device}")
        placement = placements[path][1] if path in placements else None
        cells = (name_of(path), str(tuple(leaf.shape)), dtype, _padding(placement))
        yield cells, None if placement is None else (path, leaf, placement)
    for name, values in list(batch.meta.items())[:_MOST_FIELDS]:
        kinds = sorted({type(value).__name__ for value in values})
        yield (f"meta[{name!r}]", f"({len(values)},)", " or ".join(kinds), ""), None
    if hidden := sum(max(len(fields) - _MOST_FIELDS, 0) for fields in (leaves, batch.meta)):
        yield (f"and {hidden:,} more", "", "", ""), None


def _split(_: Path, node: Any) -> Any:
    """Lists of plain values, such as texts, take one line."""
    if isinstance(node, (list, tuple)):
        return list(enumerate(node)) if any(map(torch.is_tensor, node)) else None
    return list(node.items()) or None if isinstance(node, Mapping) else None


def _brief(value: Any) -> str:
    return f"= {reprlib.repr(value)}" if isinstance(value, (bool, int, float, str)) else ""


def _padding(placement: Placement | None) -> str:
    if placement is None:
        return ""
    real, positions = placement.positions()
    notes = [] if placement.join_axis is None else [f"joined on axis {placement.join_axis}"]
    if real < positions:
        notes.append(f"{1 - real / positions:.1%}{' on the left' * placement.left}")
    if placement.present is not None and not placement.present.all():
        notes.append(f"{count(int((~placement.present).sum()), 'row')} absent")
    return ", ".join(notes) or ("none" if placement.widths else "")


def _states(path: Path, tensor: torch.Tensor, placement: Placement) -> Ints | None:
    """What to show for a sample of the positions: a line for each row or choice, and a column for each token."""
    axis, layout = placement.sequence_axis or 0, placement.layout
    is_marks = tensor.ndim == axis + 2 and not tensor.is_meta and not tensor.is_floating_point()
    is_labels, is_mask = is_marks and path[-1] == LABELS, is_marks and str(path[-1]).endswith("mask")
    if not tensor.numel() or tensor.ndim < 2 or placement.join_axis is not None or (placement.packed and axis):
        return None
    if not (path[-1] == IDS or is_labels or is_mask or (layout.shapes[:, axis] < placement.widths[axis]).any()):
        return None
    width = placement.widths[axis]
    columns = np.linspace(0, width - 1, min(width, _MOST_COLUMNS)).round().astype(np.int64)
    if placement.packed:
        owners = np.searchsorted(offsets_of(layout.shapes[:, 0])[1:], columns, side="right")[None]
        states = np.where(owners == len(layout), _PADDING, np.where(owners % 2, _NEXT_ROW, _REAL))
    else:
        first = layout.take(np.arange(min(len(layout), _MOST_ROWS)))
        real = first.mask(placement.widths[: axis + 1], placement.left_axes).reshape(-1, width)[:_MOST_ROWS, columns]
        states = np.where(real, _REAL, _PADDING)
    if is_labels or is_mask:
        values = tensor[:_MOST_ROWS].reshape(-1, width)[:_MOST_ROWS].numpy(force=True)[:, columns].astype(np.int64)
        marked = np.where(values == IGNORE, _OFF, _SCORED) if is_labels else np.where(values == 0, _OFF, _REAL)
        states = np.where(states == _PADDING, _PADDING, marked)
    return states


def _draw(states: Ints) -> Element:
    """One path for each colour, with one stroke for each run of it."""
    rows, columns = states.shape
    step, height = min(12, _WIDTH / columns), 12 if rows <= 8 else 4
    strokes: dict[int, list[str]] = {}
    for row, line in enumerate(states.tolist()):
        start = 0
        for state, run in groupby(line):
            length = len(list(run))
            strokes.setdefault(state, []).append(f"M{start} {row}h{length}")
            start += length
    paths = [tag("path", d="".join(parts), stroke=_LEGEND[state][1]) for state, parts in strokes.items()]
    if step > 6:  # Wide enough to count the tokens.
        for path in paths:
            path.set("stroke-dasharray", "0.88 0.12")
    size = {"width": f"{columns * step:.0f}", "height": str(rows * height), "viewBox": f"0 -0.5 {columns} {rows}"}
    return tag("svg", *paths, preserveAspectRatio="none", stroke_width="0.85", style="display:block", **size)
