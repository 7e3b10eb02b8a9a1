"""The options that a trainer shares with `evaluate`, and losses that need more than the logits."""

import datasets
import pytest
import torch
import transformers as tf
from torch.nn import functional

import batchloom as bl
from batchloom.hf import Seq2SeqTrainer, Trainer, TrainerMixin
from tests.hosts.test_trainer_ranks import on_two
from tests.hosts.trainers import arguments, loss_alone
from tests.other_collators import clip, clip_rows, stacked
from tests.support import a_class, a_target, alone, assert_close, random_lengths, tiny, token_rows

LENGTHS = random_lengths(11)
ROWS = token_rows(LENGTHS, labels=a_class)


def classifier(family="bert"):
    return tiny(family, "ForSequenceClassification", num_labels=3)


def _contrastive_losses(max_tokens=None):
    options = arguments(per_device_eval_batch_size=3, remove_unused_columns=False)
    stock = tf.Trainer(clip(), options, stacked).evaluate(clip_rows(11))["eval_loss"]
    with pytest.warns(bl.BatchWarning, match="depends on the batch"):
        return stock, Trainer(clip(), options, stacked, max_tokens=max_tokens).evaluate(clip_rows(11))["eval_loss"]


@pytest.mark.parametrize(("ranks", "max_tokens"), [(1, None), (1, 6), (2, None)])
def test_a_contrastive_loss_is_the_stock_trainers(ranks, max_tokens):
    for stock, ours in on_two(_contrastive_losses) if ranks == 2 else [_contrastive_losses(max_tokens)]:
        assert ours == stock > 0.5


def test_a_subclasses_class_weights_run_in_batches():
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            loss = functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 5.0, 0.2]), label_smoothing=0.1)
            return (loss, outputs) if return_outputs else loss

    trainer = Weighted(model := classifier(), arguments(), bl.Collator())
    with torch.no_grad():
        losses = [trainer.compute_loss(model, dict(bl.collate([row]))) for row in ROWS]
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(float(sum(losses)) / len(ROWS), rel=1e-5)
    assert trainer.results.stats["batches"] == 2


def test_loss_gets_the_models_outputs():
    def loss(outputs, batch):
        return outputs.logits.gather(1, batch["labels"][:, None])[:, 0], 1

    model = classifier()
    expected = sum(float(alone(model, row).logits[0, row["labels"]]) for row in ROWS) / len(ROWS)
    assert Trainer(model, arguments(), bl.Collator(), loss=loss).evaluate(ROWS)["eval_loss"] == pytest.approx(expected)
    assert "eval_loss" not in Trainer(model, arguments(), bl.Collator(), loss=False).evaluate(ROWS)


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_keep_adds_to_the_results_and_not_to_the_predictions(call):
    model, rows = classifier(), datasets.Dataset.from_list([{**row, "id": n} for n, row in enumerate(ROWS)])
    trainer = Trainer(model, arguments(), bl.Collator(), keep=["loss", "hidden_states.-1", "id"])
    output = getattr(trainer, call)(rows)
    expected = [alone(model, row, output_hidden_states=True) for row in ROWS]
    assert_close(trainer.results.padded("loss"), torch.stack([row.loss for row in expected]))
    assert_close(trainer.results.column("hidden_states.-1"), [row.hidden_states[-1][0] for row in expected])
    assert trainer.results.column("id") == list(range(len(ROWS)))
    assert call == "evaluate" or output.predictions.shape == (len(ROWS), 3)


def test_a_rows_loss_is_kept_beside_its_generated_tokens():
    model, rows = tiny("t5", "ForSeq2SeqLM"), token_rows([3, 6, 4], labels=a_target)
    options = arguments(kind=tf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=4)
    results = Seq2SeqTrainer(model, options, bl.Collator(), keep="loss").predict(rows).results
    assert_close(results.padded("loss"), torch.stack([alone(model, row).loss for row in rows]))


def test_axes_keep_an_output_that_follows_no_input_in_batches():
    model, rows = tiny("bert", "ForTokenClassification"), token_rows(LENGTHS)
    axes = {"predictions": ("row", lambda batch: (batch["attention_mask"].sum(1) + 1) // 2, None)}
    trainer = Trainer(
        model, arguments(), bl.Collator(), preprocess_logits_for_metrics=lambda x, _: x[:, ::2], axes=axes
    )
    results = trainer.predict(rows).results
    assert_close(results.column("predictions"), [alone(model, row).logits[0, ::2] for row in rows])
    assert results.stats["batches"] == 2


def test_check_false_keeps_the_padding():
    model = classifier("fnet")
    trainer = Trainer(model, arguments(), bl.Collator(), check=False)
    assert trainer.evaluate(ROWS)["eval_loss"] != pytest.approx(loss_alone(model, ROWS), rel=1e-3)
    assert trainer.results.stats["batching"] == "padded"


@pytest.mark.parametrize("lengths", ["seconds", lambda row: row["seconds"]], ids=["a column", "a function"])
def test_lengths_measure_rows_by_a_column_that_the_model_does_not_take(lengths):
    rows = datasets.Dataset.from_list([{**row, "seconds": 100} for row in ROWS])
    trainer = Trainer(classifier(), arguments(), bl.Collator(), train_dataset=rows, max_tokens=200, lengths=lengths)
    assert sorted(batch.num_rows for batch in trainer.get_train_dataloader()) == [1, 2, 2, 2, 2, 2]
    trainer.evaluate(rows)
    assert trainer.results.stats["batches"] == 6


def test_an_option_that_the_other_base_has_stays_its_own():
    class WithLoss(tf.Trainer):
        def __init__(self, *args, loss=None, **options):
            super().__init__(*args, **options)
            self.loss = loss

    class Mixed(TrainerMixin, WithLoss):
        pass

    trainer = Mixed(model := classifier(), arguments(), bl.Collator(), loss="theirs")
    assert trainer.loss == "theirs"
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(loss_alone(model, ROWS), rel=1e-5)


def test_advice_names_the_trainers_own_arguments():
    model = tiny("gpt2", "ForSequenceClassification", num_labels=3, pad_token_id=None)
    with pytest.raises(bl.BatchError, match="pass per_device_eval_batch_size=1"):
        Trainer(model, arguments(), bl.Collator()).evaluate(ROWS)


def test_a_chats_user_turns_are_not_trained_on():
    rows = token_rows([5, 3], assistant_masks=lambda _, n: [0] * (n - 1) + [1])
    collator, data = bl.Collator(objective=bl.CausalLM()), datasets.Dataset.from_list(rows)
    (batch,) = Trainer(tiny("llama", "ForCausalLM"), arguments(), collator, data).get_train_dataloader()
    assert sorted(batch["labels"][batch["labels"] != -100].tolist()) == sorted(row["input_ids"][-1] for row in rows)
