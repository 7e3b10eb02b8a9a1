import os
import time
from unittest import mock

import pytest
import torch
import transformers as tf

import batchloom as bl
from batchloom.hf import Seq2SeqTrainer, Trainer, TrainerMixin
from tests.distributed.ranks import on_ranks, refusal
from tests.hosts import test_trainer_generation as generation
from tests.hosts.test_trainer_training import CASES, ROWS, TOKENIZER, classifier, trained
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, weights, without_dropout
from tests.support import alone, assert_close


def launched(rank, function, *args):
    """With what a launcher would have set. The process group exists already."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    return function(*args)


def on_two(function, *args):
    return on_ranks(2, launched, function, *args)


def _predict(count, batch_metrics):
    calls = []

    def compute_metrics(prediction, compute_result=True):
        calls.extend(prediction.results.column("id"))
        return {"ids": list(calls)}

    options = arguments(per_device_eval_batch_size=2, batch_eval_metrics=batch_metrics)
    trainer = Trainer(classifier(), options, tf.DataCollatorWithPadding(TOKENIZER), compute_metrics=compute_metrics)
    assert trainer.args.world_size == 2
    return tuple(trainer.predict([{**row, "id": f"r{n}"} for n, row in enumerate(ROWS[:count])]))


@pytest.mark.parametrize(("count", "batch_metrics"), [(1, False), (21, False), (21, True)])
def test_both_ranks_get_every_row_once_in_order(count, batch_metrics):
    model, rows = classifier(), ROWS[:count]
    for predictions, _, metrics in on_two(_predict, count, batch_metrics):
        assert_close(torch.from_numpy(predictions), torch.cat([alone(model, row).logits for row in rows]))
        assert metrics["test_loss"] == pytest.approx(loss_alone(model, rows), rel=1e-6)
        assert metrics["test_ids"] == [f"r{n}" for n in range(count)]


def _as_on_xla(case, count):
    make, rows, collator, _ = CASES[case]
    trainer = Trainer(make(), arguments(per_device_eval_batch_size=4), collator)
    with mock.patch("batchloom.hf.trainer.uses_xla"), pytest.warns(bl.BatchWarning, match="one row at a time"):
        return trainer.evaluate(rows[:count])["eval_loss"]


@pytest.mark.parametrize("case", CASES)
def test_the_way_taken_on_xla_gives_the_loss_of_the_rows_alone(case):
    make, rows, _, shift = CASES[case]
    losses = [_as_on_xla(case, 7), *on_two(_as_on_xla, case, 7)]
    assert losses == pytest.approx([loss_alone(make(), rows[:7], shift)] * 3, rel=1e-5)


def test_on_xla_the_collator_still_gets_the_columns_that_it_reads():
    make, _, collator, _ = CASES["causal"]
    rows = [{"input_ids": [5, 6, 7, 8, 9][:n], "completion_mask": [0, 0, 1, 1, 1][:n]} for n in (3, 5, 4)]
    with mock.patch("batchloom.hf.trainer.uses_xla"), pytest.warns(bl.BatchWarning, match="one row at a time"):
        loss = Trainer(make(), arguments(), collator).evaluate(rows)["eval_loss"]
    labelled = [{"input_ids": row["input_ids"], "labels": [-100, -100, *row["input_ids"][2:]]} for row in rows]
    assert loss == pytest.approx(loss_alone(make(), labelled, 1), rel=1e-5)


def _generate():
    trainer = Seq2SeqTrainer(generation.ending_model("bart", "ForSeq2SeqLM"), generation.generating(), bl.Collator())
    return trainer.predict(generation.ROWS, max_new_tokens=6).predictions


def test_generation():
    for predictions in on_two(_generate):
        model = generation.ending_model("bart", "ForSeq2SeqLM")
        generation.assert_rows(predictions, model, generation.ROWS, max_new_tokens=6)


def _one_step(case, count):
    make, rows, collator, _ = CASES[case]
    options = arguments(gradient_accumulation_steps=64, **ONE_STEP)
    return trained(Trainer, without_dropout(make()), options, collator, rows[:count], max_tokens=24)


@pytest.mark.parametrize(("case", "count"), [("tags", 23), ("causal", 22), ("classes", 1)])
def test_a_step_weighs_every_token_of_both_ranks_equally(case, count):
    make, rows, _, shift = CASES[case]
    for found in on_two(_one_step, case, count):
        assert_close(found, after_one_step(without_dropout(make()), rows[:count], shift))


def _stock_and_ours():
    options = {"per_device_train_batch_size": 3, "num_train_epochs": 1, "eval_strategy": "steps", "eval_steps": 2}
    return [
        trained(kind, classifier(), arguments(**options), bl.Collator(), ROWS, eval_dataset=ROWS)
        for kind in (tf.Trainer, Trainer)
    ]


def test_the_same_batches_give_the_stock_weights():
    for stock, ours in on_two(_stock_and_ours):
        assert torch.equal(stock, ours)


def _with_unlike_ranks(kind, max_tokens):
    rank, model = torch.distributed.get_rank(), classifier()
    rows = ROWS[::-1] if rank and kind == "order" else ROWS
    options = arguments(seed=42 + rank * (kind == "seed"), max_steps=1)
    trainer = Trainer(model, options, bl.Collator(), train_dataset=rows, eval_dataset=rows, max_tokens=max_tokens)
    model.classifier.bias.data += rank
    calls = {"seed": [trainer.train], "order": [trainer.train, trainer.evaluate], "weights": [trainer.evaluate]}
    return [str(refusal(call)) for call in calls[kind]]


@pytest.mark.parametrize("max_tokens", [None, 40])
@pytest.mark.parametrize("kind", ["seed", "order", "weights"])
def test_ranks_that_would_lose_rows_or_mix_results_are_refused(kind, max_tokens):
    assert all(kind in message for messages in on_two(_with_unlike_ranks, kind, max_tokens) for message in messages)


def _resume(folder):
    # transformers 4 loads a CPU rank's optimiser to "cpu:0", which torch does not know.
    torch.serialization.register_package(99, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
    options["eval_steps"] = 1
    return [
        trained(
            Trainer,
            classifier(),
            arguments(folder, **options),
            bl.Collator(),
            ROWS,
            resume,
            eval_dataset=ROWS,
            max_tokens=40,
        )
        for resume in (None, str(folder / "checkpoint-6"))
    ]


def test_resuming_in_the_second_epoch(tmp_path):
    for unbroken, resumed in on_two(_resume, tmp_path):
        assert 6 < len(list(tmp_path.glob("checkpoint-*"))) < 12
        assert torch.equal(unbroken, resumed)


class SlowToSave(tf.Trainer):
    def _save(self, *args, **kwargs):
        time.sleep(0.1)  # Only the first rank saves, so the other is ahead.
        super()._save(*args, **kwargs)


def _stop_early(folder, scores):
    scores, snapshots, model = iter(scores), [], classifier()
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 5}
    trainer = type("Ours", (TrainerMixin, SlowToSave), {})(
        model,
        arguments(folder, load_best_model_at_end=True, metric_for_best_model="score", **options),
        bl.Collator(),
        train_dataset=ROWS,
        eval_dataset=ROWS,
        compute_metrics=lambda _: snapshots.append(weights(model)) or {"score": next(scores)},
        callbacks=[tf.EarlyStoppingCallback(2)],
        max_tokens=40,
    )
    trainer.train()
    return weights(model), snapshots


@pytest.mark.parametrize("scores", [[0.1, 0.9, 0.2, 0.3], [0.1, 0.2, 0.3, 0.2, 0.9]], ids=["early", "last"])
def test_early_stopping_and_the_best_model(tmp_path, scores):
    for found, snapshots in on_two(_stop_early, tmp_path, scores):
        assert len(snapshots) == len(scores)
        assert torch.equal(found, snapshots[scores.index(0.9)])


def _gathering_subclass():
    class Gathering(tf.Trainer):
        """As trl's trainers do, it gathers in every step and logs means of its own."""

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.widths.append(float(self.accelerator.gather_for_metrics(inputs["attention_mask"].sum()).sum()))
            return super().compute_loss(model, inputs, *args, **kwargs)

        def log(self, logs, *args):
            logs["eval_tokens"] = sum(self.widths)
            super().log(logs, *args)

    class Ours(TrainerMixin, Gathering):
        widths = []  # noqa: RUF012

    return Ours(classifier(), arguments(), bl.Collator(), max_tokens=40).evaluate(ROWS[:9])


def test_a_subclass_that_gathers_in_its_step():
    first, second = on_two(_gathering_subclass)
    assert first["eval_loss"] == pytest.approx(loss_alone(classifier(), ROWS[:9]), rel=1e-6)
    assert first["eval_tokens"] == second["eval_tokens"]


def _evaluate_then_train():
    make, rows, collator, _ = CASES["classes"]
    model, options = without_dropout(make()), arguments(gradient_accumulation_steps=64, **ONE_STEP)
    trainer = Trainer(model, options, collator, train_dataset=rows, max_tokens=24)
    trainer.evaluate(rows)
    trainer.train()
    return weights(model)


def test_ranks_still_train_together_after_an_evaluation():
    for found in on_two(_evaluate_then_train):
        assert_close(found, after_one_step(without_dropout(classifier()), ROWS))


def _in_mixed_precision():
    return Trainer(classifier(), arguments(bf16=True), bl.Collator()).evaluate(ROWS)["eval_loss"]


def test_mixed_precision():
    for loss in on_two(_in_mixed_precision):
        assert loss == pytest.approx(loss_alone(classifier(), ROWS), rel=0.05)
        assert loss != pytest.approx(loss_alone(classifier(), ROWS), rel=1e-6)
