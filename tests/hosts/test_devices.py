"""The adapters in mixed precision, on a simulated accelerator, and with several GPUs in one process."""

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

import batchloom as bl
from batchloom.hf import Trainer
from batchloom.hf.steps import SmoothedLoss
from batchloom.lightning import DataModule, Evaluation
from tests.hosts import test_lightning
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, skip_unless_packs, weights
from tests.support import assert_close, random_lengths, tiny, token_rows

ROWS = [{**row, "labels": row["input_ids"]} for row in token_rows([1 + n for n in random_lengths(6)])]


class OwnLoss(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def two_gpus(request, monkeypatch):
    """The options for arguments under which the trainer takes `DataParallel`."""
    if request.param == "real":
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two CUDA devices")
        return {"use_cpu": False}

    class Parallel(torch.nn.DataParallel):
        def __init__(self, module):
            torch.nn.Module.__init__(self)
            self.module, self.device_ids = module, [0, 1]

        def forward(self, *args, **kwargs):
            assert not self.device_ids, "the batch would be cut between GPUs"
            return super().forward(*args, **kwargs)

    monkeypatch.setattr(torch.nn, "DataParallel", Parallel)
    monkeypatch.setattr(type(arguments()), "n_gpu", 2)
    return {}


def test_the_loss_does_not_grow_with_the_number_of_gpus(two_gpus):
    model = tiny("llama", "ForCausalLM")
    expected = loss_alone(model, ROWS, shift=1)
    trainer = OwnLoss(model, arguments(average_tokens_across_devices=True, **two_gpus), data_collator=bl.Collator())
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("pack", [False, True])
def test_under_data_parallel_every_token_weighs_the_same(two_gpus, pack):
    model = tiny("llama", "ForCausalLM")
    if pack:
        skip_unless_packs(model)
    args, collator = arguments(**ONE_STEP, **two_gpus), bl.Collator(pack=pack)
    with pytest.warns(bl.BatchWarning, match="uses one of the"):
        OwnLoss(model, args, data_collator=collator, train_dataset=ROWS, max_tokens=512).train()
    assert_close(weights(model).cpu(), after_one_step(tiny("llama", "ForCausalLM"), ROWS, shift=1), 1e-4)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_argmax_that_rounding_flips_is_no_fault_in_bfloat16(where):
    model = tiny("llama", "ForCausalLM", hidden_size=64, initializer_range=0.1)
    skip_unless_packs(model)
    # Every logit has a twin, and which of the two is a little larger goes by the width of the pass.
    model.lm_head.weight.data[1::2] = model.lm_head.weight.data[::2]

    def rounding(_, __, logits):
        return logits * (1 + (torch.arange(logits.shape[-1]).to(logits) + logits.shape[1]) % 2 / 128)

    model.lm_head.register_forward_hook(rounding)
    trainer = Trainer(
        model.to(torch.bfloat16),
        arguments(use_cpu=where == "cpu", per_device_eval_batch_size=3),
        data_collator=bl.Collator(pack=True),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    )
    assert trainer.predict(ROWS).results.stats["batching"] == "packed"


def test_a_smoothed_loss_needs_no_float64_on_the_device(device):
    trainer = Trainer(tiny("llama", "ForCausalLM"), arguments(label_smoothing_factor=0.1))
    batch = bl.Collator()(ROWS)
    logits = trainer.model(**batch).logits.detach()
    sums, counts = SmoothedLoss(trainer)({"logits": logits.to(device)}, batch.to(device))
    expected = trainer.label_smoother({"logits": logits}, batch["labels"], shift_labels=True)
    assert_close((sums.sum() / counts.sum()).cpu(), expected)


def test_lightning_gets_the_metrics_on_the_device_as_nccl_needs_them(device):
    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    class Strategy(SingleDeviceStrategy):
        is_distributed = True  # Or Lightning reduces no metric.

        def reduce(self, tensor, *_, **__):
            reduced.append((tensor.device, tensor.item()))
            return tensor

    reduced, module, rows = [], test_lightning.Module(), test_lightning.ROWS[:8]
    expected = loss_alone(module.model, rows)
    module.validation_step = lambda batch, batch_idx: module.model(**batch)
    trainer = test_lightning.trainer(
        Evaluation(), strategy=Strategy(device, Accelerator()), accelerator="auto", inference_mode=False
    )
    (logged,) = trainer.validate(module, DataModule(val=rows, batch_size=4), verbose=False)
    assert logged["val_loss"] == pytest.approx(expected, rel=1e-4)
    assert (device, logged["val_loss"]) in reduced
