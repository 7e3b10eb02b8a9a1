"""What has no result by row runs in the stock loop, with the stock result. `evaluate` refuses it, and blames no row."""

from itertools import chain

import datasets
import numpy as np
import pytest
import torch
import transformers as tf
from torch.nn import functional

import batchloom as bl
from batchloom.hf import Trainer
from tests.hosts.test_trainer_evaluation import PADDING, Stream, classifier
from tests.hosts.test_trainer_ranks import on_two
from tests.hosts.trainers import arguments, weights
from tests.other_collators import Head, clip, clip_rows, each_alone, feature_rows, mean_loss, pad_features, stacked
from tests.support import a_class, assert_close, token_rows

ROWS = token_rows([3, 4, 7, 5, 6, 2, 20, 8, 4, 3, 5], label=a_class)
FEATURES = feature_rows([2, 5, 3, 7, 4, 4, 6, 6])


def skipping(rows):
    return PADDING([row for row in rows if row is not None and len(row["input_ids"]) != 20])


def in_windows(rows):
    parts = ((row, at) for row in rows for at in range(0, len(row["input_ids"]), 8))
    return PADDING([{**row, "input_ids": row["input_ids"][at : at + 8]} for row, at in parts])


def summed():
    return Head(lambda x: x.sum(1))


# The model, the rows, the collator and the batch size.
OTHER_COUNTS = {
    "a row is skipped": (classifier, ROWS, skipping, 4),
    "the first row is skipped": (classifier, ROWS[6:], skipping, 4),
    "all rows of a batch but one are skipped": (classifier, ROWS[:8], skipping, 2),
    "a row is None": (classifier, [*ROWS[:3], None, *ROWS[3:6]], skipping, 4),
    "features are skipped": (summed, FEATURES, lambda rows: pad_features([r for r in rows if len(r["x"]) != 7]), 4),
    "a row is split": (classifier, ROWS, in_windows, 4),
    "rows are batches": (classifier, [dict(PADDING(ROWS[n : n + 3])) for n in (0, 3, 6)], lambda rows: rows[0], 1),
    "rows are batches of features": (summed, [pad_features(FEATURES[n::2]) for n in (0, 1)], lambda rows: rows[0], 1),
    "rows are lists": (classifier, [ROWS[:1], ROWS[1:5], ROWS[5:]], lambda lists: PADDING([*chain(*lists)]), 2),
}


def beside_stock(model, make_rows, collator, size=4, match="left to the stock loop", **options):
    options = arguments(per_device_eval_batch_size=size, **options)
    stock = tf.Trainer(model, options, collator).predict(make_rows())
    with pytest.warns(bl.BatchWarning, match=match):
        ours = Trainer(model, options, collator).predict(make_rows())
    np.testing.assert_array_equal(ours.predictions, stock.predictions)
    np.testing.assert_array_equal(ours.label_ids, stock.label_ids)
    assert (ours.metrics["test_loss"], ours.results) == (stock.metrics["test_loss"], None)


@pytest.mark.parametrize("case", OTHER_COUNTS)
def test_a_collator_that_changes_the_number_of_rows(case):
    model, rows, collator, size = OTHER_COUNTS[case]
    beside_stock(model(), lambda: rows, collator, size)
    with pytest.raises(bl.BatchError, match=r"the collator makes a batch of \d+ from \d+ row.* before they reach"):
        bl.evaluate(model(), rows, collator, batch_size=size)


@pytest.mark.parametrize("size", [4, 8])
def test_a_transform_that_drops_rows(size):
    def drop(columns):
        kept = [len(ids) != 20 for ids in columns["input_ids"]]
        return {name: [value for value, keep in zip(own, kept, strict=True) if keep] for name, own in columns.items()}

    beside_stock(classifier(), lambda: datasets.Dataset.from_list(ROWS).with_transform(drop), PADDING, size)


def test_an_empty_row_that_only_a_padded_batch_can_hold():
    beside_stock(classifier(), lambda: [*ROWS[:2], {"input_ids": [], "label": 1}, *ROWS[2:]], PADDING)


def test_a_stream_that_can_be_read_once_loses_no_row_to_a_late_change_of_loop():
    beside_stock(classifier(), lambda: Stream(ROWS[:6] * 20 + ROWS), in_windows, 16)


def test_batch_metrics_count_each_row_once_after_a_late_change_of_loop():
    def count(prediction, compute_result):
        seen.append(len(prediction.label_ids))
        total = sum(seen)
        if compute_result:
            seen.clear()
        return {"rows": total}

    seen, rows, options = (
        [],
        ROWS[:6] * 10 + ROWS[:10],
        arguments(per_device_eval_batch_size=2, batch_eval_metrics=True),
    )
    with pytest.warns(bl.BatchWarning, match="left to the stock loop"):
        assert Trainer(classifier(), options, skipping, compute_metrics=count).evaluate(rows)["eval_rows"] == 69


def test_training_between_such_evaluations_gives_the_stock_weights():
    def train(kind):
        options = arguments(per_device_train_batch_size=4, eval_strategy="steps", eval_steps=1, max_steps=3)
        kind(model := classifier(), options, in_windows, ROWS, ROWS).train()
        return weights(model)

    with pytest.warns(bl.BatchWarning, match="left to the stock loop"):
        assert torch.equal(train(Trainer), train(tf.Trainer))


def _split_on_one_rank():
    options = arguments(per_device_eval_batch_size=3)
    with pytest.warns(bl.BatchWarning, match="left to the stock loop"):
        ours = Trainer(classifier(), options, in_windows).evaluate(ROWS)
    return ours["eval_loss"], tf.Trainer(classifier(), options, in_windows).evaluate(ROWS)["eval_loss"]


def test_all_ranks_change_loops_when_one_meets_such_a_row():
    for ours, stock in on_two(_split_on_one_rank):
        assert ours == stock


class Squeezing(Head):
    """Its loss refuses the logit of a batch of one row, which has lost its axis."""

    def forward(self, x, labels):
        logits = self.head(self.pool(x))[:, :1].squeeze()
        return {"loss": functional.binary_cross_entropy_with_logits(logits, labels), "logits": logits}


def test_a_model_that_needs_two_rows_is_still_evaluated_by_row():
    model, rows = Squeezing(lambda x: x.sum(1)), [{**row, "labels": float(row["labels"] > 0)} for row in FEATURES]
    output = Trainer(model, arguments(per_device_eval_batch_size=4), pad_features).predict(rows)
    twice = each_alone(model, rows, lambda one: pad_features(one * 2))
    assert_close(output.results.column("logits"), [own["logits"][0] for own in twice])
    assert output.metrics["test_loss"] == pytest.approx(mean_loss(twice), rel=1e-5)


def test_a_model_that_loses_the_axis_of_one_row():
    model, rows = Head(lambda x: x.sum(1).squeeze()), [*FEATURES, *feature_rows([9])]
    output = Trainer(model, arguments(per_device_eval_batch_size=4), pad_features).predict(rows)
    expected = each_alone(model, rows, pad_features)
    assert_close(torch.from_numpy(output.predictions), torch.stack([own["logits"] for own in expected]))
    assert output.metrics["test_loss"] == pytest.approx(mean_loss(expected), rel=1e-5)


@pytest.mark.filterwarnings("ignore:batching changes")
def test_a_model_that_normalises_over_its_batch():
    model = Head(lambda x: functional.batch_norm(x.sum(1), None, None, training=True))
    beside_stock(model, lambda: FEATURES, pad_features, match="a batch of one row fails")
    with pytest.raises(bl.BatchError, match="The same row twice does not") as caught:
        bl.evaluate(model, FEATURES, pad_features)
    assert caught.value.row is None


def test_a_model_that_needs_a_full_batch():
    beside_stock(Head(lambda x: x.view(4, -1, 4).sum(1)), lambda: feature_rows([3] * 8), pad_features)


def test_a_row_that_fails_in_the_stock_loop_too_is_named():
    rows = [*ROWS[:6], {"input_ids": ["five"], "label": 0}, *ROWS[6:]]
    with pytest.raises(bl.BatchError, match="the collator fails on this row") as caught:
        Trainer(classifier(), arguments(), PADDING).evaluate(rows)
    assert caught.value.row == 6


def test_the_notice_names_the_options_that_did_not_apply():
    trainer = Trainer(clip(), arguments(per_device_eval_batch_size=4), stacked, max_tokens=12, keep="loss")
    with pytest.warns(bl.BatchWarning, match="keep= and max_tokens= did not apply. It ran in batches of 4"):
        trainer.evaluate(clip_rows(8))


def test_a_model_that_fails_on_every_row_does_not_blame_the_first():
    (model := classifier()).classifier = torch.nn.Linear(3, 3)
    with pytest.raises(bl.BatchError, match="other rows that were tried fail too"):
        Trainer(model, arguments(), PADDING).evaluate(ROWS)
