"""How a command ends: a message and an exit code for each kind of mistake, and no traceback."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from batchloom.cli.terminal import forget_warnings, note, printable
from batchloom.core.errors import BatchError, BatchWarning

# Wrong usage is 2, as typer has it. The last two are what a shell reports for the signals.
BAD_DATA, BAD_MODEL, CANNOT_WRITE, INTERRUPTED, BROKEN_PIPE = 3, 4, 5, 130, 141


class ModelError(BatchError):
    """The model cannot be loaded, or is not one for the task."""


class OutputError(BatchError):
    """A file or folder that the command should write cannot be written."""


@contextmanager
def plain_errors() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        note(f"warning: {message}")

    forget_warnings()
    with warnings.catch_warnings():
        warnings.showwarning = show
        warnings.simplefilter("always", BatchWarning)
        for kind in (FutureWarning, DeprecationWarning):  # They are for programmers.
            warnings.simplefilter("ignore", kind)
        try:
            yield
            sys.stdout.flush()
        except BatchError as error:
            with suppress(BrokenPipeError):
                note(f"error: {error}", every_rank=True)  # It may be this machine's file that is missing.
            codes = {ModelError: BAD_MODEL, OutputError: CANNOT_WRITE}
            raise typer.Exit(codes.get(type(error), BAD_DATA)) from None
        except typer.BadParameter as error:
            error.message = printable(error.message)
            raise
        except KeyboardInterrupt as error:
            with suppress(BrokenPipeError):
                note(f"interrupted. {error}".strip())
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:
            # Python flushes both streams again as it exits, and would complain of the pipe then.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            raise typer.Exit(BROKEN_PIPE) from None
