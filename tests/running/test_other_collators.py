"""Another collator's batch is never cut: for some of its rows it is called again, and each row equals itself alone."""

import copy
import warnings

import datasets
import pytest
import torch
import transformers as tf
from torch.nn import functional

import batchloom as bl
from batchloom.hf import Trainer
from tests.hosts.trainers import arguments, loss_alone
from tests.other_collators import (
    Head,
    detection,
    each_alone,
    feature_rows,
    flatten,
    graphs,
    mean_loss,
    pad_features,
    scored_tokens,
    vision_language,
)
from tests.support import VOCAB, a_class, alone, assert_close, plain, random_lengths, tiny, token_rows, word_tokenizer

PADDING = tf.DataCollatorWithPadding(word_tokenizer())
ROWS = token_rows(random_lengths(11), label=a_class)


def classifier():
    return tiny("bert", "ForSequenceClassification", num_labels=3)


def logits_alone(model, rows):
    return torch.cat([alone(model, row).logits for row in rows])


@pytest.mark.parametrize("size", [{"batch_size": 1}, {"batch_size": 3}, {"batch_size": 6, "num_workers": 1}], ids=str)
def test_joined_patches_run_in_batches(size):
    model, rows, collator = vision_language()
    results, expected = bl.evaluate(model, rows, collator, keep="logits", **size), each_alone(model, rows, collator)
    assert_close(results.column("logits"), [outputs.logits[0] for outputs in expected], 1e-4)
    assert results.metrics["loss"] == pytest.approx(mean_loss(expected, scored_tokens(rows)), rel=1e-5)
    assert results.stats["batches"] == 6 // size["batch_size"]


def test_joined_patches_under_the_trainer():
    model, rows, collator = vision_language()
    expected = mean_loss(each_alone(model, rows, collator), scored_tokens(rows))
    trainer = Trainer(model, arguments(per_device_eval_batch_size=3), collator)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("order", [range(6), [2, 0, 1, 3, 4, 5]], ids=["a picture first", "none first"])
def test_outputs_that_only_rows_with_pictures_have_reach_the_metrics(order):
    model, rows, collator = vision_language()
    rows, options, seen = [rows[n] for n in order], arguments(per_device_eval_batch_size=6), []
    expected, stock = each_alone(model, rows, collator), tf.Trainer(model, options, collator).predict(rows)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one at a time")
        metrics = Trainer(model, options, collator, compute_metrics=lambda p: seen.append(p) or {}).evaluate(rows)
    assert metrics["eval_loss"] == pytest.approx(mean_loss(expected, scored_tokens(rows)), rel=1e-5)
    assert (type(seen[0].predictions), len(seen[0].predictions)) == (tuple, len(stock.predictions))
    for found, own in zip(seen[0].predictions[0], expected, strict=True):
        assert_close(torch.from_numpy(found[: own.logits.shape[1]]), own.logits[0], 1e-4)


@pytest.mark.parametrize("size", [1, 2])
def test_padding_up_to_a_multiple_beside_joined_patches_is_taken_off_the_outputs(size):
    def rounding(rows):
        batch = collator(rows)
        more = -batch["input_ids"].shape[1] % 8
        fills = {"input_ids": 0, "attention_mask": 0, "mm_token_type_ids": 0, "labels": -100}
        return batch | {
            name: functional.pad(batch[name], (0, more), value=fills[name]) for name in fills.keys() & batch
        }

    model, rows, collator = vision_language()
    results = bl.evaluate(model, rows, rounding, keep="logits", batch_size=size)
    assert_close(results.column("logits"), [own.logits[0] for own in each_alone(model, rows, collator)], 1e-4)


def test_an_output_with_a_part_for_each_step_is_kept_as_it_is_alone():
    def step(_, batch):
        return {"steps": batch["x"].unbind(1)}

    rows = feature_rows([6, 9, 7, 7, 8])
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        results = bl.evaluate(torch.nn.Identity(), rows, pad_features, step=step, keep="steps")
    for found, row in zip(results.column("steps"), rows, strict=True):
        assert_close(torch.cat(found), row["x"])


def test_outputs_that_cannot_be_cut_blame_no_row():
    with pytest.raises(bl.BatchError, match="cannot be cut into rows") as caught:
        bl.evaluate(Head(None), feature_rows([2, 3]), pad_features, step=lambda _, b: b["x"].to_sparse(), keep="output")
    assert caught.value.row is None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("lengths", [[3, 5, 9, 1, 5, 4], [4] * 5])
def test_a_collator_that_joins_all_rows_into_one_sequence(lengths, family):
    model, rows = tiny(family, "ForCausalLM"), token_rows(lengths)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        output = Trainer(model, arguments(per_device_eval_batch_size=4), flatten).predict(rows)
    assert_close(output.results.column("logits"), [alone(model, row).logits[0] for row in rows])
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        found = [row["logits"] for row in bl.predict(model, rows, flatten, keep="logits")]
    assert_close(found, output.results.column("logits"))
    assert output.predictions.shape == (len(rows), max(lengths), VOCAB)
    expected = loss_alone(model, [{**row, "labels": row["input_ids"]} for row in rows], shift=1)
    assert output.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)


def _of(rows, x):
    return {"x": x, "labels": torch.tensor([row["labels"] for row in rows])}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize(
    ("given", "collator", "pool"),
    [
        (torch.Tensor.to_sparse, lambda rows: _of(rows, torch.stack([row["x"] for row in rows])), None),
        (torch.clone, lambda rows: pad_features(rows, torch.Tensor.to_sparse), None),
        (torch.clone, lambda rows: pad_features(rows, torch.Tensor.to_sparse_csr), None),
        (
            torch.clone,
            lambda rows: _of(rows, torch.nested.nested_tensor([row["x"] for row in rows], layout=torch.jagged)),
            lambda x: torch.stack([own.sum(0) for own in x.unbind()]),
        ),
        (torch.clone, lambda rows: pad_features(rows, lambda x: tf.BatchEncoding({"a": x})), lambda x: x.a.sum(1)),
    ],
    ids=["sparse rows", "sparse batch", "compressed batch", "nested tensor", "nested encoding"],
)
def test_fields_that_are_no_plain_tensors_reach_the_model_as_they_are(given, collator, pool):
    model, rows = Head(pool or (lambda x: x.to_dense().sum(1))), feature_rows([3] * 7)
    rows = [{**row, "x": given(row["x"])} for row in rows]
    output = Trainer(model, arguments(per_device_eval_batch_size=4), collator).predict(rows)
    expected = torch.cat([own["logits"] for own in each_alone(model, rows, collator)])
    assert_close(torch.from_numpy(output.predictions), expected)
    assert output.results.stats["batches"] == 2


def test_sets_that_are_joined_without_any_field_of_one_entry_a_row():
    def join(rows):
        owners = [torch.full((len(row["x"]),), place) for place, row in enumerate(rows)]
        return {"x": torch.cat([row["x"] for row in rows]), "owner": torch.cat(owners)}

    def step(_, batch):
        return torch.zeros(batch.num_rows, 4).index_add(0, batch["owner"], batch["x"])

    rows = feature_rows([2, 5, 1, 3])
    results = bl.evaluate(torch.nn.Identity(), rows, join, step=step, keep="output")
    assert_close(results.column("output"), [row["x"].sum(0) for row in rows])


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 2.0}], ids=str)
@pytest.mark.filterwarnings("ignore:with repetition_penalty, rows generate only beside")
def test_joined_patches_generate(options):
    model, rows, collator = vision_language()
    results = bl.evaluate(model, rows, collator, step=bl.Generate(4, **options), keep="sequences", batch_size=6)
    for found, row in zip(results.column("sequences"), rows, strict=True):
        inputs = {name: value for name, value in collator([row]).items() if name != "labels"}
        assert (
            found.tolist() == model.generate(**inputs, max_new_tokens=4, **options)[0, len(row["input_ids"]) :].tolist()
        )


def test_a_step_that_selects_rows_of_a_joined_batch_gets_the_collators_own():
    def step(model, batch):
        return {"logits": torch.cat([model(**batch.select([row]))["logits"] for row in range(batch.num_rows)])}

    model, rows, collator = graphs()
    results = bl.evaluate(model, rows, collator, step=step, keep="logits")
    assert_close(results.padded("logits"), torch.cat([own["logits"] for own in each_alone(model, rows, collator)]))


@pytest.mark.parametrize("loss", [None, False])
def test_padded_pictures_with_a_mask_and_a_list_of_targets(loss):
    model, rows, collator = detection()
    expected = each_alone(model, rows, collator)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        results = bl.evaluate(model, rows, collator, keep=["logits", "pred_boxes"], loss=loss)
    assert_close(results.padded("pred_boxes"), torch.cat([outputs.pred_boxes for outputs in expected]))
    assert results.metrics == ({} if loss is False else {"loss": pytest.approx(mean_loss(expected), rel=1e-5)})


def test_padding_that_the_rows_do_not_show_is_found():
    model, rows, collator = detection()
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        results = bl.evaluate(
            model, [1, 2, 0, 3], lambda ids: collator([rows[n] for n in ids]), keep="logits", loss=False
        )
    expected = each_alone(model, [rows[n] for n in (1, 2, 0, 3)], collator)
    assert_close(results.padded("logits"), torch.cat([outputs.logits for outputs in expected]))
    assert (results.stats["batching"], results.stats["batches"]) == ("equal shapes", 3)


@pytest.mark.parametrize("joins", [True, False])
def test_detection_under_the_trainer_keeps_its_list_of_targets(joins):
    model, rows, collator = detection()
    options = arguments(per_device_eval_batch_size=4, eval_do_concat_batches=joins, remove_unused_columns=False)
    stock = tf.Trainer(model, options, collator).predict(rows)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        ours = Trainer(model, options, collator).predict(rows)
    assert ours.metrics["test_loss"] == pytest.approx(mean_loss(each_alone(model, rows, collator)), rel=1e-5)
    assert (type(ours.label_ids), plain(ours.label_ids)) == (type(stock.label_ids), plain(stock.label_ids))
    ours, stock = (output.predictions if joins else output.predictions[0] for output in (ours, stock))
    assert [part.shape for part in ours[1:3]] == [part.shape for part in stock[1:3]]


@pytest.mark.parametrize("sizes", [(5, 3, 8, 6), (6, 3, 9, 6), (1, 4, 2, 1)])
def test_graphs_that_are_joined_into_one(sizes):
    model, rows, collator = graphs(sizes)
    results, expected = bl.evaluate(model, rows, collator, keep=["logits", "graph"]), each_alone(model, rows, collator)
    assert_close(results.padded("logits"), torch.cat([outputs["logits"] for outputs in expected]))
    assert (results.metrics["loss"], results.stats["batches"]) == (pytest.approx(mean_loss(expected), rel=1e-5), 1)
    assert plain(results.column("graph")) == [[0] * size for size in sizes]
    with pytest.warns(bl.BatchWarning, match="'nodes' has no axis of rows"):
        nodes = bl.evaluate(model, rows, collator, keep="nodes").column("nodes")
    assert_close(nodes, [outputs["nodes"] for outputs in expected])


def test_graphs_under_the_trainer_give_the_stock_arrays():
    model, rows, collator = graphs((5, 1, 8, 6))
    stock = tf.Trainer(model, arguments(), collator).predict(rows)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        ours = Trainer(model, arguments(), collator).predict(rows)
    assert_close([ours.predictions[0], ours.label_ids], [stock.predictions[0], stock.label_ids])
    # The stock loop joins the nodes too, and then keeps as many as there are rows.
    assert_close(
        torch.from_numpy(ours.predictions[1]), torch.cat([own["nodes"] for own in each_alone(model, rows, collator)])
    )
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-5)


def test_the_default_collator_takes_ragged_rows_one_at_a_time():
    model = classifier()
    output = Trainer(model, arguments(per_device_eval_batch_size=1)).predict(ROWS)
    assert_close(torch.from_numpy(output.predictions), logits_alone(model, ROWS))
    assert output.metrics["test_loss"] == pytest.approx(loss_alone(model, ROWS), rel=1e-5)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_that_cannot_pad_gets_rows_of_equal_shape(workers):
    model, rows = classifier(), token_rows([3, 3, 7, 7, 3, 3, 5], label=a_class)
    with pytest.warns(bl.BatchWarning, match="the collator fails on .* rows together"):
        results = bl.evaluate(model, rows, tf.default_data_collator, keep="logits", batch_size=4, num_workers=workers)
    assert_close(results.padded("logits"), logits_alone(model, rows))


@pytest.mark.parametrize(("ids", "culprit"), [([5, VOCAB], "step"), (["five"], "collator")])
def test_only_a_row_that_fails_alone_is_blamed(ids, culprit):
    with pytest.raises(bl.BatchError, match=f"the {culprit} fails on this row") as caught:
        bl.evaluate(classifier(), [*ROWS[:6], {"input_ids": ids, "label": 0}, *ROWS[6:]], PADDING)
    assert caught.value.row == 6


@pytest.mark.parametrize("sound_rows", [0, 1])
def test_an_option_may_be_at_fault_until_a_row_has_run(sound_rows):
    def step(_, batch):
        seen.append(int(batch["x"]))
        return batch["x"] * (1 / (seen[-1] in seen[:sound_rows]))

    seen = []
    with pytest.raises(bl.BatchError, match="fails on this row") as caught:
        bl.evaluate(None, [{"x": 0}, {"x": 1}], step=step, keep="output", batch_size=1)
    assert ("No other row has run" in str(caught.value)) == (not sound_rows)


def test_a_collator_that_edits_its_rows_gets_fresh_ones():
    def ending(rows):
        for row in rows:
            row["input_ids"].append(2)
            row["labels"] = row.pop("label")
        return PADDING(rows)

    model, rows = classifier(), copy.deepcopy(ROWS)
    ended = [{**row, "input_ids": [*row["input_ids"], 2]} for row in ROWS]
    assert_close(bl.evaluate(model, rows, ending, keep="logits").padded("logits"), logits_alone(model, ended))
    assert Trainer(model, arguments(), ending).evaluate(rows)["eval_loss"] == pytest.approx(loss_alone(model, ended))
    assert rows == ROWS


def test_a_collator_whose_values_depend_on_the_batch_gets_rows_alone():
    def centred(rows):
        values = torch.stack(rows)
        return {"input": values - values.mean()}

    rows = list(torch.randn(5, 3))
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        results = bl.evaluate(torch.nn.Identity(), rows, centred, keep="output")
    assert_close(results.column("output"), [row - row.mean() for row in rows])


def test_a_batch_too_large_is_collated_again_in_halves():
    def step(model, batch):
        if len(batch["x"]) > 10:
            raise torch.OutOfMemoryError
        return model(**batch)

    model, rows, collator = graphs((5, 3, 4, 2, 5, 1))
    with pytest.warns(bl.BatchWarning, match="halved"):
        results = bl.evaluate(model, rows, collator, step=step, keep="logits")
    assert_close(results.padded("logits"), torch.cat([own["logits"] for own in each_alone(model, rows, collator)]))


def look_up(rows):
    return [ROWS[int(row["idx"])] for row in rows]


class LookingUp(bl.Collator):
    def __call__(self, rows):
        return super().__call__(look_up(rows))


class OwnRows(datasets.Dataset):
    def __getitems__(self, ids):
        return [ROWS[index] for index in ids]

    def __getitem__(self, index):
        return ROWS[index]


def index(kind=datasets.Dataset):
    return kind(datasets.Dataset.from_list([{"idx": n, "label": row["label"]} for n, row in enumerate(ROWS)]).data)


def transform(columns):
    return {name: [ROWS[n][name] for n in columns["idx"]] for name in ("input_ids", "label")}


@pytest.mark.parametrize(
    ("make_rows", "collator"),
    [
        (index, lambda rows: PADDING(look_up(rows))),
        (index, LookingUp()),
        (lambda: index().with_transform(transform), PADDING),
        (lambda: index().with_transform(transform), bl.Collator()),
        (lambda: index().with_format("torch"), lambda rows: PADDING([ROWS[row["idx"].item()] for row in rows])),
        (lambda: index(OwnRows), PADDING),
        (lambda: list(range(len(ROWS))), lambda ids: PADDING([ROWS[n] for n in ids])),
    ],
    ids=["collator", "subclass of Collator", "transform", "transform and Collator", "format", "dataset", "bare index"],
)
def test_features_that_are_looked_up_by_an_index_reach_the_model_as_in_the_stock_trainer(make_rows, collator):
    model, options = classifier(), arguments(remove_unused_columns=False, per_device_eval_batch_size=4, max_steps=1)
    trainer = Trainer(model, options, collator)
    assert_close(torch.from_numpy(trainer.predict(make_rows()).predictions), logits_alone(model, ROWS))
    assert trainer.evaluate(make_rows())["eval_loss"] == pytest.approx(loss_alone(model, ROWS), rel=1e-5)
    ours, stock = (kind(classifier(), options, collator, make_rows()).train() for kind in (Trainer, tf.Trainer))
    assert ours.training_loss == pytest.approx(stock.training_loss, rel=1e-5)
