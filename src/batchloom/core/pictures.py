"""A row's picture, in whatever form the row has it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from batchloom.core.cell_files import file_in
from batchloom.core.errors import BatchError

_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def open_picture(given: Any, field: str | None = None, keep_mode: bool = False) -> Any:
    """Turned upright as its camera noted, and in RGB unless it is to keep its mode."""
    from PIL import ImageOps

    with _opened(given, field) as picture:
        upright = picture.copy() if _orientation(picture) == 1 else ImageOps.exif_transpose(picture)
        return upright if keep_mode or upright.mode == "RGB" else upright.convert("RGB")


def picture_size(given: Any, field: str | None = None) -> tuple[int, int]:
    """The height and the width, from a file's header."""
    with _opened(given, field) as picture:
        width, height = picture.size
        return (width, height) if _orientation(picture) in _QUARTER_TURNS else (height, width)


def _orientation(picture: Any) -> int:
    """From the header alone. A PNG's own `getexif` would decode it."""
    from PIL import Image

    return int(Image.Image.getexif(picture).get(_ORIENTATION, 1))


@contextmanager
def _opened(given: Any, field: str | None) -> Iterator[Any]:
    from PIL import Image

    given, frame = file_in(given, field), 0
    if getattr(given, "tile", None) and getattr(given, "filename", None):
        # Decoding the row's own would keep its pixels for good, and workers would share its place in the file.
        given, frame = given.filename, given.tell()
    name = repr(os.fspath(given)[:200]) if isinstance(given, (str, os.PathLike)) else f"the {type(given).__name__}"
    try:
        if isinstance(given, (str, bytes, os.PathLike)):
            with Image.open(io.BytesIO(given) if isinstance(given, bytes) else given) as picture:
                picture.seek(frame or picture.tell())
                yield picture
        else:
            yield given if isinstance(given, Image.Image) else Image.fromarray(_pixels(given))
    except (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError) as error:
        raise BatchError(f"cannot read {name} as a picture ({error}). Fix the row.", field) from None


def _pixels(given: Any) -> Any:
    """torch has the channels first, and NumPy has them last. Lists are what Arrow makes of either."""
    is_turned = torch.is_tensor(given) and given.ndim == 3 and len(given) in (1, 3, 4)
    pixels = np.asarray(given.movedim(0, -1).squeeze(-1) if is_turned else given)
    if isinstance(given, list) and pixels.dtype.kind == "i" and np.array_equal(pixels, pixels.astype(np.uint8)):
        pixels = pixels.astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        raise TypeError("expected a file, a PIL image, or uint8 pixels")
    return pixels
