"""A stream's next rows, as many as a number of rows and a number of bytes allow."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from batchloom.core.errors import BatchError
from batchloom.core.memory import rough_bytes
from batchloom.loading.sources import ArrowRows, IndexedRows, StreamReader

WINDOW_BYTES = 64 * 2**20
_FIRST_ROWS, _WEIGHED_ROWS = 4, 32


def read_window(reader: StreamReader, most_rows: int, most_bytes: int | None, multiple: int = 1) -> IndexedRows:
    """Up to `most_rows` rows. Where they pass `most_bytes`, the window ends early, after a `multiple` of rows.

    The same rows always give the same windows, so ranks agree on them and a resumed loader finds them again.
    """
    if most_bytes is None:
        return reader.read(most_rows)
    parts: list[IndexedRows] = []
    rows, size, wanted = 0, 0, _FIRST_ROWS
    while wanted > 0:
        wanted = min(wanted + -wanted % multiple, most_rows - rows)
        if len(part := reader.read(wanted)):
            parts.append(part)
            rows, size = rows + len(part), size + _bytes_in(part.data)
        if len(part) < wanted:
            break
        # Later rows may be larger than those so far, so a window at most doubles before it is weighed again.
        wanted = min(rows, most_rows - rows, (most_bytes - size) * rows // max(size, 1))
    if len(set(map(type, parts))) > 1:
        raise BatchError("the stream yields both rows and Arrow tables. Yield one kind only.")
    if parts and isinstance(parts[0], ArrowRows):
        return ArrowRows(pa.concat_tables([part.data for part in parts], promote_options="permissive"))
    return IndexedRows([row for part in parts for row in part.data])


def _bytes_in(rows: Any) -> int:
    if not isinstance(rows, list):
        return int(rows.nbytes)
    weighed = rows[:: len(rows) // _WEIGHED_ROWS or 1]
    return sum(map(rough_bytes, weighed)) * len(rows) // len(weighed)
