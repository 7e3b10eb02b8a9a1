"""The table of formats. A new format is one entry here and one module with `read(file, dialect) -> Part`."""

from typing import NamedTuple


class Format(NamedTuple):
    module: str  # In this package, and named by text so that `--help` need not import it.
    endings: tuple[str, ...]
    first_bytes: tuple[bytes, ...] = ()


FORMATS = {
    "csv": Format("delimited", (".csv",)),
    "tsv": Format("delimited", (".tsv", ".tab")),
    "json": Format("json_document", (".json",)),
    "jsonl": Format("json_lines", (".jsonl", ".ndjson", ".jsonlines")),
    "parquet": Format("columnar", (".parquet", ".pq"), (b"PAR1\x15",)),
    "arrow": Format("columnar", (".arrow", ".arrows", ".feather", ".ipc"), (b"ARROW1\0\0", b"\xff\xff\xff\xff")),
    "text": Format("plain_text", (".txt", ".text", ".raw")),
    "conll": Format("conll", (".conll", ".conllu", ".iob", ".iob2", ".bio")),
}
