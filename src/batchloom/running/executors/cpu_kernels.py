"""Quicker float32 kernels for a CPU: a row's maximum, and matrix products on AMD processors.

torch sends `linear` to MKL, which does not use its best kernels on them, but sends convolutions to oneDNN, which does.
A 1x1 convolution is the same product. The choice goes by the processor's maker and never by timing, so that a run
repeats to the last bit.
"""

from __future__ import annotations

import contextlib
import functools
import math
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchloom.core.model import is_transformers_model

# Below these nothing is gained. Weights that are stored transposed, as GPT-2's are, need more positions.
_FEWEST_FEATURES, _FEWEST_WEIGHTS, _FEWEST_IF_TRANSPOSED = 128, 2**16, 32
# Up to so many positions, the time is that of reading the weights, which MKL leaves to one thread unless they are cut.
_VERY_FEW_POSITIONS = 4
# oneDNN rearranges the filter on every call. Up to so many positions, it is quicker for them to be the filter.
_FEW_POSITIONS = 256
# It changes nothing for a 1x1 filter, but without it torch uses oneDNN only where it has several threads.
_DILATION = 2


@functools.cache
def _is_amd() -> bool:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "AuthenticAMD" in lines.read(512)
    return "AuthenticAMD" in platform.processor()


def _is_large(weight: torch.Tensor) -> bool:
    return weight.ndim == 2 and min(weight.shape) >= _FEWEST_FEATURES and weight.numel() >= _FEWEST_WEIGHTS


def _pays(inputs: Any, weight: Any) -> bool:
    return (
        type(inputs) is torch.Tensor
        and type(weight) in (torch.Tensor, nn.Parameter)
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.layout == weight.layout == torch.strided
        and inputs.is_cpu
        and not inputs.is_nested
        and _is_large(weight)
        and inputs.shape[-1:] == weight.shape[1:]
        and inputs.numel() >= weight.shape[1] * (_FEWEST_IF_TRANSPOSED if weight.stride(0) == 1 else 1)
    )


def _applies() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return has_both and bool(torch.backends.mkldnn.enabled) and _is_amd() and not torch.is_autocast_enabled("cpu")


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`functional.linear`, by the quicker kernel."""
    if not (_pays(inputs, weight) and _applies()):
        return functional.linear(inputs, weight, bias)
    rows, shape = inputs.contiguous().view(-1, weight.shape[1]), (*inputs.shape[:-1], len(weight))
    if len(rows) > _FEW_POSITIONS:
        return _convolved(rows, weight, bias).contiguous().view(shape)
    turned = _convolved(weight, rows) if len(rows) > _VERY_FEW_POSITIONS else _by_threads(weight, rows)
    product = turned.T[:, None].contiguous().view(shape)  # With two axes, torch would copy on one thread.
    return product if bias is None else product.add_(bias)


def _by_threads(weight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    parts = math.gcd(len(weight), torch.get_num_threads())
    return torch.bmm(torch.unflatten(weight, 0, (parts, -1)), rows.T.expand(parts, -1, -1)).flatten(0, 1)


def _convolved(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    image = rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)
    if weight.stride(0) == 1:  # A transposed copy of the weights would cost more than is gained.
        product = functional.conv_transpose2d(image, weight.T[:, :, None, None], bias, dilation=_DILATION)
    else:
        product = functional.conv2d(image, weight[:, :, None, None], bias, dilation=_DILATION)
    return product[0, :, :, 0].T


def row_maxima(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`values.max(1)`. NumPy finds the places with vector instructions, and torch one value at a time."""
    if type(values) is not torch.Tensor or not values.is_cpu or values.dtype != torch.float32:
        return values.max(1)
    places = torch.from_numpy(values.numpy(force=True).argmax(1))
    return values.gather(1, places[:, None])[:, 0], places


class _QuickLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.linear, torch.addmm) and not kwargs and not torch.compiler.is_compiling():
            if func is functional.linear:
                return linear(*args)
            if len(args) == 3 and args[0].shape == args[2].shape[1:] and _pays(args[1], args[2].T):
                return linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def quick_kernels(model: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes a context in which a plain transformers model's large products use the quicker kernel."""
    weights = list(model.parameters()) if is_transformers_model(model) else []
    is_plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in weights)
    return _QuickLinear if is_plain and any(map(_is_large, weights)) and _applies() else contextlib.nullcontext
