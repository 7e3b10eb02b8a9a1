import datasets
import pytest
import torch
from packaging.version import Version

import batchloom as bl
from batchloom.hf import TrainerMixin
from tests.hosts.test_trainer_ranks import on_two
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, weights
from tests.support import assert_close, random_lengths, tiny, token_rows, word_tokenizer

trl = pytest.importorskip("trl")
# In older trl the default loss is computed in chunks that mix rows, which are then evaluated one at a time.
BY_ROWS = {"loss_type": "nll"} if Version(trl.__version__) < Version("1.20") else {}
ROWS = [{**row, "labels": row["input_ids"]} for row in token_rows([n + 1 for n in random_lengths(15)])]


class Tuner(TrainerMixin, trl.SFTTrainer):
    pass


def _fine_tune():
    model, rows = tiny("llama", "ForCausalLM"), datasets.Dataset.from_list(ROWS)
    options = arguments(kind=trl.SFTConfig, bf16=False, gradient_accumulation_steps=64, **ONE_STEP, **BY_ROWS)
    tokenizer = word_tokenizer(eos_token="[SEP]")
    trainer = Tuner(model, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer, max_tokens=40)
    loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    return loss, weights(model)


@pytest.mark.parametrize("ranks", [1, 2])
def test_supervised_fine_tuning(ranks):
    for loss, found in on_two(_fine_tune) if ranks == 2 else [_fine_tune()]:
        assert loss == pytest.approx(loss_alone(tiny("llama", "ForCausalLM"), ROWS, 1), rel=1e-5)
        assert_close(found, after_one_step(tiny("llama", "ForCausalLM"), ROWS, 1))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_loss_alone_takes_one_pass_a_batch():
    model, tokenizer = tiny("llama", "ForCausalLM"), word_tokenizer(eos_token="[SEP]")
    rows, passes = datasets.Dataset.from_list(ROWS * 20), []
    options = arguments(kind=trl.SFTConfig, bf16=False, per_device_eval_batch_size=5, **BY_ROWS)
    trainer = Tuner(model, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    expected = loss_alone(model, ROWS, 1)
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.results.stats["batches"] == 60
    assert len(passes) < 90


@pytest.mark.filterwarnings("ignore:.*one at a time")  # Its collator joins a batch's packs into one row.
def test_its_own_packs_give_the_loss_of_the_rows_alone():
    rows = datasets.Dataset.from_list(ROWS)
    options = arguments(kind=trl.SFTConfig, bf16=False, packing=True, max_length=40, per_device_eval_batch_size=4)
    model, tokenizer = tiny("llama", "ForCausalLM"), word_tokenizer(eos_token="[SEP]")
    trainer = Tuner(model, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_alone(model, ROWS, 1), rel=1e-5)


def test_preference_pairs_are_evaluated_within_the_budget():
    class Preferences(TrainerMixin, trl.DPOTrainer):
        pass

    def evaluate(kind, size, **budget):
        model, reference = tiny("llama", "ForCausalLM"), tiny("llama", "ForCausalLM", initializer_range=0.2)
        options = arguments(kind=trl.DPOConfig, bf16=False, per_device_eval_batch_size=size)
        tokenizer, data = word_tokenizer(eos_token="[SEP]"), datasets.Dataset.from_list(rows)
        trainer = kind(
            model, reference, options, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **budget
        )
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
        return trainer.evaluate()["eval_loss"]

    sizes = []
    rows = [{"prompt": "a " * n, "chosen": "b " * (n % 5 + 1), "rejected": "c " * (21 - n)} for n in random_lengths(12)]
    with pytest.warns(bl.BatchWarning, match="stock loop, where batching can change results. It ran in batches of 2"):
        found = evaluate(Preferences, 8, max_tokens=128)
    assert 64 < max(sizes) <= 128
    assert found == pytest.approx(evaluate(trl.DPOTrainer, 1), rel=1e-4)


def test_preference_pairs_keep_to_the_budget():
    class Preferences(TrainerMixin, trl.DPOTrainer):
        def training_step(self, model, inputs, *args):
            shapes.append(inputs["input_ids"].shape)
            return super().training_step(model, inputs, *args)

    shapes, lengths = [], random_lengths(24)
    rows = [{"prompt": "a " * n, "chosen": "b " * (n % 5 + 1), "rejected": "c " * (21 - n)} for n in lengths]
    model, reference = (tiny("llama", "ForCausalLM") for _ in range(2))
    Preferences(
        model,
        reference,
        arguments(kind=trl.DPOConfig, bf16=False, num_train_epochs=1, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=word_tokenizer(eos_token="[SEP]"),
        max_tokens=128,
    ).train()
    assert 96 < max(shape.numel() for shape in shapes) <= 128
    assert sum(shape[0] for shape in shapes) == 2 * len(rows)


PAIRS = [{"prompt": "a " * n, "chosen": "b " * (n % 5 + 1), "rejected": "c " * (21 - n)} for n in random_lengths(9)]


def _preference_step(count, budget=None, stores=False):
    """One step over all pairs: by trl alone in one batch, or with the mixin in batches of unequal size."""
    model, reference = tiny("llama", "ForCausalLM"), tiny("llama", "ForCausalLM", initializer_range=0.2)
    sizes = {"per_device_train_batch_size": count, "gradient_accumulation_steps": 16 if budget else 1}
    logs = {"logging_strategy": "steps", "logging_steps": 1}
    options = arguments(kind=trl.DPOConfig, bf16=False, precompute_ref_log_probs=stores, **sizes, **logs, **ONE_STEP)
    kind = type("Preferences", (TrainerMixin, trl.DPOTrainer), {}) if budget else trl.DPOTrainer
    data = {"train_dataset": datasets.Dataset.from_list(PAIRS[:count]), **({"max_tokens": budget} if budget else {})}
    trainer = kind(model, reference, options, processing_class=word_tokenizer(eos_token="[SEP]"), **data)
    trainer.train()
    return trainer.state.log_history[0]["loss"], weights(model)


@pytest.mark.parametrize(("ranks", "count", "stores"), [(1, 9, False), (1, 9, True), (2, 9, False), (2, 1, False)])
def test_preference_pairs_under_a_budget_give_trls_own_loss_and_weights(ranks, count, stores):
    loss, expected = _preference_step(count)
    arguments = count, 160, stores
    for own, found in on_two(_preference_step, *arguments) if ranks == 2 else [_preference_step(*arguments)]:
        assert own == pytest.approx(loss, rel=1e-5)
        assert_close(found, expected)


@pytest.mark.parametrize("settings", [{"loss_type": "dft"}, {"packing": True, "max_length": 24}])
def test_fine_tuning_under_a_budget_gives_trls_own_loss_and_weights(settings):
    def step(kind, size, steps, **budget):
        model, sizes = tiny("llama", "ForCausalLM"), {"per_device_train_batch_size": size}
        options = arguments(
            kind=trl.SFTConfig, bf16=False, gradient_accumulation_steps=steps, **sizes, **settings, **ONE_STEP
        )
        tokenizer, data = word_tokenizer(eos_token="[SEP]"), datasets.Dataset.from_list(ROWS)
        trainer = kind(model, options, train_dataset=data, processing_class=tokenizer, **budget)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: positions.append(ids[0].numel()))
        return trainer.train().training_loss, weights(model)

    positions = []
    loss, found = step(Tuner, 1, 64, max_tokens=50)
    assert 25 < max(positions) <= 50
    own_loss, expected = step(trl.SFTTrainer, len(ROWS), 1)
    assert loss == pytest.approx(own_loss, rel=1e-5)
    assert_close(found, expected)


def test_a_shared_dpo_step_has_trls_loss_and_gradients():
    tokenizer, model = word_tokenizer(eos_token="[SEP]"), tiny("llama", "ForCausalLM")
    ended = [{**pair, **{name: pair[name] + "[SEP][SEP]" for name in ("chosen", "rejected")}} for pair in PAIRS]
    rows = bl.encode(ended, tokenizer)  # trl scores the end token that it appends, and the tokenizer's own.
    collator = bl.Collator(tokenizer, objective=bl.Choices(), pack=True, share=True, model=model)
    reference = bl.evaluate(tiny("llama", "ForCausalLM", initializer_range=0.2), rows, collator, keep=["log_prob"])
    batch = collator(reference.join(rows, prefix="ref_"))
    chosen, rejected = (bl.log_probs(model, batch) - batch["ref_log_prob"]).unbind(1)
    (loss := -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()).backward()
    torch.optim.SGD(model.parameters(), ONE_STEP["learning_rate"]).step()
    own_loss, expected = _preference_step(len(PAIRS))
    assert loss.item() == pytest.approx(own_loss, rel=1e-5)
    assert_close(weights(model), expected)
