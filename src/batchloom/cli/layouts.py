"""Tables that would run, but give a figure for something other than what was meant."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from batchloom.cli.columns import LABELS, TAGS, TEXTS, WORDS, as_list, id_columns
from batchloom.cli.data.names import plain
from batchloom.cli.data.table import Table
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

_TEXT_NAMES = {*TEXTS, "query", "question", "context", "passage", "title", "premise", "hypothesis", "instruction"}
_TEXT_NAMES |= {"input", "prompt"}
# Three words, or a run of Chinese or Japanese.
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]\S*\s+\S*[^\W\d]|[\u3040-\u9fff]{6}")


def refuse_word_rows(table: Table, texts: Sequence[str] | None, label: str | None, for_tagger: bool) -> None:
    """A table with a row for each word would be tagged without context, and its entities cut into single words."""
    words = texts[0] if texts else _first(table, (*WORDS, "word", "token", *TEXTS), table.columns)
    tags = label or _first(table, (*TAGS, "tag", "ner_tag"))
    if words is None or len(table) < 2 or not (for_tagger or tags):
        return
    words = table.named(words, "--text")
    if not _are_single(table.sample(words)):
        return
    if tags is None:
        note(f"warning: each row of {words!r} is one word, so it is tagged alone. Put a whole sentence in each row.")
        return
    cells = table.sample(tags := table.named(tags, "--label"))
    if _are_single(cells) and (for_tagger or plain(words) in WORDS or any(str(cell)[:2] == "B-" for cell in cells)):
        raise BatchError(
            f"{table.name} has one word a row, in {words!r} with its tag in {tags!r}, but a row must be a whole "
            "sentence. Save those two columns as a .conll file with no header and a blank line after each sentence, "
            'or join each sentence into one row. If these are sentences of one word, write them as lists: ["Paris"].'
        )


def _first(table: Table, usual: Iterable[str], otherwise: Sequence[str] = ()) -> str | None:
    found = (column for name in usual for column in table.columns if plain(column) == plain(name))
    return next(found, otherwise[0] if len(otherwise) == 1 else None)


def _are_single(cells: Sequence[Any]) -> bool:
    """Nearly all, since a token such as `2 1/2` may hold a space."""
    filled = [cell for cell in cells if cell is not None and str(cell).strip()]
    single = sum(
        not isinstance(cell, dict) and as_list(cell) is None and len(str(cell).split()) == 1 for cell in filled
    )
    return single > 1 and single >= 0.95 * len(filled)


def unused_texts(table: Table, used: Iterable[str | None]) -> list[str]:
    """The other columns whose first rows read as text."""
    known = {*(plain(name) for name in used if name), *map(plain, (*LABELS, *id_columns(table)))}
    return [name for name in table.columns if plain(name) not in known and _is_text(name, table.sample(name))]


def _is_text(name: str, cells: Sequence[Any]) -> bool:
    texts = [cell[:200] for cell in cells if isinstance(cell, str) and cell.strip()]
    if plain(name) in _TEXT_NAMES:
        return bool(texts)
    return 2 * sum(as_list(text) is None and bool(_PROSE.search(text)) for text in texts) > len(texts)
