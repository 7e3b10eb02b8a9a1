"""Encoded rows, set aside on disk so that a file of any size can be sorted by length and resumed."""

from __future__ import annotations

import pickle
import tempfile
from array import array
from collections.abc import Iterator
from typing import Any

from batchloom.cli.exits import OutputError

_IN_MEMORY_BYTES = 16 * 2**20


class Spool:
    """A map-style dataset that holds 16 bytes a row in memory. The file has no name, so only this process reads it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._starts, self.lengths = array("q", [0]), array("q")

    def append(self, row: dict[str, Any], length: int, where: str) -> None:
        """All rows go in before the first is read."""
        try:
            self._starts.append(self._starts[-1] + self._file.write(pickle.dumps((row, where))))
        except OSError as error:
            raise OutputError(
                f"cannot set the tokenised rows aside in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Set TMPDIR to a larger disk."
            ) from None
        self.lengths.append(length)

    def _record(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return pickle.loads(self._file.read(self._starts[index + 1] - self._starts[index]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Any:
        return self._record(index)[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def where(self, index: int) -> str:
        return str(self._record(index)[1])

    def close(self) -> None:
        self._file.close()
