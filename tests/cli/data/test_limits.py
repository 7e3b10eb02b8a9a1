import gzip
import json
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from batchloom import BatchError
from batchloom.cli.data import files, part
from batchloom.cli.data.columnar import BLOCK_BYTES, ROW_BYTES
from batchloom.cli.data.files import ROW_CHARACTERS
from batchloom.cli.data.part import MAX_COLUMNS
from batchloom.core.tree import MAX_DEPTH
from tests.cli.data.samples import as_arrow, as_parquet, delimited, json_lines, rows_of

LONG = {
    "a.csv": lambda n: f"text\n{'a' * n}\n",
    "quoted.csv": lambda n: 'text\n"' + "a" * (n // 2) + "\n" + "a" * (n // 2 - 3) + '"\n',
    "a.txt": lambda n: f"first\n{'a' * n}\n",
    "a.jsonl": lambda n: "{}\n" + json.dumps({"a": "a" * (n - 9)}),
    "a.json": lambda n: "[\n" + json.dumps({"a": "a" * (n - 9)}) + "]",
    "a.conll": lambda n: "\n" + "a" * (n // 2) + "\tO\n" + "a" * (n // 2 - 6) + "\tO\n",
}


@pytest.mark.parametrize("name", LONG)
def test_the_limit_on_a_row_is_exact(table, name):
    assert len(table(name, LONG[name](ROW_CHARACTERS))) > 0
    with pytest.raises(BatchError, match=r"line 2: .*16,777,216 characters"):
        table(name, LONG[name](ROW_CHARACTERS + 2))


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}"), ("a.json", "[{}]"), ("b.json", '{{"data": [{}]}}')])
def test_the_limit_on_nesting_is_exact(table, name, form):
    def nested(depth):
        return form.format('{"b": "[[[[\\"[[", "a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert len(table(name, nested(MAX_DEPTH))) == 1
    for depth in MAX_DEPTH + 1, 10**6:
        with pytest.raises(BatchError, match="line 1: values are nested more than 32"):
            table(name, nested(depth))


def test_columns_are_limited(table):
    names = [f"c{place}" for place in range(MAX_COLUMNS + 1)]
    for name, content in ("a.csv", ",".join(names)), ("a.jsonl", "".join(f'{{"{name}": 1}}\n' for name in names)):
        with pytest.raises(BatchError, match="more than 16,384 columns"):
            table(name, content)


def test_a_gzip_bomb_is_refused_before_it_is_parsed(table):
    with pytest.raises(BatchError, match=r"unpacks from .* past the limit"):
        table("a.txt.gz", gzip.compress(b"\n" * 2**22) * 500)


def one_list(values):
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def nulls(length):
    return pa.Array.from_buffers(pa.null(), length, [None])


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), pa.array([text], pa.large_string()))


def deep(depth):
    return pa.array([1]) if depth == 1 else one_list(deep(depth - 1))


BOMBS = {
    "rows": (lambda: as_arrow({"a": nulls(2**40)}), "rows, which is past the limit"),
    "nulls": (lambda: as_arrow({"a": one_list(nulls(2**30))}), "row 1: a row has more than"),
    "text": (lambda: as_parquet({"a": ["b", "a" * (ROW_BYTES + 1)]}), "row 2: a row has more than"),
    "depth": (lambda: as_arrow({"a": deep(MAX_DEPTH + 1)}), "nested more than 32"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_columnar_bomb_is_refused(read, name):
    with pytest.raises(BatchError, match=BOMBS[name][1]):
        read("a", BOMBS[name][0]())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the decoder's memory")
@pytest.mark.parametrize(
    "write", [as_arrow, pytest.param(lambda c: as_parquet(c, store_schema=False), marks=pytest.mark.slow)]
)
def test_a_terabyte_in_one_row_is_refused(read, write):
    with pytest.raises(BatchError, match="limit"):
        read("a", write({"a": one_list(repeated("a" * 2**19, 2**21))}))


@pytest.mark.slow
@pytest.mark.parametrize("write", [as_arrow, lambda columns: as_parquet(columns, store_schema=False)])
def test_a_long_text_that_many_rows_share_is_read(table, write):
    blocks = table("a", write({"a": repeated("a" * 2**19, 6000), "n": range(6000)})).blocks()
    assert [n for block in blocks for n in block.column("n")] == list(range(6000))


def test_columnar_blocks_are_bounded_in_bytes(table):
    blocks = list(table("a", as_arrow({"a": ["a" * 2**20] * 40})).blocks())
    assert sum(map(len, blocks)) == 40
    assert max(block.arrow.nbytes for block in blocks) <= BLOCK_BYTES


WRITERS = {
    "a.csv": lambda columns: delimited(columns=columns),
    "a.tsv": lambda columns: delimited("\t", columns),
    "a.jsonl": json_lines,
    "rows.json": lambda columns: json.dumps({"data": rows_of(columns)}),
    "columns.json": json.dumps,
    "a.txt": lambda columns: "\n".join(columns["text"]),
    "a.conll": lambda columns: "\tO\n\n".join([*columns["text"], ""]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_never_held_whole(table, monkeypatch, name):
    monkeypatch.setattr(part, "BLOCK_CHARACTERS", 2**16)
    monkeypatch.setattr(files, "ENCODING_BYTES", 2**16)
    content = WRITERS[name]({"text": ['"a"' + "b" * 10000] * 1500}).encode()
    tracemalloc.start()
    try:
        found = table(name, content)
        assert sum(map(len, found.blocks())) == 1500
        assert name in found.where(1499)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()


def test_finding_each_column_of_a_wide_table_does_not_compare_every_pair(table, monkeypatch):
    names, compared = ["text", *(f"c{place}" for place in range(4000))], []
    found = table("a.csv", delimited(columns={name: ["1"] * 20 for name in names}))
    monkeypatch.setattr("batchloom.cli.data.table.plain", lambda name: compared.append(name) or name.lower())
    assert [found.named(name.upper(), "--keep") for name in names] == names
    assert len(compared) <= 2 * len(names)
