"""Placements for tensors that an objective or a host added, or that another collator made."""

from __future__ import annotations

import numpy as np
import torch

from batchloom.batching.names import DECODER, IGNORE, LABELS
from batchloom.batching.placement import Placement
from batchloom.core.layout import Layout
from batchloom.core.tree import Path


def from_mask(mask: torch.Tensor) -> Placement | None:
    """The placement that a 2-D attention mask describes. Zeros between real tokens count as part of the row."""
    if mask.ndim != 2 or not mask.numel() or mask.is_meta:
        return None
    real = (mask != 0).cpu().numpy()
    width, filled = real.shape[1], real.any(axis=1)
    left = bool(real[filled, -1].all() and not real[filled, 0].all())
    lengths = (width - (real if left else real[:, ::-1]).argmax(axis=1)) * filled
    return Placement(Layout(lengths.astype(np.int64)[:, None]), (width,), sequence_axis=0, left=left)


def like_tokens(path: Path, tensor: torch.Tensor, tokens: Placement | None) -> Placement:
    """The tokens' placement if the tensor starts with their axes, and otherwise one without padding."""
    if tokens is None or path[-1] in DECODER or tensor.is_meta:
        return Placement.whole(tensor)
    depth = len(tokens.widths)
    if tuple(tensor.shape[: depth + 1]) != tokens.shape or (tokens.layout.levels and tensor.ndim > depth + 1):
        return Placement.whole(tensor)
    padding = tensor.detach().cpu()[torch.from_numpy(~tokens.mask())]
    # A decoder's labels can be as wide as the input by chance; then some are real where the input is padding.
    if path[-1] == LABELS and (padding != IGNORE).any():
        return Placement.whole(tensor)
    inner = Layout.uniform(len(tokens.layout), tensor.shape[depth + 1 :]).shapes
    return tokens.but(
        layout=Layout(np.hstack([tokens.layout.shapes, inner]), tokens.layout.levels),
        widths=tuple(tensor.shape[1:]),
        pad=padding.reshape(-1)[0].item() if padding.numel() else IGNORE if path[-1] == LABELS else 0,
        present=None,
        source=None,
        derived=False,
    )
