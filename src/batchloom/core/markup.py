"""HTML as a tree. Text enters it only as text, so nothing that a user wrote can become markup."""

from __future__ import annotations

from xml.etree.ElementTree import Element, tostring

from batchloom.core.text import visible


def tag(name: str, /, *children: Element | str | None, **attributes: str | None) -> Element:
    """`tag("p", "Hello", class_="note")`. A child or an attribute that is `None` is left out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            element.set(key.rstrip("_").replace("_", "-"), visible(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + visible(child)
        elif child is not None:
            element.text = (element.text or "") + visible(child)
    return element


def as_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
