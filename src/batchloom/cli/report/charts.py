"""Sections that draw. Each gives `None` where there is nothing to show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import count as naturals
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import ArrayLike

from batchloom.cli.report import tables
from batchloom.cli.report.tables import number, section
from batchloom.core.errors import count
from batchloom.core.histogram import Bins
from batchloom.core.layout import Array
from batchloom.core.markup import tag
from batchloom.core.text import shortened
from batchloom.results.comparison import HEADER, cells_of

_MOST_CLASSES, _MOST_MISTAKES, _MOST_LABELS = 20, 20, 6


def confusion(classes: Sequence[str], counts: ArrayLike) -> Element | None:
    """`counts[true][predicted]`, as torchmetrics gives them. Of many classes, the commonest mistakes are listed."""
    matrix = np.asarray(counts, np.int64)
    used = np.flatnonzero(matrix.any(axis=0) | matrix.any(axis=1) | (len(matrix) <= 6))
    names, matrix = [str(classes[place]) for place in used.tolist()], matrix[np.ix_(used, used)]
    if not matrix.any():
        return None
    if len(names) > _MOST_CLASSES:
        return _commonest_mistakes(names, matrix)
    header = [tag("th", tag("span", shortened(name, 24)), scope="col", title=name) for name in names]
    rows = []
    for true, (name, line) in enumerate(zip(names, matrix.tolist(), strict=True)):
        cells = [_cell(value, sum(line), predicted == true) for predicted, value in enumerate(line)]
        rows.append(tag("tr", tag("th", shortened(name, 24), scope="row", title=name), *cells))
    upright = len(names) * max(map(len, names)) > 24
    whole = tag("table", tag("tr", tag("td"), *header), *rows, class_="matrix" + " upright" * upright)
    whole.set("style", f"--classes:{len(names)}")
    card = section("Confusion matrix", "True classes down, predicted across.", tag("div", whole, class_="scroll"))
    card.set("style", f"flex-basis:{200 + 55 * len(names)}px")
    return card


def _cell(value: int, total: int, is_right: bool) -> Element:
    share = value / max(total, 1)
    kind = "none" if not value else "right" if is_right else "wrong"
    # The shade is the cell's share of its true class. A square root keeps a rare mistake visible.
    return tag("td", f"{value:,}", class_=kind, style=f"--shade:{share**0.5:.2f}", title=f"{share:.1%}")


def _commonest_mistakes(names: list[str], matrix: Array) -> Element | None:
    wrong = matrix - np.diag(matrix.diagonal())
    pairs = zip(
        *np.unravel_index(np.argsort(-wrong, axis=None, kind="stable")[:_MOST_MISTAKES], wrong.shape), strict=True
    )
    rows = [
        (names[true], names[said], wrong[true, said], matrix[true].sum()) for true, said in pairs if wrong[true, said]
    ]
    caption = f"{len(names):,} classes are too many for a matrix."
    return tables.table("Commonest mistakes", ("true", "predicted", "times", "out of"), rows, caption, half=True)


def intervals(
    metric: str, verdict: str, column: str | None, lines: Sequence[tuple[str, int, Mapping[str, Any]]]
) -> Element:
    """Each line is a name, its number of rows, and its figures as `compare` gives them. All share one scale."""
    ends = (end for _, _, own in lines for end in (own["difference"], *(own["interval"] or ())))
    reach = 1.08 * max((abs(end) for end in ends if math.isfinite(end)), default=0) or 1

    def place(value: float) -> str:
        return f"{0.5 + value / reach / 2:.2%}"

    rows = []
    for name, size, own in lines:
        low, high = own["interval"] or (0, 0)
        bar = tag("i", style=f"left:{place(low)};right:{place(-high)}") if own["interval"] else None
        dot = tag("b", style=f"left:{place(own['difference'])}") if math.isfinite(own["difference"]) else None
        *figures, interval = cells_of(own)
        picture = tag(
            "div", bar, dot, class_="span" + " clear" * (low > 0 or high < 0), role="img", aria_label=interval
        )
        cells = [tag("td", text, class_="number") for text in (f"{size:,}", *figures, interval)]
        rows.append(tag("tr", tag("td", shortened(name, 60), dir="auto"), *cells, tag("td", picture)))
    scale = tag("div", *(tag("span", text) for text in ("b lower", "0", "b higher")), class_="ends")
    header = tag(
        "tr", tag("th", column), *(tag("th", text, class_="number") for text in ("rows", *HEADER)), tag("th", scale)
    )
    whole = tag("table", tag("thead", header), tag("tbody", *rows), class_="intervals")
    return section(f"{metric}: {verdict}" if verdict else metric, None, tag("div", whole, class_="scroll"))


def length_histogram(lengths: ArrayLike, counts: ArrayLike | None = None, limit: int | None = None) -> Element | None:
    """Each row's length in tokens, or else lengths and how many rows have each. `limit` marks the context."""
    sizes = np.asarray(lengths, np.int64)
    rows = np.ones_like(sizes) if counts is None else np.asarray(counts, np.int64)
    if not rows.any():
        return None
    bins = Bins(sizes, rows, most=30)
    totals, past = bins.totals(rows), bins.totals(rows * (sizes > (limit or np.inf)))
    titles = [f"{name}: {count(int(total), 'row')}" for name, total in zip(bins.names(), totals, strict=True)]
    caption = f"Rows of {sizes.min():,} to {sizes.max():,} tokens."
    if past.any():
        caption += f" Red: {count(int(past.sum()), 'row')} past the limit of {limit:,}."
    return section("Lengths", caption, _bars(bins, totals, titles, past, whole=True), half=True)


def loss_by_length(lengths: ArrayLike, losses: ArrayLike, weights: ArrayLike | None = None) -> Element | None:
    """Each row's length and mean loss, and for a language model its number of scored tokens."""
    sizes, values = np.asarray(lengths, np.int64), np.asarray(losses, np.float64)
    shares = np.ones_like(values) if weights is None else np.asarray(weights, np.float64)
    scored = np.isfinite(values) & (shares > 0)
    if not scored.any():
        return None
    sizes, values, shares = sizes[scored], values[scored], shares[scored]
    bins = Bins(sizes, np.ones_like(sizes), most=15)
    rows, weight = bins.totals(np.ones_like(sizes)), bins.totals(shares)
    means = bins.totals(values * shares) / np.where(rows, weight, 1)
    titles = [
        f"{name}: " + (f"loss {number(mean)} over {count(int(n), 'row')}" if n else "no rows")
        for name, mean, n in zip(bins.names(), means, rows, strict=True)
    ]
    caption = f"The mean loss of a {'row' if (shares == 1).all() else 'scored token'}."
    return section("Loss by length", caption, _bars(bins, means.clip(0), titles, 0 * means, whole=False), half=True)


def _bars(bins: Bins, heights: Array, titles: list[str], marked: Array, whole: bool) -> Element:
    """Boxes and text, not SVG, so that the labels keep their size at any width. `marked` is the red part of a bar."""
    highest = float(heights.max()) or 1.0
    first = 0 if whole else int(np.floor(np.log10(highest))) - 1
    steps = (factor * 10.0**power for power in naturals(first) for factor in (1, 2, 5))
    step = next(step for step in steps if highest <= 5 * step)
    ticks = np.arange(np.ceil(highest / step) + 1) * step
    scale = [tag("span", f"{tick:,.0f}" if step >= 1 else f"{tick:.3g}") for tick in ticks[::-1]]
    every = next(n for n in (1, 2, 5, 10, 20) if len(heights) <= n * _MOST_LABELS)
    width = bins.edges[1] - bins.edges[0]
    bars = []
    for place, (height, red, title) in enumerate(zip(heights, marked, titles, strict=True)):
        parts = [
            tag("i", class_=kind, style=f"height:{part / ticks[-1]:.2%}")
            for kind, part in (("past", red), (None, height - red))
            if part
        ]
        is_labelled = (place if bins.doubling else bins.edges[place] // width) % every == 0
        bars.append(tag("div", *parts, tag("b", f"{bins.edges[place]:,}") if is_labelled else None, title=title))
    plot = tag(
        "div", *bars, class_="bars" + " single" * (width == 1 and not bins.doubling), style=f"--lines:{len(ticks) - 1}"
    )
    axis = tag("p", "tokens in the row" + ", doubling with each bar" * bins.doubling, class_="axis")
    chart = tag("div", tag("div", *scale, class_="scale"), plot, axis, class_="chart", role="img")
    chart.set("aria-label", "; ".join(titles))
    return chart
