import pytest
import torch

import batchloom as bl
from batchloom.running.executors import cpu_kernels
from tests.support import alone, assert_close, tiny, token_rows

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()), reason="needs MKL and oneDNN"
)


@pytest.mark.parametrize("positions", [1, 4, 5, 31, 32, 256, 257])
@pytest.mark.parametrize("layout", ["plain", "transposed", "some rows", "some rows of a transposed one"])
def test_the_product_is_that_of_linear_for_any_number_of_positions_and_any_layout(positions, layout, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_is_amd", lambda: True)
    weight = torch.randn(256, 400).T if "transposed" in layout else torch.randn(400, 256)
    weight, inputs = weight[50:350] if "some" in layout else weight, torch.randn(256, positions, 1).permute(2, 1, 0)
    for bias in (None, torch.randn(len(weight))):
        found = cpu_kernels.linear(inputs, weight, bias)
        assert found.is_contiguous()
        assert_close(found, torch.nn.functional.linear(inputs, weight, bias), 1e-4)


@pytest.mark.parametrize(
    ("family", "size", "kernel"),
    [("bert", {"hidden_size": 256}, "conv2d"), ("gpt2", {"n_embd": 256}, "conv_transpose2d")],
)
def test_the_quicker_kernel_is_used_and_changes_only_rounding(family, size, kernel, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_is_amd", lambda: True)
    calls, real = [], getattr(torch.nn.functional, kernel)
    monkeypatch.setattr(torch.nn.functional, kernel, lambda *args, **more: calls.append(1) or real(*args, **more))
    model, rows = tiny(family, initializer_range=0.05, **size), token_rows([30, 25, 40] * 5)
    results = bl.evaluate(model, rows, keep=["last_hidden_state"])
    assert calls
    assert_close(results.column("last_hidden_state"), [alone(model, row).last_hidden_state[0] for row in rows])

    calls.clear()
    bl.evaluate(model, rows, step=lambda model, batch: model(**batch))
    assert calls

    calls.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    bl.evaluate(model, rows)
    assert not calls
