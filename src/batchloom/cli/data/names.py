"""Column names: which two are the same, and which cells look like one."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

_USUAL = re.compile(
    r"(text|sentence|question|answer|label|tag|token|word|review|comment|prompt|input|output|target|score)[s12ab]?"
    r"|id|idx|index|class|sentiment|category|content|tweet|document|premise|hypothesis|completion|response|summary"
    r"|source|reference|rating|title|inputids|nertags?|ner"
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
