"""Failures, memory, laziness, and the state that is left behind."""

import itertools
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import batchloom as bl
from batchloom.running.executors.device import Transfer
from tests.support import POSITIONS, VOCAB, Pooler, a_class, alone, assert_close, random_lengths, tiny, token_rows

ROWS = token_rows(random_lengths(23))


def logits_alone(model, rows):
    return torch.cat([alone(model, row)["logits"] for row in rows])


@pytest.mark.parametrize("size", [{}, {"batch_size": 1}, {"batch_size": 5}])
@pytest.mark.parametrize(
    ("change", "field", "advice"),
    [
        ({"input_ids": [5, VOCAB + 7]}, "input_ids", f"token id {VOCAB + 7}"),
        ({"input_ids": [5] * (POSITIONS + 1)}, "input_ids", f"max_length={POSITIONS}"),
        ({"input_ids": []}, "input_ids", "no tokens"),
        ({"label": 3}, "labels", "label 3"),
    ],
)
def test_the_row_that_fails_is_named(size, change, field, advice):
    rows = token_rows(random_lengths(23), label=a_class)
    rows[17].update(change)
    with pytest.raises(bl.BatchError, match=advice) as caught:
        bl.evaluate(tiny("roberta", "ForSequenceClassification", num_labels=3), rows, **size)
    assert (caught.value.row, caught.value.field) == (17, field)
    assert caught.value.__cause__ is not None


def test_no_row_is_blamed_when_only_the_batch_fails():
    with pytest.raises(bl.BatchError, match="pad_token_id") as caught:
        bl.evaluate(tiny("gpt2", "ForSequenceClassification", pad_token_id=None), ROWS)
    assert caught.value.row is None


def test_a_model_that_takes_one_row_only_works_at_batch_size_1():
    model = tiny("gpt2", "ForSequenceClassification", pad_token_id=None)
    assert_close(bl.evaluate(model, ROWS, keep=["logits"], batch_size=1).padded("logits"), logits_alone(model, ROWS))


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("limit", [20, 45])
def test_a_batch_that_runs_out_of_memory_is_halved(depth, limit, monkeypatch):
    monkeypatch.setattr(Transfer, "depth", depth)
    failures = []

    def step(model, batch):
        if batch["input_ids"].numel() > limit:
            failures.append(batch.num_rows)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(**batch)

    model, rows = Pooler(), ROWS * 10
    with pytest.warns(bl.BatchWarning, match="halved"):
        results = bl.evaluate(model, rows, step=step, keep=["logits", "input_ids"], max_tokens=200)
    assert_close(results.padded("logits"), logits_alone(model, rows))
    assert [ids.tolist() for ids in results.column("input_ids")] == [row["input_ids"] for row in rows]
    assert len(failures) < 15


def test_a_row_too_large_alone_is_named():
    def step(_, batch):
        return torch.empty(2**58 if batch["input_ids"].shape[1] > 30 else 1)

    with pytest.warns(bl.BatchWarning), pytest.raises(bl.BatchError, match="even alone") as caught:
        bl.evaluate(None, ROWS + token_rows([31]), step=step, batch_size=24)
    assert caught.value.row == 23


@pytest.mark.parametrize("fails", [False, True])
def test_modes_weights_and_random_state_are_as_they_were(fails):
    model = tiny("bert", "ForSequenceClassification").train()
    model.bert.embeddings.eval()

    def snapshot():
        weights = [(p.data_ptr(), p.dtype) for p in model.parameters()]
        return (
            [m.training for m in model.modules()],
            weights,
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )

    def step(model, batch):
        assert not (torch.is_grad_enabled() or any(module.training for module in model.modules()))
        assert model.dtype == torch.bfloat16
        random.random(), np.random.rand(), torch.rand(1)
        if fails:
            raise KeyboardInterrupt
        return model(**batch)

    before = snapshot()
    if fails:
        with pytest.raises(KeyboardInterrupt):
            bl.evaluate(model, ROWS, step=step, dtype=torch.bfloat16)
    else:
        for _ in bl.predict(model, ROWS, step=step, dtype=torch.bfloat16, batch_size=8):
            assert torch.is_grad_enabled()
            assert snapshot() == before
    assert snapshot() == before


def test_predict_is_lazy_and_in_order_on_an_endless_stream():
    numbers = itertools.count()
    stream = ({"input_ids": [n] * (1 + n * 7 % 11)} for n in numbers)
    rows = bl.predict(None, stream, step=lambda _, batch: batch["input_ids"][:, 0])
    assert [(row["row_id"], row["output"].item()) for row in itertools.islice(rows, 3000)] == [
        (n, n) for n in range(3000)
    ]
    assert next(numbers) < 3000 + 2048


def test_predict_reads_less_far_ahead_when_outputs_are_large():
    numbers = itertools.count()
    rows = bl.predict(None, ({"n": n} for n in numbers), step=lambda _, batch: torch.zeros(batch.num_rows, 2**19))
    ahead = [next(iter(rows))["row_id"] for _ in range(400)]
    assert next(numbers) - ahead[-1] <= 64


def test_fields_that_forward_does_not_name_are_reported_once():
    with pytest.warns(bl.BatchWarning, match="idx") as caught:
        bl.evaluate(tiny("bert"), [{**row, "idx": 1} for row in ROWS], batch_size=4)
    assert len(caught) == 1


def test_rows_that_give_the_model_nothing_are_refused():
    with pytest.raises(bl.BatchError, match=r"meta fields \['text'\]"):
        bl.evaluate(tiny("bert"), [{"text": "not tokenised"}])


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, **kwargs):
        return self.inner(input_ids, **kwargs)


@pytest.mark.parametrize("wrap", [Wrapper, nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrapped_models_get_their_mask_and_no_stray_fields(wrap):
    model = Pooler()
    with pytest.warns(bl.BatchWarning, match="idx"):
        results = bl.evaluate(wrap(model), [{**row, "idx": 1} for row in ROWS], keep=["logits"], device="cpu")
    assert_close(results.padded("logits"), logits_alone(model.cpu(), ROWS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_module_with_one_unnamed_input_gets_it_in_its_own_dtype(dtype):
    model, inputs = nn.Sequential(nn.Linear(3, 2)).to(dtype), torch.randn(5, 3)
    results = bl.evaluate(model, [{"x": x, "label": 1} for x in inputs], keep=["output"])
    assert_close(results.padded("output"), model(inputs.to(dtype)), 1e-2)


def test_a_step_may_edit_its_batch():
    def step(model, batch):
        batch.pop("labels")
        batch["input_ids"] //= 2
        return model(**batch)

    model, rows = Pooler(), [{**row, "label": 1} for row in ROWS]
    expected = logits_alone(model, [{"input_ids": [id_ // 2 for id_ in row["input_ids"]]} for row in ROWS])
    assert bl.evaluate(model, rows, step=step).metrics["loss"] == pytest.approx(
        -expected.log_softmax(1)[:, 1].mean().item()
    )


def test_progress_goes_to_standard_error_on_request(capsys):
    bl.evaluate(Pooler(), ROWS)
    assert capsys.readouterr() == ("", "")
    bl.evaluate(Pooler(), ROWS, progress=True)
    assert "/23" in capsys.readouterr().err


def test_padding_and_truncation_are_counted():
    with pytest.warns(bl.BatchWarning, match="truncated 1 row"):
        results = bl.evaluate(Pooler(), token_rows([1, 9]), bl.Collator(max_length=4, overflow="truncate"))
    assert (results.stats["padding"], results.stats["truncated_rows"]) == (3 / 8, 1)


def test_importing_loads_neither_transformers_nor_torchmetrics():
    code = "import sys; from batchloom import *; print({'transformers', 'torchmetrics', 'datasets'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
