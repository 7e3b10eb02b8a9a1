import datasets
import pytest
import torch
import transformers as tf

import batchloom as bl
from batchloom.hf import Trainer, TrainerMixin
from tests.hosts.trainers import (
    ONE_STEP,
    after_one_step,
    arguments,
    loss_alone,
    skip_unless_packs,
    weights,
    without_dropout,
)
from tests.support import a_class, a_target, assert_close, random_lengths, tags, tiny, token_rows, word_tokenizer

TOKENIZER = word_tokenizer()
LENGTHS = random_lengths(22)
ROWS = token_rows(LENGTHS, label=a_class)
CAUSAL_ROWS = [{**row, "labels": row["input_ids"]} for row in token_rows(LENGTHS)]


def classifier():
    return tiny("bert", "ForSequenceClassification", num_labels=3)


def trained(kind, model, options, collator, rows, resume=None, **more):
    trainer = kind(model, options, collator, train_dataset=rows, **more)
    trainer.train(resume)
    return weights(model)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("source", [list, datasets.Dataset.from_list])
def test_the_same_batches_give_the_stock_weights_with_dropout_and_evaluation_between(source):
    rows = source([{**row, "id": n, "text": "a"} for n, row in enumerate(ROWS)])
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "eval_strategy": "steps"}
    found = [
        trained(
            kind,
            classifier(),
            arguments(num_train_epochs=2, eval_steps=2, **options),
            collator,
            rows,
            eval_dataset=rows,
        )
        for kind in (tf.Trainer, Trainer)
        for collator in (tf.DataCollatorWithPadding(TOKENIZER), bl.Collator(TOKENIZER))
    ]
    assert not torch.equal(found[0], weights(classifier()))
    assert all(torch.equal(found[0], other) for other in found[1:])


CASES = {
    "classes": (classifier, ROWS, bl.Collator(), 0),
    "tags": (
        lambda: tiny("bert", "ForTokenClassification", num_labels=3),
        [*token_rows(LENGTHS, labels=tags), {"input_ids": [7] * 40, "labels": [-100] * 40}],
        tf.DataCollatorForTokenClassification(TOKENIZER),
        0,
    ),
    "causal": (lambda: tiny("gpt2", "ForCausalLM"), CAUSAL_ROWS, bl.Collator(objective=bl.CausalLM()), 1),
    "stock causal": (lambda: tiny("llama", "ForCausalLM"), CAUSAL_ROWS, tf.DataCollatorForSeq2Seq(TOKENIZER), 1),
    "other labels": (
        lambda: tiny("llama", "ForCausalLM"),
        token_rows(LENGTHS, labels=lambda rng, n: [rng.randrange(5, 60) for _ in range(n)]),
        tf.DataCollatorForSeq2Seq(TOKENIZER),
        1,
    ),
    "copying": (lambda: tiny("bert", "ForMaskedLM"), CAUSAL_ROWS, bl.Collator(), 0),
    "packed": (lambda: tiny("llama", "ForCausalLM"), CAUSAL_ROWS, bl.Collator(pack=True), 1),
    "seq2seq": (
        lambda: tiny("t5", "ForSeq2SeqLM"),
        token_rows(LENGTHS, labels=a_target),
        bl.Collator(objective=bl.Seq2Seq()),
        0,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_weighs_every_token_equally(case):
    make, rows, collator, shift = CASES[case]
    if case == "packed":
        skip_unless_packs(make())
    model, options = without_dropout(make()), arguments(gradient_accumulation_steps=64, **ONE_STEP)
    trainer = Trainer(model, options, collator, train_dataset=rows, max_tokens=40)
    assert 4 < len(trainer.get_train_dataloader()) < 64
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss_alone(make(), rows, shift), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss_alone(make(), rows, shift), rel=1e-5)
    assert_close(weights(model), after_one_step(without_dropout(make()), rows, shift))


def test_packs_of_a_fixed_number_of_rows_weigh_every_token_equally():
    make, rows = CASES["packed"][:2]
    skip_unless_packs(make())
    options = arguments(per_device_train_batch_size=2, gradient_accumulation_steps=11, **ONE_STEP)
    assert_close(trained(Trainer, make(), options, bl.Collator(pack=True), rows), after_one_step(make(), rows, 1))


def test_a_loss_function_of_the_users_own_is_weighed_too():
    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    options = arguments(gradient_accumulation_steps=64, **ONE_STEP)
    found = trained(
        Trainer, without_dropout(classifier()), options, bl.Collator(), ROWS, compute_loss_func=loss, max_tokens=40
    )
    assert_close(found, after_one_step(without_dropout(classifier()), ROWS))


@pytest.mark.parametrize("max_tokens", [None, 1000])
@pytest.mark.parametrize("source", [list, datasets.Dataset.from_list, Stream])
def test_a_column_that_only_the_objective_reads_is_not_removed(source, max_tokens):
    rows = token_rows(LENGTHS, completion_mask=lambda _, n: [int(place >= n // 2) for place in range(n)])
    labelled = [
        {"input_ids": ids, "labels": [id_ if on else -100 for id_, on in zip(ids, row["completion_mask"], strict=True)]}
        for row in rows
        for ids in [row["input_ids"]]
    ]
    rows = [{**row, "odd": None if n % 2 else [0.5] * n} for n, row in enumerate(rows)]
    model, collator = tiny("llama", "ForCausalLM"), bl.Collator(objective=bl.CausalLM())
    options = arguments(per_device_train_batch_size=64, **ONE_STEP)
    trainer = Trainer(model, options, collator, train_dataset=source(rows), max_tokens=max_tokens)
    assert trainer.evaluate(source(rows))["eval_loss"] == pytest.approx(loss_alone(model, labelled, 1), rel=1e-6)
    trainer.train()
    assert_close(weights(model), after_one_step(tiny("llama", "ForCausalLM"), labelled, 1))


@pytest.mark.parametrize(("max_tokens", "workers"), [(None, 0), (48, 0), (48, 2)])
def test_resuming_in_the_middle_of_an_epoch_gives_the_same_weights(tmp_path, max_tokens, workers):
    collator, rows = bl.Collator(TOKENIZER, objective=bl.MaskedLM(0.4, seed=1)), token_rows(LENGTHS)
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 3, "dataloader_num_workers": workers}
    options |= {"save_strategy": "steps", "save_steps": 1, "dataloader_persistent_workers": bool(workers)}

    def run(resume):
        model = tiny("bert", "ForMaskedLM")
        return trained(Trainer, model, arguments(tmp_path, **options), collator, rows, resume, max_tokens=max_tokens)

    unbroken, steps = run(None), len(list(tmp_path.glob("checkpoint-*")))
    for step in [steps // 3 + 2, *([] if workers else [2, steps // 3])]:
        assert torch.equal(run(str(tmp_path / f"checkpoint-{step}")), unbroken), step


def test_each_epoch_has_every_row_once_in_another_order_with_other_masks():
    seen, model = [], tiny("bert", "ForMaskedLM")
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
    collator = bl.Collator(TOKENIZER, objective=bl.MaskedLM(0.5, seed=1))
    trained(Trainer, model, arguments(num_train_epochs=2), collator, token_rows(range(4, 20)), max_tokens=40)
    assert all(inputs["input_ids"].numel() <= 40 for inputs in seen)
    rows = [
        (int(m.sum()), y[m == 1].tolist()) for x in seen for m, y in zip(x["attention_mask"], x["labels"], strict=True)
    ]
    first, second = dict(rows[:16]), dict(rows[16:])
    assert sorted(first) == sorted(second) == list(range(4, 20))
    assert list(first) != list(second)
    assert first != second


def test_resuming_with_other_batches_is_refused_or_warned_of(tmp_path):
    options = arguments(tmp_path, save_strategy="steps", save_steps=2, max_steps=3, save_total_limit=2)
    trained(Trainer, classifier(), options, bl.Collator(), ROWS, max_tokens=40)
    with pytest.raises(bl.BatchError, match="max_tokens was 40 and is 64"):
        trained(Trainer, classifier(), options, bl.Collator(), ROWS, True, max_tokens=64)
    with pytest.warns(bl.BatchWarning, match="trained with max_tokens="):
        trained(Trainer, classifier(), options, bl.Collator(), ROWS, True)


def test_early_stopping_and_the_best_model(tmp_path):
    scores, snapshots, model = iter([0.1, 0.9, 0.2, 0.3]), [], classifier()
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = Trainer(
        model,
        arguments(tmp_path, load_best_model_at_end=True, metric_for_best_model="score", max_steps=9, **options),
        bl.Collator(),
        train_dataset=ROWS,
        eval_dataset=ROWS,
        compute_metrics=lambda _: snapshots.append(weights(model)) or {"score": next(scores)},
        callbacks=[tf.EarlyStoppingCallback(2)],
        max_tokens=40,
    )
    assert trainer.train().global_step == 4
    assert torch.equal(weights(model), snapshots[1])


def test_a_model_that_joins_packed_rows_is_refused_before_training():
    trainer = Trainer(tiny("distilbert", "ForMaskedLM"), arguments(), bl.Collator(pack=True), train_dataset=CAUSAL_ROWS)
    with pytest.raises(bl.BatchError, match="pack=True cannot be used"):
        trainer.train()


def test_validation_masks_stay_the_same_while_training_masks_change():
    rows, collator = token_rows(LENGTHS), bl.Collator(TOKENIZER, objective=bl.MaskedLM(0.4, seed=1))
    options = arguments(learning_rate=0.0, num_train_epochs=3, eval_strategy="epoch")
    trainer = Trainer(tiny("bert", "ForMaskedLM"), options, collator, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert losses == [losses[0]] * 3


def test_a_plain_module_is_not_given_a_mask_that_it_cannot_take():
    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(60, 3, padding_idx=0)

        def forward(self, input_ids, labels):
            logits = self.embed(input_ids).sum(1)
            return torch.nn.functional.cross_entropy(logits, labels), logits

    model = Bag()
    trainer = Trainer(model, arguments(learning_rate=0.1), bl.Collator(), train_dataset=ROWS, max_tokens=40)
    before = trainer.evaluate(ROWS)["eval_loss"]
    trainer.train()
    output = trainer.predict(ROWS)
    assert output.metrics["test_loss"] < before
    assert_close(torch.from_numpy(output.predictions[5]), model.embed.weight[ROWS[5]["input_ids"]].sum(0))


def own_loader(self):
    return torch.utils.data.DataLoader([ROWS[0]] * 4, 2, collate_fn=self.data_collator)


@pytest.mark.parametrize(
    "kind",
    [
        type("Below", (TrainerMixin, type("Own", (tf.Trainer,), {"get_train_dataloader": own_loader})), {}),
        type("Above", (Trainer,), {"get_train_dataloader": own_loader}),
        type("Sampling", (Trainer,), {"_get_train_sampler": lambda *_: [0, 0, 0, 0]}),
    ],
)
def test_a_budget_is_refused_where_a_subclass_makes_its_own_training_batches(kind):
    with pytest.raises(bl.BatchError, match="makes its own training batches"):
        kind(classifier(), arguments(), bl.Collator(), train_dataset=ROWS, max_tokens=40).train()


def test_a_budget_counts_the_padding_of_a_stock_collator_with_a_fixed_width():
    collator = tf.DataCollatorWithPadding(TOKENIZER, padding="max_length", max_length=32)
    loader = Trainer(classifier(), arguments(), collator, train_dataset=ROWS, max_tokens=64).get_train_dataloader()
    assert {tuple(batch["input_ids"].shape) for batch in loader} == {(2, 32)}
