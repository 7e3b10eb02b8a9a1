import pytest
import torch

import batchloom as bl
from batchloom.running.executors import cpu_kernels
from tests.support import alone, assert_close, tiny, token_rows


@pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()), reason="needs MKL and oneDNN"
)
@pytest.mark.parametrize(
    ("family", "size", "kernel"),
    [("bert", {"hidden_size": 256}, "conv2d"), ("gpt2", {"n_embd": 256}, "conv_transpose2d")],
)
def test_the_quicker_kernel_is_used_and_changes_only_rounding(family, size, kernel, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_is_amd", lambda: True)
    calls, real = [], getattr(torch.nn.functional, kernel)
    monkeypatch.setattr(torch.nn.functional, kernel, lambda *args: calls.append(1) or real(*args))
    model, rows = tiny(family, initializer_range=0.05, **size), token_rows([30, 25, 40])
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
