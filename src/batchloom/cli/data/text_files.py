"""Plain text, in which a row is a line, and CoNLL, in which it is a sentence: a token a line, up to a blank one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from batchloom.cli.data.delimited import usual_width
from batchloom.cli.data.files import ROW_CHARACTERS, DataFile
from batchloom.cli.data.names import usual_names
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import MAX_COLUMNS, Part, Record, Skipped, filled_lines, part_of_records
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError, count

SENTENCE_TOKENS = 2**18
_TAG = re.compile(r"O|[BIESLU]-\S+|[BI]")
_CONLL_U = ["ids", "tokens", "lemmas", "tags", "xpos", "feats", "heads", "deprels", "deps", "misc"]
_MOST = MAX_COLUMNS  # One cell more is enough to refuse a line.
# A line's number, its length and its cells.
Sentence = list[tuple[int, int, list[str]]]


def read(file: DataFile, dialect: Dialect) -> Part:
    return _read_conll(file, dialect) if dialect.format == "conll" else _read_lines(file, dialect)


def _read_lines(file: DataFile, dialect: Dialect) -> Part:
    column, *others = dialect.names or ["text"]
    if others:
        raise BatchError(f"{file.name} is read as text, which has one column. Correct --column-names or --format.")

    def rows(skipped: Skipped) -> Iterator[Record]:
        return ((number, len(line), {column: line.strip()}) for number, line in filled_lines(file.lines(), skipped))

    return part_of_records(file, rows)


def _read_conll(file: DataFile, dialect: Dialect) -> Part:
    lines = file.first_lines()
    delimiter = dialect.delimiter or _find_delimiter(lines)
    sample = list(_sentences(file.name, lines, delimiter, Skipped()))
    names = dialect.names or _name_columns(sample)
    if not dialect.names and names not in (["tokens"], ["tokens", "tags"]):
        note(f"{file.name}: taking the columns as {','.join(names)}. If that is wrong, pass --column-names.")

    def rows(skipped: Skipped) -> Iterator[Record]:
        for sentence in _sentences(file.name, file.lines(), delimiter, skipped):
            for number, _, cells in sentence:
                if len(cells) != len(names):
                    raise BatchError(
                        f"{file.where(number)}: {count(len(cells), 'column')}, but there should be {len(names)} "
                        f"({','.join(names[:12])}). Fix the line, or set --delimiter, --column-names or --format."
                    )
            columns = map(list, zip(*(cells for _, _, cells in sentence), strict=True))
            yield sentence[0][0], sum(size for _, size, _ in sentence), dict(zip(names, columns, strict=True))

    return part_of_records(file, rows)


def looks_like_conll(lines: Sequence[str]) -> bool:
    """Whether the lines have a word and an entity tag each, in sentences."""
    sentences = list(_sentences("", lines, _find_delimiter(lines), Skipped()))
    rows = [cells for sentence in sentences for _, _, cells in sentence]
    width, agreeing = usual_width(rows)
    even = [cells for cells in rows if len(cells) == width]
    return (
        agreeing > 0.9 * len(rows)
        and (
            len(sentences) > 1 or not usual_names(lines[0].split()[:100])
        )  # A table of words has a header and no gaps.
        and not any(" " in cells[0] for cells in even)
        and any(any("-" in cells[place] for cells in even) for place in _tag_columns(even))
    )


def _find_delimiter(lines: Sequence[str]) -> str:
    words = [line.strip() for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    return "\t" if 2 * sum("\t" in line for line in words) > len(words) else " "


def _sentences(name: str, lines: Iterable[str], delimiter: str, skipped: Skipped) -> Iterator[Sentence]:
    sentence: Sentence = []
    size, is_first = 0, True
    for number, line in enumerate(lines, 1):
        # Not `split()`: a no-break space can be a token.
        bare = line.strip(" \t\r\n")
        parts = re.split("[ \t]+", bare, maxsplit=_MOST) if delimiter == " " else bare.split(delimiter, _MOST)
        cells = [cell.strip(" ") for cell in parts]
        if line.isspace() or cells[0].startswith("-DOCSTART-"):
            if not line.isspace():
                skipped.add("-DOCSTART- line", number)
            if sentence:
                yield sentence
            sentence, size = [], 0
        elif not sentence and _is_comment(bare, cells, delimiter):
            skipped.add("comment line", number)
        elif is_first and len(cells) > 1 and usual_names([cells[0], cells[-1]]) == 2:
            skipped.add("header line", number)
            is_first = False
        elif len(cells) == len(_CONLL_U) and re.fullmatch(r"\d+[-.]\d+", cells[0]):
            skipped.add("multiword or empty-node line", number)
        else:
            sentence.append((number, len(line), cells))
            size, is_first = size + len(line), False
            if len(sentence) > SENTENCE_TOKENS or size > ROW_CHARACTERS:
                raise BatchError(
                    f"{name}, line {sentence[0][0]}: a sentence has more than {SENTENCE_TOKENS:,} tokens or "
                    f"{ROW_CHARACTERS:,} characters, which is the limit. Put a blank line after each sentence."
                )
    if sentence:
        yield sentence


def _is_comment(line: str, cells: list[str], delimiter: str) -> bool:
    """`#` and `#hashtag` are tokens too, but a token has a tag."""
    if not line.startswith("#"):
        return False
    if re.match(r"# ?[\w.]+ = |# id |#(begin|end) document", line):
        return True
    if delimiter != " ":
        return cells[0].startswith("# ") or cells == ["#"]
    has_tag = len(cells) > 1 and (_TAG.fullmatch(cells[-1]) or re.fullmatch("[A-Z#$]+", cells[-1]))
    return cells[0] == "#" and not has_tag


def _tag_columns(rows: Sequence[list[str]]) -> list[int]:
    columns = zip(*rows, strict=True)
    return [
        place for place, cells in enumerate(columns) if sum(map(bool, map(_TAG.fullmatch, cells))) > 0.9 * len(rows)
    ]


def _name_columns(sample: Sequence[Sentence]) -> list[str]:
    rows = [cells for sentence in sample for _, _, cells in sentence]
    width, agreeing = usual_width(rows[::-1])
    if 2 * agreeing < len(rows) or not rows:
        return ["tokens"]
    firsts = [[cells[0] for _, _, cells in sentence] for sentence in sample]
    numbered = width > 2 and any(
        all(ids == [str(id_) for id_ in range(first, first + len(ids))] for ids in firsts) for first in (0, 1)
    )
    if numbered and width == len(_CONLL_U):
        return _CONLL_U
    tagged = _tag_columns([cells for cells in rows if len(cells) == width]) or [width - 1]
    # CoNLL-2003 has chunks before entities. Files that number their tokens have outer entities before nested ones.
    tags = tagged[0] if numbered else tagged[-1]
    tokens = next(place for place in range(numbered, width) if place != tags)
    return [{tokens: "tokens", tags: "tags"}.get(place, f"column {place + 1}") for place in range(width)]
