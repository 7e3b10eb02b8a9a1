"""Dotted names, such as `answers.text`, which reach inside a column's objects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any


def inside(value: Any, keys: Sequence[str]) -> Any:
    """`None` where there is nothing. A number picks from a list, and any other key is looked up in each item."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(value, dict):
        return inside(value.get(key), rest)
    if not isinstance(value, list):
        return None
    if key.isdecimal() and len(key) < 10:
        return inside(value[int(key)], rest) if int(key) < len(value) else None
    found = [inside(item, keys) for item in value]
    return found if any(item is not None for item in found) else None


def names_inside(name: str, value: Any) -> Iterator[str]:
    """The dotted names of what a cell holds, if it holds objects."""
    first = value[0] if isinstance(value, list) and value else value
    for key, part in first.items() if isinstance(first, dict) else ():
        yield from list(names_inside(f"{name}.{key}", part)) or [f"{name}.{key}"]


def how_to_fix(name: str, value: Any, flag: str) -> str:
    """The advice for a cell that does not hold what `flag` asks for."""
    names = [found[:80] for found in names_inside(name, value)][:8]
    return f"Name a part of it with {flag}: {', '.join(names)}." if names else "Fix the row."
