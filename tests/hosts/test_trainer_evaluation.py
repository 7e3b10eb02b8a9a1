import datasets
import numpy as np
import pytest
import torch
import transformers as tf
from torch.nn import functional

import batchloom as bl
from batchloom.hf import Trainer, TrainerMixin
from tests.hosts.trainers import arguments, loss_alone, skip_unless_packs
from tests.support import a_class, a_target, alone, assert_close, random_lengths, tags, tiny, token_rows, word_tokenizer

TOKENIZER = word_tokenizer()
LENGTHS = random_lengths(23)


def classifier(**options):
    return tiny("bert", "ForSequenceClassification", num_labels=3, **options)


def tagger():
    return tiny("bert", "ForTokenClassification", num_labels=3)


def with_ids(rows):
    return [{**row, "id": 1000 + n, "title": f"row {n}"} for n, row in enumerate(rows)]


class Stream(torch.utils.data.IterableDataset):
    """It can be read only once."""

    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("collator", [bl.Collator(TOKENIZER), tf.DataCollatorWithPadding(TOKENIZER)], ids=type)
@pytest.mark.parametrize("source", [list, datasets.Dataset.from_list, Stream])
@pytest.mark.parametrize(("max_tokens", "removes"), [(None, True), (40, False)])
def test_predictions_are_in_order_and_ids_reach_only_the_metric(collator, source, max_tokens, removes):
    model, rows, seen, passed = classifier(), token_rows(LENGTHS, label=a_class), [], set()
    hook = model.register_forward_pre_hook(lambda _, __, kwargs: passed.update(kwargs), with_kwargs=True)
    trainer = Trainer(
        model,
        arguments(remove_unused_columns=removes),
        collator,
        compute_metrics=lambda prediction: seen.append(prediction) or {"one": np.float32(1)},
        max_tokens=max_tokens,
    )
    predictions, labels, metrics = output = trainer.predict(source(with_ids(rows)))
    hook.remove()

    assert_close(torch.from_numpy(predictions), torch.cat([alone(model, row).logits for row in rows]))
    assert labels.tolist() == [row["label"] for row in rows]
    assert metrics["test_loss"] == pytest.approx(loss_alone(model, rows), rel=1e-6)
    assert type(metrics["test_one"]) is float
    assert output.results is trainer.results is seen[0].results
    assert seen[0].results.column("id") == list(range(1000, 1023))
    assert seen[0].results[4]["title"] == "row 4"
    assert "input_ids" in passed
    assert not passed & {"id", "title"}


@pytest.mark.parametrize("collator", [bl.Collator(), tf.DataCollatorForTokenClassification(TOKENIZER)], ids=type)
@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_the_loss_weighs_tokens_equally_at_any_batch_size(collator, batch_size):
    model, rows = tagger(), token_rows(LENGTHS, labels=tags)
    trainer = Trainer(model, arguments(per_device_eval_batch_size=batch_size), collator, eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_alone(model, rows), rel=1e-6)


def test_arrays_have_the_stock_shapes_and_values():
    rows, collator = token_rows(LENGTHS, labels=tags), tf.DataCollatorForTokenClassification(TOKENIZER)
    seen = []
    for kind in (tf.Trainer, Trainer):
        options = arguments(include_for_metrics=["inputs", "loss"])
        kind(tagger(), options, collator, compute_metrics=lambda p: seen.append(p) or {}).evaluate(rows)
    stock, ours = seen
    real = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    assert (ours.predictions.shape, ours.predictions.dtype) == (stock.predictions.shape, stock.predictions.dtype)
    np.testing.assert_allclose(ours.predictions[real], stock.predictions[real], atol=1e-5)
    assert (ours.predictions[~real] == -100).all()
    np.testing.assert_array_equal(ours.label_ids, stock.label_ids)
    np.testing.assert_array_equal(ours.inputs[real], stock.inputs[real])
    assert ours.losses.shape == stock.losses.shape
    assert ours.losses[1] == pytest.approx(loss_alone(tagger(), rows[1:2]), rel=1e-5)


def test_rows_padded_by_the_tokenizer_keep_their_width():
    rows = [
        {
            name: [*values, *[fill] * (24 - len(values))]
            for (name, values), fill in zip(row.items(), (0, -100, 0), strict=True)
        }
        for row in token_rows(LENGTHS, labels=tags, attention_mask=lambda _, n: [1] * n)
    ]
    stock, ours = (kind(tagger(), arguments()).predict(rows) for kind in (tf.Trainer, Trainer))
    np.testing.assert_allclose(ours.predictions, stock.predictions, atol=1e-5)
    np.testing.assert_array_equal(ours.label_ids, stock.label_ids)


def test_hidden_states_and_attentions_with_accumulation_steps():
    model, rows = classifier(attention="eager"), token_rows(LENGTHS, label=a_class)
    model.config.output_hidden_states = model.config.output_attentions = True
    trainer = Trainer(model, arguments(eval_accumulation_steps=2), tf.DataCollatorWithPadding(TOKENIZER))
    output = trainer.predict(rows)
    _, states, attentions = output.predictions
    assert (len(states), attentions[1].shape) == (3, (23, 2, max(LENGTHS), max(LENGTHS)))
    for index, (row, length) in enumerate(zip(rows, LENGTHS, strict=True)):
        expected = alone(model, row)
        assert_close(torch.from_numpy(attentions[1][index, :, :length, :length]), expected.attentions[1][0])
        assert_close(output.results[index]["hidden_states"][-1], expected.hidden_states[-1][0])
    assert isinstance(trainer.predict(rows, ignore_keys=["hidden_states", "attentions"]).predictions, np.ndarray)


def test_logits_are_preprocessed_and_not_kept():
    model, rows = tagger(), token_rows(LENGTHS, labels=tags)
    trainer = Trainer(model, arguments(), bl.Collator(), preprocess_logits_for_metrics=lambda x, _: x.argmax(-1))
    output = trainer.predict(rows)
    assert output.results.names == ["predictions", "label_ids"]
    for found, row, length in zip(output.predictions, rows, LENGTHS, strict=True):
        assert found[:length].tolist() == alone(model, row).logits[0].argmax(-1).tolist()


def test_an_axis_that_is_a_slice_of_the_tokens_runs_in_batches():
    model, rows = tagger(), token_rows([5, 9, 2, 7, 7, 3], labels=tags)
    trainer = Trainer(model, arguments(), bl.Collator(), preprocess_logits_for_metrics=lambda x, _: x[:, :-1])
    results = trainer.predict(rows).results
    assert results.stats["batching"] == "padded"
    for found, row in zip(results, rows, strict=True):
        assert_close(found["predictions"], alone(model, row).logits[0, :-1])


def test_an_axis_that_follows_no_field_makes_rows_run_alone():
    model, rows = tagger(), token_rows([5, 9, 2, 7, 7, 3], labels=tags)
    trainer = Trainer(model, arguments(), bl.Collator(), preprocess_logits_for_metrics=lambda x, _: x.repeat(1, 2, 1))
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        results = trainer.predict(rows).results
    for found, row in zip(results, rows, strict=True):
        assert_close(found["predictions"], alone(model, row).logits[0].repeat(2, 1))


@pytest.mark.parametrize("count", [3, 8, 83])
def test_batch_metrics_get_every_row_in_order_and_nothing_is_held(count):
    model, rows, calls = classifier(), with_ids(token_rows(random_lengths(count), label=a_class)), []

    def compute_metrics(prediction, compute_result):
        calls.append((prediction.predictions, prediction.results.column("id"), compute_result))
        return {"calls": len(calls)} if compute_result else None

    options = arguments(batch_eval_metrics=True, per_device_eval_batch_size=4)
    trainer = Trainer(model, options, bl.Collator(), compute_metrics=compute_metrics)
    assert trainer.evaluate(rows)["eval_calls"] == -(-count // 4)
    assert [id_ for _, ids, _ in calls for id_ in ids] == [row["id"] for row in rows]
    assert [is_last for _, _, is_last in calls] == [False] * (len(calls) - 1) + [True]
    assert_close(calls[-1][0][-1], alone(model, {"input_ids": rows[-1]["input_ids"]}).logits[0])
    assert trainer.results.names == []
    assert trainer.predict(rows).predictions.shape == (count, 3)


def test_batches_are_not_joined_on_request():
    rows = token_rows(LENGTHS, labels=tags)
    stock, ours = (
        kind(tagger(), arguments(eval_do_concat_batches=False), bl.Collator()).predict(rows)
        for kind in (tf.Trainer, Trainer)
    )
    assert [part.shape for part in ours.predictions] == [part.shape for part in stock.predictions]
    assert [part.tolist() for part in ours.label_ids] == [part.tolist() for part in stock.label_ids]


def test_a_dict_of_sets_has_the_stock_keys_and_callback_calls():
    class Steps(tf.TrainerCallback):
        count = 0

        def on_prediction_step(self, *_, **__):
            self.count += 1

    sets, found = {"a": token_rows(LENGTHS, label=a_class), "b": token_rows([3, 4], label=a_class)}, []
    for kind in (tf.Trainer, Trainer):
        steps = Steps()
        metrics = kind(classifier(), arguments(), bl.Collator(), eval_dataset=sets, callbacks=[steps]).evaluate()
        found.append((set(metrics), steps.count))
    assert found[0] == found[1]
    assert metrics["eval_b_loss"] == pytest.approx(loss_alone(classifier(), sets["b"]), rel=1e-6)


def test_rows_without_labels_and_no_rows():
    trainer = Trainer(classifier(), arguments(), bl.Collator(), compute_metrics=lambda _: 1 / 0)
    output = trainer.predict(token_rows(LENGTHS))
    assert (output.predictions.shape, output.label_ids) == ((23, 3), None)
    assert "test_loss" not in output.metrics
    assert "eval_loss" not in trainer.evaluate([])


@pytest.mark.parametrize(
    "collator",
    [
        bl.Collator(objective=bl.CausalLM()),
        bl.Collator(pack=True),
        tf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
        tf.DataCollatorWithFlattening(),
    ],
    ids=["padded", "packed", "stock", "flattening"],
)
def test_a_causal_loss(collator):
    model, rows = tiny("llama", "ForCausalLM"), token_rows(LENGTHS)
    if getattr(collator, "packing", None):
        skip_unless_packs(model)
    trainer = Trainer(model, arguments(), collator, max_tokens=64)
    expected = loss_alone(model, [{**row, "labels": row["input_ids"]} for row in rows], shift=1)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-6)
    output = trainer.predict(rows)
    assert output.metrics["test_loss"] == pytest.approx(expected, rel=1e-6)
    assert output.predictions.shape[:2] == output.label_ids.shape == (23, max(LENGTHS))
    assert_close(output.results[7]["logits"], alone(model, rows[7]).logits[0])


def test_the_stock_masking_collator_gives_a_loss_that_repeats():
    model, rows, collator = (
        tiny("bert", "ForMaskedLM"),
        token_rows(LENGTHS),
        tf.DataCollatorForLanguageModeling(TOKENIZER),
    )
    losses = [
        Trainer(model, arguments(per_device_eval_batch_size=size, seed=size), collator).evaluate(rows)["eval_loss"]
        for size in (2, 9)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_multiple_choice_with_the_stock_collator():
    model, rng = tiny("bert", "ForMultipleChoice"), np.random.default_rng(0)
    rows = [{"input_ids": rng.integers(5, 50, (3, n)).tolist(), "label": n % 3} for n in LENGTHS]
    rows = [{**row, "attention_mask": np.ones_like(row["input_ids"]).tolist()} for row in rows]
    output = Trainer(model, arguments(), tf.DataCollatorForMultipleChoice(TOKENIZER)).predict(rows)
    assert_close(torch.from_numpy(output.predictions), torch.cat([alone(model, row).logits for row in rows]))


def test_label_smoothing():
    model, rows = tagger(), token_rows(LENGTHS, labels=tags)
    logits = torch.cat([alone(model, row).logits[0] for row in rows])
    labels = torch.tensor([label for row in rows for label in row["labels"]])
    found = Trainer(model, arguments(label_smoothing_factor=0.2), bl.Collator()).evaluate(rows)["eval_loss"]
    assert found == pytest.approx(float(functional.cross_entropy(logits, labels, label_smoothing=0.2)), rel=1e-5)


def test_a_subclasses_own_loss():
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, weight = inputs.pop("labels"), inputs.pop("weight")
            outputs = model(**inputs)
            loss = (functional.cross_entropy(outputs.logits, labels, reduction="none") * weight).mean()
            return (loss, outputs) if return_outputs else loss

    model, rows = classifier(), token_rows(LENGTHS, label=a_class)
    weighted = [{**row, "weight": n / 4} for n, row in enumerate(rows)]
    trainer = Weighted(model, arguments(remove_unused_columns=False), bl.Collator())
    found = trainer.evaluate(weighted)["eval_loss"]
    assert trainer.results.stats["batching"] == "padded"
    assert found == pytest.approx(np.mean([loss_alone(model, [row]) * n / 4 for n, row in enumerate(rows)]), rel=1e-6)


def test_a_collator_that_tokenises():
    def collate(rows):
        return {**TOKENIZER([row["text"] for row in rows], padding=True, return_tensors="pt")}

    model, rows = classifier(), [{"text": "ab " * n} for n in (4, 1, 9, 2)]
    output = Trainer(model, arguments(remove_unused_columns=False), collate).predict(rows)
    expected = torch.cat([alone(model, dict(TOKENIZER(row["text"]))).logits for row in rows])
    assert_close(torch.from_numpy(output.predictions), expected)
    assert output.results.column("text") == [row["text"] for row in rows]


def test_mixed_precision():
    model, rows = classifier(), token_rows(LENGTHS, label=a_class)
    expected = loss_alone(model, rows)
    output = Trainer(model, arguments(bf16=True), bl.Collator()).predict(rows)
    assert output.predictions.dtype == np.float32
    assert output.metrics["test_loss"] == pytest.approx(expected, rel=0.05)
    assert output.metrics["test_loss"] != pytest.approx(expected, rel=1e-6)


def test_a_bad_row_is_named():
    rows = token_rows(LENGTHS, label=a_class)
    rows[17]["input_ids"][0] = 9999
    with pytest.raises(bl.BatchError) as caught:
        Trainer(classifier(), arguments(), bl.Collator()).evaluate(rows)
    assert caught.value.row == 17


def test_a_loader_of_the_users_own_is_left_to_the_stock_loop():
    class Halved(Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return torch.utils.data.DataLoader(eval_dataset, sampler=[0], collate_fn=self.data_collator)

    model, rows = classifier(), token_rows(LENGTHS, label=a_class)
    with pytest.warns(bl.BatchWarning, match="left to the stock loop"):
        found = Halved(model, arguments(), bl.Collator()).evaluate(rows)["eval_loss"]
    assert found == pytest.approx(loss_alone(model, rows[:1]), rel=1e-6)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match=r"class Late\(TrainerMixin"):

        class Late(tf.Trainer, TrainerMixin):
            pass


def test_columns_named_as_the_parts_of_a_prediction_are_only_carried():
    rows = [{**row, "inputs": "a text", "losses": 3, "loss": "none"} for row in token_rows(LENGTHS, label=a_class)]
    seen = []
    Trainer(classifier(), arguments(), bl.Collator(), compute_metrics=lambda p: seen.append(p) or {}).evaluate(rows)
    assert (seen[0].inputs, seen[0].losses, seen[0].results[0]["inputs"]) == (None, None, "a text")


PADDING = tf.DataCollatorWithPadding(TOKENIZER)


class SwapsCollator:
    def get_eval_dataloader(self, eval_dataset=None):
        own, self.data_collator = self.data_collator, lambda rows: PADDING([{**row, "input_ids": [7]} for row in rows])
        loader, self.data_collator = super().get_eval_dataloader(eval_dataset), own
        return loader


class PreparesInputs:
    def _prepare_inputs(self, inputs):
        return {**inputs, "token_type_ids": torch.ones_like(inputs["input_ids"])}


class ReadsText:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        factor = len(inputs.pop("title")[0].split())
        outputs = model(**inputs)
        return outputs.loss * factor, outputs


class Samples:
    def _get_eval_sampler(self, eval_dataset):
        return [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*(one at a time|stock loop)")
@pytest.mark.parametrize("change", [SwapsCollator, PreparesInputs, ReadsText, Samples])
def test_a_subclasses_changes_give_what_they_give_in_the_stock_trainer_one_row_at_a_time(change):
    def collate(rows):
        titles = {"title": [row["title"] for row in rows]} if change is ReadsText else {}
        return {**PADDING([{"input_ids": row["input_ids"], "label": int(row["labels"])} for row in rows]), **titles}

    rows = [
        {"input_ids": row["input_ids"], "labels": str(row["label"]), "title": "a b"}
        for row in token_rows(LENGTHS, label=a_class)
    ]
    if change is SwapsCollator:
        rows = token_rows(LENGTHS, label=a_class)
    stock, ours = (
        type("Changed", (change, kind), {})(
            classifier(), options, collate, compute_metrics=lambda _: {"ran": 1}
        ).evaluate(rows)
        for kind, size in ((tf.Trainer, 1), (Trainer, 1 if change is Samples else 6))
        for options in [arguments(remove_unused_columns=False, per_device_eval_batch_size=size)]
    )
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], rel=1e-5)
    assert ours["eval_ran"] == 1


@pytest.mark.parametrize("lengths", [LENGTHS, [4] * 5])
def test_tokens_that_a_collator_adds_reach_the_model(lengths):
    def ended(row):
        return {name: [*values, 1 if name == "attention_mask" else 2] for name, values in row.items()}

    model, rows = tiny("llama", "ForCausalLM"), token_rows(lengths, attention_mask=lambda _, n: [1] * n)
    rows, stock = [{**row, "labels": row["input_ids"]} for row in rows], tf.DataCollatorForSeq2Seq(TOKENIZER)
    output = Trainer(model, arguments(), lambda rows: stock(list(map(ended, rows)))).predict(rows)
    assert output.metrics["test_loss"] == pytest.approx(loss_alone(model, list(map(ended, rows)), 1), rel=1e-6)
    assert_close(output.results[2]["logits"], alone(model, ended(rows[2])).logits[0])


def test_a_decoders_inputs_made_from_labels_padded_on_the_left():
    model, rows = tiny("t5", "ForSeq2SeqLM"), token_rows(LENGTHS, labels=a_target)
    collator = tf.DataCollatorForSeq2Seq(word_tokenizer(padding_side="left"), model)
    found = Trainer(model, arguments(), collator).evaluate(rows)["eval_loss"]
    assert found == pytest.approx(loss_alone(model, rows), rel=1e-6)


@pytest.mark.parametrize("by_batch", [False, True])
def test_a_model_that_sees_its_padding_gives_the_metrics_each_rows_own_logits(by_batch):
    def compute_metrics(prediction, compute_result=True):
        seen.append(torch.as_tensor(prediction.predictions))
        return {}

    model, rows, seen = tiny("fnet", "ForSequenceClassification", num_labels=3), token_rows(LENGTHS, label=a_class), []
    options = arguments(batch_eval_metrics=by_batch, per_device_eval_batch_size=4)
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        found = Trainer(model, options, bl.Collator(), compute_metrics=compute_metrics).evaluate(rows)
    assert_close(torch.cat(seen), torch.cat([alone(model, row).logits for row in rows]))
    assert found["eval_loss"] == pytest.approx(loss_alone(model, rows), rel=1e-5)
