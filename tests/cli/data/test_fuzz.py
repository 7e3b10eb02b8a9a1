"""Any bytes give rows or a `BatchError`, and what a program wrote is read as it was written or is refused."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pytest

from batchloom import BatchError
from batchloom.cli.data import json_files, part
from batchloom.cli.data.options import FORMATS
from tests.cli.data import test_columnar, test_delimited, test_json, test_text_and_conll
from tests.cli.data.samples import COLUMNS, as_arrow, as_parquet, columns_of, delimited, json_lines, rows_of
from tests.fuzzing import bounded, damage, damage_json

DRAWS = [100, pytest.param(20000, marks=[pytest.mark.fuzz, pytest.mark.timeout(3600)])]
SEEDS = {
    "delimited": test_delimited.FORMS,
    "json": test_json.FORMS | {f"{name}.json": json.dumps(value) for name, value in test_json.SHAPES.items()},
    "conll": test_text_and_conll.FORMS | {"a.txt": "\n".join(test_text_and_conll.LINES)},
    "columnar": test_columnar.FORMS
    | {
        "typed.parquet": as_parquet(test_columnar.TYPED, compression="none"),
        "typed.arrow": as_arrow(test_columnar.TYPED),
        "typed.arrows": as_arrow(test_columnar.TYPED, pa.ipc.new_stream, compression="zstd"),
    },
}
FLAGS = [
    *({"format": name} for name in FORMATS),
    *({"encoding": name} for name in ("utf-16", "utf-7", "shift-jis", "latin-1", "idna", "utf-8-sig")),
    *({"delimiter": mark} for mark in ("space", "tab", "a", "\\")),
    *({"quotes": True}, {"quotes": False}, {"header_line": 2}, {"column_names": "a,b"}, {"json_key": "data.text"}),
]
PIECES = ['"', '""', ",", ";", "\t", "|", "\n", " ", "\\", "#", "é", "漢", "😀", "NA", "007", "1,5", "word", "{", "]"]


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("family", SEEDS)
def test_any_bytes_give_rows_or_an_error(table, family, draws):
    refused = 0
    for seed in range(draws):
        rng = random.Random(seed)
        name, content = rng.choice(list(SEEDS[family].items()))
        content = damage(content.encode() if isinstance(content, str) else content, rng)
        if family == "json" and rng.random() < 0.4:
            name, content = "a.json", json.dumps(damage_json(rng.choice(list(test_json.SHAPES.values())), rng))
        flags = rng.choice(FLAGS) if rng.random() < 0.25 else {}
        with bounded(f"seed {seed}"):
            try:
                found = table(rng.choice([name, name, name, "unnamed"]), content, **flags)
                assert sum(len(block.rows()) for block in found.blocks()) == len(found) > 0
                assert all(block.where(0) == found.where(block.start) for block in found.blocks())
                for cells in columns_of(found).values():
                    list(map(found.number, cells[:9]))
            except BatchError:
                refused += 1
    assert 0.05 * draws < refused < 0.99 * draws


@pytest.mark.parametrize("draws", DRAWS)
def test_damage_under_a_checksum_never_comes_back_as_values(read, draws):
    packed = gzip.compress(delimited().encode(), mtime=0)
    for seed in range(draws):
        with bounded(f"seed {seed}"):
            try:
                found = read("a.csv.gz", packed[:3] + damage(packed[3:], random.Random(seed)))
            except BatchError:
                continue
            assert found == COLUMNS


@pytest.mark.parametrize("draws", DRAWS)
def test_what_a_program_wrote_is_read_as_written_or_refused(read, monkeypatch, draws):
    refused = 0
    for seed in range(draws):
        rng = random.Random(seed)
        # Pieces this small put a boundary inside every kind of token and line end.
        monkeypatch.setattr(json_files, "PIECE_CHARACTERS", rng.choice([1, 2, 3, 7, 64, 2048]))
        monkeypatch.setattr(part, "BLOCK_ROWS", rng.choice([1, 3, 100]))
        rows, names = rng.randint(1, 8), rng.sample(["text", "label", "Body", "x y", "größe"], rng.randint(2, 4))
        columns = {name: [random_text(rng) for _ in range(rows)] for name in names}
        name, content, flags = rng.choice([write_delimited, write_json])(columns, rng)
        content = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        content = gzip.compress(content) if rng.random() < 0.2 else content
        with bounded(f"seed {seed}"):
            assert read(name, content, **flags) == columns
            try:
                assert read(name, content) == columns
            except BatchError:
                refused += 1
    assert refused < 0.05 * draws


def random_text(rng):
    return "".join(rng.sample([*rng.choices(PIECES, k=(count := rng.randrange(4))), "a"], count + 1))


def write_delimited(columns, rng):
    delimiter, quoting = rng.choice(",;\t|"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    content = delimited(delimiter, columns, quoting=quoting, lineterminator=rng.choice(["\n", "\r\n"]))
    return (
        "a.tsv" if delimiter == "\t" else "a.csv",
        content,
        {"delimiter": delimiter, "quotes": True, "header_line": 1},
    )


def write_json(columns, rng):
    first = next(iter(columns))
    columns[first] = [rng.choice([text, 1.5e-7, -12345, None, True, [text, [1]]]) for text in columns[first]]
    if rng.random() < 0.3:
        return rng.choice(["a.jsonl", "a.json"] if len(columns[first]) > 1 else ["a.jsonl"]), json_lines(columns), {}
    value = rng.choice([rows_of(columns), {"n": 10.25, "data": rows_of(columns)}, columns])
    return "a.json", json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5), {}
