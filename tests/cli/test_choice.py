"""`--task choice`, against each choice run alone."""

import json

import datasets
import pytest
import torch

from tests.cli.commands import exported, figures, predicted, run, save, write_rows, write_table
from tests.cli.references import causal_losses
from tests.text.templates import TEMPLATES, assistant, byte_tokenizer, user

QUIZ = [
    ("the answer is", ["yes", "no", "Paris or Rome"], 2),
    ("hello", ["there", "user"], 0),
    ("Question: Paris or", ["Rome", "the answer", "no or yes", "and"], 1),
    ("user and", ["assistant", "yes"], 1),
    ("yes or", ["Rome", "no", "there"], 0),
]
ROWS = [{"question": question, "choices": choices, "label": label} for question, choices, label in QUIZ]


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    tokenizer = byte_tokenizer(TEMPLATES["chatml"])
    options = {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
    return save(tmp_path_factory.mktemp("causal"), "llama", "ForCausalLM", tokenizer, **options)


def log_prob(saved, before, scored):
    _, model, tokenizer = saved
    size = len(tokenizer(before + scored).input_ids) - len(tokenizer(before).input_ids)
    return -causal_losses(model, tokenizer(before + scored).input_ids)[-size:].sum().item()


def log_probs(saved, template="{}", quiz=QUIZ):
    return [[log_prob(saved, template.format(asked), f" {text}") for text in choices] for asked, choices, _ in quiz]


def best(values):
    return values.index(max(values))


def assert_stored(folder, expected):
    rows = exported(folder)
    assert [row["log_prob"] for row in rows] == [pytest.approx(own, abs=1e-4) for own in expected]
    assert [row["prediction"] for row in rows] == list(map(best, expected))
    return rows


def test_a_file_with_choices_is_scored_as_such(causal, tmp_path):
    data, expected = write_rows(tmp_path, ROWS), log_probs(causal)
    found = figures("evaluate", causal[0], data, "--out", tmp_path / "out", "--report", tmp_path / "a.html")
    by_character = [
        [v / len(text) for v, text in zip(own, row[1], strict=True)] for own, row in zip(expected, QUIZ, strict=True)
    ]
    assert found["metrics"] == {
        name: pytest.approx(sum(best(own) == row[2] for own, row in zip(values, QUIZ, strict=True)) / len(QUIZ))
        for name, values in [("accuracy", expected), ("accuracy_norm", by_character)]
    }
    assert (found["task"], "warning" in found["said"]) == ("choice", False)
    rows = assert_stored(tmp_path / "out", expected)
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
    assert "behind by" in (tmp_path / "a.html").read_text()
    assert figures("evaluate", causal[0], data)["metrics"] == found["metrics"]
    assert figures("evaluate", causal[0], data, "--out", tmp_path / "out")["resumed_rows"] == len(ROWS)


def test_a_rare_number_of_choices_is_no_finding(causal, tmp_path):
    data = write_rows(tmp_path, [ROWS[0]] * 30 + [ROWS[1]])
    assert figures("check", data, "--model", causal[0])["warnings"] == []


def test_predict_needs_no_labels(causal, tmp_path):
    data = write_rows(tmp_path, [{"question": question, "choices": choices} for question, choices, _ in QUIZ])
    predicted(causal[0], data, tmp_path / "out")
    assert_stored(tmp_path / "out", log_probs(causal))


def in_columns(names, question, choices, label):
    return {"question": question, **dict(zip(names, choices + [""] * 4, strict=False)), "answer": label}


def named(names, question, choices, label):
    return {
        "question": question,
        "choices": {"text": choices, "label": list(names[: len(choices)])},
        "answerKey": names[label],
    }


LAYOUTS = {
    "letters": (lambda q, c, n: {"prompt": q, "options": c, "answer": "ABCD"[n]}, "jsonl", []),
    "texts": (lambda q, c, n: {"question": q, "choices": c, "answer": c[n]}, "parquet", []),
    "lists as text": (lambda q, c, n: {"ctx": q, "endings": c, "label": n}, "csv", []),
    "columns": (lambda q, c, n: in_columns("ABCD", q, c, "ABCD"[n]), "csv", []),
    "numbered columns": (lambda q, c, n: in_columns([f"choice_{k}" for k in "0123"], q, c, n), "csv", []),
    "named columns": (
        lambda q, c, n: in_columns("wxyz", q, c, "wxyz"[n]),
        "csv",
        ["--choices", "w,x,y", "--choices", "z"],
    ),
    "names from 1": (lambda *row: named("1234" if len(row[1]) == 3 else "ABCD", *row), "jsonl", []),
    "names from 1, by a dotted name": (lambda *row: named("1234", *row), "parquet", ["--choices", "choices.text"]),
    "objects": (
        lambda q, c, n: {
            "question": q,
            "choices": [{"text": t, "label": f"{k + 1}"} for k, t in enumerate(c)],
            "label": f"{n + 1}",
        },
        "jsonl",
        [],
    ),
    "by letter": (
        lambda q, c, n: {
            "question": q,
            "options": dict(zip("ABCD", c, strict=False)),
            "answer_idx": "ABCD"[n],
            "answer": c[n],
        },
        "parquet",
        [],
    ),
    "renamed": (
        lambda q, c, n: {"q": q, "c": c, "n": n + 1},
        "jsonl",
        ["--text", "q", "--choices", "c", "--label", "n", "--label-map", "1=A,2=B,3=C"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_usual_layouts(causal, tmp_path, layout):
    make, kind, flags = LAYOUTS[layout]
    data = write_table(tmp_path, [make(*row) for row in QUIZ], kind)
    assert "warning" not in figures("evaluate", causal[0], data, "--out", tmp_path / "out", *flags)["said"]
    rows = assert_stored(tmp_path / "out", log_probs(causal))
    assert [(row["choices"], row["label"]) for row in rows] == [row[1:] for row in QUIZ]
    for more in ([], ["--tokenizer", causal[0]], ["--model", causal[0]])[2 * (layout == "renamed") :]:
        assert figures("check", data, *flags, *more)["faults"] == []


def test_the_other_labels_settle_an_ambiguous_one(causal, tmp_path):
    rows = [{"question": "a", "choices": ["B", "A"], "label": "A"}, {**ROWS[0], "label": "C"}]
    found = figures("evaluate", causal[0], write_rows(tmp_path, rows), "--out", tmp_path / "out")
    assert ([row["label"] for row in exported(tmp_path / "out")], "read as a letter" in found["said"]) == ([0, 2], True)


def test_labels_that_may_count_from_1_are_told_of(causal, tmp_path):
    said = figures("evaluate", causal[0], write_rows(tmp_path, [ROWS[0], ROWS[2]]))["said"]
    assert "If they count from 1" in said


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"label": 3}, "in 'label', 3 names none of the 3 choices"),
        ({"label": None}, "no label in 'label'"),
        ({"choices": ["B", "A"], "label": "A"}, "in 'label', 'A' is ambiguous"),
        ({"choices": []}, "expected a list of choices in 'choices'"),
        ({"choices": ["yes", "", "no"]}, "in 'choices', expected text or messages to score"),
        ({"question": None}, "expected text in 'question'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(causal, tmp_path, change, problem):
    data = write_rows(tmp_path, [ROWS[1], ROWS[0] | change, ROWS[2]])
    result = run("evaluate", causal[0], data)
    assert (result.exit_code, f"data.jsonl, line 2: {problem}" in result.stderr) == (3, True), result.stderr
    for flags in ([], ["--tokenizer", causal[0]], ["--model", causal[0]]):
        result = run("check", data, "--json", *flags)
        assert (result.exit_code, [fault["row"] for fault in json.loads(result.stdout)["faults"]]) == (3, [1])


PROMPT = ["--prompt", r"Question: {question}\nAnswer:"]
SOLVED = "Question: the answer is\nAnswer: Paris or Rome\n\nQuestion: hello\nAnswer: there\n\nQuestion: {}\nAnswer:"


@pytest.mark.parametrize("source", ["a file", "the data", "a data set"])
def test_examples_come_before_each_prompt(causal, tmp_path, source):
    data, flags = write_rows(tmp_path, ROWS[2:]), ["--shots-from", write_table(tmp_path, ROWS[:3], "csv")]
    if source == "the data":
        data, flags = write_rows(tmp_path, ROWS), []
    elif source == "a data set":
        splits = {"train": datasets.Dataset.from_list(ROWS[:3]), "test": datasets.Dataset.from_list(ROWS[2:])}
        datasets.DatasetDict(splits).save_to_disk(data := tmp_path / "set")
        flags = ["--shots-from", data, "--split", "test"]
    found = figures("evaluate", causal[0], data, *PROMPT, "--shots", 2, *flags, "--out", tmp_path / "out")
    assert_stored(tmp_path / "out", log_probs(causal, SOLVED, QUIZ[2:]))
    assert (found["rows"], found["skipped_rows"], found["shots"]) == (3, 2 * (source == "the data"), 2)
    assert figures("check", data, "--model", causal[0], *PROMPT, "--shots", 2, *flags)["faults"] == []


def test_examples_that_are_among_the_rows_are_told_of(causal, tmp_path):
    data = write_rows(tmp_path, ROWS)
    found = figures("evaluate", causal[0], data, "--shots", 2, "--shots-from", data)
    assert (found["rows"], "give away the answer to 2 rows" in found["said"]) == (5, True)


def test_the_summary_counts_the_tokens_that_were_computed(causal, tmp_path):
    rows = [{**row, "question": f"{row['question']} {number}"} for number in range(12) for row in ROWS]
    command = ["evaluate", causal[0], write_rows(tmp_path, rows), "--shots", 5]
    found = figures(*command)
    assert 0 < found["computed_tokens"] < found["total_tokens"] / 3
    line = f"tokens computed {found['computed_tokens']:,} of {found['total_tokens']:,}"
    assert line in " ".join(run(*command).stdout.split())


@pytest.mark.parametrize("flags", [["--shots", 1], ["--prompt", "the {question}"], ["--chat"], ["--max-length", 8]])
def test_other_settings_are_another_run(causal, tmp_path, flags):
    command = ["evaluate", causal[0], write_rows(tmp_path, ROWS), "--out", tmp_path / "out"]
    figures(*command)
    result = run(*command, *flags)
    assert (result.exit_code, "holds another evaluation" in result.stderr) == (3, True)


def in_chat(saved, messages, answer, tools=None):
    before = saved[2].apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)
    return log_prob(saved, before, f"{answer}<|im_end|>")


@pytest.mark.parametrize("column", ["tools", "Tools"])
def test_the_template_gets_the_tools(causal, tmp_path, column):
    (asked, choices, _), tools = QUIZ[0], [{"name": "f"}]
    data = write_table(tmp_path, [{**ROWS[0], column: tools}], "csv")
    assert "not given" not in figures("evaluate", causal[0], data, "--chat", "--out", tmp_path / "out")["said"]
    expected = [in_chat(causal, [user(asked)], text, tools) for text in choices]
    assert expected != [in_chat(causal, [user(asked)], text) for text in choices]
    assert_stored(tmp_path / "out", [expected])


def test_in_a_chat_the_examples_are_earlier_turns(causal, tmp_path):
    figures(
        "evaluate", causal[0], write_rows(tmp_path, ROWS), "--system", "hello", "--shots", 1, "--out", tmp_path / "out"
    )
    start = [{"role": "system", "content": "hello"}, user(QUIZ[0][0]), assistant("Paris or Rome")]
    expected = [[in_chat(causal, [*start, user(asked)], text) for text in choices] for asked, choices, _ in QUIZ[1:]]
    assert_stored(tmp_path / "out", expected)


@pytest.mark.parametrize("layout", ["text", "messages", "whole chats"])
def test_preference_pairs(causal, tmp_path, layout):
    rows, expected = [], []
    for asked, (good, bad, *_), _ in QUIZ:
        if layout == "text":
            rows.append({"prompt": asked, "chosen": good, "rejected": bad})
            expected.append([log_prob(causal, asked, f" {text}") for text in (good, bad)])
            continue
        start = [user(asked)] * (layout == "whole chats")
        rows.append({"chosen": [*start, assistant(good)], "rejected": [*start, assistant(bad)]})
        rows[-1] |= {} if start else {"prompt": [user(asked)]}
        expected.append([in_chat(causal, [user(asked)], text) for text in (good, bad)])
    data = write_rows(tmp_path, rows)
    found = figures("evaluate", causal[0], data, "--out", tmp_path / "out", "--report", tmp_path / "a.html")
    assert found["metrics"]["accuracy"] == pytest.approx(sum(good > bad for good, bad in expected) / len(rows))
    assert_stored(tmp_path / "out", expected)


def test_an_encoder_decoder_reads_the_prompt_and_writes_the_choice(tmp_path):
    tokenizer = byte_tokenizer(adds="$A </s>")
    folder, model, _ = save(tmp_path / "t5", "t5", "ForSeq2SeqLM", tokenizer, vocab_size=len(tokenizer))

    def alone(asked, text):
        labels = tokenizer(f" {text}", add_special_tokens=False, return_tensors="pt").input_ids
        return -model(tokenizer(asked, return_tensors="pt").input_ids, labels=labels).loss.item() * labels.numel()

    assert figures("evaluate", folder, write_rows(tmp_path, ROWS), "--out", tmp_path / "out")["task"] == "choice"
    assert_stored(tmp_path / "out", [[alone(asked, text) for text in choices] for asked, choices, _ in QUIZ])


def test_a_multiple_choice_head(tmp_path):
    folder, model, tokenizer = save(tmp_path / "bert", "bert", "ForMultipleChoice")

    def alone(asked, text):
        return model(**{name: torch.tensor([[value]]) for name, value in tokenizer(asked, text).items()}).logits.item()

    data, expected = (
        write_rows(tmp_path, ROWS),
        [[alone(asked, text) for text in choices] for asked, choices, _ in QUIZ],
    )
    found = figures("evaluate", folder, data, "--out", tmp_path / "out", "--report", tmp_path / "a.html")
    assert [row["logits"] for row in exported(tmp_path / "out")] == [pytest.approx(own, abs=1e-4) for own in expected]
    losses = [-torch.tensor(own).log_softmax(0)[row[2]].item() for own, row in zip(expected, QUIZ, strict=True)]
    correct = sum(best(own) == row[2] for own, row in zip(expected, QUIZ, strict=True))
    assert found["metrics"] == pytest.approx({"accuracy": correct / 5, "loss": sum(losses) / 5}, rel=1e-4)
    assert [row["prediction"] for row in predicted(folder, data, tmp_path / "more")] == list(map(best, expected))
    long = sum(any(len(tokenizer(asked, text).input_ids) > 14 for text in choices) for asked, choices, _ in QUIZ)
    assert 0 < figures("evaluate", folder, data, "--max-length", 14)["truncated_rows"] == long < len(QUIZ)
    assert figures("check", data, "--model", folder)["faults"] == []
    assert run("evaluate", folder, data, "--shots", 1).exit_code == 2


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        (["--task", "causal", "--text", "question"], "causal"),
        (["--text", "question"], "causal"),
        (["--max-new-tokens", 1], "generate"),
        (["--prompt", "{question} {choices}", "--max-length", 255], "generate"),
        (["--task", "embed", "--text", "question"], "embed"),
    ],
)
def test_another_task_says_that_the_choices_are_not_scored(causal, tmp_path, flags, task):
    found = figures("predict", causal[0], write_rows(tmp_path, ROWS[:1]), "--out", tmp_path / "out", *flags)
    assert (found["task"], f"has choices in 'choices', which the task {task} does not" in found["said"]) == (task, True)


def test_texts_with_a_list_beside_them_stay_texts(causal, tmp_path):
    found = figures("evaluate", causal[0], write_rows(tmp_path, [{"text": "hello there", "options": ["a", "b"]}]))
    assert (found["task"], "pass --task choice" in found["said"]) == ("causal", True)


@pytest.mark.parametrize(
    ("flags", "code", "problem"),
    [
        (["--shots", 5], 3, "can give 4 examples"),
        (["--shots-from", "other.csv"], 2, "--shots N"),
        (["--shots", 1, "--shots-from", "absent.csv"], 3, "absent.csv is not there"),
        (["--choices", "answers"], 3, "no column 'answers'"),
        (["--task", "causal", "--shots", 1], 2, "it is for --task generate or choice"),
        (["--task", "choice", "--num-beams", 2], 2, "it is for --task generate"),
        (["--max-length", 2], 3, "Raise --max-length,"),
    ],
)
def test_flags_that_do_not_fit(causal, tmp_path, flags, code, problem):
    result = run("evaluate", causal[0], write_rows(tmp_path, ROWS), *flags)
    assert (result.exit_code, problem in " ".join(result.stderr.split())) == (code, True), result.stderr
