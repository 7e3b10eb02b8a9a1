"""Sections of figures and text, and the card around any section. Each gives `None` where there is nothing to show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from xml.etree.ElementTree import Element

from batchloom.core.markup import tag
from batchloom.core.text import shortened

_MOST_TEXT, _MOST_QUOTED = 600, 240


def section(title: str, caption: str | None, *children: Element | None, half: bool = False) -> Element:
    """A card of the page. Those that are `half` stand side by side where there is room."""
    about = tag("p", caption, class_="caption") if caption else None
    return tag("section", tag("h2", title), about, *children, class_="half" if half else None)


def number(value: object) -> str:
    """Whole numbers with separators, others to four places, and anything else as it is."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return "" if value is None else str(value)
    if isinstance(value, Integral):
        return f"{int(value):,}"
    real = float(value)
    if math.isfinite(real) and real and not 1e-3 <= abs(real) < 1e7:
        return f"{real:.3g}"
    return f"{real:,.4f}" if abs(real) < 100 else f"{real:,.1f}"


@dataclass(frozen=True)
class WorstRow:
    """`text` is one text or a pair. `details` become columns, such as the label, the prediction and the loss."""

    where: str
    text: str | Sequence[str]
    details: Mapping[str, object] = field(default_factory=dict)


def metrics(values: Mapping[str, object], below: Mapping[str, str] | None = None) -> Element | None:
    """The headline figures. A string, such as "3.1%", is shown as it is."""
    small = {name: tag("dd", text, class_="small") for name, text in (below or {}).items()}
    cards = [tag("div", tag("dt", name), tag("dd", number(value)), small.get(name)) for name, value in values.items()]
    return tag("dl", *cards, class_="metrics") if cards else None


def verdict(text: str, is_ok: bool) -> Element:
    return tag("p", text, class_="verdict" if is_ok else "verdict fault")


def findings(
    title: str, is_fault: bool, rows: Sequence[tuple[str, str, Sequence[str]]], caption: str | None
) -> Element:
    """Each row is a problem, where it is, and the texts to quote."""
    items = [
        tag(
            "li",
            tag("p", tag("b", f"{where}: ") if where else None, shortened(problem, _MOST_TEXT)),
            *(tag("p", shortened(text, _MOST_QUOTED), class_="quote", dir="auto") for text in texts),
        )
        for problem, where, texts in rows
    ]
    kind = "fault" if is_fault else "warning"
    card = section(f"{kind.capitalize()}: {title}", caption, tag("ol", *items, class_="rows"))
    card.set("class", kind)
    return card


def notes(lines: Sequence[str], title: str = "Warnings") -> Element | None:
    items = [tag("li", shortened(line, _MOST_TEXT)) for line in lines]
    return section(title, None, tag("ul", *items, class_="notes")) if items else None


def table(
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    caption: str | None = None,
    half: bool = False,
    numbers_from: int | None = None,
) -> Element | None:
    """Any table, such as the scores of each class. Numbers stand to the right, as do columns `numbers_from` on."""
    if not rows:
        return None
    kinds = ["number" if all(map(_is_number, column)) else None for column in zip(*rows, strict=True)]
    kinds = kinds if numbers_from is None else [*[None] * numbers_from, *["number"] * (len(kinds) - numbers_from)]

    def cells(name: str, row: Sequence[object]) -> Element:
        texts = [shortened(number(cell), _MOST_TEXT) for cell in row]
        return tag("tr", *(tag(name, text, class_=kind) for text, kind in zip(texts, kinds, strict=True)))

    whole = tag("table", tag("thead", cells("th", header)), tag("tbody", *(cells("td", row) for row in rows)))
    return section(title, caption, tag("div", whole, class_="scroll"), half=half)


def _is_number(cell: object) -> bool:
    return cell is None or isinstance(cell, Real) or str(cell).endswith("%")


def worst_rows(
    rows: Sequence[WorstRow],
    caption: str = "The rows with the highest loss.",
    title: str = "Worst rows",
    half: bool = False,
) -> Element | None:
    """The rows in the order given. Long texts are cut."""
    items = []
    for row in rows:
        texts = [row.text] if isinstance(row.text, str) else row.text
        details = [
            tag("div", tag("dt", name), tag("dd", shortened(number(value), _MOST_TEXT), dir="auto"))
            for name, value in row.details.items()
        ]
        quoted = [tag("p", shortened(text, _MOST_TEXT), class_="text", dir="auto") for text in texts]
        items.append(tag("li", *quoted, tag("dl", *details, tag("div", tag("dd", row.where), class_="where"))))
    return section(title, caption, tag("ol", *items, class_="rows"), half=half) if items else None
