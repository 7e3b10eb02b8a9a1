"""Which format a file has: by the flag, its first bytes, its ending or, where that says too little, its first lines."""

from __future__ import annotations

import re
from pathlib import PurePath

from batchloom.cli.data.delimited import DELIMITERS, sample_records, usual_width
from batchloom.cli.data.files import DataFile
from batchloom.cli.data.names import are_names, is_name, usual_names
from batchloom.cli.data.options import FORMATS, Dialect
from batchloom.cli.data.text_files import looks_like_conll
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError, count

_NOT_READ = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV",
    rb"BZh\d1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd": "packed with bzip2, xz or zstd. Unpack it, or pipe it in and pass -",
    rb"\x1f\x8b\x08": "gzipped twice. Unpack it once",
    rb"(?s:.{257})ustar[\x00 ][0 ]": "a tar archive. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with: git lfs pull",
}
_ANY_JSON = r'\[\s*[\[{"\]]|\{\s*["}]'
_JSON_OBJECT = r'(\[\s*)?\{\s*"(?:[^"\\]|\\.)*"\s*:'  # Stricter, since a line of prose may start with a bracket.


def find_format(file: DataFile, dialect: Dialect) -> str:
    for first_bytes, what in _NOT_READ.items():
        if re.match(first_bytes, file.first_bytes):
            raise BatchError(f"{file.name} is {what}.")
    if dialect.format is not None:
        return dialect.format
    if known := [name for name, format_ in FORMATS.items() if file.first_bytes.startswith(format_.first_bytes)]:
        return known[0]
    ending = PurePath(re.sub(r"\.gz(ip)?$", "", file.name.lower())).suffix
    named = next((name for name, format_ in FORMATS.items() if ending in format_.endings), None)
    if named not in (None, "text", "tsv"):  # Those two endings are also given to tables and to CoNLL files.
        return named
    if dialect.delimiter or dialect.header_line or dialect.quotes is not None:
        return "tsv" if named == "tsv" else "csv"
    found = _by_content(file, named, dialect)
    if found != named:
        note(f"{file.name}: reading it as {found}. If that is wrong, pass --format.")
    if found == "text":
        _warn_of_tabs(file)
    return found


def _warn_of_tabs(file: DataFile) -> None:
    rows = [line.strip().split("\t") for line in file.first_lines() if line.strip()]
    if len(widths := set(map(len, rows))) != 1 or widths == {1}:
        return
    sizes = [sum(map(len, cells)) for cells in zip(*rows, strict=True)]
    names = ["label" if len(sizes) == 2 else f"column{place + 1}" for place in range(min(len(sizes), 20))]
    names[sizes.index(max(sizes[:20]))] = "text"
    note(
        f"warning: {file.name}: each of the first lines has {count(len(sizes) - 1, 'tab')}, but is read as one text. "
        f"If they part columns, pass --format tsv --column-names {','.join(names)}; if not, --format text."
    )


def _by_content(file: DataFile, named: str | None, dialect: Dialect) -> str:
    start = file.first_text.lstrip()
    if named != "tsv" and re.match(_JSON_OBJECT if named else _ANY_JSON, start):
        has_whole_lines = start[0] == "{" and start.partition("\n")[0].rstrip().endswith("}") and start.count("\n") > 1
        return "jsonl" if has_whole_lines else "json"
    lines = [line[: 2**16] for line in file.first_lines()]
    if looks_like_conll(lines):
        return "conll"
    if named == "tsv":
        return named
    could_be_table = False
    for delimiter in DELIMITERS:
        records = [cells for _, cells in sample_records(lines, delimiter)]
        width, agreeing = usual_width(records)
        table = [cells for cells in records if len(cells) == width]
        headers = [*table[:5], *records[:1]] if 2 * agreeing >= len(records) else records[:1]
        is_even = agreeing == len(records) > 1
        # Prose has a space after its commas, where a header seldom does.
        if any(len(cells) > 1 and usual_names(cells) and are_names(cells) for cells in headers) or (
            is_even and (dialect.names or all(is_name(cell) and cell[0] != " " for cell in table[0]))
        ):
            return "tsv" if delimiter == "\t" else "csv"
        could_be_table = could_be_table or is_even
    if named is None and could_be_table:
        raise BatchError(
            f"{file.where(1)}: cannot tell the format: these could be lines of text, or a table with no header. "
            "Pass --format text, or --column-names."
        )
    return "csv" if named is None and usual_names([start.partition("\n")[0]]) else "text"
