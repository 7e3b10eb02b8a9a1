import gzip
import json

import pytest

from batchloom import BatchError
from tests.cli.data.samples import COLUMNS, json_lines, rows_of, short

ROWS = rows_of()
CELLS = [list(row.values()) for row in ROWS]
SHAPES = {
    "records": ROWS,
    "under a key": {"version": 2, "about": {"by": "x"}, "classes": ["a", "b"], "data": ROWS},
    "under the only key": {"rows": ROWS},
    "columns": COLUMNS,
    "numbered columns": {name: dict(enumerate(values)) for name, values in COLUMNS.items()},
    "numbered rows": dict(enumerate(ROWS)),
    "rows by id": {f"q{place}": row for place, row in enumerate(ROWS)},
    "split": {"columns": list(COLUMNS), "index": list(range(len(ROWS))), "data": CELLS},
}
FORMS = {
    "lines.jsonl": json_lines(),
    "gaps.ndjson": json_lines(end="\r\n\n"),
    "marked.jsonl": json_lines().encode("utf-16"),
    "windows.json": json.dumps(ROWS, ensure_ascii=False).encode("cp1252"),
    "lines.json": json_lines(),
    "list.jsonl": json.dumps(ROWS),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(json_lines().encode()),
    "lines.txt": json_lines(),
    "no-ending": json.dumps({"data": ROWS}, indent=1),
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_table(read, shape, indent):
    assert read("a.json", json.dumps(SHAPES[shape], indent=indent)) == COLUMNS


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_table(read, name):
    assert read(name, FORMS[name]) == COLUMNS


def test_texts_cells_and_one_object(read):
    assert read("a.json", json.dumps(COLUMNS["text"])) == {"text": COLUMNS["text"]}
    assert read("a.json", json.dumps(CELLS), column_names="text,label") == COLUMNS
    assert read("a.json", '{"text": "a", "label": 1}') == {"text": ["a"], "label": [1]}


def test_a_key_that_first_comes_late_is_a_column(table):
    found = table("a.jsonl", '{"a": [1, 2.5]}\n' * 9000 + '{"b": {"c": null}}\n')
    first, last = found.blocks()
    assert (first.rows()[0], last.rows()[-1]) == ({"a": [1, 2.5], "b": None}, {"a": None, "b": {"c": None}})


def test_the_key_of_the_rows_can_be_named(read):
    content = json.dumps({"train": ROWS[:1], "test": ROWS, "more": {"deep": ROWS, "n": 1}})
    with pytest.raises(BatchError, match=r"\['train', 'test'\].*--json-key"):
        read("a.json", content)
    assert read("a.json", content, json_key="test") == read("a.json", content, json_key="more.deep") == COLUMNS
    for wrong in "tset", "more.n", "test.x":
        with pytest.raises(BatchError, match="--json-key"):
            read("a.json", content, json_key=wrong)


def test_a_row_is_placed_by_its_line_if_the_file_has_lines(table):
    assert table("a.json", json.dumps(ROWS, indent=1)).where(2).endswith("a.json, line 10")
    assert table("a.json", json.dumps(ROWS) + "\n").where(2).endswith("a.json, row 3")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n{"text": "b"}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n[1]', "line 2: expected an object"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: .*'text' comes twice"),
        ("a.jsonl", '{"n": ' + "1" * 5000 + "}", "line 1: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}\n', "line 3: .*end of the file"),
        ("a.json", '[{"text": "a"},\n]', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: .*comma or colon is missing"),
        ("a.json", '{"text": ["a",\n"b" "c"]}', "line 2: .*comma or colon is missing"),
        ("a.json", '[{"text": "a" "n": 1}]', "line 1: .*comma or colon is missing"),
        ("a.json", '[, "a"]', "line 1: .*value is missing"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*more follows"),
        ("a.json", '{"data": [{"text": "a"}]}\n]', "line 2: not valid JSON"),
        ("a.json", '{"data": [{"a": 1}],\n"data": [{"a": 2}]}', "line 2: .*comes twice"),
        ("a.json", '[{"text": "a"},\n3]', "line 2: expected an object as row 2"),
        ("a.json", "[[1, 2]]", "line 1: .*--column-names"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "columns of one length"),
        ("a.json", '{"text": {"0": "a", "1": "b"}, "label": {"1": 0, "0": 1}}', "row 1: the columns list different"),
        ("a.json", "3", "line 1: expected rows"),
        ("a.json", " \n", "no rows|line 2"),
        ("a.json", "[]", "no rows"),
    ],
    ids=short,
)
def test_a_broken_file_is_refused_with_its_line(table, name, content, message):
    with pytest.raises(BatchError, match=message):
        table(name, content)


def test_numbers_are_those_that_python_wrote(read):
    numbers = [float("nan"), float("-inf"), 2**70, 0.1, 1e-320, -0.0, 3]
    assert repr(read("a.json", json.dumps([{"n": number} for number in numbers]))) == repr({"n": numbers})


def test_a_byte_that_is_not_text_is_named_deep_in_a_document(table):
    with pytest.raises(BatchError, match=r"line 5001: this is not utf-8 text"):
        table("a.json", b"[" + '"é",\n'.encode() * 5000 + b'"\xff"]', encoding="utf-8")
