"""Rows longer than the context, for a model with an output for each token."""

import pytest
import torch
import torchmetrics
from torch import nn

import batchloom as bl
from tests.support import POSITIONS, VOCAB, assert_close, in_windows, tags, tiny, token_rows, word_tokenizer


def documents(lengths):
    rows = token_rows(lengths, labels=tags)
    return [{"input_ids": [1, *row["input_ids"], 2], "labels": [-100, *row["labels"], -100]} for row in rows]


def logits_of(model, rows, *window):
    return [in_windows(lambda ids: model(torch.tensor([ids])).logits[0], row["input_ids"], *window) for row in rows]


@pytest.fixture(scope="module")
def tagger():
    return tiny("bert", "ForTokenClassification", num_labels=3).requires_grad_(False)


@pytest.mark.parametrize(("context", "stride"), [(16, 7), (16, 14), (9, 1), (POSITIONS, 20)])
def test_each_token_has_one_result_and_counts_once(tagger, context, stride):
    rows, accuracy = documents([3, 150, 14, 15, 28, 70, 5]), torchmetrics.Accuracy("multiclass", num_classes=3)
    collator = bl.Collator(word_tokenizer(), multiple_of=8)
    options = {"context": context, "stride": stride, "metrics": {"accuracy": accuracy}}
    results = bl.evaluate(tagger, rows, collator, keep=["logits"], **options)
    expected = logits_of(tagger, rows, context, stride, 1)
    assert_close(results.column("logits"), expected)
    logits, labels = torch.cat(expected), torch.tensor([label for row in rows for label in row["labels"]])
    right = (logits.argmax(1) == labels)[labels != -100].float().mean().item()
    assert results.metrics == pytest.approx(
        {"loss": nn.functional.cross_entropy(logits, labels).item(), "accuracy": right}
    )
    assert results.stats["windowed_rows"] == sum(len(row["input_ids"]) > context for row in rows)


def test_a_tagger_that_would_fail_gets_windows_unasked_and_aloud(tagger, device):
    rows = [{"input_ids": row["input_ids"]} for row in documents([100, 4])]
    with pytest.warns(bl.BatchWarning, match="1 row longer than the model's context"):
        found = [row["logits"] for row in bl.predict(tagger, rows, bl.Collator(word_tokenizer()), device=device)]
    assert_close(found, logits_of(tagger, rows, POSITIONS, POSITIONS // 2, 1), 2e-4)
    with pytest.raises(bl.BatchError, match="context=64 runs it in windows"):
        bl.evaluate(tagger, rows, keep="logits", device=device)


def test_a_step_and_a_loss_of_the_users_own_get_windows_and_the_whole_row(tagger):
    def step(model, batch):
        return model(batch["input_ids"], batch["attention_mask"], output_hidden_states=True)

    def loss(outputs, batch):
        return (outputs.logits[..., 0] * batch["attention_mask"]).sum(1), 1

    def states(ids):
        return tagger.bert(torch.tensor([ids])).last_hidden_state[0]

    rows = documents([40, 6])
    results = bl.evaluate(tagger, rows, step=step, loss=loss, keep=["hidden_states.-1", "loss"], context=16, stride=8)
    assert_close(results.column("hidden_states.-1"), [in_windows(states, row["input_ids"], 16, 8) for row in rows])
    assert_close(results.column("loss"), [logits[:, 0].sum() for logits in logits_of(tagger, rows, 16, 8)])


def test_a_plain_module_runs_in_windows():
    model, rows = nn.Sequential(nn.Embedding(VOCAB, 8)), token_rows([24, 3])
    results = bl.evaluate(model, rows, keep="output", context=8, stride=4)
    assert_close(results.column("output"), [model(torch.tensor(row["input_ids"])) for row in rows])


@pytest.mark.parametrize("name", ["pooler_output", "attentions"])
def test_an_output_that_is_as_wide_as_a_window_by_chance_is_refused(name):
    model = tiny("bert", attention="eager", num_attention_heads=16)
    with pytest.raises(bl.BatchError, match=rf"dataset row 1: 32 tokens.*'{name}"):
        bl.evaluate(model, token_rows([5, 32]), keep=name, context=16, stride=8)


def test_a_loss_that_is_not_by_token_is_not_replaced_by_one_that_is(tagger):
    def smoothed(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits.mT, batch["labels"], label_smoothing=0.2)}

    with pytest.raises(bl.BatchError, match="plain cross-entropy"):
        bl.evaluate(tagger, documents([40]), step=smoothed, context=16, stride=8)


def test_other_windows_do_not_resume_a_folder(tagger, tmp_path):
    bl.evaluate(tagger, documents([40, 6]), keep="logits", context=16, stride=8, out=tmp_path)
    with pytest.raises(bl.BatchError, match="sliding window"):
        bl.evaluate(tagger, documents([40, 6]), keep="logits", context=16, stride=4, out=tmp_path)


def test_tags_are_aligned_once_across_a_tokenizers_windows():
    words, wanted = ["abc", "d", "ef", "ghij", "k", "lm", "n"], list(range(7))
    options = {"truncation": True, "max_length": 8, "stride": 2, "return_overflowing_tokens": True}
    encoding = word_tokenizer()(words, is_split_into_words=True, **options)
    word_ids = [encoding.word_ids(window) for window in range(len(encoding["input_ids"]))]
    pairs = zip(encoding["input_ids"], bl.align_tags(word_ids, wanted), strict=True)
    tagged = [(id_, label) for pair in pairs for id_, label in zip(*pair, strict=True) if label != -100]
    assert tagged == list(zip(word_tokenizer().convert_tokens_to_ids([w[0] for w in words]), wanted, strict=True))
    with pytest.raises(bl.BatchError, match="pass a list of all their word_ids"):
        bl.align_tags(word_ids[1], wanted)
