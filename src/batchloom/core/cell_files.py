"""The forms in which a row holds the file of a picture or a sound."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

from batchloom.core.errors import BatchError


def file_in(cell: Any, field: str | None) -> Any:
    """Its path or its bytes. A cell that holds no file is returned as it is."""
    if isinstance(cell, Mapping):  # As `datasets` stores it.
        cell = cell.get("bytes") or cell.get("path") or cell
    if isinstance(cell, str) and cell.startswith(("http://", "https://")):
        problem = f"{cell[:200]!r} is an address, and nothing is downloaded. Give the file's path or bytes."
        raise BatchError(problem, field)
    if isinstance(cell, str) and cell.startswith("data:"):
        try:
            return base64.b64decode(cell.partition(",")[2])
        except ValueError as error:
            raise BatchError(f"{cell[:40]!r} does not go on in base64 ({error}). Fix the row.", field) from None
    return bytes(cell) if isinstance(cell, bytearray) else cell
