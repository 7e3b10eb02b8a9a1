"""A row's picture, in whatever form the row has it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from batchloom.core.errors import BatchError

_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def open_picture(given: Any, field: str) -> Any:
    """In RGB, and turned upright as its camera noted."""
    from PIL import ImageOps

    with _opened(given, field) as picture:
        return ImageOps.exif_transpose(picture).convert("RGB")


def picture_size(given: Any, field: str) -> tuple[int, int]:
    """The height and the width, from a file's header."""
    with _opened(given, field) as picture:
        width, height = picture.size
        return (width, height) if picture.getexif().get(_ORIENTATION) in _QUARTER_TURNS else (height, width)


@contextmanager
def _opened(given: Any, field: str) -> Iterator[Any]:
    from PIL import Image

    if isinstance(given, Mapping):  # As `datasets` stores it.
        given = given.get("bytes") or given.get("path") or given
    name = repr(os.fspath(given)) if isinstance(given, (str, os.PathLike)) else f"the {type(given).__name__}"
    try:
        if isinstance(given, (str, bytes, os.PathLike)):
            with Image.open(io.BytesIO(given) if isinstance(given, bytes) else given) as picture:
                yield picture
        else:
            yield given if isinstance(given, Image.Image) else Image.fromarray(_pixels(given))
    except (OSError, TypeError, ValueError, Image.DecompressionBombError) as error:
        raise BatchError(f"cannot read {name} as a picture ({error}). Fix the row.", field) from None


def _pixels(given: Any) -> Any:
    """torch has the channels first, and NumPy has them last."""
    is_turned = torch.is_tensor(given) and given.ndim == 3 and len(given) in (1, 3, 4)
    pixels = np.asarray(given.movedim(0, -1).squeeze(-1) if is_turned else given)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        raise TypeError("expected a file, a PIL image, or uint8 pixels")
    return pixels
