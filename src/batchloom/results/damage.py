"""The error for a file of a results folder that is not what was written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchloom.core.errors import BatchError, phrase


class DamageError(BatchError):
    @classmethod
    def of(cls, file: Path | str, what: str) -> DamageError:
        return cls(
            f"{file} is {what}. Run {phrase('the same evaluation')} again to recompute its rows, "
            f"or read the others with {phrase('Results.open(folder, partial=True)')}."
        )


@contextmanager
def damage_in(file: Path | str) -> Iterator[None]:
    """Around the parsing of a file: a malformed value makes Arrow, JSON, NumPy and torch raise errors of many types."""
    try:
        yield
    except (BatchError, MemoryError):
        raise
    except FileNotFoundError:
        raise DamageError.of(file, "missing") from None
    except Exception as error:
        raise DamageError.of(file, f"unreadable ({type(error).__name__}: {str(error)[:200]})") from None
