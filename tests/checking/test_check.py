import json
import pickle
import random
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from torch.utils.data import TensorDataset, default_collate

import batchloom as bl
from tests.support import POSITIONS, VOCAB, a_class, a_target, random_lengths, tags, tiny, token_rows, word_tokenizer


def found(findings):
    return [(finding.kind, finding.field, finding.row) for finding in findings]


FORMS = {
    "list": list,
    "generator": iter,
    "table": pa.Table.from_pylist,
    "tables": lambda rows: (pa.Table.from_pylist(rows[start : start + 7]) for start in range(0, len(rows), 7)),
    "dataset": datasets.Dataset.from_list,
    "transformed": lambda rows: datasets.Dataset.from_list(rows).with_transform(dict),
    "streamed": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_faulty_row_is_named_in_any_form_of_data(form):
    rows = token_rows(random_lengths(40), label=a_class, attention_mask=lambda _, n: [1] * n, text=lambda *_: "a")
    rows[3]["input_ids"][0], rows[30]["input_ids"][-1] = VOCAB, -1
    rows[5]["label"], rows[6]["label"], rows[8]["label"] = 3, None, -100
    rows[11]["attention_mask"].append(1)
    rows[17] |= {"input_ids": [5] * (POSITIONS + 1), "attention_mask": [1] * (POSITIONS + 1)}
    rows[18] |= {"input_ids": [5] * POSITIONS, "attention_mask": [1] * POSITIONS}
    rows[20]["input_ids"][0], rows[39]["text"] = None, None
    report = bl.check(FORMS[form](rows), bl.Collator(), tiny("bert", "ForSequenceClassification", num_labels=3))
    assert found(report.faults) == [
        ("vocabulary", "input_ids", 3),
        ("label", "label", 5),
        ("missing", "label", 6),
        ("refused", "attention_mask", 11),
        ("context", "input_ids", 17),
        ("refused", "input_ids", 20),
        ("vocabulary", "input_ids", 30),
    ]
    assert found(report.warnings) == [("unscored", "label", 8), ("missing", "text", 39)]
    assert not report.ok
    assert "token id 60 is outside the range of 0 to 59" in str(report.faults[0])
    assert [(field.name, field.type, field.largest, field.missing) for field in report.fields] == [
        ("input_ids", "int64", (POSITIONS + 1,), 0),
        ("label", "int64", (), 1),
        ("attention_mask", "int64", (POSITIONS + 1,), 0),
        ("text", "str", None, 1),
    ]


def runs_alone(model, collator, row):
    try:
        with torch.no_grad():
            model(**collator([row]))
    except (IndexError, RuntimeError, ValueError):
        return False
    return True


@pytest.mark.parametrize(
    ("family", "head", "objective", "labels"),
    [
        ("bert", "ForSequenceClassification", None, a_class),
        ("roberta", "ForTokenClassification", None, tags),
        ("gpt2", "ForCausalLM", bl.CausalLM(), lambda rng, n: [rng.randrange(VOCAB) for _ in range(n)]),
        ("bart", "ForSeq2SeqLM", bl.Seq2Seq(), a_target),
    ],
)
def test_the_faults_are_the_rows_on_which_the_model_fails(family, head, objective, labels):
    model, rng = tiny(family, head, num_labels=3), random.Random(1)
    lengths = [0, 1, POSITIONS - 1, POSITIONS, POSITIONS + 1, POSITIONS + 2, *random_lengths(40)]
    rows = token_rows(lengths, labels=labels)
    for row in rng.sample(rows[6:], 6):
        row["input_ids"][-1] = rng.choice([VOCAB - 1, VOCAB, -1])
    for row in rng.sample(rows[6:], 12):
        value = rng.choice([2, 3, VOCAB - 1, VOCAB, -1])
        row["labels"] = value if labels is a_class else rng.choice([[*row["labels"][:-1], value], [1] * 70])
    collator = bl.Collator(objective=objective, model=model)
    failing = {place for place, row in enumerate(rows) if not runs_alone(model, collator, row)}
    model.forward = None
    # A causal row's first label is never scored, so the model does not mind what it is.
    unread = {place for place, row in enumerate(rows) if family == "gpt2" and len(row["input_ids"]) == 1}
    assert {fault.row for fault in bl.check(rows, collator, model).faults} - unread == failing - unread
    assert len(failing) > 8


def test_without_a_model_the_tokenizer_gives_the_limits():
    collator = bl.Collator(word_tokenizer(model_max_length=4))
    rows = [{"input_ids": [1, 60]}, {"input_ids": [5] * 5}, {"input_ids": [59] * 4}]
    assert found(bl.check(rows, collator).faults) == [("vocabulary", "input_ids", 0), ("context", "input_ids", 1)]
    assert found(bl.check(rows, collator, context=5).faults) == [("vocabulary", "input_ids", 0)]
    assert bl.check(rows).ok


def test_a_label_must_be_a_class_id_or_one_of_the_rows_choices():
    rows = [{"input_ids": [5], "label": label} for label in (0, 1, 0.5, 1)]
    report = bl.check(rows, model=tiny("bert", "ForSequenceClassification"))
    assert (found(report.faults), report.warnings) == ([("label", "label", 2)], [])
    rows = [{"input_ids": [[5]] * choices, "label": 2} for choices in (3, 2, 4)]
    assert found(bl.check(rows, model=tiny("bert", "ForMultipleChoice")).faults) == [("label", "label", 1)]


def test_a_slip_in_every_row_is_not_tried_row_by_row(monkeypatch):
    rows = token_rows(random_lengths(3000, 5), attention_mask=lambda rng, n: [1] * (n + (rng.random() < 0.9)))
    calls, pad = [], bl.Collator.pad
    monkeypatch.setattr(bl.Collator, "pad", lambda self, some: calls.append(len(some)) or pad(self, some))
    faults = bl.check(iter(rows)).faults
    wrong = [place for place, row in enumerate(rows) if len(row["attention_mask"]) != len(row["input_ids"])]
    assert [fault.row for fault in faults] == wrong
    assert all(f.problem.startswith(f"shape ({len(rows[f.row]['attention_mask'])},)") for f in faults)
    assert len(calls) < 600


def test_keys_that_never_repeat_are_refused():
    rows = [{"scores": {f"{row}-{n}": 1 for n in range(100)}} for row in range(50)]
    with pytest.raises(bl.BatchError, match=r"more than 4,096 fields.*'scores'"):
        bl.check(rows)
    assert bl.check(rows, bl.Collator(fields={"scores": bl.Field(meta=True)})).ok


def test_a_pad_id_past_the_vocabulary_is_no_rows_fault():
    report = bl.check(token_rows([2, 5]), bl.Collator(pad_id=VOCAB), tiny("gpt2"))
    assert found(report.faults) == [("setup", "input_ids", None)]


def test_long_rows_are_faults_unless_they_are_to_be_cut():
    rows, model = token_rows([3, 70, 9, 8]), tiny("bert")
    long = [("max_length", "input_ids", 1), ("max_length", "input_ids", 2)]
    assert found(bl.check(rows, bl.Collator(max_length=8), model).faults) == long
    report = bl.check(rows, bl.Collator(max_length=8, overflow="truncate"), model)
    assert (found(report.faults), found(report.warnings)) == ([], long)
    assert report.lengths == {3: 1, 8: 1, 9: 1, 70: 1}


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"padding_side": "left"}])
def test_causal_rows_with_nothing_to_score(options):
    masks = [[1], [0, 1], [1, 0, 0], [0, 0], [1, 1, 1]]
    rows = [{"input_ids": [5] * len(mask), "completion_mask": mask} for mask in masks]
    report = bl.check(rows, bl.Collator(objective=bl.CausalLM(), **options))
    assert report.ok
    assert found(report.warnings) == [("unscored", "input_ids", row) for row in (0, 2, 3)]
    assert not bl.check(rows[2:4], bl.Collator(objective=bl.CausalLM(), **options)).ok


@pytest.mark.parametrize("objective", [bl.MaskedLM(0.01), bl.PermutationLM(0.01)])
def test_a_masked_row_has_nothing_to_score_only_if_no_token_may_be_hidden(objective):
    rows = [{"input_ids": [1, 7, 2]}] * 9 + [{"input_ids": [1, 2]}, {"input_ids": [1, 99, 2]}]
    collator, state = bl.Collator(word_tokenizer(), objective=objective), torch.get_rng_state()
    report = bl.check(rows, collator)
    assert found(report.warnings) == [("unscored", "input_ids", 9)]
    assert found(report.faults) == [("vocabulary", "input_ids", 10)]
    assert torch.equal(torch.get_rng_state(), state)
    assert collator.objective.rate == 0.01


def test_rows_that_differ_from_the_rest():
    rows = token_rows(
        random_lengths(300),
        labels=tags,
        weights=lambda _, n: [0.5] * n,
        vector=lambda *_: [0.5] * 4,
        score=lambda *_: 1,
        share=lambda *_: 0.5,
        image=lambda *_: np.zeros((5, 6), np.float32),
    )
    rows[1]["labels"].append(0)
    rows[2]["weights"].pop()
    rows[3]["vector"].pop()
    rows[4]["score"], rows[5]["share"], rows[6]["share"] = 0.5, 1, float("nan")
    rows[7]["image"], rows[280]["image"] = np.zeros((5, 6)), np.zeros((5, 7), np.float32)
    rows[290]["stray"] = 1
    report = bl.check(iter(rows))
    assert found(report.faults) == [("misaligned", "labels", 1), ("shape", "image", 280), ("extra", "stray", 290)]
    assert [entry for entry in found(report.warnings) if entry[0] != "unscored"] == [
        ("misaligned", "weights", 2),
        ("shape", "vector", 3),
        ("type", "score", 4),
        ("nan", "share", 6),
        ("type", "image", 7),
    ]
    assert "(n, 7)" in report.faults[1].problem and "(n, 6)" in report.faults[1].problem


def test_tables_of_a_stream_may_disagree():
    tables = [pa.table({"x": [1, 2, 3], "y": [1, 2, 3]}), pa.table({"x": ["a"]})]
    assert found(bl.check(iter(tables)).faults) == [("missing", "y", 3), ("type", "x", 3)]


def test_rows_that_cannot_be_read_do_not_end_the_pass():
    class Images:
        def __len__(self):
            return 600

        def __getitem__(self, index):
            if index in (4, 5, 599):
                raise OSError("the file is cut short")
            return {"x": index if index != 6 else "6"} if index != 300 else "no mapping"

    report = bl.check(Images())
    assert [(fault.kind, fault.row) for fault in report.faults] == [
        ("unreadable", 4),
        ("unreadable", 5),
        ("type", 6),
        ("unreadable", 300),
        ("unreadable", 599),
    ]
    assert report.faults[0].problem == "OSError: the file is cut short"


def test_sound_data_is_read_once_and_left_as_it_was():
    rows, reads = token_rows(random_lengths(600), labels=tags), []
    before = pickle.dumps(rows)

    class Counted:
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            reads.append(index)
            return rows[index]

    collator = bl.Collator(max_length=99, objective=bl.CausalLM())
    assert bl.check(Counted(), collator).ok
    assert (reads, pickle.dumps(rows), collator.overflow) == (list(range(600)), before, "error")


def test_other_collators_are_judged_by_what_they_do():
    tokenizer, model = word_tokenizer(), tiny("bert", "ForSequenceClassification")
    rows = [{"text": "a b", "label": 1} for _ in range(40)]
    rows[2]["text"], rows[9]["label"], rows[33]["text"] = "a " * 70, 2, None

    def tokenising(rows):
        made = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**made, "labels": torch.tensor([row["label"] for row in rows])}

    report = bl.check(rows, tokenising, model)
    assert found(report.faults) == [("context", "input_ids", 2), ("label", "labels", 9), ("refused", None, 33)]
    assert report.lengths == {4: 38, 72: 1}

    stock = transformers.DataCollatorWithPadding(tokenizer)
    assert found(bl.check(pa.table({"input_ids": [[5], [5, 99]]}), stock).faults) == [("vocabulary", "input_ids", 1)]
    assert bl.check(TensorDataset(torch.zeros(9, 2), torch.zeros(9)), default_collate).ok
    for odd in (0, 5):
        pairs = [(torch.zeros(3 if row == odd else 2), 1) for row in range(9)]
        assert [fault.row for fault in bl.check(pairs, default_collate).faults] == [odd]


def test_what_is_wrong_with_all_the_data():
    assert found(bl.check([]).faults) == [("setup", None, None)]
    report = bl.check([{"text": "a"}] * 50, bl.Collator(objective=bl.CausalLM()))
    assert len(report.faults) == 50 and "Tokenise the rows first" in report.faults[49].problem
    report = bl.check([{"x": 1, "label": "good"}], bl.Collator(fields={"y": bl.Field(pad=1)}))
    assert found(report.warnings) == [("setup", "label", None), ("setup", "y", None)]
    with pytest.raises(bl.BatchError, match=r"Write Collator\(tokenizer\)"):
        bl.check([{"x": 1}], word_tokenizer())


def test_the_report_prints_briefly_and_its_json_has_every_row():
    rows = [{"input_ids": [VOCAB + row] * (1 + row % 9), "a\x1b[2J": "b"} for row in range(500)]
    report = bl.check(rows, model=tiny("bert"))
    text, data = str(report), json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert "FAULT: field 'input_ids', 500 rows with ids past the vocabulary" in text
    assert "dataset row 1: token id 61" in text and "and 477 more" in text
    assert len(text.splitlines()) < 40 and "\x1b" not in text
    assert data == report.to_json()
    assert [fault["row"] for fault in data["faults"]] == list(range(500))
    assert (data["ok"], data["rows"], data["lengths"]["median"], data["lengths"]["longest"]) == (False, 500, 5, 9)


def test_a_long_stream_takes_no_more_memory_than_a_short_one():
    lengths = np.random.default_rng(0).integers(1, 4, 4096)
    ids = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), np.full(lengths.sum(), 5))
    table = pa.table({"input_ids": ids, "labels": ids})

    def peak(tables):
        tracemalloc.start()
        assert bl.check(table for _ in range(tables)).rows == tables * len(table)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(30) < 1.2 * peak(10)


@pytest.mark.parametrize(("family", "head"), [("llama", "ForCausalLM"), ("t5", "ForSeq2SeqLM")])
def test_rows_for_the_choices_objective(family, head):
    tokenizer = word_tokenizer()
    quiz = [
        {"prompt": "a" * (n + 1), "choices": ["yes", "no", "or", "so"][: 3 + bool(n)], "label": 0} for n in range(30)
    ]
    rows = bl.encode(quiz, tokenizer)
    rows[3]["label"], rows[5]["input_ids"][1][0] = 4, VOCAB + 100
    report = bl.check(rows, bl.Collator(tokenizer, objective=bl.Choices()), tiny(family, head))
    assert found(report.faults) == [("refused", "label", 3), ("vocabulary", "input_ids", 5)]
    assert report.warnings == []
