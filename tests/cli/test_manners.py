import json
import os
import subprocess
import sys

import pytest

from batchloom.cli.tasks.classify import Classify
from batchloom.cli.terminal import print_report
from tests.cli.commands import figures, run, save, write_rows

ROWS = [{"text": "ab", "label": 0}, {"text": "c", "label": 1}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), "bert", "ForSequenceClassification")[0]


@pytest.mark.parametrize("command", [[], ["evaluate"], ["predict"], ["export"], ["check"], ["demo"]])
def test_help_has_examples(command):
    assert f"batchloom {' '.join(command)}" in run(*command, "--help").stdout.partition("Example")[2]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "batchloom", "evaluate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "pyarrow", "transformers"})


def test_a_reader_that_has_gone_is_no_error_to_print():
    script = "from batchloom.cli.exits import plain_errors; import typer\n"
    script += "def main():\n with plain_errors(): print('figures')\ntyper.run(main)"
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-c", script], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "styled"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_styles_only_on_a_terminal_that_wants_them(capsys, monkeypatch, is_terminal, no_color, styled):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    print_report({"rows": 1, "metrics": {"loss": 1.0}, "rows_per_second": 1, "padding": 0}, False)
    assert ("\x1b" in capsys.readouterr().out) == styled


def test_a_pipe_gets_the_choice_and_no_progress(folder, tmp_path):
    said = figures("evaluate", folder, write_rows(tmp_path, ROWS))["said"]
    assert said == "task classify: text from 'text', labels from 'label'\n"


def test_control_characters_do_not_reach_the_terminal(tmp_path):
    save(tmp_path, "bert", "ForTokenClassification", id2label={0: "O", 1: "B-\x1b[2J"})
    data = write_rows(tmp_path, [{"tokens": ["a"], "tags": ["B-\x1b]0;x\x07\x9b"], "\x1b[1m id": 1}], "\x1b[5m.jsonl")
    results = [
        run("evaluate", tmp_path, data, "--out", tmp_path / "\x1b[7m"),
        run("export", tmp_path / "\x1b[7m", tmp_path / "a.csv", "--json"),
        run("evaluate", tmp_path, data, "--text", "\x1b[0m"),
    ]
    assert [result.exit_code for result in results] == [0, 0, 3]
    for result in results:
        assert "\\x1b" in result.stderr
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_ctrl_c_without_a_folder_says_how_to_get_one(folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Classify, "encode", interrupt)
    result = run("evaluate", folder, write_rows(tmp_path, ROWS))
    assert (result.exit_code, "With --out DIR" in result.stderr) == (130, True)


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    folder = save(tmp_path / "model", "bert", "ForSequenceClassification")[0]
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class OwnForSequenceClassification(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.OwnForSequenceClassification"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own", "auto_map": classes}))
    command = ["evaluate", str(folder), str(write_rows(tmp_path, ROWS))]
    result = run(*command)
    assert (result.exit_code, "pass --trust-remote-code" in result.stderr) == (4, True)
    assert not (tmp_path / "ran").exists()
    # In a process of its own, since transformers registers the classes and caches their code.
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-m", "batchloom", *command, "--trust-remote-code"], check=True, env=environment)
    assert (tmp_path / "ran").exists()


def test_mistakes_in_the_arguments(folder, tmp_path):
    data = write_rows(tmp_path, ROWS)
    assert "It comes before the data" in run("evaluate", data, folder).stderr
    assert run("evaluate", folder, tmp_path / "absent.csv").exit_code == 3
    mistakes = (["--device", "abacus"], ["--device", "meta"], ["--label-map", "x"], ["--task", "sing"])
    assert [run("evaluate", folder, data, *flags).exit_code for flags in mistakes] == [2] * 4
    assert run("predict", folder, data).exit_code == 2
