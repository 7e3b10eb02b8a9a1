"""`--task causal` and `check` on chats, completions and token ids."""

import json
import math

import pytest
import torch

from tests.cli.commands import figures, predicted, run, save, write_rows, write_table
from tests.cli.references import causal_losses
from tests.text.templates import TEMPLATES, assistant, byte_tokenizer, call, tool, user

CHATS = [[user("hello"), assistant("there")], [user("a?"), assistant("yes"), user("b?"), assistant("no or Rome")]]
PAIRS = [{"prompt": "the answer is", "completion": " yes or no"}, {"prompt": "hello", "completion": " there"}]


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    tokenizer = byte_tokenizer(TEMPLATES["marked"])
    options = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    folder, model, marked = save(tmp_path_factory.mktemp("causal"), "llama", "ForCausalLM", tokenizer, **options)
    byte_tokenizer(TEMPLATES["chatml"]).save_pretrained(folder)  # Only the reference has generation marks.
    return folder, model, marked


def tokenised(tokenizer, row):
    """The ids and the mask, without batchloom."""
    if row.get("messages"):
        made = tokenizer.apply_chat_template(
            row["messages"], tools=row.get("tools"), return_dict=True, return_assistant_tokens_mask=True
        )
        return made["input_ids"], made["assistant_masks"]
    before, scored = (
        tokenizer(text).input_ids for text in (row.get("prompt", ""), row.get("completion") or row["text"])
    )
    return before + scored, [0] * len(before) + [1] * len(scored)


def losses(model, ids, mask):
    return causal_losses(model, ids)[torch.tensor(mask[1:]).bool()]


CALLS = [user("warm?"), call("weather", city="Rome"), {"role": "tool", "content": "21"}, assistant("yes")]
FILES = {
    "chats": [{"messages": chat} for chat in CHATS],
    "tools": [{"messages": CALLS, "tools": [tool("weather", "city")]}, {"messages": CHATS[0]}],
    "completions": PAIRS,
    "mixed": [{"text": "hello there"}, {"messages": CHATS[1]}, PAIRS[0]],
}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", FILES)
def test_only_the_answers_are_scored(causal, tmp_path, name, kind):
    folder, model, tokenizer = causal
    expected = [losses(model, *tokenised(tokenizer, row)) for row in FILES[name]]
    data = write_table(tmp_path, FILES[name], kind)
    found = figures("evaluate", folder, data, "--report", tmp_path / "a.html")
    assert (found["task"], found["tokens"]) == ("causal", sum(map(len, expected)))
    assert "warning" not in found["said"]
    assert found["metrics"]["perplexity"] == pytest.approx(math.exp(torch.cat(expected).mean()), rel=1e-4)
    rows = predicted(folder, data, tmp_path / "out")
    assert [row["log_prob"] for row in rows] == pytest.approx([-own.sum().item() for own in expected], rel=1e-5)
    for flags in ([], ["--tokenizer", folder], ["--model", folder]):
        checked = figures("check", data, *flags)
        assert (checked["faults"], checked["warnings"]) == ([], []), flags
    longest = max(len(tokenised(tokenizer, row)[0]) for row in FILES[name])
    assert (
        len(json.loads(run("check", data, "--tokenizer", folder, "--context", longest - 1, "--json").stdout)["faults"])
        == 1
    )


def as_labels(ids, mask):
    return [id_ if bit else -100 for id_, bit in zip(ids, mask, strict=True)]


WAYS = {
    "completion_mask": lambda ids, mask: {"input_ids": ids, "completion_mask": mask},
    "assistant_masks": lambda ids, mask: {"input_ids": ids, "assistant_masks": mask},
    "labels": lambda ids, mask: {"input_ids": ids, "labels": as_labels(ids, mask)},
    "padded": lambda ids, mask: {
        "input_ids": [0, 0, *ids, 0],
        "completion_mask": [1, 1, *mask, 1],
        "attention_mask": [0, 0, *[1] * len(ids), 0],
    },
}


@pytest.mark.parametrize(("way", "kind"), [*((way, "jsonl") for way in WAYS), ("labels", "csv"), ("padded", "parquet")])
def test_token_ids_are_scored_where_the_file_says(causal, tmp_path, way, kind):
    folder, model, tokenizer = causal
    rows = [tokenised(tokenizer, row) for row in PAIRS]
    data = write_table(tmp_path, [WAYS[way](*row) for row in rows], kind)
    expected = torch.cat([losses(model, *row) for row in rows]).mean().item()
    found = figures("evaluate", folder, data, "--report", tmp_path / "a.html")
    assert found["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)
    size = len(rows[0][0]) - 1
    expected = torch.cat([losses(model, ids[-size:], mask[-size:]) for ids, mask in rows]).mean().item()
    found = figures("evaluate", folder, data, "--max-length", size)
    assert (found["metrics"]["loss"], found["truncated_rows"]) == (pytest.approx(expected, rel=1e-5), 1)


def test_token_ids_alone_are_all_scored_and_cut_at_the_end(causal, tmp_path):
    folder, model, _ = causal
    data = write_rows(tmp_path, [{"input_ids": [20, 21, 22, 23], "label": 1}, {"input_ids": [], "label": 0}])
    found = figures("evaluate", folder, data, "--max-length", 3)
    assert found["metrics"]["loss"] == pytest.approx(causal_losses(model, [20, 21, 22]).mean().item(), rel=1e-5)
    assert (found["skipped_rows"], found["truncated_rows"]) == (1, 1)


def test_a_long_row_loses_the_start_of_its_prompt(causal, tmp_path):
    folder, model, tokenizer = causal
    ids, mask = tokenised(tokenizer, PAIRS[0])
    found = figures("evaluate", folder, write_rows(tmp_path, PAIRS[:1]), "--max-length", 5)
    assert found["metrics"]["loss"] == pytest.approx(losses(model, ids[-5:], mask[-5:]).mean().item(), rel=1e-5)
    assert "truncated 1 row at the start to 5 tokens" in found["said"]


def test_columns_of_other_names(causal, tmp_path):
    folder, model, tokenizer = causal
    data = write_rows(tmp_path, [{"q": PAIRS[0]["prompt"], "a": PAIRS[0]["completion"], "talk": CHATS[1]}])
    for flags, row in [(["--text", "q", "--text", "a"], PAIRS[0]), (["--text", "talk"], {"messages": CHATS[1]})]:
        expected = losses(model, *tokenised(tokenizer, row)).mean().item()
        assert figures("evaluate", folder, data, *flags)["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("more", "flags"),
    [
        ({"messages": CHATS[0]}, "--text messages"),
        (PAIRS[0], "--text prompt --text completion"),
        ({"input_ids": [20, 21]}, "--text input_ids"),
    ],
)
def test_a_text_column_wins_aloud(causal, tmp_path, more, flags):
    data = write_rows(tmp_path, [{"text": "hello there or no", **more}])
    found = figures("evaluate", causal[0], data)
    assert (found["columns"]["text"], flags in found["said"]) == (["text"], True)
    assert figures("evaluate", causal[0], data, *flags.split())["columns"]["text"] == flags.split()[1::2]


@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        ({"messages": CHATS[0]}, {"messages": CHATS[0][:1]}, "in 'messages', no message has the role 'assistant'"),
        ({"messages": CHATS[0]}, {"messages": [{"from": "gpt"}]}, "in 'messages', expected messages such as"),
        ({"messages": CHATS[0]}, {"id": 1}, "expected text, messages"),
        (PAIRS[0], {"prompt": "a", "completion": ""}, "in 'completion', expected text or messages to score"),
        (PAIRS[0], {"completion": "a"}, "in 'prompt', expected text"),
    ],
)
def test_a_bad_row_is_named_by_its_line(causal, tmp_path, good, bad, problem):
    data = write_rows(tmp_path, [good, bad, good, bad])
    result = run("evaluate", causal[0], data)
    assert (result.exit_code, f"data.jsonl, line 2: {problem}" in result.stderr) == (3, True), result.stderr
    for flags in ([], ["--tokenizer", causal[0]], ["--model", causal[0]]):
        result = run("check", data, "--json", *flags)
        assert (result.exit_code, [fault["row"] for fault in json.loads(result.stdout)["faults"]]) == (3, [1, 3])


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"input_ids": [20, 9999], "completion_mask": [0, 1]}, "found 9999. Tokenise with the model's own"),
        ({"input_ids": [20, 1.5], "completion_mask": [0, 1]}, "found 1.5"),
        ({"input_ids": [20, 21], "completion_mask": [1]}, "1 value in 'completion_mask' for 2 tokens"),
        ({"input_ids": [20, 21]}, "expected a list in 'completion_mask'"),
        ({"input_ids": [20] * 9, "completion_mask": [0, 0] + [1] * 7}, "never cut. Raise --max-length,"),
    ],
)
def test_bad_token_ids_are_named_by_their_line(causal, tmp_path, bad, problem):
    data = write_rows(tmp_path, [{"input_ids": [20, 21], "completion_mask": [0, 1]}, bad])
    result = run("evaluate", causal[0], data, "--max-length", 5)
    assert (result.exit_code, "line 2: " in result.stderr, problem in result.stderr) == (3, True, True), result.stderr


def test_chats_that_await_an_answer_pass_a_check_without_a_model(tmp_path):
    assert figures("check", write_rows(tmp_path, [{"messages": [user("a?")], "answer": "yes"}]))["faults"] == []
