"""Stop strings, samples, examples and graded answers, on a model that writes digits."""

import csv
import json
import os
import re
from itertools import combinations
from statistics import mean

import pyarrow.parquet as pq
import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models

import batchloom as bl
from batchloom.cli import amend
from tests.cli.commands import exported, figures, run, save, write_rows, write_table
from tests.cli.references import answer, text_scores
from tests.distributed import ranks
from tests.support import VOCAB

CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% for t in tools or [] %}t:{{ t.name }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
QUESTIONS = ["a b", "why", "how many", "sum", "be quick", "z"]
NEW = 8
SHORT = ["--max-new-tokens", NEW]
PLAIN = [*SHORT, "--no-chat"]
SAMPLED = [*PLAIN, "--samples", 5, "--temperature", 1.5, "--numeric"]


def characters():
    """Most ids are a number with a space on each side, so that a text's last number is plain to see."""
    marks = ["<pad>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz \n\\:;"]
    marks += [f" {n % 3}{' ' * (1 + n // 3)}" for n in range(VOCAB - len(marks))]
    backend = Tokenizer(models.BPE({mark: id_ for id_, mark in enumerate(marks)}, []))
    backend.decoder = decoders.Fuse()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **specials)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama", "ForCausalLM", characters())


@pytest.fixture
def data(tmp_path):
    rows = [{"question": text, "answer": f"7 - 5 is not it\n#### {n % 2}.0"} for n, text in enumerate(QUESTIONS)]
    return write_rows(tmp_path, rows)


def alone(saved, prompts, new_tokens=NEW):
    return [answer(*saved[1:], saved[2](prompt)["input_ids"], new_tokens) for prompt in prompts]


def last_number(text):
    return next(reversed(re.findall(r"\d", text)), None)


def evaluated(saved, data, *flags):
    found = figures("evaluate", saved[0], data, "--out", data.parent / "out", *flags)
    return found, exported(data.parent / "out")


def column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_stop_strings_on_the_fast_rung(tmp_path, data, family):
    saved = save(tmp_path / "model", family, "ForCausalLM", characters())
    whole = alone(saved, QUESTIONS, 12)
    stops = [text[5:7] for text in whole[:2]]
    flags = [part for stop in stops for part in ("--stop", stop.replace("\\", r"\\").replace("\n", r"\n"))]
    found, rows = evaluated(saved, data, "--no-chat", "--max-new-tokens", 12, *flags)
    assert column(rows, "prediction") == [re.split("|".join(map(re.escape, stops)), text)[0] for text in whole]
    assert rows[0]["finished"] and found["unfinished_rows"] == column(rows, "finished").count(False)
    assert bl.Results.open(tmp_path / "out").stats["batching"] == found["batching"] == "continuous"


def test_a_new_line_may_be_typed_either_way(saved, data):
    assert r"stopping at '\n' or '\\n'" in evaluated(saved, data, *PLAIN, "--stop", r"\n", "--stop", r"\\n")[0]["said"]
    assert evaluated(saved, data, *PLAIN, "--stop", r"\\n", "--stop", "\n")[0]["resumed_rows"] == len(QUESTIONS)


def test_numbers_are_graded_and_stored_and_graded_again_without_generating(saved, tmp_path):
    texts = alone(saved, QUESTIONS)
    numbers = [(n % 2 and last_number(text)) or "7" for n, text in enumerate(texts)]
    pairs = zip(QUESTIONS, numbers, strict=True)
    data = write_rows(tmp_path, [{"question": text, "answer": f"2 + 1\n#### {number}.00"} for text, number in pairs])
    found, rows = evaluated(saved, data, *PLAIN)
    assert found["metrics"] == pytest.approx(text_scores(texts, column(rows, "reference")), abs=1e-6)
    assert (column(rows, "extracted_answer"), "pass --numeric" in found["said"]) == (list(map(str.strip, texts)), True)

    found, rows = evaluated(saved, data, *PLAIN, "--numeric")
    right = [number != "7" for number in numbers]
    assert (column(rows, "extracted_answer"), column(rows, "is_correct")) == (list(map(last_number, texts)), right)
    assert (found["resumed_rows"], found["metrics"]["exact_match"]) == (6, mean(right)) and 0 < mean(right) < 1
    assert bl.Results.open(tmp_path / "out").metrics == found["metrics"]
    listed = json.loads((tmp_path / "out" / "manifest.json").read_text())["shards"]
    assert {file.name for file in (tmp_path / "out").glob("shard-*")} == set(listed)

    found, rows = evaluated(saved, data, *PLAIN, "--numeric", "--answer", "never")
    assert (found["unanswered"], set(column(rows, "extracted_answer"))) == (6, {None})
    assert f"rows at the token limit {found['unfinished_rows']}" in " ".join(
        run("evaluate", saved[0], data, *PLAIN).stdout.split()
    )


def test_a_failure_to_store_the_grades_leaves_no_metric_that_contradicts_them(saved, data, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    _, before = evaluated(saved, data, *PLAIN)
    with monkeypatch.context() as patch:
        patch.setattr(amend, "write_table", fail)
        assert run("evaluate", saved[0], data, *PLAIN, "--numeric", "--out", tmp_path / "out").exit_code == 5
    assert (exported(tmp_path / "out"), bl.Results.open(tmp_path / "out").metrics) == (before, {})
    assert evaluated(saved, data, *PLAIN, "--numeric")[0]["resumed_rows"] == 6


def test_samples_give_pass_at_k_and_a_vote(saved, data, tmp_path):
    found, rows = evaluated(saved, data, *SAMPLED, "--keep", "log_prob", "--report", tmp_path / "page.html")
    assert all(len(set(row["prediction"])) > 1 and len(row["log_prob"]) == 5 for row in rows)
    answers = [list(map(last_number, row["prediction"])) for row in rows]
    right = [[given == str(n % 2) for given in own] for n, own in enumerate(answers)]
    voted = [max(filter(None, own), key=own.count) for own in answers]
    won = [vote == str(n % 2) for n, vote in enumerate(voted)]
    names = ("extracted_answer", "is_correct", "majority_answer", "majority_is_correct")
    assert [column(rows, name) for name in names] == [answers, right, voted, won]

    pairs = [(text, row["reference"]) for row in rows for text in row["prediction"]]
    expected = text_scores(*map(list, zip(*pairs, strict=True)))
    expected |= {f"pass@{k}": mean(mean(map(any, combinations(own, k))) for own in right) for k in (1, 2, 4, 5)}
    expected |= {"exact_match": expected["pass@1"], "majority_vote": mean(won)}
    assert found["metrics"] == pytest.approx(expected, abs=1e-6) and 0 < expected["pass@1"] < expected["pass@5"]
    assert figures("evaluate", saved[0], data, *SAMPLED, "--batch-size", 1)["metrics"] == found["metrics"]
    assert found["unfinished_rows"] == sum(not all(row["finished"]) for row in rows)
    assert "pass@5" in (page := (tmp_path / "page.html").read_text()) and "fewest right answers" in page

    for name in ("rows.parquet", "rows.csv"):
        assert run("export", tmp_path / "out", tmp_path / name).exit_code == 0
    assert pq.read_table(tmp_path / "rows.parquet")["is_correct"].to_pylist() == right
    with (tmp_path / "rows.csv").open(newline="") as stream:
        assert [json.loads(row["extracted_answer"]) for row in csv.DictReader(stream)] == answers


def test_a_tiny_top_p_leaves_the_likeliest_token(saved, data, tmp_path):
    figures("predict", saved[0], data, *SAMPLED, "--top-p", 0.001, "--out", tmp_path / "out")
    rows, texts = exported(tmp_path / "out"), alone(saved, QUESTIONS)
    assert column(rows, "prediction") == [[text] * 5 for text in texts]
    assert column(rows, "majority_answer") == list(map(last_number, texts)) and "is_correct" not in rows[0]


def test_a_run_resumes_only_with_the_same_flags(saved, data, tmp_path):
    found, rows = evaluated(saved, data, *SAMPLED)
    for flags, named in [
        (["--stop", "a"], "stop"),
        (["--samples", 4], "samples"),
        (["--top-p", 0.999], "top_p"),
        (["--shots", 1], "shots"),
    ]:
        result = run("evaluate", saved[0], data, *SAMPLED, *flags, "--out", tmp_path / "out")
        assert (result.exit_code, f".{named} (" in result.stderr) == (3, True), result.stderr
    next((tmp_path / "out").glob("shard-*")).unlink()
    again, same_rows = evaluated(saved, data, *SAMPLED)
    assert (again["resumed_rows"] < 6, again["metrics"], same_rows) == (True, found["metrics"], rows)


def as_a_rank(rank, *command):
    os.environ["RANK"] = str(rank)
    result = run(*command)
    return result.exit_code, result.stdout


def test_two_ranks_store_what_one_does(saved, data, tmp_path):
    found, rows = evaluated(saved, data, *SAMPLED)
    command = ["evaluate", saved[0], data, *SAMPLED, "--batch-size", 2, "--out", tmp_path / "two", "--json"]
    try:
        (code, printed), other = ranks.on_ranks(2, as_a_rank, *command)
    finally:
        ranks.stop()
    assert (code, other, json.loads(printed)["metrics"]) == (0, (0, ""), found["metrics"])
    assert exported(tmp_path / "two") == rows


def test_examples_from_the_first_rows(saved, tmp_path):
    data = write_rows(tmp_path, [{"question": text, "answer": [text[0], "x"]} for text in QUESTIONS])
    found, rows = evaluated(saved, data, *PLAIN, "--shots", 2, "--prompt", r"{question}\n:")
    assert column(rows, "prediction") == alone(saved, [f"a b\n: a\n\nwhy\n: w\n\n{text}\n:" for text in QUESTIONS[2:]])
    assert (found["skipped_rows"], found["shots"], "Give --stop" in found["said"]) == (2, 2, True)


def test_examples_from_another_file_are_earlier_turns(saved, data, tmp_path):
    examples = write_table(tmp_path, [{"question": "why", "answer": "so"}, {"question": "not", "answer": "no"}], "csv")
    flags = ["--shots", 1, "--shots-from", examples]
    found = figures(
        "predict", saved[0], data, *flags, "--system", "hi", "--max-new-tokens", 6, "--out", tmp_path / "out"
    )
    expected = alone(saved, [f"s:hi;u:why;a:so;u:{text};a:" for text in QUESTIONS], 6)
    assert column(exported(tmp_path / "out"), "prediction") == expected
    assert "give away the answer to 1 row" in found["said"]
    assert figures("check", data, "--model", saved[0], *flags)["faults"] == []


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_the_assistants_last_turn_is_the_reference(saved, tmp_path, kind):
    texts = alone(saved, [f"u:hi;a:yes;u:{text};a:" for text in QUESTIONS[:2]])
    turns = [texts[0], "other"]
    data = write_table(tmp_path, [{"messages": chat("hi", "yes", QUESTIONS[n], turns[n])} for n in range(2)], kind)
    found, rows = evaluated(saved, data, *SHORT)
    assert [column(rows, name) for name in ("prediction", "reference", "is_correct")] == [texts, turns, [True, False]]
    assert "labels from the assistant's last turn" in found["said"]


@pytest.mark.parametrize("flags", [[], ["--numeric"]])
def test_a_comparison_tells_an_answer_from_its_text(saved, tmp_path, flags):
    ((text, longer),) = zip(alone(saved, ["why"], 6), alone(saved, ["why"], 12), strict=True)
    assert last_number(text) != last_number(longer)
    data = write_rows(tmp_path, [{"question": "why", "answer": last_number(longer) if flags else longer}])
    for side, tokens in (("a", 6), ("b", 12)):
        figures("evaluate", saved[0], data, "--no-chat", "--max-new-tokens", tokens, "--out", tmp_path / side, *flags)
    said = run("compare", tmp_path / "a", tmp_path / "b").stdout
    assert f"a: {text}{f', answer {last_number(text)}' * bool(flags)}; b: " in said


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_the_template_gets_each_rows_tools(saved, tmp_path, kind):
    rows = [{"messages": chat("a", "b"), "tools": [{"name": "sum"}, {"name": "why"}]}, {"messages": chat("a", "b")}]
    expected = alone(saved, ["u:a;t:sum;t:why;a:", "u:a;a:"])
    found, rows = evaluated(saved, write_table(tmp_path, rows, kind), *SHORT)
    assert column(rows, "prediction") == expected != expected[::-1]
    assert "not given" not in found["said"]


def test_a_column_has_the_reference_of_an_open_chat_or_of_all_if_it_is_named(saved, tmp_path):
    data = write_rows(tmp_path, [{"messages": chat("a", "b"), "answer": "c"}, {"messages": chat("a"), "answer": "d"}])
    for flags, references in (([], ["b", "d"]), (["--label", "answer"], ["c", "d"])):
        rows = evaluated(saved, data, *SHORT, "--overwrite", *flags)[1]
        assert (column(rows, "prediction"), column(rows, "reference")) == (alone(saved, ["u:a;a:"] * 2), references)


@pytest.mark.parametrize(
    ("rows", "flags", "code", "message"),
    [
        (None, ["--samples", 2], 2, "--samples: nothing is sampled"),
        (None, ["--samples", 2, "--temperature", 0], 2, "--samples: nothing is sampled"),
        (None, ["--top-p", 0.9], 2, "--top-p: nothing is sampled"),
        (None, ["--top-p", 90, "--temperature", 1], 2, "at most 1, but found 90"),
        (None, ["--stop", ""], 2, "it is empty"),
        (None, ["--shots", 6], 3, "can give 5 examples"),
        ([{"text": "a", "answer": 1}, {"text": "a", "answer": "b"}], ["--numeric"], 3, "line 2: --numeric needs a"),
        ([{"messages": chat("a", "b")}, {"messages": chat("a")}], [], 3, "line 2: expected the messages to end"),
        ([{"messages": chat("a", "b")[1:]}], [], 3, "line 1: expected a message for"),
        ([{"messages": chat("a")}], [], 3, "no column has a usual name for the label"),
    ],
)
def test_mistakes(saved, data, tmp_path, rows, flags, code, message):
    result = run("evaluate", saved[0], write_rows(tmp_path, rows) if rows else data, *SHORT, *flags)
    assert (result.exit_code, message in " ".join(result.stderr.split())) == (code, True), result.stderr
