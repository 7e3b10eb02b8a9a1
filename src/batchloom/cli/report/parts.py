"""What the sections share."""

from __future__ import annotations

import math
from numbers import Integral, Real
from xml.etree.ElementTree import Element

from batchloom.core.markup import tag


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
