"""The library's messages, in the terms of the command line: flags for its options, and lines for its rows."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from batchloom.cli.exits import OutputError
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

_PHRASES = {
    "overwrite=True": "--overwrite",
    "batch_size=1": "--batch-size 1",
    "Lower max_tokens": "Lower --max-tokens",
    "stride=": "--stride",
    "keep=": "--keep",
    "out=": "--out",
    "Results.open(folder, partial=True)": "export --partial",
    "the same call": "the same command",
    "the same evaluation again": "the same command again",
    "Mask the padding in it, or pass": "Pass",
    "cut the rows first with chunk()": "cut the rows with --max-length",
    "Outputs past memory_limit": "Large outputs",
}
_PHRASE = re.compile("|".join(rf"\b{re.escape(phrase)}" for phrase in _PHRASES))


@contextmanager
def in_command_terms(where: Callable[[int], str] | None = None) -> Iterator[None]:
    """`where` gives the file and line of a dataset row."""

    def reworded(message: object) -> str:
        text = _PHRASE.sub(lambda match: _PHRASES[match[0]], str(message))
        if where is None:
            return text
        text = re.sub(r", among them \[[\d, ]*\]", "", text)
        return re.sub(r"dataset row (\d+)", lambda match: where(int(match[1])), text)

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        note(f"warning: {reworded(message)}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except BatchError as error:
            kind = OutputError if isinstance(error.__cause__, OSError) else type(error)
            at_row = f"dataset row {error.row}: {error.problem}"
            raise kind(reworded(error if error.row is None else at_row)) from None
        except KeyboardInterrupt as error:
            raise KeyboardInterrupt(reworded(error)) from None
