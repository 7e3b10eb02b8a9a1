"""`check` against real models: it refuses the data on which they fail, and no other."""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch
import transformers as tf

import batchloom as bl
from tests.loading.test_budgets import pairs
from tests.support import VOCAB, Pooler, a_class, a_target, tiny, token_rows, word_tokenizer

_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_MODELS = {
    "classes": lambda: tiny("bert", "ForSequenceClassification", num_labels=3),
    "several classes": lambda: tiny(
        "bert", "ForSequenceClassification", num_labels=3, problem_type="multi_label_classification"
    ),
    "a number": lambda: tiny("bert", "ForSequenceClassification", num_labels=1),
    "tags": lambda: tiny("bert", "ForTokenClassification", num_labels=3),
    "spans": lambda: tiny("bert", "ForQuestionAnswering"),
    "masked": lambda: tiny("bert", "ForMaskedLM"),
    "causal": lambda: tiny("gpt2", "ForCausalLM", eos_token_id=VOCAB),
    "no pad id": lambda: tiny("gpt2", "ForSequenceClassification", pad_token_id=None),
    "choices": lambda: tiny("bert", "ForMultipleChoice"),
    "seq2seq": lambda: tiny("t5", "ForSeq2SeqLM"),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**_VIT)),
    "resnet": lambda: tf.ResNetForImageClassification(tf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])),
}


@functools.cache
def model_for(name):
    return _MODELS[name]().eval()


def rows(**makers):
    return token_rows([4, 5, 7], **makers)


def with_ids(change):
    return [{"input_ids": change(row["input_ids"])} for row in rows()]


TEXTS = {
    "ids": rows(),
    "text": [{"text": "a", "label": 1}] * 3,
    "misnamed ids": [{"ids": [5, 6]}] * 3,
    "a class": rows(label=a_class),
    "a float": rows(label=lambda *_: 0.5),
    "a boolean": rows(label=lambda *_: True),
    "an int32 class": rows(label=lambda *_: np.array(1, np.int32)),
    "three integers": rows(label=lambda *_: [1, 0, 1]),
    "three floats": rows(label=lambda *_: [1.0, 0.0, 1.0]),
    "two floats": rows(label=lambda *_: [1.0, 0.0]),
    "tags": rows(labels=lambda _, n: [1] * n),
    "int32 tags": rows(labels=lambda _, n: np.ones(n, np.int32)),
    "a span": rows(start_positions=lambda *_: 1, end_positions=lambda *_: 2),
    "a span of floats": rows(start_positions=lambda *_: 1.0, end_positions=lambda *_: 2.0),
    "late positions": rows(position_ids=lambda _, n: list(range(60, 60 + n))),
    "uint16 ids": with_ids(lambda ids: np.array(ids, np.uint16)),
    "int32 ids": with_ids(lambda ids: np.array(ids, np.int32)),
    "nested ids": with_ids(lambda ids: [ids, ids]),
    "one id": with_ids(lambda ids: ids[0]),
    "an end token past the vocabulary": with_ids(lambda ids: [*ids, VOCAB]),
}
PICTURES = [np.ones(shape, np.float32) for shape in [(3, 8, 8), (8, 8, 3), (3, 12, 12), (1, 3, 8, 8)]]


def runs(model, data, collator=None):
    """Whether plain forward passes take the loader's batches, of one row and of all."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for size in (1, len(data)):
                for batch in bl.loader(data, collator, batch_size=size):
                    copy.deepcopy(model)(**batch)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("name", ["classes", "several classes", "tags", "spans", "masked", "causal"])
def test_text_is_ok_exactly_if_the_model_runs_on_it(name):
    model = model_for(name)
    verdicts = {case: (bl.check(data, model=model).ok, runs(model, data)) for case, data in TEXTS.items()}
    assert {case: found for case, found in verdicts.items() if found[0] != found[1]} == {}
    assert 3 < sum(ok for ok, _ in verdicts.values()) < len(TEXTS) - 3


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a number", TEXTS["a float"], {}),
        ("no pad id", TEXTS["ids"], {}),
        ("choices", TEXTS["nested ids"], {}),
        ("choices", TEXTS["a class"], {}),
        ("seq2seq", rows(labels=a_target), {}),
        ("seq2seq", TEXTS["a class"], {}),
        ("masked", token_rows([60, 3]), {"multiple_of": 48}),
        ("masked", token_rows([60, 3]), {"multiple_of": 32}),
        ("masked", TEXTS["ids"], {"objective": bl.MaskedLM(0.9, mask_id=VOCAB, vocab_size=VOCAB, seed=0)}),
        ("vit", TEXTS["ids"], {}),
        *((name, [{"pixel_values": picture}] * 2, {}) for name in ("vit", "resnet") for picture in PICTURES),
        *((name, [{"pixel_values": np.ones((3, 8, 8))}] * 2, {}) for name in ("vit", "resnet")),
    ],
)
def test_other_data_is_ok_exactly_if_the_model_runs_on_it(name, data, options):
    model, collator = model_for(name), bl.Collator(**options)
    assert bl.check(data, collator, model).ok == runs(model, data, collator)


def test_a_plain_module_needs_its_arguments():
    assert bl.check(TEXTS["ids"], model=Pooler()).ok
    assert [(fault.kind, fault.row) for fault in bl.check(TEXTS["text"], model=Pooler()).faults] == [
        ("input", row) for row in range(3)
    ]


def test_labels_as_text_are_a_fault_for_a_classifier_only():
    data = rows(label=lambda *_: "good")
    assert [bl.check(data, model=model_for(name)).ok for name in ("classes", "causal")] == [False, True]


def test_packs_are_a_fault_for_a_model_that_is_not_causal():
    collator = bl.Collator(pack=True)
    assert [bl.check(TEXTS["ids"], collator, model_for(name)).ok for name in ("masked", "causal")] == [False, True]


def test_a_collator_that_edits_and_doubles_its_rows():
    data = [{"prompt": [5], "chosen": [6], "rejected": [id_]} for id_ in (7, VOCAB, 8)]
    before = copy.deepcopy(data)
    assert [(f.kind, f.row) for f in bl.check(data, pairs, model_for("masked")).faults] == [("vocabulary", 1)]
    assert data == before


def test_rows_that_fail_only_beside_those_of_another_batch():
    assert bl.check(token_rows([4] * 9), tf.default_data_collator, batch_size=4).ok
    report = bl.check(token_rows([4] * 8 + [5]), tf.default_data_collator, batch_size=4)
    assert [fault.row for fault in report.faults] == [8]


def test_stock_collators_raise_no_false_alarm():
    tokenizer = word_tokenizer()
    for name, data, collator in [
        ("masked", rows(), tf.DataCollatorForLanguageModeling(tokenizer)),
        ("causal", token_rows([40] * 3), tf.DataCollatorWithFlattening()),
        ("seq2seq", rows(labels=a_target), tf.DataCollatorForSeq2Seq(tokenizer, model_for("seq2seq"))),
        ("tags", TEXTS["tags"], tf.DataCollatorForTokenClassification(tokenizer)),
        ("classes", TEXTS["a class"], tf.DataCollatorWithPadding(tokenizer)),
    ]:
        assert bl.check(data, collator, model_for(name)).faults == []
