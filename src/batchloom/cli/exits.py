"""How a command ends: a message and an exit code for each kind of mistake, and no traceback."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

BAD_DATA, BAD_MODEL, INTERRUPTED = 3, 4, 130


class ModelError(BatchError):
    """The model cannot be loaded, or is not one for the task."""


@contextmanager
def plain_errors() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except BatchError as error:
            note(f"error: {error}", every_rank=True)  # It may be this machine's file that is missing.
            raise typer.Exit(BAD_MODEL if isinstance(error, ModelError) else BAD_DATA) from None
        except KeyboardInterrupt as error:
            note(f"interrupted. {error}".strip())
            raise typer.Exit(INTERRUPTED) from None
