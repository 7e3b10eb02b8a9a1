"""Text, completions and choices, from each kind of data."""

import copy
import itertools
import json
import warnings

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers as tf

import batchloom as bl
from tests.support import assert_close, plain, tiny, word_tokenizer
from tests.text.templates import TEMPLATES, assistant, byte_tokenizer, scored, user

TOKENIZER = byte_tokenizer(TEMPLATES["chatml"])
QUESTION = {"prompt": "Question: the answer is", "choices": ["yes", "no", "Paris or Rome"]}


def one(row, tokenizer=TOKENIZER, **options):
    return bl.encode([row], tokenizer, **options)[0]


def each_scored(row, tokenizer=TOKENIZER):
    return [scored(tokenizer, *both) for both in zip(row["input_ids"], row["completion_mask"], strict=True)]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_tokenizer(adds="<s> $A </s>"), word_tokenizer()], ids=range(3))
def test_text_is_tokenised_as_the_tokenizer_does(tokenizer):
    for text in ("hello there", "", " é "):
        assert one({"text": text, "id": 7}, tokenizer) == {
            "text": text,
            "id": 7,
            "input_ids": tokenizer(text).input_ids,
        }


def test_a_bos_is_never_doubled():
    tokenizer = byte_tokenizer(TEMPLATES["llama3"], adds="<s> $A")
    rows = [{"text": "<s>a"}, {"prompt": "<s>a", "completion": "b"}, {"messages": [user("a"), assistant("b")]}]
    for row in [*rows, {"prompt": "", "completion": "b"}, {"prompt": "", "completion": "<s>b"}]:
        ids = one(row, tokenizer)["input_ids"]
        assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize("kind", ["offsets", "trimmed offsets", "no offsets"])
def test_a_token_that_holds_any_of_the_completion_is_scored(kind, monkeypatch):
    tokenizer, text = byte_tokenizer(trims=kind == "trimmed offsets"), "hello there  the answer\n\nis yes "
    ids = tokenizer(text).input_ids
    ends = list(itertools.accumulate(len(tokenizer.decode([id_])) for id_ in ids))
    if kind == "no offsets":
        monkeypatch.setattr(tf.BatchEncoding, "encodings", None)
    for place in range(len("hello"), len(text)):
        row = one({"prompt": text[:place], "completion": text[place:]}, tokenizer)
        assert (row["input_ids"], row["completion_mask"]) == (ids, [int(end > place) for end in ends]), place


def test_an_added_end_token_is_scored_after_a_completion_but_not_after_a_choice():
    tokenizer = byte_tokenizer(adds="$A </s>")
    row = one({"prompt": "hello", "completion": " there"}, tokenizer)
    assert scored(tokenizer, row["input_ids"], row["completion_mask"]) == [" there</s>"]
    row = one(QUESTION, tokenizer)
    assert row["input_ids"] == [tokenizer(f"{QUESTION['prompt']} {choice}").input_ids for choice in QUESTION["choices"]]
    assert each_scored(row, tokenizer) == [[" yes"], [" no"], [" Paris or Rome"]]


def test_a_prompts_last_spaces_belong_to_each_choice():
    row = one({"prompt": "Answer:\n", "choices": ["yes", "no"]}, separator="")
    assert each_scored(row) == [["\nyes"], ["\nno"]]


@pytest.mark.parametrize(("options", "start"), [({}, 1), ({"bos_token": None}, 2), ({"adds": "<s> $A"}, 1)])
def test_a_start_token_stands_for_an_empty_prompt(options, start):
    tokenizer = byte_tokenizer(**options)
    row = one({"prompt": "", "choices": ["hello there"]}, tokenizer, separator="")
    assert row["input_ids"] == [[start, *TOKENIZER("hello there").input_ids]]
    assert row["completion_mask"] == [[0, 1, 1]]


def test_a_pair_is_two_choices():
    pair = {"prompt": QUESTION["prompt"], "chosen": "yes", "rejected": "no"}
    choices = one({**QUESTION, "choices": ["yes", "no"]})
    assert one(pair) == {**pair, "label": 0, **{name: choices[name] for name in ("input_ids", "completion_mask")}}


@pytest.mark.parametrize("label", [2, np.int64(2), torch.tensor(2), 2.0, "2", "C", "c", "Paris or Rome"], ids=repr)
def test_a_label_becomes_an_index(label):
    found = one({**QUESTION, "label": label})["label"]
    assert (found, type(found)) == (2, int)


def test_choices_may_have_names_of_their_own():
    choices = {"text": QUESTION["choices"], "label": ["1", "2", "3"]}
    row = one({**QUESTION, "choices": choices, "label": "2"})
    assert row == {**one(QUESTION), "choices": choices, "label": 1}


def test_readings_of_a_label_that_agree_or_name_nothing_do_no_harm():
    for choices, label, index in [(["A", "B"], "B", 1), (["7", "9"], "9", 1), (["x", "y"], "y", 1), (["1", "0"], 1, 1)]:
        assert one({"prompt": "a", "choices": choices, "label": label})["label"] == index


@pytest.mark.parametrize(
    ("row", "field", "problem"),
    [
        *(({**QUESTION, "label": label}, "label", "none of the 3") for label in (3, -1, "D", "maybe", True, 0.5, [0])),
        ({"prompt": "a", "choices": ["B", "A"], "label": "A"}, "label", "choice 0 as a letter and choice 1 as text"),
        ({"prompt": "a", "choices": ["1", "2"], "label": "1"}, "label", "ambiguous"),
        ({"prompt": "a", "choices": ["yes", "yes"], "label": "yes"}, "label", "ambiguous"),
        ({"prompt": "a", "choices": []}, "choices", "expected a list"),
        ({"prompt": "a", "choices": "yes"}, "choices", "expected a list"),
        ({"prompt": "a", "choices": {"A": "yes"}}, "choices", "expected a list"),
        ({"prompt": "a", "choices": ["yes", ""]}, "choices", "found ''"),
        ({"prompt": "a", "choices": ["yes", None]}, "choices", "found nothing"),
        ({"question": "a", "choices": ["yes"]}, "prompt", "found nothing"),
        ({"prompt": "a", "chosen": "yes"}, "rejected", "found nothing"),
        ({"prompt": "a", "completion": ""}, "completion", "to score, but found ''"),
        ({"text": 5}, "text", "expected text"),
        ({"text": "\ud83d"}, "text", "half of a character"),
        ({"prompt": "a", "answer": "b"}, None, r"only \['prompt', 'answer'\]"),
        ("hello", None, "must be a mapping"),
    ],
)
def test_a_bad_row_is_named(row, field, problem):
    with pytest.raises(bl.BatchError, match=problem) as caught:
        bl.encode([{"text": "a"}] * 300 + [row], TOKENIZER)
    assert (caught.value.field, caught.value.row) == (field, 300)


@pytest.mark.parametrize(
    ("options", "problem"),
    [({"max_length": 0}, "at least 1"), ({"separator": None}, "must be text"), ({"tokenizer": "gpt2"}, "a str")],
)
def test_bad_options_are_refused(options, problem):
    with pytest.raises(bl.BatchError, match=problem):
        bl.encode([{"text": "a"}], **{"tokenizer": TOKENIZER, **options})


def test_long_rows_lose_the_same_start_with_one_warning():
    long = {**QUESTION, "prompt": "hello there " * 9 + "Answer:"}
    with pytest.warns(bl.BatchWarning, match="cut 300 rows to max_length=12; the first is dataset row 1") as caught:
        short, *rows = bl.encode([QUESTION, *[long] * 300], TOKENIZER, max_length=12)
    whole = one(long)
    lost = len(whole["input_ids"][2]) - 12
    assert (len(caught), caught[0].filename, short) == (1, __file__, one(QUESTION))
    for name in ("input_ids", "completion_mask"):
        assert rows[-1][name] == [values[lost:] for values in whole[name]]


def test_scored_tokens_are_never_cut():
    chat = [user("hello " * 9), assistant("yes"), user("a?"), assistant("no"), user("thanks")]
    whole = one({"messages": chat})
    mask = "".join(map(str, whole["completion_mask"]))
    start, stop = mask.index("1") - 1, mask.rindex("1") + 1
    with pytest.warns(bl.BatchWarning):
        assert one({"messages": chat}, max_length=len(mask) - 3)["input_ids"] == whole["input_ids"][3:]
        assert one({"messages": chat}, max_length=stop - start)["input_ids"] == whole["input_ids"][start:stop]
    with pytest.raises(bl.BatchError, match=f"still has {stop - start} tokens.*never cut"):
        one({"messages": chat}, max_length=stop - start - 1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_plain_text_is_cut_as_the_tokenizer_would(side):
    tokenizer, text = word_tokenizer(truncation_side=side), "abc def ghi"
    with pytest.warns(bl.BatchWarning, match="cut 1 row"):
        row = one({"text": text}, tokenizer, max_length=6)
    assert row["input_ids"] == tokenizer(text, truncation=True, max_length=6).input_ids


ROWS = [
    {"id": n, "prompt": f"is {n}", "choices": ["yes", "no", "or"][: 2 + n % 2], "label": "AB"[n % 2]}
    for n in range(300)
]


class MapStyle:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Again:
    def __init__(self, rows):
        self.rows, self.epoch = rows, None

    def __iter__(self):
        return iter(self.rows)

    def set_epoch(self, epoch):
        self.epoch = epoch


def as_rows(data):
    if isinstance(data, pd.DataFrame):
        return data.to_dict("records")
    items = [data] if isinstance(data, pa.Table) else data
    return [row for item in items for row in (item.to_pylist() if isinstance(item, pa.Table) else [item])]


KINDS = {
    "list": list,
    "arrow": pa.Table.from_pylist,
    "pandas": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "dataset": datasets.Dataset.from_list,
    "selected dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    "iterable dataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "transformed dataset": lambda rows: datasets.Dataset.from_list(rows).with_transform(dict),
    "map-style": MapStyle,
    "stream": Again,
    "stream of tables": lambda rows: Again(pa.Table.from_pylist(rows).to_batches(70)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_gives_the_same_rows(kind):
    data = KINDS[kind](given := copy.deepcopy(ROWS))
    made = bl.encode(data, TOKENIZER)
    expected = [{**row, "label": row["id"] % 2} for row in copy.deepcopy(ROWS)]
    for row in expected:
        row["input_ids"] = [TOKENIZER(f"{row['prompt']} {choice}").input_ids for choice in row["choices"]]
        row["completion_mask"] = [[0] * (len(ids) - 1) + [1] for ids in row["input_ids"]]
    assert as_rows(made) == as_rows(made) == expected
    assert given == ROWS
    assert hasattr(made, "__len__") == hasattr(data, "__len__")
    assert type(made) is type(data) or kind in ("transformed dataset", "map-style", "stream", "stream of tables")
    assert sum(len(batch["input_ids"]) for batch in bl.loader(made, bl.Collator(TOKENIZER), batch_size=64)) == 300


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_names_the_row_and_warns_once(kind):
    with pytest.raises(bl.BatchError, match="'label', dataset row 299: 'Z' names none"):
        as_rows(bl.encode(KINDS[kind]([*ROWS[:-1], {**ROWS[-1], "label": "Z"}]), TOKENIZER))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = bl.encode(KINDS[kind](ROWS), TOKENIZER, max_length=2)
        assert as_rows(made) == as_rows(made)
    assert [found.category for found in caught].count(bl.BatchWarning) == 1


@pytest.mark.parametrize(
    "empty",
    [[], pa.table({"text": []}), pd.DataFrame({"text": []}), datasets.Dataset.from_dict({"text": []})],
    ids=range(4),
)
def test_no_rows_give_no_rows(empty):
    assert len(bl.encode(empty, TOKENIZER)) == 0


def test_a_stream_is_read_as_it_is_used():
    endless = ({"text": str(number)} for number in itertools.count())
    assert next(bl.encode(endless, TOKENIZER))["input_ids"] == TOKENIZER("0").input_ids
    bl.loader(bl.encode(stream := Again([]), TOKENIZER), batch_size=2).set_epoch(3)
    assert stream.epoch == 3


def test_a_dataset_keeps_its_format_and_features():
    data = datasets.Dataset.from_dict({"text": ["hello", "there"], "label": ["x", "y"]}).class_encode_column("label")
    made = bl.encode(data.with_format("torch"), TOKENIZER)
    assert made.features["label"] == data.features["label"]
    assert isinstance(made[1]["input_ids"], torch.Tensor)
    assert plain(made[1]) == {"text": "there", "label": 1, "input_ids": TOKENIZER("there").input_ids}


def test_a_table_cannot_hold_rows_with_and_without_choices():
    table = pa.Table.from_pylist([{**QUESTION, "text": None}] * 256 + [{"text": "a"}])
    with pytest.raises(bl.BatchError, match="dataset row 256: some rows have choices"):
        bl.encode(table, TOKENIZER)


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist, pd.DataFrame], ids=range(3))
def test_mixed_rows_are_scored_as_each_alone(convert):
    model = tiny("llama", "ForCausalLM", vocab_size=len(TOKENIZER))
    chat = {"messages": [user("hello"), assistant("yes"), user("a?"), assistant("no")]}
    blank = dict.fromkeys(["text", "prompt", "completion", "messages"])
    rows = [{**blank, "text": "hello there"}] * 256 + [chat, {"prompt": "the answer is", "completion": " yes or no"}]
    collator = bl.Collator(TOKENIZER, objective=bl.CausalLM())
    results = bl.evaluate(model, bl.encode(convert(rows), TOKENIZER), collator, keep=["loss"])
    for number in (0, 256, 257):
        row = one(rows[number])
        ids = torch.tensor([row["input_ids"]])
        labels = ids.masked_fill(torch.tensor([row.get("completion_mask", [1])]) == 0, -100)
        assert_close(results[number]["loss"], model(ids, labels=labels).loss.detach())


@pytest.mark.parametrize("convert", [iter, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()])
def test_a_stream_that_mixes_plain_text_and_completions(convert):
    blank = dict.fromkeys(["text", "prompt", "completion"])
    rows = [{**blank, "prompt": "the answer is", "completion": " yes"}, *[{**blank, "text": "hello there"}] * 600]
    masks = [row["completion_mask"] for row in bl.encode(convert(rows), TOKENIZER)]
    assert masks == [row["completion_mask"] for row in bl.encode(rows, TOKENIZER)]
    with pytest.warns(bl.BatchWarning, match="began with plain text.* empty prompt.* the first is dataset row 512"):
        list(bl.encode(convert(rows[::-1]), TOKENIZER))


def test_rows_are_tokenised_many_at_a_time(monkeypatch):
    calls, real = [], type(TOKENIZER).__call__
    monkeypatch.setattr(type(TOKENIZER), "__call__", lambda *a, **k: calls.append(1) or real(*a, **k))
    bl.encode(ROWS, TOKENIZER)
    assert len(calls) <= 4


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_choices_have_the_ids_that_lm_eval_scores(name, public_data):
    huggingface, instance = (pytest.importorskip(f"lm_eval.{part}") for part in ("models.huggingface", "api.instance"))

    class Tokenising(huggingface.HFLM):
        def _loglikelihood_tokens(self, requests, **_):
            return [(context, continuation) for _, context, continuation in requests]

    peer = Tokenising(name, device="cpu")
    questions = map(json.loads, (public_data / "arc/easy-validation.jsonl").read_text().splitlines())
    rows = [{"prompt": f"Question: {q['question']}\nAnswer:", "choices": q["choices"]["text"]} for q in questions]
    rows += [{"prompt": prompt, "choices": ["yes", "été 🙂", "12"]} for prompt in ("Answer: ", "Answer:\n", "a\n\n ")]
    for row in bl.encode(rows, peer.tokenizer):
        asked = [instance.Instance("loglikelihood", {}, (row["prompt"], f" {text}"), 0) for text in row["choices"]]
        found = [
            tuple([id_ for id_, bit in zip(ids, mask, strict=True) if bit == wanted] for wanted in (0, 1))
            for ids, mask in zip(row["input_ids"], row["completion_mask"], strict=True)
        ]
        assert found == peer.loglikelihood(asked, disable_tqdm=True), row["prompt"]
