import warnings

import datasets
import pytest

from batchloom.hf import TrainerMixin
from tests.hosts.test_trainer_ranks import on_two
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, weights
from tests.support import assert_close, random_lengths, tiny, token_rows, word_tokenizer

trl = pytest.importorskip("trl")
ROWS = [{**row, "labels": row["input_ids"]} for row in token_rows([n + 1 for n in random_lengths(15)])]


class Tuner(TrainerMixin, trl.SFTTrainer):
    def evaluate(self):
        with warnings.catch_warnings():  # Some versions of trl give no logits to recompute the loss from.
            warnings.filterwarnings("ignore", ".*one at a time")
            return super().evaluate()


def _fine_tune():
    model, rows = tiny("llama", "ForCausalLM"), datasets.Dataset.from_list(ROWS)
    options = arguments(kind=trl.SFTConfig, bf16=False, gradient_accumulation_steps=64, **ONE_STEP)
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


def test_its_own_packs_give_the_loss_of_the_rows_alone():
    rows = datasets.Dataset.from_list(ROWS)
    options = arguments(kind=trl.SFTConfig, bf16=False, packing=True, max_length=40, per_device_eval_batch_size=4)
    model, tokenizer = tiny("llama", "ForCausalLM"), word_tokenizer(eos_token="[SEP]")
    trainer = Tuner(model, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_alone(model, ROWS, 1), rel=1e-5)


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
