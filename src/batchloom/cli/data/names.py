"""Column names: which two are the same, which cells look like one, and what a dotted one such as `a.b` reaches."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_USUAL = re.compile(
    r"(text|sentence|question|answer|label|tag|token|word|review|comment|prompt|input|output|target|score)[s12ab]?"
    r"|id|idx|index|class|sentiment|category|content|tweet|document|premise|hypothesis|completion|response|summary"
    r"|source|reference|rating|title|inputids|nertags?|ner|messages|choices|chosen|rejected"
)


def plain(name: str) -> str:
    """The name apart from capitals, spacing and marks that cannot be seen."""
    return re.sub(r"[\s_\-\u200b-\u200f\u2060\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def usual_names(cells: Iterable[str]) -> int:
    """How many of the cells are names that data sets often give to columns."""
    return sum(len(cell) < 100 and _USUAL.fullmatch(plain(cell)) is not None for cell in cells)


def is_name(cell: str) -> bool:
    """Whether it is a few words, and so neither a number nor a sentence."""
    return re.fullmatch(r"[^\W\d][\w.\-]{0,40}(?<!\.)(?: [\w()%\-]{1,20}){0,2}", cell.strip()) is not None


def are_names(cells: Iterable[str]) -> bool:
    return all(is_name(cell) for cell in cells if cell.strip())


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
