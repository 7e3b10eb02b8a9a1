"""A table with a word in each row, as one with a sentence in each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchloom.cli.data.files import ROW_CHARACTERS
from batchloom.cli.data.part import Part, Record, part_of_records
from batchloom.cli.data.table import Table
from batchloom.cli.data.text_files import SENTENCE_TOKENS
from batchloom.core.errors import BatchError


def grouped(part: Part, names: Sequence[str]) -> Part:
    """Neighbouring rows with the same values in these columns become one, and each other column a list."""
    table = Table(part.name, [part])
    keys = list(dict.fromkeys(table.named(name, "--group-by") for name in names))
    if nested := [key for key in keys if key not in table.columns]:
        raise BatchError(f"--group-by takes a whole column, but {nested[0]!r} lies inside one.")
    others = [name for name in table.columns if name not in keys]
    unit = next(table.blocks()).unit

    def sentences(_: Any) -> Iterator[Record]:
        first, size, length, row = 0, 0, 0, dict[str, Any]()
        current: tuple[Any, ...] = (None,) * len(keys)
        seen: set[str] = set()
        for block in table.blocks():
            for position, word in enumerate(block.rows()):
                # Many files name a sentence on its first word only.
                ids = tuple(_id(word[key], before) for key, before in zip(keys, current, strict=True))
                if ids != current or not row:
                    if row:
                        yield first, size, row
                    _require_new(dict(zip(keys, ids, strict=True)), seen, block.where(position))
                    first, size, length, current = block.places[position], 0, 0, ids
                    row = dict(zip(keys, ids, strict=True)) | {name: [] for name in others}
                for name in others:
                    row[name].append(word[name])
                    size += len(word[name]) if isinstance(word[name], str) else 1
                if (length := length + 1) > SENTENCE_TOKENS or size > ROW_CHARACTERS:
                    raise BatchError(
                        f"{part.name}, {unit} {first}: a sentence has more than {SENTENCE_TOKENS:,} words or "
                        f"{ROW_CHARACTERS:,} characters, which is the limit. Correct --group-by."
                    )
        yield first, size, row

    joined = part_of_records(part.name, sentences, unit)
    return replace(joined, class_names=part.class_names, has_lines=True, group_keys=keys)


def _id(cell: Any, before: Any) -> Any:
    cell = cell.strip() if isinstance(cell, str) else cell
    return before if cell is None or cell == "" or cell != cell else cell


def _require_new(ids: dict[str, Any], seen: set[str], where: str) -> None:
    if empty := [key for key, value in ids.items() if value is None]:
        raise BatchError(f"{where}: {empty[0]!r} is empty, so the word is in no sentence. Fill it in.")
    if (spelled := repr([*ids.values()])) in seen:
        found = " and ".join(f"{key!r} is {repr(value)[:40]}" for key, value in ids.items())
        raise BatchError(
            f"{where}: {found} again, after another sentence. Put each sentence's rows together. If the ids start "
            "again in each document, name its column with a second --group-by."
        )
    seen.add(spelled)
