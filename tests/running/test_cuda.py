import pytest
import torch

import batchloom as bl
from tests.support import VOCAB, Pooler, a_class, assert_close, random_lengths, tiny, token_rows

pytestmark = pytest.mark.cuda
ROWS = token_rows(random_lengths(200), label=a_class)


def test_results_equal_those_on_the_cpu_and_the_model_comes_back():
    model, keep = tiny("bert", "ForSequenceClassification", num_labels=3), ["logits", "hidden_states"]
    expected = bl.evaluate(model, ROWS, keep=keep)
    found = bl.evaluate(model, ROWS, keep=keep, device="cuda", max_tokens=100)
    assert_close(list(found), list(expected), 1e-3)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)
    assert model.device.type == "cpu"


def test_copies_in_both_directions_overlap_the_forward_pass():
    weight = torch.randn(4096, 4096, device="cuda") / 64

    def step(_, batch):
        states = batch["x"]
        for _ in range(40):
            states = states @ weight
        return states

    rows = [{"x": torch.ones(256, 4096)}] * 64
    options = {"axes": {"output": ("row", None, None)}, "check": False, "batch_size": 8, "device": "cuda"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        bl.evaluate(None, rows, step=step, keep=["output"], **options)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [event.time_range for event in events if "Mem" not in event.name]
    for direction in ("HtoD", "DtoH"):
        copies = [event.time_range for event in events if direction in event.name]
        assert any(copy.start < kernel.end and kernel.start < copy.end for copy in copies for kernel in kernels)


def test_a_real_lack_of_memory_halves_the_batch():
    free, _ = torch.cuda.mem_get_info()

    def step(model, batch):
        torch.empty(batch.num_rows * (free // 20), dtype=torch.uint8, device="cuda")
        return model(batch["input_ids"], batch["attention_mask"])

    with pytest.warns(bl.BatchWarning, match="halved"):
        assert len(bl.evaluate(Pooler().cuda(), ROWS, step=step, keep=["logits"], batch_size=64)) == len(ROWS)


def test_large_outputs_take_their_size_once_on_the_device():
    size = 2**27  # Half a GiB of float32 a row.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    options = {"axes": {"output": ("row", None)}, "check": False, "batch_size": 1, "device": "cuda", "keep": "output"}
    for row in bl.predict(None, ROWS[:2], step=lambda *_: torch.ones(1, size, device="cuda"), **options):
        assert row["output"][-1] == 1
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 4 * size


def test_an_unknown_id_is_named_before_it_reaches_the_device():
    rows = [*ROWS, {"input_ids": [VOCAB], "label": 0}]
    with pytest.raises(bl.BatchError) as caught:
        bl.evaluate(tiny("bert", "ForSequenceClassification", num_labels=3).cuda(), rows)
    assert caught.value.row == len(ROWS)
    assert torch.ones(1, device="cuda").item() == 1
