"""Finding out whether a model computes in less than float32, which its weights and its outputs need not show."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from batchloom.core.compare import HALF

_PRODUCTS = frozenset(
    {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d"}
    | {"scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru"}
)


class Precision(TorchFunctionMode):
    """Autocast may be turned on anywhere inside a model, and FSDP casts weights as it gathers them. Either may hand
    back float32. So one pass is watched, for the dtype that its products really have.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._device, self._saw_half, self._saw_products = device, dtype in HALF, False

    def is_coarse(self, uses_cudnn: bool) -> bool:
        if self._saw_half or torch.is_autocast_enabled(self._device.type):
            return True
        if self._device.type == "cuda":
            return _allows_tf32(uses_cudnn)
        return self._device.type == "cpu" and _cpu_rounds_products()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._saw_half or self._saw_products:
            yield
            return
        with uncompiled(), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _PRODUCTS:
            self._saw_products = True
            self._saw_half |= getattr(made[0] if isinstance(made, tuple) else made, "dtype", None) in HALF
        return made


def uncompiled() -> AbstractContextManager[Any]:
    """For a pass whose calls are looked at: compiled code makes none, and would be compiled again for the onlooker."""
    is_loaded = "torch._dynamo" in sys.modules  # If not, nothing is compiled, and loading it takes seconds.
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def _allows_tf32(uses_cudnn: bool) -> bool:
    """cuDNN does by default, and matrix products on request."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    parts: list[Any] = [matmul, *(getattr(cudnn, name) for name in ("conv", "rnn") if uses_cudnn)]
    return any(part.fp32_precision == "tf32" for part in parts)


def _cpu_rounds_products() -> bool:
    """`set_float32_matmul_precision` only permits it, and few processors can, so it is tried."""
    if torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):  # type: ignore[attr-defined]
        return False
    values = torch.full((64, 64), 1 + 2**-14, dtype=torch.float32, device="cpu")
    return not torch.equal(values @ torch.eye(64).to(values), values)
