"""Field names that carry a meaning, as Hugging Face models use them."""

from collections.abc import Container

IGNORE = -100

IDS = "input_ids"
MASK = "attention_mask"
LABELS = "labels"
POSITIONS = "position_ids"
COMPLETION = "completion_mask"
PLACES = "token_places"
LABEL_ALIASES = ("label", "label_ids")
INPUT = "input"
WORD_IDS = "word_ids"
SECONDS = "seconds"
PIXEL_MASK, ORIGINAL_SIZE, TARGETS, DETECTIONS = "pixel_mask", "orig_size", "targets", "detections"

# One entry for each of `input_ids`, by definition.
PER_TOKEN = frozenset({IDS, MASK, "token_type_ids", "special_tokens_mask", "position_ids"})
# Each holds the place of one of `input_ids`, so it moves when they are padded on the left.
TOKEN_POSITIONS = frozenset({"start_positions", "end_positions"})
# With these, Qwen2-VL gives a picture's tokens positions of its own making, unless it is handed `position_ids`.
GRIDS = frozenset({"image_grid_thw", "video_grid_thw"})
# The decoder's own sequence, which always pads on the right.
DECODER = frozenset({"decoder_input_ids", "decoder_attention_mask"})


def input_name(place: int) -> str:
    """The field that an item of a tuple row becomes, unless it is the label."""
    return f"{INPUT}_{place + 1}" if place else INPUT


def label_alias(names: Container[str]) -> str | None:
    """The field that is to be renamed `labels`, if there is one."""
    return None if LABELS in names else next(filter(names.__contains__, LABEL_ALIASES), None)
