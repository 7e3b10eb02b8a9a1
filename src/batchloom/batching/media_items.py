"""The pictures and sounds of a row: finding them, measuring them without decoding, and decoding them."""

from __future__ import annotations

import base64
import io
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.core.errors import BatchError

# Where messages may hold them. The first of these that has any counts.
CHAT_COLUMNS = ("prompt", "messages", "chosen")
_ORIENTATION, _TURNED_SIDEWAYS = 0x0112, (5, 6, 7, 8)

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


@contextmanager
def _reading(item: Any, noun: str) -> Iterator[None]:
    try:
        yield
    except (BatchError, MemoryError):
        raise
    except Exception as error:  # Decoders raise what they like.
        name = repr(os.fspath(item)[:200]) if isinstance(item, (str, os.PathLike)) else reprlib.repr(item)
        raise BatchError(f"cannot read the {noun} {name} ({type(error).__name__}: {error}). Fix the row.") from None


def _source(item: Any) -> Any:
    """A path or a file in memory. `datasets` stores either in a mapping."""
    item = (item.get("bytes") or item.get("path")) if isinstance(item, Mapping) else item
    if isinstance(item, str) and item.startswith(("http://", "https://")):
        raise BatchError(f"{item[:200]!r} is an address, and nothing is downloaded. Give the file's path or bytes.")
    if isinstance(item, str) and item.startswith("data:"):
        item = base64.b64decode(item.partition(",")[2])
    if isinstance(item, (bytes, bytearray)):
        return io.BytesIO(item)
    if not isinstance(item, (str, os.PathLike)):
        raise TypeError("it is no path, bytes, array or Pillow image")
    return item


def _orientation(picture: Any) -> int:
    """From the header alone. A PNG's own `getexif` would decode it."""
    from PIL import Image

    return int(Image.Image.getexif(picture).get(_ORIENTATION, 1))


def _picture_size(item: Any, _: Any) -> Size:
    from PIL import Image

    with _reading(item, "picture"):
        if isinstance(item, (np.ndarray, torch.Tensor, list)):
            return tuple(np.shape(item))
        if isinstance(item, Image.Image):
            return item.height, item.width
        with Image.open(_source(item)) as picture:
            return picture.size if _orientation(picture) in _TURNED_SIDEWAYS else picture.size[::-1]


def _blank_picture(size: Size) -> Any:
    from PIL import Image

    return Image.new("RGB", (size[1], size[0])) if len(size) == 2 else np.zeros(size, np.uint8)


def _decode_picture(item: Any, image_processor: Any) -> Any:
    from PIL import Image, ImageOps

    with _reading(item, "picture"):
        if isinstance(item, (np.ndarray, torch.Tensor, list)):
            if np.ndim(item) != 2:
                return np.array(item, np.uint8) if isinstance(item, list) else item
            item = Image.fromarray(np.asarray(item))
        if not isinstance(item, Image.Image):
            with Image.open(_source(item)) as opened:
                picture = opened.copy() if _orientation(opened) == 1 else ImageOps.exif_transpose(opened)
        elif getattr(item, "tile", None) and getattr(item, "filename", None):
            # Decoding the row's own would keep its pixels for good, and workers would share its place in the file.
            with Image.open(item.filename) as opened:  # type: ignore[attr-defined]
                opened.seek(item.tell())
                picture = opened.copy()
        else:
            picture = item
        # transformers drops the transparency of a file that it opens, and leaves that of others to the processor.
        is_left = getattr(image_processor, "do_convert_rgb", False) and not isinstance(item, (str, os.PathLike))
        return picture if is_left or picture.mode == "RGB" else picture.convert("RGB")


def _decode_sound(item: Any, extractor: Any) -> Any:
    rate = extractor.sampling_rate
    with _reading(item, "sound"):
        if isinstance(item, (str, os.PathLike)):
            from transformers.audio_utils import load_audio

            return load_audio(os.fspath(_source(item)), sampling_rate=rate)
        if not isinstance(item, (np.ndarray, torch.Tensor, list)):
            if item["sampling_rate"] != rate:
                problem = f"has {item['sampling_rate']:,} samples a second, but the processor takes {rate:,}."
                raise BatchError(f"{problem} Resample it.")
            item = item["array"]
        samples = np.asarray(item, np.float32)
    if samples.ndim != 1:
        raise BatchError(f"a sound has the shape {samples.shape}, but the processor takes one channel. Mix it down.")
    return samples


PICTURES = Kind(
    "image",
    "picture",
    ("images", "image"),
    ("image_processor",),
    _decode_picture,
    _picture_size,
    _blank_picture,
    ((96, 448), (112, 480), (400, 64)),
)
SOUNDS = Kind(
    "audio",
    "sound",
    ("audio", "audios"),
    ("audio_processor", "feature_extractor"),
    _decode_sound,
    lambda item, extractor: _decode_sound(item, extractor).shape,
    lambda size: np.zeros(size, np.float32),
    ((16000,), (8000,), (40000,)),
)
KINDS = PICTURES, SOUNDS
