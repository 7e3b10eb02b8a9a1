"""Another collator may pad without a mask. A model that sees such padding still gives each row its own result."""

import types

import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import batchloom as bl
from tests.other_collators import Head, each_alone, feature_rows, mean_loss, pad_features
from tests.support import assert_close, tiny, token_rows

# What the collator makes of padded features, and how the model gets them back.
FORMS = {
    "tensor": (lambda x: x, lambda x: x),
    "time first": (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
    "pair": (lambda x: (torch.ones(len(x), 2), x), lambda pair: pair[1]),
    "list in a dict": (lambda x: {"sides": [x[:, :1], x]}, lambda x: x["sides"][1]),
    "one tensor a row": (list, torch.stack),
    "array": (torch.Tensor.numpy, torch.from_numpy),
    "lists": (torch.Tensor.tolist, torch.tensor),
    "object": (lambda x: types.SimpleNamespace(values=x), lambda x: x.values),
}
LENGTHS = {
    "after a batch of the widest": [9, 9, 9, 9, 2, 5, 3, 7],
    "in narrow batches only": [9, 9, 9, 9, 3, 3, 3, 2, 7, 7, 7, 7],
    "once, where all batches are as wide": [9] * 13 + [8] + [9] * 6,
}


def evaluate(model, rows, collator, calls=None, **options):
    """The rows are looked up by index, so that only the collator knows their sizes."""

    def look_up(ids):
        calls is None or calls.append(len(ids))
        return collator([rows[n] for n in ids])

    results = bl.evaluate(model, list(range(len(rows))), look_up, keep="logits", batch_size=4, **options)
    expected = each_alone(model, rows, collator)
    assert_close(results.padded("logits"), torch.cat([own["logits"] for own in expected]))
    assert results.metrics["loss"] == pytest.approx(mean_loss(expected), rel=1e-5)
    return results.stats["batching"]


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("form", FORMS)
def test_padding_is_found_wherever_it_first_occurs(form, lengths):
    wrap, unwrap = FORMS[form]
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        evaluate(Head(lambda x: unwrap(x).mean(1)), feature_rows(LENGTHS[lengths]), lambda r: pad_features(r, wrap))


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("mask", [False, True], ids=["no mask", "a mask of ones"])
def test_padded_ids(mask, lengths):
    def collator(rows):
        ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        masks = {"attention_mask": torch.ones_like(ids)} if mask else {}
        return {"input_ids": ids, "labels": torch.zeros(len(rows), dtype=torch.int64), **masks}

    with pytest.warns(bl.BatchWarning, match="batching changes"):
        evaluate(tiny("bert", "ForSequenceClassification"), token_rows(LENGTHS[lengths]), collator)


def test_each_axis_of_a_picture_is_checked_on_a_row_that_it_pads():
    def collator(rows):
        high, wide = (max(row["x"].shape[axis] for row in rows) for axis in (0, 1))
        padded = [functional.pad(x, (0, 0, 0, wide - x.shape[1], 0, high - len(x))) for x in (row["x"] for row in rows)]
        return {"x": torch.stack(padded), "labels": torch.zeros(len(rows), dtype=torch.int64)}

    rows = [{"x": torch.randn(*shape, 4)} for shape in [(1, 3), (9, 2), (9, 3), (9, 3)]]
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        assert evaluate(Head(lambda x: x.sum(1).mean(1)), rows, collator) == "equal shapes"


def test_a_change_at_some_width_is_found_in_the_one_batch_that_spans_it():
    rows = feature_rows([2, 3, 4, 5, 30, 31, 32, 33, 14, 15, 17, 18])
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        evaluate(Head(lambda x: x.sum(1) + (x.shape[1] > 16)), rows, pad_features)


@pytest.mark.parametrize(
    ("lengths", "collator"),
    [
        ([5] * 400, pad_features),
        ([1, 2, 3, 4, 5] * 80, lambda r: pad_features(r, lambda x: functional.pad(x, (0, 0, 0, 5 - x.shape[1])))),
        ([2, 3, 9, 5] * 100, pad_features),
    ],
    ids=["one shape", "padded to one shape", "padded"],
)
def test_a_sound_model_stays_batched_and_few_rows_are_collated_again(lengths, collator):
    calls = []
    assert evaluate(Head(lambda x: x.sum(1)), feature_rows(lengths), collator, calls) == "padded"
    assert sum(calls) <= 1.08 * len(lengths)
