import pytest
import torch

import batchloom as bl
from tests.support import POSITIONS, Pooler, alone, assert_close, tiny, token_rows

ROWS = token_rows([9, 3, 12, 5])


@pytest.mark.parametrize(
    "leak",
    [lambda states: states.mean(1), lambda states: states[:, -1], lambda states: states[:, 0] - states[:, 0].mean(0)],
    ids=["mean over padding", "last position", "other rows"],
)
def test_a_step_that_sees_its_padding_or_other_rows_is_named(leak):
    def step(model, batch):
        outputs = model(**batch)
        return {"sound": outputs["pooled"], "leaky": leak(outputs["states"])}

    with pytest.warns(bl.BatchWarning, match="the output 'leaky': for dataset row 1 "):
        bl.evaluate(Pooler(), ROWS, step=step, keep=["sound", "leaky"])
    bl.evaluate(Pooler(), ROWS, step=step, keep=["sound", "leaky"], check=False)


def test_a_loss_that_counts_padding_is_named():
    def loss(outputs, batch):
        return outputs["states"].square().sum((1, 2)), batch["attention_mask"].sum(1)

    with pytest.warns(bl.BatchWarning, match="'loss'"):
        bl.evaluate(Pooler(), ROWS, loss=loss)


def test_a_small_leak_is_found_under_bfloat16_noise():
    def step(model, batch):
        outputs = model(**batch)
        return outputs["pooled"] + 0.02 * outputs["states"].mean(1)

    with pytest.warns(bl.BatchWarning, match="'output'"):
        bl.evaluate(Pooler(), ROWS, step=step, keep=["output"], dtype=torch.bfloat16)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sound_models_pass_in_half_precision(family, dtype):
    results = bl.evaluate(
        tiny(family, "ForSequenceClassification"), ROWS, keep=["logits", "hidden_states"], dtype=dtype
    )
    assert results[0]["logits"].dtype == dtype


def test_dynamic_rope_is_found_though_the_first_batch_is_short():
    model = tiny("llama", rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    with pytest.warns(bl.BatchWarning, match="last_hidden_state"):
        bl.evaluate(model, token_rows([2, 3, 40, 3 * POSITIONS]), keep=["last_hidden_state"], batch_size=2)


def test_a_decoder_classifier_gets_the_pad_id_that_it_looks_for():
    model = tiny("gpt2", "ForSequenceClassification", pad_token_id=3)
    results = bl.evaluate(model, ROWS, bl.Collator(pad_id=0), keep=["logits"])
    assert_close(results.padded("logits"), torch.cat([alone(model, row).logits for row in ROWS]))


def test_an_argmax_that_lands_in_padding_is_named_though_the_probed_row_is_right():
    rows = [{"x": [1.0]}, {"x": [-1.0, -2.0]}, {"x": [1.0, 2.0, 3.0]}]
    with pytest.warns(bl.BatchWarning, match="dataset row 1 "):
        bl.evaluate(None, rows, step=lambda _, batch: batch["x"].argmax(1), keep=["output"])
