"""One small table, and writers of each format that owe nothing to the readers."""

import csv
import io
import json

import pyarrow as pa
from pyarrow import parquet

COLUMNS = {
    "text": ["NA", "007", 'she said "no", twice', "café\nnoir", "a;b\tc", "null"],
    "label": ["0", "1", "1", "0", "1", "0"],
}


def rows_of(columns=COLUMNS):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def columns_of(table):
    blocks = list(table.blocks())
    assert sum(map(len, blocks)) == len(table)
    return {name: [value for block in blocks for value in block.column(name)] for name in table.columns}


def delimited(delimiter=",", columns=COLUMNS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return text.getvalue()


def json_lines(columns=COLUMNS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows_of(columns))


def as_parquet(columns=COLUMNS, **options):
    sink = io.BytesIO()
    parquet.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def as_arrow(columns=COLUMNS, new=pa.ipc.new_file, rows=None, **options):
    sink, table = io.BytesIO(), pa.table(columns)
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True, **options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()


def short(value):
    return str(value)[:24]
