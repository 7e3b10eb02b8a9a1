"""A folder's rows are taken up only by a command that would store the same."""

import json
import shutil

import pytest

from tests.cli.commands import TEXTS, exported, figures, run, save, write_rows, write_texts
from tests.stored import jobs


def unused_class(folder, model, data):
    """One that no row is given, so that computing rows again could not show its new name."""
    figures("predict", model, data, "--out", folder)
    given = json.dumps([row["prediction"] for row in exported(folder)])
    return next(name for name in (f"LABEL_{id_}" for id_ in range(50)) if f'"{name}"' not in given)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_a_class_that_is_renamed_is_another_run(tmp_path, head):
    model, data = save(tmp_path / "model", "bert", head, num_labels=50)[0], write_texts(tmp_path)
    name = unused_class(out := tmp_path / "out", model, data)
    result = run("predict", model, data, "--out", out, "--label-map", f"{name}=rare")
    assert (result.exit_code, "classes" in result.stderr, "--overwrite" in result.stderr) == (3, True, True)
    assert figures("predict", model, data, "--out", out, "--batch-size", 3)["resumed_rows"] == len(TEXTS)


@pytest.mark.parametrize(
    ("head", "flags", "changed", "named"),
    [
        ("", [], ["--pooling", "max"], "pooling"),
        ("", [], ["--normalize"], "layers"),
        ("ForCausalLM", ["--task", "generate", "--max-new-tokens", 2], ["--prompt", "a {text}"], "prompt"),
    ],
)
def test_the_setting_that_changed_is_named(tmp_path, head, flags, changed, named):
    command = ["predict", save(tmp_path / "model", "llama", head)[0], write_texts(tmp_path), "--out", tmp_path / "out"]
    figures(*command, *flags)
    result = run(*command, *flags, *changed)
    assert (result.exit_code, f"command.{named} (" in result.stderr) == (3, True), result.stderr


def test_another_answer_pattern_scores_the_stored_answers_anew(tmp_path):
    data = write_rows(tmp_path, [{"text": text, "answer": "x"} for text in TEXTS])
    command = ["evaluate", save(tmp_path / "model", "llama", "ForCausalLM")[0], data, "--max-new-tokens", 2]
    before = figures(*command, "--out", tmp_path / "out")
    after = figures(*command, "--out", tmp_path / "out", "--answer", "$")
    assert (after["resumed_rows"], before["metrics"]["exact_match"], after["metrics"]["exact_match"]) == (8, 0, 1)


def test_a_folder_of_version_1_knows_its_classes_too(tmp_path):
    out = shutil.copytree(jobs.FOLDER / "half-command", tmp_path / "out")
    result = run(
        "evaluate", jobs.FOLDER / "bert", jobs.FOLDER / "reviews.jsonl", "--out", out, "--label-map", "LABEL_1=a"
    )
    assert (result.exit_code, "names of the classes" in result.stderr) == (3, True)
