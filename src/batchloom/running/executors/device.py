"""Batches to the device and outputs back. On CUDA each direction has a stream, so both overlap the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.core.codec import from_array
from batchloom.core.model import ModelInfo
from batchloom.core.tree import Path, map_leaves, split_except_numbers, walk


class Transfer:
    """Plain copies, each finished when the call returns."""

    # How many batches may be under way while the next one starts.
    depth = 0

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self.dtype = device, dtype

    def to_device(self, batch: Batch) -> Batch:
        # Always a copy: a step may edit its inputs, and the probe uses them again.
        return batch.to(self.device, self.dtype, copy=True)

    def to_cpu(self, tree: Any) -> Callable[[], Any]:
        """Start copying the tree's tensors. The result, when called, waits and gives the copy."""
        copy = _map_tensors(lambda tensor: tensor.detach().cpu(), tree)
        return lambda: copy

    def is_coarse(self, model: ModelInfo) -> bool:
        """Whether arithmetic is in less than float32, whatever the dtype of the outputs."""
        if self.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled(self.device.type):
            return True
        if self.device.type != "cuda":
            return False
        # Convolutions use TF32 by default, and matrix products on request.
        matmul = torch.backends.cuda.matmul  # Older versions of torch have the flag only.
        rounds = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        return model.has_convolutions or rounds


class CudaTransfer(Transfer):
    depth = 1

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        self._inward = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._outward = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def to_device(self, batch: Batch) -> Batch:
        compute = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._inward):
            moved = batch.pin_memory().to(self.device, non_blocking=True)
        compute.wait_stream(self._inward)
        for _, leaf in walk(moved):
            if torch.is_tensor(leaf):
                leaf.record_stream(compute)
        return moved.to(self.dtype)

    def to_cpu(self, tree: Any) -> Callable[[], Any]:
        # Cloned first, because a model under CUDA graphs writes the next batch into the same buffers.
        tree = _map_tensors(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), tree)
        self._outward.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._outward):
            copy = _map_tensors(self._start_copy, tree)
        done = self._outward.record_event()

        def wait() -> Any:
            done.synchronize()
            return copy

        return wait

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != self.device:
            return tensor.cpu()
        tensor.record_stream(self._outward)
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    text = str(error) if isinstance(error, RuntimeError) else ""
    return "out of memory" in text or "can't allocate memory" in text


def transfer_for(device: torch.device, dtype: torch.dtype | None) -> Transfer:
    return (CudaTransfer if device.type == "cuda" else Transfer)(device, dtype)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    def convert(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return from_array(leaf)
        return function(leaf) if torch.is_tensor(leaf) else leaf

    return map_leaves(convert, tree, split_except_numbers)
