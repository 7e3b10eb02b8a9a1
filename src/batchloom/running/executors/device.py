"""Batches to the device and outputs back. On CUDA each direction has a stream, so both overlap the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch, can_pin, pinned
from batchloom.core.codec import from_array
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import ModelInfo
from batchloom.core.precision import Precision
from batchloom.core.tree import Path, map_leaves, name_of, split_except_numbers, walk

# An overlapped copy takes its size again on the device and in pinned memory, which torch never gives back.
_MOST_OVERLAPPED_BYTES = 2**27
# Only CUDA's own allocator raises `OutOfMemoryError`. The others, and cuBLAS, cuDNN and cuFFT, are known by message.
_LACK_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "alloc_failed",
    "allocation_failed",
    "allocation failed",
    "invalid buffer size",
    "insufficient memory",
)


class Transfer:
    """Plain copies, each finished when the call returns."""

    # How many batches may be under way while the next one starts.
    depth = 0

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self.dtype, self.precision = device, dtype, Precision(device, dtype)
        self._narrowed: set[Path] = set()

    def to_device(self, batch: Batch) -> Batch:
        if self.device.type == "mps":
            batch = batch.map_tensors(self._without_float64)
        # Always a copy: a step may edit its inputs, and the probe uses them again.
        return batch.to(self.device, self.dtype, copy=True)

    def _without_float64(self, path: Path, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float64:
            return tensor
        narrow = tensor.float()
        if path not in self._narrowed and not narrow.double().allclose(tensor, 0, 0, equal_nan=True):
            self._narrowed.add(path)
            warn(f"MPS has no float64, so the step gets the field {name_of(path)!r} rounded to float32.")
        return narrow

    def to_cpu(self, tree: Any) -> Callable[[], Any]:
        """Start copying the tree's tensors. The result, when called, waits and gives the copy.

        After a run on the CPU itself, they are still the step's own tensors.
        """
        copy = _map_tensors(lambda tensor: tensor.detach().to("cpu", copy=self.device.type != "cpu"), tree)
        return lambda: copy

    def is_coarse(self, model: ModelInfo) -> bool:
        """Whether arithmetic is in less than float32, whatever the dtype of the outputs."""
        return self.precision.is_coarse(model.uses_cudnn)

    def require_alive(self, error: Exception) -> None:
        """After a failed kernel every row fails, so looking for the row would blame a sound one."""
        if self.device.type == "cpu" or is_out_of_memory(error):
            return
        try:
            torch.zeros(1, device=self.device).item()
        except RuntimeError:
            raise BatchError(
                f"the step failed with {type(error).__name__}: {error}\nSince then {self.device} fails every call, so "
                "the row cannot be looked for. Run this on the CPU, in a new process, to have it named."
            ) from error


class CudaTransfer(Transfer):
    depth = 1

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        self._inward = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._outward = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def to_device(self, batch: Batch) -> Batch:
        compute = torch.cuda.current_stream(self.device)

        def move(_: Path, tensor: torch.Tensor) -> torch.Tensor:
            if not can_pin(tensor) or tensor.nbytes > _MOST_OVERLAPPED_BYTES:
                return tensor.to(self.device, copy=True)
            with torch.cuda.stream(self._inward):
                moved = pinned(tensor).to(self.device, non_blocking=True)
            moved.record_stream(compute)
            return moved

        batch = batch.map_tensors(move)
        compute.wait_stream(self._inward)
        return batch.to(self.dtype)

    def to_cpu(self, tree: Any) -> Callable[[], Any]:
        tensors = [leaf for _, leaf in walk(tree) if torch.is_tensor(leaf)]
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > _MOST_OVERLAPPED_BYTES:
            return super().to_cpu(tree)
        # Cloned first, because a model under CUDA graphs writes the next batch into the same buffers.
        tree = _map_tensors(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), tree)
        self._outward.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._outward):
            copy = _map_tensors(self._start_copy, tree)
        done = self._outward.record_event()

        def wait() -> Any:
            done.synchronize()
            # Results may keep views of these for the whole run, and pinned memory cannot be paged out.
            return _map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor), copy)

        return wait

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != self.device:
            return tensor.cpu()
        tensor.record_stream(self._outward)
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _LACK_OF_MEMORY)


def transfer_for(device: torch.device, dtype: torch.dtype | None) -> Transfer:
    return (CudaTransfer if device.type == "cuda" else Transfer)(device, dtype)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    def convert(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return from_array(leaf)
        return function(leaf) if torch.is_tensor(leaf) else leaf

    return map_leaves(convert, tree, split_except_numbers)
