"""The device, and the process group when a launcher such as `torchrun` has started several ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import typer


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        trial = torch.empty(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        trial.cpu()  # The device "meta" takes tensors, but gives none back.
        return trial.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise typer.BadParameter(str(error).splitlines()[0], param_hint="--device") from None


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
