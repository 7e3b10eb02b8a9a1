"""Accelerators. A test that takes `device` runs on the simulated ones, and on a GPU if there is one."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
import transformers as tf
from torch import nn
from torch.distributed.utils import _to_kwargs  # noqa: PLC2701 (what DDP does to its inputs on a GPU)

import batchloom as bl
from batchloom.running.executors import device as transfers
from benchmarks import gpu as gpu_benchmark
from tests.simulated_device import simulated
from tests.support import POSITIONS, VOCAB, Pooler, a_class, a_target, alone, assert_close, tiny, token_rows

ROWS = token_rows([9, 4, 17, 6, 12, 4], label=a_class)
TEXTS = [{"input_ids": row["input_ids"]} for row in ROWS]
TOLERANCE = 2e-4


def classifier(family="bert"):
    return tiny(family, "ForSequenceClassification", num_labels=3)


def logits_alone(model, rows):
    return [alone(model, {"input_ids": row["input_ids"]}).logits[0] for row in rows]


def own_step(model, batch):
    return model(**batch)


def assert_alive(device):
    assert torch.ones(1, device=device).item() == 1


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_simulation_refuses_what_a_device_does(kind):
    with simulated(kind):
        there = torch.ones(2, 2).to(kind)
        assert ((there + 1)[0].device.type, there.cpu().device.type) == (kind, "cpu")
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        for call in (lambda: nn.functional.embedding(there.long() + 1, there), there.sum):
            with pytest.raises(RuntimeError, match="device-side assert"):
                call()


def test_results_and_metrics_are_those_of_the_rows_alone(device):
    model, accuracy = classifier(), torchmetrics.Accuracy("multiclass", num_classes=3)
    results = bl.evaluate(model, ROWS, keep="logits", metrics={"accuracy": accuracy}, device=device, batch_size=2)
    expected, labels = torch.stack(logits_alone(model, ROWS)), torch.tensor([row["label"] for row in ROWS])
    assert_close(results.column("logits"), list(expected), TOLERANCE)
    assert_close(results.metrics["loss"], float(nn.functional.cross_entropy(expected, labels)), TOLERANCE)
    assert_close(results.metrics["accuracy"], float((expected.argmax(1) == labels).float().mean()))
    assert (model.device.type, results[0]["logits"].is_pinned()) == ("cpu", False)


def test_the_gpu_benchmark_agrees_with_its_plain_loops(capsys):
    assert gpu_benchmark.main(["--device", "cpu", "--tiny", "--rounds", "1"]) == 0
    assert capsys.readouterr().out.count(" (at ") == 3


# Indices out of range.


@pytest.mark.parametrize("step", [None, lambda model, batch: model(batch["input_ids"], batch["attention_mask"])])
def test_a_test_splits_label_does_no_harm_where_nothing_looks_it_up(device, step):
    model, rows = classifier(), [{**row, "label": -1} for row in ROWS]
    found = [row["logits"] for row in bl.predict(model, rows, keep="logits", step=step, device=device)]
    assert_close(found, logits_alone(model, rows), TOLERANCE)


LONG = {"input_ids": [7] * (POSITIONS + 3), "label": 0}
BAD_ROWS = {
    "a label": ("bert", {"input_ids": [7], "label": -1}, "labels"),
    "an id": ("bert", {"input_ids": [VOCAB], "label": 0}, "input_ids"),
    "too long for a table of positions": ("gpt2", LONG, "input_ids"),
    "too long after an offset": ("roberta", LONG, "input_ids"),
}


@pytest.mark.parametrize("step", [None, own_step])
@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_is_named_and_the_device_lives(device, fault, step):
    family, row, field = BAD_ROWS[fault]
    with pytest.raises(bl.BatchError) as caught:
        bl.evaluate(classifier(family), [*ROWS[:2], row], step=step, device=device, batch_size=3)
    assert (caught.value.row, caught.value.field) == (2, field)
    assert_alive(device)


UNFORESEEN = {
    "generation past the last position": ("gpt2", "ForCausalLM", {"input_ids": [7] * POSITIONS}, bl.Generate(3)),
    "a target past the last position": ("bart", "ForSeq2SeqLM", {"labels": [7] * (POSITIONS + 3)}, None),
    "a third segment": ("bert", "ForMaskedLM", {"token_type_ids": [0, 2]}, None),
}


@pytest.mark.parametrize("fault", UNFORESEEN)
def test_other_lookups_out_of_range_leave_the_device_alive(device, fault):
    family, head, row, step = UNFORESEEN[fault]
    model, keep = tiny(family, head, eos_token_id=None), "sequences" if step else "logits"
    with pytest.raises(bl.BatchError, match="out of range") as caught:
        bl.evaluate(model, [{"input_ids": [7, 8], **row}], step=step, keep=keep, device=device)
    assert caught.value.row == 0
    assert_alive(device)


@pytest.mark.parametrize("place", ["cpu", "simulated"])
def test_a_long_row_of_a_test_split_is_not_blamed_on_its_label(place):
    model, calls = classifier("gpt2"), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with simulated("cuda"), pytest.raises(bl.BatchError, match=f"at most {POSITIONS}") as caught:
        list(bl.predict(model, [{**LONG, "label": -1}], device="cpu" if place == "cpu" else "cuda"))
    assert (caught.value.field, bool(calls)) == ("input_ids", place == "cpu")


def test_a_long_row_runs_where_it_would_on_the_cpu(device):
    rotary, rows = classifier("llama"), [*ROWS, LONG]
    found = bl.evaluate(rotary, rows, keep="logits", device=device).column("logits")
    assert_close(found, logits_alone(rotary, rows), TOLERANCE)
    table, collator = tiny("gpt2", "ForCausalLM"), bl.Collator(objective=bl.CausalLM())
    rows = [*TEXTS, {"input_ids": LONG["input_ids"]}]
    on_cpu, there = (bl.evaluate(table, rows, collator, stride=32, device=at).metrics for at in ("cpu", device))
    assert there == pytest.approx(on_cpu, rel=TOLERANCE)


def test_no_row_is_blamed_once_the_device_has_failed():
    def step(_, batch):
        return torch.ones(3, device="cuda")[batch["attention_mask"].sum(1) // 5]

    with simulated("cuda"), pytest.raises(bl.BatchError, match="Run this on the CPU") as caught:
        bl.evaluate(None, TEXTS, step=step, keep="output", device="cuda")
    assert caught.value.row is None


# Memory.


def test_another_collators_tensors_may_be_expanded_or_on_the_device(device):
    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        segments = torch.zeros(1, 1, dtype=torch.int64).expand_as(ids)
        return {"input_ids": ids.to(device), "attention_mask": (ids > 0).to(device), "token_type_ids": segments}

    model, rows = classifier(), [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in TEXTS]
    found = bl.evaluate(model, rows, collate, keep="logits", device=device).column("logits")
    assert_close(found, logits_alone(model, TEXTS), TOLERANCE)


def test_rows_may_hold_tensors_of_the_device(device):
    model, rows = classifier(), [{"input_ids": torch.tensor(row["input_ids"], device=device)} for row in ROWS]
    found = bl.evaluate(model, rows, keep="logits", device=device).column("logits")
    assert_close(found, logits_alone(model, TEXTS), TOLERANCE)


def test_pinning_takes_expanded_tensors_and_leaves_the_devices(device):
    batch = bl.Batch(wide=torch.arange(3).expand(2, 3), there=torch.ones(2, device=device)).pin_memory()
    assert (batch["wide"].is_pinned(), batch["wide"].tolist()) == (True, [[0, 1, 2]] * 2)
    assert batch["there"].device == device


def test_large_outputs_are_neither_cloned_nor_pinned(monkeypatch):
    limit = 2**14
    monkeypatch.setattr(transfers, "_MOST_OVERLAPPED_BYTES", limit)

    def step(_, batch):
        return {"wide": batch["input_ids"][:, :1] * torch.ones(limit, device="cuda")}

    with simulated("cuda") as gpu:
        results = bl.evaluate(None, TEXTS, step=step, keep="wide", device="cuda", batch_size=2)
    assert [row["wide"].unique().tolist() for row in results] == [row["input_ids"][:1] for row in TEXTS]
    assert 0 < max(gpu.pinned + gpu.cloned) < limit


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MPS backend out of memory (MPS allocated: 17.2 GB)",
        "Invalid buffer size: 24.00 GB",
    ],
)
def test_each_backends_lack_of_memory_halves_the_batch(message):
    def step(model, batch):
        if batch.num_rows > 3:
            raise RuntimeError(message)
        return model(**batch)

    with pytest.warns(bl.BatchWarning, match="halved"):
        results = bl.evaluate(Pooler(), TEXTS, step=step, keep="logits", batch_size=6)
    assert (len(results), results.stats["batching"]) == (len(TEXTS), "padded")


# Precision.


def test_float64_rows_run_on_mps_and_any_rounding_is_told():
    def run(value):
        rows = [{"x": np.array([value, 2.0])}] * 3
        with simulated("mps"):
            return bl.evaluate(None, rows, step=lambda _, batch: batch["x"].sum(1), keep=["output", "x"], device="mps")

    assert run(0.5)[0]["output"] == 2.5
    with pytest.warns(bl.BatchWarning, match="'x' rounded to float32"):
        assert run(0.1)[0]["x"][0] == 0.1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_get_the_dtypes_that_transformers_loads_them_in(dtype, tmp_path):
    model, seen = tiny("t5", "ForSeq2SeqLM"), {}
    model.save_pretrained(tmp_path)
    loaded = tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=dtype)
    model.register_forward_pre_hook(lambda *_: seen.update({name: w.dtype for name, w in model.named_parameters()}))
    bl.evaluate(model, token_rows([3, 5], labels=a_target), dtype=dtype)
    assert seen == {name: weight.dtype for name, weight in loaded.named_parameters()}
    assert (torch.float32 in seen.values()) == (dtype == torch.float16)


class Rounding(nn.Module):
    """float32 in and out. Its late product is in bfloat16, and its result moves with the shape, as a GPU's does."""

    def __init__(self, how):
        super().__init__()
        self.embed, self.first, self.how = nn.Embedding(VOCAB, 8), nn.Linear(8, 8), how

    def forward(self, input_ids, position_ids=None, attention_mask=None):
        states, weight = self.first(self.embed(input_ids)), self.first.weight
        with torch.autocast("cpu", torch.bfloat16, enabled=self.how == "autocast"):
            states = states.bfloat16() @ weight.bfloat16() if self.how == "cast" else states @ weight
        return {"logits": states.float() * (1 + input_ids.shape[1] % 7 / 1000)}


@pytest.mark.parametrize("how", ["autocast", "cast"])
@pytest.mark.parametrize("pack", [False, True])
def test_half_precision_anywhere_inside_a_model_sets_the_tolerance(how, pack):
    results = bl.evaluate(Rounding(how), TEXTS, bl.Collator(pack=pack), keep="logits", loss=False)
    assert results.stats["batching"] == ("packed" if pack else "padded")


def test_half_precision_inside_a_compiled_model_is_seen():
    model = torch.compile(Rounding("autocast"), backend="eager")
    assert bl.evaluate(model, TEXTS, keep="logits").stats["batching"] == "padded"


def test_the_same_differences_are_a_fault_in_float32():
    with pytest.warns(bl.BatchWarning, match="changes the output"):
        bl.evaluate(Rounding("float32"), TEXTS, keep="logits")
    with pytest.raises(bl.BatchError, match="place in the pack"):
        bl.Collator(pack=True, model=Rounding("float32"))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_sets_the_tolerance_on_cuda(tf32):
    with simulated("cuda"):
        results = bl.evaluate(
            Rounding("float32"), TEXTS, bl.Collator(pack=True), loss=False, device="cuda", keep="logits"
        )
    assert results.stats["batching"] == "packed"


@pytest.mark.parametrize("has_convolution", [False, True])
def test_only_a_real_convolution_is_taken_to_run_in_tf32(has_convolution, recwarn):
    model = Rounding("float32")
    model.extra = nn.Conv1d(1, 1, 1) if has_convolution else tf.pytorch_utils.Conv1D(1, 1)  # GPT-2's linear layer.
    with simulated("cuda"):
        results = bl.evaluate(model, TEXTS, keep="logits", device="cuda")
    assert (results.stats["batching"] == "padded") == has_convolution


# A model that runs only on a device and in half precision, as one with flash attention does.


def like_flash(family="llama", head="ForCausalLM"):
    def insist(_, __, made):
        if made.is_cpu or made.dtype == torch.float32:
            raise RuntimeError("FlashAttention only supports fp16 and bf16, on a GPU")

    model = tiny(family, head)
    next(module for module in model.modules() if isinstance(module, nn.Linear)).register_forward_hook(insist)
    return model


def test_packing_is_checked_on_the_runs_device_and_in_its_dtype(device):
    model = like_flash()
    results = bl.evaluate(model, TEXTS, bl.Collator(pack=True, model=model), device=device, dtype=torch.bfloat16)
    expected = bl.evaluate(tiny("llama", "ForCausalLM"), TEXTS, bl.Collator(objective=bl.CausalLM()), batch_size=1)
    assert results.stats["batching"] == "packed"
    assert results.metrics["loss"] == pytest.approx(expected.metrics["loss"], rel=0.01)


def test_a_model_that_cannot_run_yet_trains_after_a_check_at_its_first_pass(device):
    model, passes = like_flash(), []
    batch = bl.Collator(pack=True, model=model)(TEXTS).to(device)
    model.to(device, torch.bfloat16).train().model.register_forward_pre_hook(lambda *_: passes.append(1))
    model(**batch).loss.backward()
    first = len(passes)
    model(**batch)
    assert (first > 1, len(passes) - first) == (True, 1)
    assert model.training
    assert all(weight.grad is not None for weight in model.parameters())


def test_and_is_refused_there_if_it_cannot_take_packs(device):
    model = like_flash("bert", "ForMaskedLM")
    ids = bl.Collator(pack=True, model=model)(TEXTS)["input_ids"].to(device)
    model.to(device, torch.bfloat16)
    for _ in range(2):
        with pytest.raises(bl.BatchError, match="pack=True cannot be used"):
            model(ids)


# Batches that other libraries rebuild.


def a_packed_filler():
    batch = bl.Collator(pack=True)([{**row, "name": str(place)} for place, row in enumerate(TEXTS)])
    batch.weight, batch.row_ids = 0.0, []
    return batch


@pytest.mark.parametrize("is_there_already", [False, True])
def test_ddps_move_keeps_what_a_batch_knows_of_its_rows(device, is_there_already):
    batch = a_packed_filler().to(device if is_there_already else "cpu")
    ((moved,),), _ = _to_kwargs((batch,), None, device, False)
    assert moved is not batch
    assert (moved["input_ids"].device, moved.weight, moved.num_rows) == (device, 0, len(TEXTS))
    assert moved.meta["name"] == list("012345")


def test_a_batch_of_other_values_inherits_nothing():
    batch = bl.Collator()([{**row, "name": "a"} for row in TEXTS])
    assert bl.Batch({name: value for name, value in batch.items()}).meta  # noqa: C416 (as `Trainer` does)
    for form in (dict, tuple):
        assert not bl.Batch(form((name, value.flip(0)) for name, value in batch.items())).meta
    for copied in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert copied.meta == batch.meta


def test_a_batchs_items_can_be_read_in_compiled_code():
    total = torch.compile(lambda batch: sum(ids.sum() for _, ids in batch.items()), backend="eager", fullgraph=True)
    assert total(bl.Batch(input_ids=torch.ones(2, 3))) == 6
