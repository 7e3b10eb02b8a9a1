"""What a format's reader hands back: one file's share of a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchloom.cli.data import limits
from batchloom.cli.data.block import Block
from batchloom.cli.terminal import note
from batchloom.core.errors import count

# A row's line, how many characters it took, and its values.
Record = tuple[int, int, dict[str, Any]]


@dataclass
class Part:
    """`blocks(most_rows)` reads the file anew. `semicolons` is set where they part the cells, as in much of Europe."""

    name: str
    columns: list[str]
    rows: int
    blocks: Callable[[int], Iterator[Block]]
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    has_lines: bool = False
    semicolons: bool = False


class Skipped:
    """A count of the lines that give no row, by kind, and the lines that perhaps should give none."""

    def __init__(self) -> None:
        self._lines: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        self._doubts: list[tuple[int, str]] = []

    def add(self, kind: str, line: int, lines: int = 1) -> None:
        self._lines[kind] += lines
        self._first.setdefault(kind, line)

    def doubt(self, line: int, why: str) -> None:
        self._doubts.append((line, why))

    def tell(self, name: str) -> None:
        for kind, lines in self._lines.items():
            note(f"{name}: skipped {count(lines, kind)}; the first is line {self._first[kind]}.")
        for line, why in self._doubts:
            note(f"warning: {name}, line {line}: {why}")


def filled_lines(lines: Iterator[str], skipped: Skipped) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Blank ones at the end are not worth a word."""
    last = 0
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            if number > last + 1:
                skipped.add("blank line", last + 1, number - last - 1)
            last = number
            yield number, line


def part_of_records(
    name: str, records: Callable[[Skipped], Iterator[Record]], columns: Sequence[str] = (), unit: str = "line"
) -> Part:
    """Read the file through once, so that its faults and notices come now, and not hours into a run."""
    skipped, rows, seen = Skipped(), 0, dict.fromkeys(columns)
    for place, _, values in records(skipped):
        rows += 1
        if not values.keys() <= seen.keys():
            seen.update(dict.fromkeys(values))
            limits.check_columns(len(seen), f"{name}, {unit} {place}")
    skipped.tell(name)

    def blocks(most_rows: int) -> Iterator[Block]:
        places, held, characters = [], [], 0
        for place, size, values in records(Skipped()):
            places.append(place)
            held.append(values)
            if (characters := characters + size) >= limits.BLOCK_CHARACTERS or len(held) == most_rows:
                yield Block(name, unit, places, held)
                places, held, characters = [], [], 0
        if held:
            yield Block(name, unit, places, held)

    return Part(name, list(seen), rows, blocks, has_lines=unit == "line")
