import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from batchloom.cli.app import app
from tests.support import POSITIONS, alone, save_classifier, tiny

TEXTS = ["a good film", "bad", "not so bad at all", "fine", "the worst of the year", "so so", "zzz", "quite"]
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
    return CliRunner().invoke(app, ["evaluate", *map(str, args)])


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
        ("a,b", str, ["--text", "A", "--label", "b", "--max-tokens", 20]),
    ],
)
def test_columns_and_labels_as_people_write_them(saved, tmp_path, header, spell, flags):
    folder, model, tokenizer = saved
    result = run(folder, write(tmp_path, header, labels=list(map(spell, LABELS))), "--json", *flags)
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
    assert [line.rsplit(None, 1)[0] for line in lines] == ["rows", "accuracy", "f1", "loss", "rows a second", "padding"]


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
    result = run(tmp_path / "model", write(tmp_path))
    assert result.exit_code == 4
    assert message in result.stderr
