"""How a command ends: a message and an exit code for each kind of mistake, and no traceback."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import typer

from batchloom.cli.terminal import forget_warnings, note, warning
from batchloom.core.errors import BatchError, BatchWarning
from batchloom.core.text import visible

# Wrong usage is 2, as typer has it. The last two are what a shell reports for the signals.
BAD_DATA, BAD_MODEL, CANNOT_WRITE, INTERRUPTED, BROKEN_PIPE = 3, 4, 5, 130, 141


class ModelError(BatchError):
    """The model cannot be loaded, or is not one for the task."""


class OutputError(BatchError):
    """A file or folder that the command should write cannot be written."""


class RowError(BatchError):
    """One row of a file is at fault, and no other. `column` is the one to look at, if that is known."""

    def __init__(self, where: str, detail: str, column: str | None = None) -> None:
        super().__init__(f"{where}: {detail}")
        self.detail, self.column = detail, column


@contextmanager
def plain_errors() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        warning(message)

    forget_warnings()
    with warnings.catch_warnings():
        warnings.showwarning = show
        warnings.simplefilter("always", BatchWarning)
        for kind in (FutureWarning, DeprecationWarning):  # A command's user cannot act on these.
            warnings.simplefilter("ignore", kind)
        try:
            yield
            sys.stdout.flush()
        except BatchError as error:
            with suppress(BrokenPipeError):
                note(f"error: {error}", every_rank=True)  # The fault may be on one machine only.
            codes = {ModelError: BAD_MODEL, OutputError: CANNOT_WRITE}
            raise typer.Exit(codes.get(type(error), BAD_DATA)) from None
        except typer.BadParameter as error:
            error.message = visible(error.message)
            raise
        except KeyboardInterrupt as error:
            with suppress(BrokenPipeError):
                note(f"interrupted. {error}".strip())
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:
            _give_up(sys.stdout, sys.stderr)
            raise typer.Exit(BROKEN_PIPE) from None
        except OSError as error:  # Readers report their own, so this is such as a full disk behind standard output.
            note(f"error: cannot write {error.filename or 'the output'}: {error.strerror or error}.", every_rank=True)
            _give_up(sys.stdout)
            raise typer.Exit(CANNOT_WRITE) from None


def _give_up(*streams: TextIO) -> None:
    """Python flushes its streams again as it exits, and would complain of the same cause then."""
    for stream in streams:
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
