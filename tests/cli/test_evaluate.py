import json
import subprocess
import sys

import numpy as np
import peft
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from tests.cli import commands
from tests.cli.commands import TEXTS, figures, predicted, save, write_rows
from tests.support import POSITIONS, alone, save_classifier, tiny

LABELS = [1, 0, 1, 1, 0, 0, 1, 0]
NAMES = {0: "NEGATIVE", 1: "POSITIVE"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *save_classifier(folder, id2label=NAMES)


def write(tmp_path, header="text,label", texts=TEXTS, labels=LABELS):
    path = tmp_path / "rows.csv"
    path.write_text(header + "\n" + "".join(f"{text},{label}\n" for text, label in zip(texts, labels, strict=True)))
    return path


def run(*args):
    return commands.run("evaluate", *args)


def reference(model, encodings, labels=LABELS):
    logits, labels = torch.cat([alone(model, dict(row)).logits for row in encodings]), torch.tensor(labels)
    guesses = logits.argmax(1)
    return pytest.approx(
        {
            "accuracy": (guesses == labels).double().mean().item(),
            "f1": (2 * (guesses & labels).sum() / (guesses.sum() + labels.sum())).item(),
            "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
        },
        abs=1e-5,
    )


def test_the_real_program_prints_one_json_object(saved, tmp_path):
    folder, model, tokenizer = saved
    command = [sys.executable, "-m", "batchloom", "evaluate", folder, write(tmp_path), "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["rows"], report["metrics"]) == (8, reference(model, map(tokenizer, TEXTS)))
    assert report["rows_per_second"] > 0
    assert 0 < report["padding"] < 1


@pytest.mark.parametrize(
    ("header", "spell", "flags"),
    [
        ("Sentence, LABEL", lambda label: NAMES[label].title(), []),
        ("anything,label", "{}.0".format, ["--batch-size", 3]),
        ("text,label", "{:.18e}".format, []),
        ("id,anything,label", str, []),
        ("text,label", bool, []),
        ("text,label", ["neg", "pos"].__getitem__, ["--label-map", "NEG=negative,pos=1"]),
        ("a,b", str, ["--text", "A", "--label", "b", "--max-tokens", 20]),
    ],
)
def test_columns_and_labels_as_people_write_them(saved, tmp_path, header, spell, flags):
    folder, model, tokenizer = saved
    texts = [f"7,{text}" for text in TEXTS] if header.startswith("id") else TEXTS
    result = run(folder, write(tmp_path, header, texts, list(map(spell, LABELS))), "--json", *flags)
    assert json.loads(result.stdout)["metrics"] == reference(model, map(tokenizer, TEXTS))


def test_pairs(saved, tmp_path):
    folder, model, tokenizer = saved
    result = run(folder, write(tmp_path, "premise,hypothesis,label", [f"{text},yes" for text in TEXTS]), "--json")
    assert json.loads(result.stdout)["metrics"] == reference(model, [tokenizer(text, "yes") for text in TEXTS])


def test_classes_named_by_numbers_are_read_as_names(tmp_path):
    model, tokenizer = save_classifier(tmp_path, id2label={0: "1", 1: "2"})
    result = run(tmp_path, write(tmp_path, labels=[label + 1 for label in LABELS]), "--json")
    assert json.loads(result.stdout)["metrics"] == reference(model, map(tokenizer, TEXTS))


def test_a_decoder_without_a_pad_id(tmp_path):
    model, tokenizer = save_classifier(tmp_path, "gpt2", pad_token_id=None)
    assert json.loads(run(tmp_path, write(tmp_path), "--json").stdout)["metrics"] == reference(
        model, map(tokenizer, TEXTS)
    )


def test_long_rows_are_cut_aloud(saved, tmp_path):
    folder, model, tokenizer = saved
    texts = [*TEXTS[:-1], "long " * 40]
    result = run(folder, write(tmp_path, texts=texts), "--json")
    assert "truncated 1 row to 64 tokens" in result.stderr
    assert json.loads(result.stdout)["metrics"] == reference(
        model, [tokenizer(t, truncation=True, max_length=POSITIONS) for t in texts]
    )


def test_the_table_has_every_figure(saved, tmp_path):
    lines = run(saved[0], write(tmp_path)).stdout.splitlines()
    assert [line.split("  ")[0] for line in lines] == ["rows", "accuracy", "f1", "loss", "rows a second", "padding"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [*LABELS[:-1], "neutral"]}, "line 9: the label 'neutral'"),
        ({"labels": [*LABELS[:-1], -1]}, "line 9: the label '-1'"),
        ({"labels": [*LABELS[:-1], 0.5]}, "line 9: the label '0.5'"),
        ({"labels": ["", *LABELS[1:]]}, "line 2: no label"),
        ({"header": "text,\x1b[31mscore"}, "--label"),
        ({"header": "a,b,label", "texts": ["x,y"] * 8}, "--text"),
    ],
)
def test_bad_data_gets_a_message_and_exit_code_3(saved, tmp_path, options, message):
    result = run(saved[0], write(tmp_path, **options), "--json")
    assert (result.exit_code, result.stdout) == (3, "")
    assert message in result.stderr
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("head", "message"),
    [(None, "not there"), ("ForMaskedLM", "not a sequence classifier"), ("ForSequenceClassification", "tokenizer")],
)
def test_a_bad_model_gets_a_message_and_exit_code_4(tmp_path, head, message):
    if head:
        tiny("bert", head).save_pretrained(tmp_path / "model")
    result = run(tmp_path / "model", write(tmp_path), "--task", "classify")
    assert result.exit_code == 4
    assert message in result.stderr


def test_an_adapter_without_its_model_is_named(tmp_path):
    peft.get_peft_model(tiny("bert", "ForSequenceClassification"), peft.LoraConfig()).save_pretrained(
        tmp_path / "model"
    )
    result = run(tmp_path / "model", write(tmp_path))
    assert (result.exit_code, "merge_and_unload()" in result.stderr) == (4, True)


def test_numbers_are_never_read_as_names_in_some_rows_and_ids_in_others(tmp_path):
    save_classifier(tmp_path, id2label={0: "1", 1: "2"})
    result = run(tmp_path, write(tmp_path, labels=[1, 2, 0, 1, 1, 1, 1, 1]))
    assert (result.exit_code, "line 4: the label '0'" in result.stderr) == (3, True)


def test_a_data_sets_own_class_names_outrank_its_ids(saved, tmp_path):
    folder, model, tokenizer = saved
    features = {"label": {"_type": "ClassLabel", "names": ["positive", "negative"]}}
    table = pa.table({"text": TEXTS, "label": [1 - label for label in LABELS]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    parquet.write_table(table, tmp_path / "rows.parquet")
    assert figures("evaluate", folder, tmp_path / "rows.parquet")["metrics"] == reference(model, map(tokenizer, TEXTS))


def test_several_files_standard_input_and_a_limit(saved, tmp_path):
    folder, model, tokenizer = saved
    file = write(tmp_path)
    result = commands.run("evaluate", folder, file, "-", "--limit", 11, "--json", input=file.read_text())
    expected = reference(model, map(tokenizer, TEXTS + TEXTS[:3]), LABELS + LABELS[:3])
    assert (json.loads(result.stdout)["rows"], json.loads(result.stdout)["metrics"]) == (11, expected)


def logits_of(model, tokenizer):
    return torch.cat([alone(model, dict(tokenizer(text))).logits for text in TEXTS]).double()


def test_macro_f1(tmp_path):
    _, model, tokenizer = save(tmp_path, "bert", "ForSequenceClassification", num_labels=5)
    guesses = logits_of(model, tokenizer).argmax(1)
    labels = torch.tensor([*guesses[:4], 0, 1, 1, 4])
    seen = {*guesses.tolist(), *labels.tolist()}
    each = [2 * ((guesses == c) & (labels == c)).sum() / ((guesses == c).sum() + (labels == c).sum()) for c in seen]
    found = figures("evaluate", tmp_path, write(tmp_path, labels=labels.tolist()))
    assert (found["metrics"]["f1"], found["f1_average"]) == (pytest.approx(np.mean(each)), "macro")


def test_a_model_that_reads_the_last_position(tmp_path):
    model, tokenizer = save_classifier(tmp_path, "xlnet")
    assert figures("evaluate", tmp_path, write(tmp_path))["metrics"] == reference(model, map(tokenizer, TEXTS))


def test_regression_with_decimal_commas_and_tied_labels(tmp_path):
    _, model, tokenizer = save(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    guesses, labels = logits_of(model, tokenizer)[:, 0].numpy(), np.array([0.5, -100, 2.25, 0.5, 3, 1, 0, 4.5])
    lines = [f"{text};{label:g}".replace(".", ",") for text, label in zip(TEXTS, labels, strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join(["text;score", *lines]))
    ranks = [[(side < value).sum() + (side == value).sum() / 2 for value in side] for side in (guesses, labels)]
    squared = ((guesses - labels) ** 2).mean()
    assert figures("evaluate", tmp_path, tmp_path / "rows.csv")["metrics"] == pytest.approx(
        {
            "mse": squared,
            "loss": squared,
            "mae": abs(guesses - labels).mean(),
            "pearson": np.corrcoef(guesses, labels)[0, 1],
            "spearman": np.corrcoef(*ranks)[0, 1],
        },
        rel=1e-4,
    )
    rows = predicted(tmp_path, tmp_path / "rows.csv", tmp_path / "out")
    assert [row["prediction"] for row in rows] == pytest.approx(guesses, abs=1e-5)
    assert figures("evaluate", tmp_path, write(tmp_path, labels=[1] * 8))["metrics"]["pearson"] is None
    assert "line 2: expected a number" in run(tmp_path, write(tmp_path, labels=["high"] * 8)).stderr


@pytest.mark.parametrize(
    "spell", [list, lambda marks: "; ".join(name for name, mark in zip("ABC", marks, strict=True) if mark)]
)
def test_several_classes_a_text(tmp_path, spell):
    options = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    _, model, tokenizer = save(tmp_path, "bert", "ForSequenceClassification", **options)
    logits, marks = logits_of(model, tokenizer), torch.tensor([[n & 1, n >> 1 & 1, n >> 2] for n in range(8)])
    rows = [{"text": text, "labels": spell(row)} for text, row in zip(TEXTS, marks.tolist(), strict=True)]
    assert figures("evaluate", tmp_path, write_rows(tmp_path, rows))["metrics"] == pytest.approx(
        {
            "accuracy": ((logits > 0) == marks).all(1).double().mean().item(),
            "f1": (2 * ((logits > 0) * marks).sum() / ((logits > 0).sum() + marks.sum())).item(),
            "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, marks.double()).item(),
        },
        abs=1e-5,
    )
