"""Whether a row's pictures fit its placeholders, by what the model's config says of them."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.media import ENCODED, placeholder_counts
from batchloom.batching.names import IDS
from batchloom.core.errors import count

PIXELS = "pixel_values"
# How many axes each family's `pixel_values` have.
_AXES = {"llava": 4, "gemma3": 4, "qwen2_vl": 2, "qwen2_5_vl": 2, "idefics3": 5, "smolvlm": 5}


def picture_faults(batch: Batch, config: Any) -> Iterator[tuple[str, int, str]]:
    """The field, the row's position and the problem. Only a `Collator`'s batch shows whose pictures are whose."""
    family, tokens = getattr(config, "model_type", None), batch.known_placements.get((IDS,))
    if family not in _AXES or tokens is None or not tokens.fits(batch.get(IDS)) or ENCODED in batch:
        return
    needed = np.zeros(batch.num_rows, np.int64)
    if (found := batch.placed(PIXELS)) is not None:
        pixels, placement = found
        if pixels.ndim != _AXES[family]:
            problem = (
                f"makes a batch with {pixels.ndim} axes, but the model takes {_AXES[family]}. "
                "Give the Collator the model's processor, or declare how the field joins with Field(join=)."
            )
            yield from ((PIXELS, position, problem) for position in range(batch.num_rows))
            return
        if (rate := _tokens_an_entry(config, pixels)) is None:
            return
        if placement.join_axis is not None:
            entries = placement.layout.shapes[:, placement.join_axis]
        else:  # Models leave out the black tiles that fill a row up.
            entries = pixels.flatten(2).any(2).sum(1).numpy() if pixels.ndim == 5 else needed + 1
        needed = entries * rate.numerator // rate.denominator
    counts = placeholder_counts(batch[IDS] == config.image_token_id, tokens) if tokens.layout.ndim else []
    for position, own in enumerate(counts):
        if wrong := [number for number in own if number != needed[position]]:
            problem = (
                f"has {count(wrong[0], 'placeholder')} for pictures, but the row's pictures need {needed[position]}."
            )
            yield IDS, position, f"{problem} Encode the row with the model's own processor."


def _tokens_an_entry(config: Any, pixels: torch.Tensor) -> Fraction | None:
    """How many placeholders one picture, tile or patch takes."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        return Fraction(config.mm_tokens_per_image)
    if pixels.ndim == 2:
        return Fraction(1, vision.spatial_merge_size**2)
    patches = (pixels.shape[-2] // vision.patch_size) * (pixels.shape[-1] // vision.patch_size)
    if pixels.ndim == 5:
        return Fraction(patches, config.scale_factor**2)
    is_clip = vision.model_type == "clip_vision_model"
    return Fraction(patches + (config.vision_feature_select_strategy == "full")) if is_clip else None
