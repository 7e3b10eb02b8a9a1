import json
import random
import shutil

import numpy as np
import pytest
from scipy import stats

import batchloom as bl
from tests.cli.commands import exported, figures, run, save, write_rows, write_table
from tests.cli.references import forward
from tests.cli.test_report import HOSTILE, Parsed
from tests.comparing.runs import labelled, logits_for
from tests.comparing.runs import run as run_on
from tests.stored import jobs
from tests.support import word_tokenizer

RNG = random.Random(0)
WORDS = [["".join(RNG.choices("abcdefg", k=RNG.randint(1, 3))) for _ in range(RNG.randint(2, 5))] for _ in range(30)]
TAGS = ["O", "B-X", "I-X"]
NAMED = {"id2label": dict(enumerate(TAGS))}
# The model's family, head and options, then the row's own fields, and flags.
TASKS = {
    "binary": ("bert", "ForSequenceClassification", {}, lambda n, _: {"label": n % 2}, []),
    "classes": ("bert", "ForSequenceClassification", {"num_labels": 4}, lambda n, _: {"label": n % 4}, []),
    "sets": (
        "bert",
        "ForSequenceClassification",
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        lambda n, _: {"label": [n % 2, n // 2 % 2, 1]},
        [],
    ),
    "numbers": ("bert", "ForSequenceClassification", {"num_labels": 1}, lambda n, _: {"label": n % 7 / 2}, []),
    "rank": (
        "bert",
        "ForSequenceClassification",
        {"num_labels": 1},
        lambda n, _: {"query": "abcdefghij"[n // 3], "label": int(n % 3 == n // 3 % 3)},
        ["--cutoff", 2],
    ),
    "tag": ("bert", "ForTokenClassification", NAMED, lambda n, w: {"tags": (TAGS * 3)[n % 2 :][: len(w)]}, []),
    "causal": ("gpt2", "ForCausalLM", {}, lambda *_: {}, []),
    "choice": ("gpt2", "ForCausalLM", {}, lambda n, _: {"choices": ["a", "bb"], "label": n % 2}, ["--task", "choice"]),
    "generate": (
        "gpt2",
        "ForCausalLM",
        {},
        lambda *_: {"answer": "a b"},
        ["--task", "generate", "--text", "text", "--max-new-tokens", 2],
    ),
    "embed": ("bert", "", {}, lambda n, _: {"query": "abc"[n % 3], "score": n % 7}, []),
}


def rows_of(fields):
    return [{"text": " ".join(own), "source": "xy"[n >= 12], **fields(n, own)} for n, own in enumerate(WORDS)]


@pytest.mark.parametrize("task", TASKS)
def test_every_tasks_slices_are_as_alone_and_its_folder_has_every_metric(task, tmp_path):
    family, head, options, fields, flags = TASKS[task]
    model, rows = save(tmp_path / "model", family, head, **options)[0], rows_of(fields)
    whole = figures("evaluate", model, write_rows(tmp_path, rows), *flags, "--by", "source", "--out", tmp_path / "a")
    alone = figures("evaluate", model, write_rows(tmp_path, rows[12:]), *flags)
    assert {name: own["rows"] for name, own in whole["by"].items()} == {"x": 12, "y": 18}
    assert {name: whole["by"]["y"][name] for name in alone["metrics"]} == pytest.approx(alone["metrics"], abs=1e-5)
    for name, interval in alone["intervals"].items():
        assert interval[0] <= alone["metrics"][name] <= interval[1] if interval else alone["metrics"][name] in (0, 1)
        assert whole["by"]["y"]["intervals"][name] == (interval and pytest.approx(interval, abs=1e-4, rel=1e-4))
    assert bl.Results.open(tmp_path / "a").by("source")["y"] == pytest.approx(
        {"rows": 18, **alone["metrics"]}, abs=1e-5
    )
    same = figures("compare", tmp_path / "a", tmp_path / "a", "--resamples", 100)
    assert {name: own["interval"] for name, own in same["metrics"].items()} == {
        name: [0, 0] for name in alone["metrics"]
    }
    assert run("compare", tmp_path / "a", tmp_path / "a", "--resamples", 100, "--by", "source").exit_code == 0


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """The second model has other names for the classes, and a tokenizer that gives other ids."""
    folder, rows = tmp_path_factory.mktemp("two"), rows_of(lambda n, _: {"label": n % 2, "thread": n // 3})
    for row in rows:
        row["text"], row["source"] = f"{row['text']} {HOSTILE[:33]}\x1b", row["source"] + HOSTILE[:-1]
    data, other = write_rows(folder, rows), word_tokenizer()
    other.backend_tokenizer.post_processor = None
    save(folder / "first", "bert", "ForSequenceClassification")
    save(folder / "second", "distilbert", "ForSequenceClassification", other, id2label={0: "bad", 1: "good"})
    figures("evaluate", folder / "first", data, "--out", folder / "a", "--keep", "source", "--cluster", "thread")
    figures("evaluate", folder / "second", data, "--out", folder / "b")
    return folder, rows


def test_two_checkpoints(two):
    folder, rows = two
    found = figures("compare", folder / "a", folder / "b", "--by", "Source", "--cluster", "thread")
    stored = [exported(folder / side) for side in "ab"]
    before, after = (np.array([row["prediction"] == row["label"] for row in own]) for own in stored)
    assert (found["a"]["model"], found["resampled"]) == (str(folder / "first"), {"clusters": 10})
    assert found["metrics"]["accuracy"]["difference"] == pytest.approx(after.mean() - before.mean())
    for change, own in (("mended", after & ~before), ("broken", before & ~after)):
        assert found[f"{change}_rows"] == own.sum() > 0
        assert sorted(row["text"] for row in found[change]) == sorted(rows[n]["text"] for n in np.flatnonzero(own))
    gaps = np.array([b["loss"] - a["loss"] for a, b in zip(*stored, strict=True)]).reshape(10, 3).mean(1)
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert found["metrics"]["loss"]["interval"] == pytest.approx([low, high], abs=(high - low) / 6)
    assert [own["rows"] for own in found["by"].values()] == [12, 18]


def test_text_stays_text_in_the_terminal_and_on_the_page(two, tmp_path):
    result = run("compare", two[0] / "a", two[0] / "b", "--by", "source", "--report", tmp_path / "a.html")
    assert "\x1b" not in result.stdout and "mended: " in result.stdout and "<script>" in result.stdout
    args = "evaluate", two[0] / "first", two[0] / "data.jsonl", "--by", "source", "--report", tmp_path / "b.html"
    printed = run(*args).stdout
    assert "\x1b" not in printed and printed.count("(95%: ") == 3
    for name in ("a.html", "b.html"):
        page = Parsed((tmp_path / name).read_text(encoding="utf-8"))
        assert not page.tags & {"script", "img"} and f"x{HOSTILE[:40]}" in page.text and "95%" in page.text


def test_a_slice_that_is_all_right_or_all_wrong_is_not_called_certain(two, tmp_path):
    rows = [{"text": "a", "label": n % 2, "kind": "xy"[n % 2] * 400} for n in range(20)]
    page = tmp_path / "a.html"
    found = figures("evaluate", two[0] / "first", write_rows(tmp_path, rows), "--by", "kind", "--report", page)
    assert sorted(own["accuracy"] for own in found["by"].values()) == [0, 1]
    for own in found["by"].values():
        exact = stats.binomtest(int(10 * own["accuracy"]), 10).proportion_ci()
        assert own["intervals"] == {"accuracy": pytest.approx(list(exact)), "f1": None, "loss": None}
    assert "x" * 61 not in page.read_text(encoding="utf-8")  # It would push the figures out of sight.


def test_rounding_is_not_called_a_difference(tmp_path):
    rows = labelled(100)
    for name, scale in (("a", 1), ("b", 1 + 1e-6)):
        run_on(rows, logits_for(rows, 5, 0) * scale, out=tmp_path / name)
    assert figures("compare", tmp_path / "a", tmp_path / "b")["metrics"]["loss"]["interval"][1] < 0
    assert "equal on these rows" in run("compare", tmp_path / "a", tmp_path / "b").stdout


def test_a_finished_folder_gains_a_column_without_running_again(two, tmp_path):
    folder = shutil.copytree(two[0] / "b", tmp_path / "b")
    refused = run("compare", folder, folder, "--by", "source")
    assert refused.exit_code == 3 and "with --by source" in refused.stderr
    again = figures("evaluate", two[0] / "second", two[0] / "data.jsonl", "--out", folder, "--by", "source")
    assert again["resumed_rows"] == 30
    assert len(figures("compare", folder, folder, "--by", "source")["by"]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[::-1], "another order"),
        (lambda rows: rows[1:], "30 and 29 rows"),
        (lambda rows: [rows[0] | {"text": "g"}, *rows[1:]], "'text' differs in 1 row"),
        (lambda rows: [rows[0] | {"label": 1}, *rows[1:]], "'label' differs"),
        (lambda rows: [row | {"label": 1 - row["label"]} for row in rows], "differs in 30 rows"),
    ],
)
def test_runs_on_other_rows_are_refused(two, tmp_path, change, message):
    figures("evaluate", two[0] / "second", write_rows(tmp_path, change(two[1])), "--out", tmp_path / "c")
    result = run("compare", two[0] / "a", tmp_path / "c")
    assert result.exit_code == 3 and message in result.stderr


def test_mistakes_get_a_message_before_the_model_runs(two, tmp_path):
    data = write_rows(tmp_path, [{"text": "a", "label": 0, "id": n, "gap": " " if n == 1 else n} for n in range(1001)])
    for flags, message in (
        (["--by", "typo"], "Correct --by"),
        (["--by", "id"], "at most 1,000 slices"),
        (["--cluster", "gap"], "line 2: no cluster in 'gap'"),
    ):
        result = run("evaluate", two[0] / "first", data, *flags, "--out", tmp_path / "out")
        assert result.exit_code == 3 and message in result.stderr and not (tmp_path / "out").exists()
    assert run("compare", two[0] / "a", tmp_path / "absent").exit_code == 3


def test_a_column_to_slice_by_is_not_taken_for_the_text(two, tmp_path):
    data = write_rows(tmp_path, [{"text": "a", "document": "the first of two", "label": 0}])
    found = figures("evaluate", two[0] / "first", data, "--by", "document")
    assert found["columns"]["text"] == ["text"] and "not given" not in found["said"]
    assert found["intervals"]["accuracy"] is None


def test_a_commands_folder_of_version_1_compares(tmp_path):
    old, new = jobs.FOLDER / "finished-command", tmp_path / "new"
    figures("evaluate", jobs.FOLDER / "bert", jobs.FOLDER / "reviews.jsonl", "--out", new, "--max-length", 4)
    assert json.loads(jobs.command(tmp_path / "same").stdout)["rows"] == 40
    found, expected = (figures("compare", first, new)["metrics"] for first in (old, tmp_path / "same"))
    for name in ("accuracy", "f1", "loss"):
        assert found[name]["interval"] == pytest.approx(expected[name]["interval"], abs=1e-5)


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_reranker_is_scored_by_query(tmp_path, kind):
    folder, model, tokenizer = save(tmp_path / "model", "bert", "ForSequenceClassification", num_labels=1)
    rows = [
        {"qid": n % 6, "query": "ab", "passage": " ".join(own), "relevant": n // 6 == n % 6 % 5}
        for n, own in enumerate(WORDS)
    ]
    data = write_table(tmp_path, rows, kind)
    found = figures("evaluate", folder, data, "--cutoff", 2, "--cutoff", 10, "--report", tmp_path / "a.html")
    scores = np.array([forward(model, tokenizer(row["query"], row["passage"])).logits.item() for row in rows]).reshape(
        5, 6
    )
    ranks = 1 + (scores > scores[np.arange(6) % 5, np.arange(6)]).sum(0)
    expected = {}
    for k in (2, 10):
        values = {"ndcg": 1 / np.log2(ranks + 1), "mrr": 1 / ranks, "recall": 1}
        expected |= {f"{name}@{k}": np.mean(own * (ranks <= k)) for name, own in values.items()}
    assert (found["task"], found["queries"]) == ("rank", 6)
    assert found["metrics"] == pytest.approx(expected, abs=1e-6)
    assert f"irrelevant above{ranks.max() - 1}" in Parsed((tmp_path / "a.html").read_text()).text
    assert figures("evaluate", folder, data)["task"] == "rank"
