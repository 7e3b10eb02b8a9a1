import csv
import json

import pytest
import torch

import batchloom as bl


def evaluate(rows, keep, **options):
    def step(model, batch):
        return {"twice": batch["x"] * 2}

    rows = [{"x": float(number), **row} for number, row in enumerate(rows)]
    return bl.evaluate(torch.nn.Identity(), rows, step=step, keep=keep, loss=False, **options)


def test_exports_spell_letters_as_they_are(tmp_path):
    names = ["Jürgen", "東京", "a\u2028b\x85"]
    results = evaluate([{"names": names, "odd": "é\ud800"}], ["names", "odd"])
    for ending, read in (("jsonl", lambda lines: map(json.loads, lines)), ("csv", csv.DictReader)):
        results.export(file := tmp_path / f"rows.{ending}")
        text = file.read_text("utf-8")
        (row,) = read(text.splitlines())
        assert ("Jürgen" in text, "東京" in text) == (True, True)
        assert (row["names"] if ending == "jsonl" else json.loads(row["names"])) == names
        assert json.loads(row["odd"]) == "é\ud800"


def test_a_folder_without_rows_is_taken_over(tmp_path):
    with pytest.raises(bl.BatchError, match="twise"):
        evaluate([{}, {}], ["twise"], out=tmp_path)
    assert list(tmp_path.glob("*.json"))
    assert [float(row["twice"]) for row in evaluate([{}, {}, {}], ["twice"], out=tmp_path)] == [0, 2, 4]
    with pytest.raises(bl.BatchError, match="overwrite=True"):
        evaluate([{}], ["twice"], out=tmp_path)
