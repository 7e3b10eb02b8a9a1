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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_row_maxima_are_torchs_with_ties_and_nan(dtype):
    values = torch.randint(5, (6, 100), generator=torch.Generator().manual_seed(0)).to(dtype)
    values[1, [40, 70]], values[2], values[3, 99] = torch.nan, -torch.inf, torch.inf
    for own in (values, values.T, values[:0]):
        torch.testing.assert_close(cpu_kernels.row_maxima(own), tuple(own.max(1)), rtol=0, atol=0, equal_nan=True)
