"""The processors of speech and vision models, and the fields that they make."""

from __future__ import annotations

from typing import Any

from batchloom.batching.field import Field
from batchloom.batching.names import LABELS, ORIGINAL_SIZE, PIXEL_MASK, SECONDS, TARGETS

_META = Field(meta=True)


def hears(processor: Any) -> bool:
    """Whether it is a speech model's. One that has a chat template is a language model's."""
    has_rate = hasattr(getattr(processor, "feature_extractor", processor), "sampling_rate")
    return has_rate and not getattr(processor, "chat_template", None)


def sees(processor: Any) -> bool:
    """Whether it takes pictures and no text."""
    return hasattr(processor, "preprocess") and not hasattr(processor, "tokenizer")


def detects(processor: Any) -> bool:
    return sees(processor) and hasattr(processor, "post_process_object_detection")


def usual_fields(processor: Any) -> dict[str, Field]:
    if hears(processor):
        has_long_clips = hasattr(getattr(processor, "feature_extractor", processor), "n_samples")
        return {SECONDS: _META} | ({"input_features": Field(vary=(1,))} if has_long_clips else {})
    if not sees(processor):
        return {}
    if not detects(processor):
        return {"pixel_values": Field(vary=(1, 2))}
    return {
        "pixel_values": Field(vary=(1, 2), mask=PIXEL_MASK),
        PIXEL_MASK: Field(vary=(0, 1), optional=True),
        LABELS: Field(join="list", optional=True),
        ORIGINAL_SIZE: _META,
        TARGETS: _META,
    }
