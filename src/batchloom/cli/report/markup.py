"""HTML as a tree. Text enters it only as text, so nothing that a user wrote can become markup."""

from __future__ import annotations

import math
import re
from numbers import Integral, Real
from xml.etree.ElementTree import Element

# Characters that cannot be seen, that turn the text round, or that UTF-8 cannot hold.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    return _HIDDEN.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def tag(name: str, *children: Element | str | None, **attributes: str | None) -> Element:
    """`tag("p", "Hello", class_="note")`. A child or an attribute that is `None` is left out."""
    element = Element(
        name,
        {key.rstrip("_").replace("_", "-"): visible(value) for key, value in attributes.items() if value is not None},
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + visible(child)
        elif child is not None:
            element.text = (element.text or "") + visible(child)
    return element


def section(title: str, caption: str | None, *children: Element | None, half: bool = False) -> Element:
    """A card of the page. Two that are `half` stand side by side where there is room."""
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


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"
