import csv
import html
import json
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from batchloom.cli.app import app
from tests.support import POSITIONS, VOCAB, a_class, random_lengths, tiny, token_rows, word_tokenizer

HEADS = {
    "classify": ("roberta", "ForSequenceClassification", {"id2label": {0: "bad", 1: "fair", 2: "good"}}),
    "tag": ("bert", "ForTokenClassification", {"id2label": {0: "O", 1: "B-PER", 2: "I-PER"}}),
    "causal": ("gpt2", "ForCausalLM", {}),
    "masked": ("bert", "ForMaskedLM", {}),
    "generate": ("bart", "ForSeq2SeqLM", {}),
    "embed": ("bert", "", {}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders without weights, which checking must not need."""
    folders = {name: tmp_path_factory.mktemp(name) for name in HEADS}
    for name, (family, head, options) in HEADS.items():
        tiny(family, head, **options).save_pretrained(folders[name])
        word_tokenizer(model_max_length=POSITIONS).save_pretrained(folders[name])
        (folders[name] / "model.safetensors").unlink()
    return folders


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, code, **options):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def findings(*arguments, code=3, **options):
    output = run(*arguments, "--json", code=code, **options).stdout
    report = json.loads(output.splitlines()[-1])
    assert report["ok"] == (code == 0)
    return [[(found["kind"], found["where"]) for found in report[name]] for name in ("faults", "warnings")]


def save(name, rows):
    if name.endswith(".parquet"):
        parquet.write_table(pa.Table.from_pylist(rows), name)
        return name
    with open(name, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        if name.endswith(".jsonl"):
            file.writelines(json.dumps(row) + "\n\n" for row in rows)
        else:
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    return name


@pytest.mark.parametrize(
    ("name", "place"), [("a.parquet", "row {row}"), ("a.jsonl", "line {spaced}"), ("a.csv", "line {below}")]
)
def test_token_rows_are_named_by_their_place_in_the_file(models, name, place):
    rows = token_rows(random_lengths(30), label=a_class)
    run(save(name, rows), "--model", models["classify"], code=0)
    rows[2]["input_ids"][0], rows[9]["label"], rows[10]["label"] = VOCAB, 3, None
    rows[28]["input_ids"], rows[29]["input_ids"] = [5] * POSITIONS, [5] * (POSITIONS + 1)

    def at(kind, row):
        return kind, f"{name}, {place.format(row=row + 1, spaced=2 * row + 1, below=row + 2)}"

    every = [at("vocabulary", 2), at("label", 9), at("missing", 10), at("context", 29)]
    assert findings(save(name, rows), "--model", models["classify"]) == [every, []]
    assert findings(name, "--tokenizer", models["classify"])[0] == [every[0], *every[2:]]
    assert findings(name)[0] == [every[2]]
    assert findings(name, "--optional", "label", "--max-length", POSITIONS, code=0)[1][-1] == at("max_length", 29)
    text = run(name, code=3).stdout
    assert f"{every[2][1]}: missing" in text and "--optional" in text and "Field(" not in text


def test_rows_are_placed_across_blocks_and_files():
    rows = [{"input_ids": [5], "label": None if row in (0, 9000) else 1} for row in range(9001)]
    assert [where for _, where in findings(save("a.parquet", rows), save("b.jsonl", rows[-2:]))[0]] == [
        "a.parquet, row 1",
        "a.parquet, row 9001",
        "b.jsonl, line 3",
    ]


def test_a_causal_model_shows_the_rows_with_nothing_to_score(models):
    rows = [{"input_ids": [5, 6], "completion_mask": mask} for mask in ([0, 1], [0, 0])]
    assert findings(save("a.jsonl", rows), "--model", models["causal"], code=0)[1] == [("unscored", "a.jsonl, line 3")]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_texts_and_labels_are_read_as_evaluate_reads_them(models, name):
    pairs = [("a\nb", "Good"), ("a", "dire"), ("a " * 63, "0"), (" ", "bad"), ("a " * 62, ""), ("b", "dire")]
    save(name, [{"text": text, "label": label} for text, label in pairs])

    def at(kind, row):
        return kind, f"a.csv, line {row + 3}" if name == "a.csv" else f"a.parquet, row {row + 1}"

    faults, warnings = findings(name, "--model", models["classify"])
    assert faults == [at("label", 1), at("context", 2), at("label", 4), at("label", 5)]
    assert warnings == [at("notice", 3)]
    assert findings(name, "--model", models["classify"], "--label-map", "dire=bad", "--max-length", 9)[0] == [faults[2]]
    assert findings(name, "--tokenizer", models["classify"]) == [faults[1:3], warnings]
    assert findings(name) == [faults[2:3], warnings]


def test_a_file_whose_labels_are_nearly_all_wrong_has_no_other_faults(models):
    save("a.csv", [{"text": "a", "label": label} for label in ["x"] * 9 + ["good"]])
    assert findings("a.csv", "--model", models["classify"]) == [
        [("label", f"a.csv, line {line}") for line in range(2, 11)],
        [],
    ]


def test_tags_must_match_their_words(models):
    rows = [{"tokens": ["ab", "c"], "tags": tags} for tags in (["B-PER", "O"], ["O"], ["O", "B-CITY"])]
    for flag in ("--model", "--tokenizer"):
        assert findings(save("a.jsonl", rows), flag, models["tag"])[0] == [("label", "a.jsonl, line 3")]
    assert (
        "does not know the tags B-CITY (1)" in run(save("b.jsonl", rows[::2]), "--model", models["tag"], code=0).output
    )


@pytest.mark.parametrize(("task", "code"), [("causal", 0), ("masked", 0), ("generate", 3), ("embed", 3)])
def test_a_long_text_is_a_fault_unless_a_window_will_score_it(models, task, code):
    text = "".join(json.dumps({"text": text}) + "\n" for text in ("a b", "a " * 70))
    faults, warnings = findings("-", "--model", models[task], code=code, input=text)
    assert [(kind, where.split(", ")[1]) for kind, where in (faults if code else warnings)] == [("context", "line 2")]


def test_the_page_quotes_the_faulty_rows_as_text(models, tmp_path):
    hostile = "<script>alert(1)</script>\x1b[2J"
    save("a.csv", [{"text": "a", "label": "good"}, {"text": hostile, "label": hostile}])
    result = run("a.csv", "--model", models["classify"], "--report", "a.html", code=3)
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "Faults in 1 of 2 rows" in page and "a.csv, line 3" in page and "Lengths" in page
    assert f">{html.escape(hostile[:-4])}\\x1b[2J<" in page
    assert "<script" not in page and "\x1b" not in page + result.output


def test_mistakes_have_their_own_exit_codes(models):
    save("a.csv", [{"one": "a", "two": "b"}])
    assert "--text" in run("a.csv", "--tokenizer", models["tag"], code=3).output
    run("a.csv", "--tokenizer", models["tag"], "--text", "two", code=0)
    run("a.csv", "--task", "tag", code=2)
    run("a.csv", "--model", "./nowhere", code=4)
    run("a.csv", "--report", "nowhere/a.html", code=5)
    run("nowhere.csv", code=3)


def test_help_imports_nothing_heavy():
    program = "import sys, batchloom.cli.app; sys.exit(bool({'numpy', 'pyarrow', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True)
