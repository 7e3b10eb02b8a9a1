"""The formats, and the flags that say how to read the data. `--help` imports this, so it imports nothing heavy."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import typer

from batchloom.cli.flags import with_flags
from batchloom.core.errors import BatchError


class Format(NamedTuple):
    """A new format is one entry in `FORMATS`, and a module of this package with `read(file, dialect) -> Part`."""

    module: str  # Named by text so that `--help` need not import it.
    endings: tuple[str, ...]
    first_bytes: tuple[bytes, ...] = ()


FORMATS = {
    "csv": Format("delimited", (".csv",)),
    "tsv": Format("delimited", (".tsv", ".tab")),
    "json": Format("json_files", (".json",)),
    "jsonl": Format("json_files", (".jsonl", ".ndjson", ".jsonlines")),
    "parquet": Format("columnar", (".parquet", ".pq"), (b"PAR1\x15",)),
    "arrow": Format("columnar", (".arrow", ".arrows", ".feather", ".ipc"), (b"ARROW1\0\0", b"\xff\xff\xff\xff")),
    "text": Format("text_files", (".txt", ".text", ".raw")),
    "conll": Format("text_files", (".conll", ".conllu", ".iob", ".iob2", ".bio")),
}
_MARKS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "point": "."}


def _flag(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Reading the data", show_default=False, **options)


@dataclass(frozen=True)
class Dialect:
    """What the user said about the data. `None` is found from the data itself."""

    format: Annotated[str | None, _flag(f"One of {', '.join(FORMATS)}.", metavar="NAME")] = None
    encoding: Annotated[str | None, _flag("The text encoding, such as shift-jis.", metavar="NAME")] = None
    delimiter: Annotated[str | None, _flag("The character between cells, or tab or space.", metavar="MARK")] = None
    quotes: Annotated[bool | None, _flag("Whether quotes mark cells, or are plain text.")] = None
    header_line: Annotated[int | None, _flag("The line that names the columns.", min=1, metavar="N")] = None
    column_names: Annotated[str | None, _flag("Names for a file with no header line.", metavar="A,B")] = None
    decimal: Annotated[str | None, _flag("The decimal mark of numbers: point or comma.", metavar="MARK")] = None
    json_key: Annotated[str | None, _flag("The key under which a JSON file has its rows.", metavar="KEY")] = None
    group_by: Annotated[list[str] | None, _flag("For a word in each row: the sentence's id.", metavar="COLUMN")] = None
    split: Annotated[str | None, _flag("The split of a data set, such as test.", metavar="NAME")] = None
    subset: Annotated[str | None, _flag("The configuration of a hub data set, such as sst2.", metavar="NAME")] = None

    def checked(self) -> "Dialect":
        """The same, with words such as `tab` turned into what they stand for."""
        delimiter, decimal = (mark and _MARKS.get(mark.lower(), mark) for mark in (self.delimiter, self.decimal))
        format_ = self.format and self.format.lower()
        format_ = next((name for name, known in FORMATS.items() if f".{format_}" in known.endings), format_)
        if format_ is not None and format_ not in FORMATS:
            raise BatchError(f"--format takes one of {', '.join(FORMATS)}, but got {self.format!r}.")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise BatchError(f"there is no text encoding {self.encoding!r}. Correct --encoding.") from None
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
            raise BatchError(f"--delimiter takes one character, or the word tab or space, but got {delimiter!r}.")
        if decimal not in (None, ".", ","):
            raise BatchError(f"--decimal takes point or comma, but got {decimal!r}.")
        if self.names is not None and (not all(self.names) or len(set(self.names)) < len(self.names)):
            raise BatchError(
                f"--column-names takes different names with commas between, but got {self.column_names!r}."
            )
        return replace(self, format=format_, delimiter=delimiter, decimal=decimal)

    @property
    def names(self) -> list[str] | None:
        return None if self.column_names is None else [name.strip() for name in self.column_names.split(",")]


with_dialect = with_flags("dialect", Dialect)
