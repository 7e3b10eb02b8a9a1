"""The pictures and sounds of a row: finding them, measuring them without decoding, and decoding them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.core.clips import open_clip
from batchloom.core.pictures import open_picture, picture_size

# Where messages may hold them. The first of these that has any counts.
CHAT_COLUMNS = ("prompt", "messages", "chosen")

Size = tuple[int, ...]


class Kind(NamedTuple):
    """Pictures or sounds.

    Attributes:
        name: The type of a message's part, and the start of the processor's `..._token`.
        columns: Where a row may have them. The first is also the processor's argument.
        parts: The processor has one of these, if it takes this kind.
        decode, size: Functions of one item and that part of the processor.
        blank: Makes an item of a size.
        trials: The sizes of two items that go into one text, and of one more. Narrow pictures make few tiles.
    """

    name: str
    noun: str
    columns: tuple[str, ...]
    parts: tuple[str, ...]
    decode: Callable[[Any, Any], Any]
    size: Callable[[Any, Any], Size]
    blank: Callable[[Size], Any]
    trials: tuple[Size, Size, Size]

    def holds(self, part: Any) -> bool:
        """Whether this part of a message stands for one."""
        if not isinstance(part, Mapping):
            return False
        names = (self.name, f"{self.name}_url")
        return part["type"] in names if part.get("type") else any(part.get(name) is not None for name in names)

    def items(self, row: Mapping[str, Any], columns: Sequence[str]) -> tuple[str, list[Any]]:
        """The column that has the row's, and the items as they are given."""
        for column in columns:
            if items := _as_list(row.get(column)):
                return column, items
        for column in CHAT_COLUMNS:
            contents = (message.get("content") for message in _as_list(row.get(column)) if isinstance(message, Mapping))
            parts = [part for content in contents for part in _as_list(content) if self.holds(part)]
            if items := [item for item in map(self._payload, parts) if item is not None]:
                return column, items
        return self.columns[0], []

    def _payload(self, part: Mapping[str, Any]) -> Any:
        keys = (self.name, f"{self.name}_url", "path", "url")
        found = next((part[key] for key in keys if part.get(key) is not None), None)
        return found["url"] if isinstance(found, Mapping) and found.get("url") else found


def _as_list(cell: Any) -> list[Any]:
    """One item, or several. A list of numbers is one sound, and an array is one item unless it has four axes."""
    if isinstance(cell, (np.ndarray, torch.Tensor)) and (cell.ndim == 4 or cell.dtype == object or 0 in cell.shape):
        cell = list(cell)
    if isinstance(cell, (list, tuple)) and not (cell and isinstance(cell[0], (int, float))):
        return [item for item in cell if item is not None]
    return [] if cell is None or (isinstance(cell, str) and not cell) else [cell]


def _blank_picture(size: Size) -> Any:
    from PIL import Image

    return Image.new("RGB", (size[1], size[0]))


def _decode_picture(item: Any, image_processor: Any) -> Any:
    """transformers drops the transparency of a file that it opens, and leaves that of others to the processor."""
    is_left = getattr(image_processor, "do_convert_rgb", False) and not isinstance(item, (str, os.PathLike))
    return open_picture(item, keep_mode=bool(is_left))


def _decode_sound(item: Any, extractor: Any) -> Any:
    return open_clip(item, extractor.sampling_rate).samples(extractor.sampling_rate)


def _sound_size(item: Any, extractor: Any) -> Size:
    """Only resampling tells exactly how many samples it gives."""
    clip, rate = open_clip(item, extractor.sampling_rate), extractor.sampling_rate
    return (clip.frames if clip.rate == rate else len(clip.samples(rate)),)


PICTURES = Kind(
    "image",
    "picture",
    ("images", "image"),
    ("image_processor",),
    _decode_picture,
    lambda item, _: picture_size(item),
    _blank_picture,
    ((96, 448), (112, 480), (400, 64)),
)
SOUNDS = Kind(
    "audio",
    "sound",
    ("audio", "audios"),
    ("audio_processor", "feature_extractor"),
    _decode_sound,
    _sound_size,
    lambda size: np.zeros(size, np.float32),
    ((16000,), (8000,), (40000,)),
)
KINDS = PICTURES, SOUNDS
