"""What `--out` stores, resuming it, `export` and `--report`."""

import csv
import datetime
import decimal
from unittest import mock

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import batchloom as bl
from batchloom.cli.tasks.classify import Classify
from tests.cli.commands import TEXTS, exported, figures, predicted, run, save, write_rows, write_texts
from tests.support import alone

NAMES = {0: "NEGATIVE", 1: "POSITIVE"}
ROWS = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), "bert", "ForSequenceClassification", id2label=NAMES)


def test_predictions_have_names_scores_and_the_rows_own_columns(saved, tmp_path):
    folder, model, tokenizer = saved
    rows = [{"Review ID": f"00{n}", "text": text, "score": n, "a.b": {"c": n}, "x": 1} for n, text in enumerate(TEXTS)]
    found = predicted(folder, write_rows(tmp_path, rows), tmp_path / "out", "--keep", "score", "--keep", "a.b")
    for number, (row, given) in enumerate(zip(found, rows, strict=True)):
        logits = alone(model, dict(tokenizer(given["text"]))).logits[0]
        assert row == {
            "row_id": number,
            **{name: given[name] for name in ("Review ID", "text", "a.b")},
            "input_score": number,
            "prediction": NAMES[int(logits.argmax())],
            "score": pytest.approx(logits.softmax(0).max().item(), abs=1e-5),
            "logits": pytest.approx(logits.tolist(), abs=1e-5),
        }
    assert figures("export", tmp_path / "out", tmp_path / "a.parquet")["rows"] == 8
    assert parquet.read_table(tmp_path / "a.parquet").to_pylist() == found
    run("export", tmp_path / "out", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as stream:
        assert [row["prediction"] for row in csv.DictReader(stream)] == [row["prediction"] for row in found]


def test_a_text_column_with_a_name_that_labels_often_have(saved, tmp_path):
    data = write_rows(tmp_path, [{"target": "ab", "other": "c"}])
    assert predicted(saved[0], data, tmp_path / "out", "--text", "target")[0]["target"] == "ab"
    assert "use predict for data without labels" in run("evaluate", saved[0], data, "--text", "target").stderr


def test_columns_of_other_types_are_carried(saved, tmp_path):
    columns = {"text": ["a", "bc"], "id": [decimal.Decimal("1.5"), None], "day": [datetime.date(2020, 1, 2), None]}
    parquet.write_table(pa.table(columns), tmp_path / "rows.parquet")
    rows = predicted(saved[0], tmp_path / "rows.parquet", tmp_path / "out", "--keep", "day")
    assert [(row["id"], row["day"]) for row in rows] == [("1.5", "2020-01-02"), (None, None)]


def test_kept_outputs_have_each_rows_own_length(saved, tmp_path):
    flags = ["--keep", "hidden_states.-1", "--keep", "attentions", "--keep", "probabilities"]
    found = figures("evaluate", saved[0], write_rows(tmp_path, ROWS), "--out", tmp_path / "out", *flags)
    results = bl.Results.open(tmp_path / "out")
    assert (results.metrics, results[1]["label"]) == (found["metrics"], "POSITIVE")
    assert (results[1]["attentions"][0].shape, results.column("hidden_states.-1")[1].shape) == ((2, 5, 5), (5, 16))
    result = run("predict", saved[0], tmp_path / "data.jsonl", "--out", tmp_path / "other", "--keep", "logit")
    assert (result.exit_code, "--keep names it" in result.stderr) == (3, True)


def test_a_file_of_many_blocks_is_set_aside_on_disk(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("batchloom.cli.rows._IN_MEMORY_BYTES", 1000)
    few = figures("evaluate", saved[0], write_rows(tmp_path, ROWS))
    many = figures("evaluate", saved[0], write_rows(tmp_path, ROWS * 140))
    assert (many["rows"], many["metrics"]) == (1120, pytest.approx(few["metrics"]))
    result = run("evaluate", saved[0], write_rows(tmp_path, [*ROWS * 140, {"text": "a", "label": 2}]))
    assert "line 1121: the label '2'" in result.stderr


def test_an_interrupted_run_resumes_and_changed_data_is_refused(saved, tmp_path, monkeypatch):
    calls, read = iter(range(99)), Classify.read

    def interrupted(outputs, batch, names):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return read(outputs, batch, names)

    monkeypatch.setattr(Classify, "read", staticmethod(interrupted))
    plain = ["evaluate", saved[0], write_rows(tmp_path, ROWS), "--batch-size", 1]
    command = [*plain, "--out", tmp_path / "out"]
    result = run(*command)
    assert (result.exit_code, result.stdout) == (130, "")
    assert "finished rows. Run the same command again to resume." in result.stderr
    result = run("export", tmp_path / "out", tmp_path / "a.csv")
    assert (result.exit_code, "export --partial" in result.stderr) == (3, True)
    done = figures("export", tmp_path / "out", tmp_path / "a.csv", "--partial")["rows"]
    resumed = figures(*command)
    assert 0 < done == resumed["resumed_rows"] < 8
    assert (resumed["metrics"], "warning" in resumed["said"]) == (figures(*plain)["metrics"], False)
    assert [row["text"] for row in exported(tmp_path / "out")] == TEXTS

    write_rows(tmp_path, [*ROWS[:-1], {**ROWS[-1], "label": 0}])
    result = run(*command)
    assert (result.exit_code, "start over with --overwrite" in result.stderr) == (3, True)
    with mock.patch.object(Classify, "read", side_effect=KeyboardInterrupt):
        result = run(*command, "--overwrite")
    assert (result.exit_code, "Leave out" in result.stderr) == (130, False)
    assert [row["text"] for row in exported(tmp_path / "out")] == TEXTS
    assert figures(*command, "--overwrite")["resumed_rows"] == 0


def test_a_loss_that_is_not_a_number_names_the_line(tmp_path):
    _, model, tokenizer = save(tmp_path, "bert", "ForSequenceClassification")
    with torch.no_grad():
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("z")] = torch.nan
    model.save_pretrained(tmp_path)
    found = figures("evaluate", tmp_path, write_rows(tmp_path, ROWS), "--report", tmp_path / "a.html")
    assert (found["metrics"]["loss"], "data.jsonl, line 7, and so the total" in found["said"]) == (None, True)


def test_the_report_quotes_the_worst_rows_first(saved, tmp_path):
    rows = [*ROWS, {"text": "<script>", "label": 1}]
    figures(
        "evaluate", saved[0], write_rows(tmp_path, rows), "--out", tmp_path / "out", "--report", tmp_path / "a.html"
    )
    page = (tmp_path / "a.html").read_text().partition("Worst rows")[2]
    worst_first = sorted(exported(tmp_path / "out"), key=lambda row: -row["loss"])
    places = [page.index(f">{row['text'].replace('<script>', '&lt;script&gt;')}<") for row in worst_first]
    assert (places, "<script>" in page) == (sorted(places), False)


@pytest.mark.parametrize(
    ("family", "head", "row", "shown"),
    [
        ("bert", "ForTokenClassification", {"tokens": ["ab", "c"], "tags": [0, 1]}, ">ab c<"),
        ("llama", "ForCausalLM", {"text": "ab c"}, "Loss by length"),
        ("bart", "ForSeq2SeqLM", {"question": "ab c", "answer": "the answer"}, ">the answer<"),
    ],
)
def test_each_task_has_a_report(tmp_path, family, head, row, shown):
    save(tmp_path, family, head)
    figures("evaluate", tmp_path, write_rows(tmp_path, [row]), "--report", tmp_path / "a.html")
    assert shown in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--report", "absent/a.html"], 5),
        (["--report", "data.jsonl"], 5),
        (["--out", "data.jsonl/out"], 5),
        (["--out", "predictions.csv"], 2),
        (["--keep", "logits"], 2),
    ],
)
def test_a_bad_place_is_refused_before_the_model_is_loaded(tmp_path, monkeypatch, flags, code):
    monkeypatch.chdir(tmp_path)
    assert run("evaluate", "./no-model", write_texts(tmp_path), *flags).exit_code == code


def test_export_refuses_mistakes_and_keeps_files(saved, tmp_path):
    data = write_texts(tmp_path)
    before = data.read_text()
    predicted(saved[0], data, tmp_path / "out")
    places = [("out", "data.jsonl"), ("out", "absent/a.csv"), ("out", "a.xlsx"), (".", "a.csv")]
    assert [run("export", tmp_path / folder, tmp_path / file).exit_code for folder, file in places] == [5, 5, 2, 3]
    assert data.read_text() == before
