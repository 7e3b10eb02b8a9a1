import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from batchloom import BatchError
from batchloom.cli.files import Dialect, read_table

COLUMNS = {"text": ["NA", "007", 'she said "no", twice', "café\nnoir", "a;b\tc"], "label": ["0", "1", "1", "0", "1"]}


def delimited(delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([list(COLUMNS), *zip(*COLUMNS.values(), strict=True)])
    return text.getvalue()


def read(tmp_path, name, content, **dialect):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(tmp_path / name, Dialect(**dialect))


LINES = "".join(
    json.dumps({"text": t, "label": n}, ensure_ascii=False) + "\r\n\n" for t, n in zip(*COLUMNS.values(), strict=True)
)
FORMS = {
    "plain.csv": delimited(lineterminator="\n"),
    "crlf.CSV": delimited(lineterminator="\n").replace("\n", "\r\n"),
    "mark.csv": delimited().encode("utf-8-sig"),
    "utf16.tsv": delimited("\t").encode("utf-16"),
    "unmarked-utf16.csv": delimited().encode("utf-16-be"),
    "windows.csv": delimited().encode("cp1252"),
    "semicolons.csv": delimited(";"),
    "hint.csv": "sep=|\r\n" + delimited("|"),
    "all-quoted.tsv": delimited("\t", quoting=csv.QUOTE_ALL),
    "title.csv": "Reviews\r\nExported today,\r\n\r\n" + delimited(),
    "blank-rows.csv": delimited().replace("007", "\r\n,\r\n007") + ",\r\n",
    "spaces.csv": delimited().replace("text,label", " text , label "),
    "trailing-commas.csv": delimited(lineterminator=",\r\n"),
    "lines.jsonl": LINES,
    "marked.jsonl": LINES.encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_table(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]).columns == COLUMNS


def test_parquet(tmp_path):
    parquet.write_table(pa.table(COLUMNS), tmp_path / "rows.parquet")
    assert read_table(tmp_path / "rows.parquet", Dialect()).columns == COLUMNS


def test_quotes_in_a_plain_tsv_are_text_and_swallow_no_rows(tmp_path):
    texts = ['" the start', "middle", 'the end "', '"yes" she said']
    assert read(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)).columns["text"] == texts


@pytest.mark.parametrize(("quotes", "texts"), [(True, ["one\t1\ntwo"]), (False, ['"one', 'two"'])])
def test_a_tsv_that_reads_both_ways_needs_the_flag(tmp_path, quotes, texts):
    content = 'text\tlabel\n"one\t1\ntwo"\t0\n'
    with pytest.raises(BatchError, match=r"line 2.*--no-quotes"):
        read(tmp_path, "a.tsv", content)
    assert read(tmp_path, "a.tsv", content, quotes=quotes).columns["text"] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",1\nc,d,1\ne,1\n', "line 4: 3 cells"),
        ("a.csv", "text,label\na,1\nb\n", "line 3: 1 cell"),
        ("a.csv", 'text,label\na,1\n"b,1\nc,0\n', "line 3: a quoted cell"),
        ("a.csv", "text,text\na,1\n", "two columns"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\né,1\n".encode() + b"\xe9,0\n", "line 3: the byte 0xe9"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", "[1]", "line 1: expected an object"),
        ("a.jsonl", "[" * 10**5, "line 1: not valid JSON"),
        ("a.parquet", "text,label\n", "not a whole Parquet file"),
        ("a.xlsx", "", "cannot tell the format"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(BatchError, match=message):
        read(tmp_path, name, content)
