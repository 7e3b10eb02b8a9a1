"""What a delimited file does not say of itself: its delimiter, whether it quotes, and where its header is."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from itertools import islice

from batchloom.cli.data.cells import DELIMITERS, Records, Sample, sample_records, usual_width
from batchloom.cli.data.decoding import Text
from batchloom.cli.data.names import are_names, is_name, usual_names
from batchloom.cli.data.numbers import readings
from batchloom.core.errors import BatchError


def find_delimiter(text: Text, lines: Sequence[str], default: str, quotes: bool | None) -> str:
    """The one that gives a header of usual names, or else splits the most lines alike."""
    scores = {}
    for delimiter in DELIMITERS:
        records = [cells for _, cells in sample_records(lines, delimiter, quotes, spaced=True)]
        width, agreeing = usual_width(records)
        headers = [cells for cells in records[:20] if len(cells) > 1 and are_names(cells)]
        named = max((usual_names(cells) for cells in headers if len(cells) == width or cells is records[0]), default=0)
        if named or 2 * agreeing >= len(records) > 0:
            scores[delimiter] = (named, agreeing, delimiter == "\t", width)
        if records and len(records[0]) == 1 and usual_names(records[0]) and not named:
            scores.pop(delimiter, None)  # One column, whose texts happen to hold this mark.
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise BatchError(f"{text.where(1)}: the lines split alike at {best[0]!r} and at {best[1]!r}. Pass --delimiter.")
    return best[0] if best else default


def uses_quoting(text: Text, first_line: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most data sets do not, and their quotes are part of the text."""
    if not any('"' in chunk for chunk in text.chunks()):
        return False
    records = Records(text.name, islice(text.lines(), first_line - 1, None), first_line, "\t", True)
    first, proofs, strays, is_header = None, 0, 0, True
    try:
        for cells in records:
            if '"' in (raw := "".join(records.raw)):
                if not (quoted := _quoted_cells(raw, cells)):
                    strays += 1  # A program that quotes would have quoted that cell too.
                else:
                    first = first or (records.line, quoted[0])
                    splits_unevenly = any(line.count("\t") + 1 != len(cells) for line in records.raw)
                    escapes = len(records.raw) == 1 and any('"' in cell for cell in quoted)
                    proofs += splits_unevenly or escapes or (is_header and len(records.raw) == 1)
            is_header = is_header and sum(map(bool, cells)) < 2 and not usual_names(cells)
    except (csv.Error, BatchError):  # A quote that never closes. Any other fault is met again when the rows are read.
        strays += 1
    if first is None or strays >= max(proofs, 1):
        return False
    if proofs and not strays:
        return True
    raise BatchError(
        f"{text.where(first[0])}: the quotes around {first[1][:40]!r} could mark a cell or be part of its text. "
        "Pass --quotes or --no-quotes."
    )


def _quoted_cells(raw: str, cells: list[str]) -> list[str]:
    """The cells that stand in quotes in this record, or none if any quote is not where a program would put it."""
    quoted, at = [], 0
    for cell in cells:
        written = cell
        if '"' in cell or raw.startswith('"', at):
            written = '"' + cell.replace('"', '""') + '"'
            quoted.append(cell)
        if not raw.startswith(written, at):
            return []
        at += len(written) + 1
    return quoted


def find_header(text: Text, sample: Sample) -> int:
    """The header's place in the sample. A title above it is narrower than the table, or less like a header."""
    records = [cells for _, cells in sample]
    width, agreeing = usual_width(records)

    def is_wide(cells: list[str]) -> bool:
        filled = [bool(cell.strip()) for cell in cells]
        # pandas leaves its index column without a name.
        return sum(filled) >= 2 or (len(cells) == 2 and filled[1])

    wide = [place for place, cells in enumerate(records[:50]) if is_wide(cells)]
    if not wide or (2 * agreeing < len(records) and not usual_names(records[wide[0]])):
        wide = list(range(len(records)))  # One column.
    fitting = next((place for place in wide if len(records[place]) == width), wide[0])
    # A narrow line of names above a wider table is its header still, and the rows are at fault.
    found = wide[0] if are_names(records[wide[0]]) and sample[wide[0]][0] + 1 in dict(sample) else fitting
    # Notes above a table can be as wide as it is. Then the usual names of columns show where it starts.
    named: dict[int, int] = {}
    for place in wide[:20]:
        names, after_gap = usual_names(records[place]), place > 0 and sample[place][0] > sample[place - 1][0] + 1
        may_follow_notes = are_names(records[place]) and (names > 1 or after_gap)
        if names and (place <= found or (may_follow_notes and (not named or place <= found + 2))):
            named[place] = names
    if named:
        return max(named, key=named.__getitem__)
    if usual_names(records[0]) and sum(bool(cell.strip()) for cell in records[0]) == 1:
        return 0
    _refuse_a_row_as_header(text, sample[found][0], records[found], records[found + 1 :])
    return found


def _refuse_a_row_as_header(text: Text, line: int, header: list[str], rows: list[list[str]]) -> None:
    if [cell.strip() for cell in header if cell.strip()] == [str(place) for place in range(sum(map(bool, header)))]:
        return  # The names that pandas gives to columns without any.
    for place, name in enumerate(header):
        below = [row[place] for row in rows if place < len(row) and row != header]
        if name.strip() and (readings(name) or name in below or (len(header) == 1 and not is_name(name))):
            raise BatchError(
                f"{text.where(line)}: this looks like a row, not a header, since it has {name[:40]!r}. "
                f"Pass --column-names for a file with no header, or --header-line with the header's line."
            )
