"""The folders and files that the commands write: refusing a bad place early, resuming, and exporting."""

# ruff: noqa: PTH112, PTH113 (os.path answers no where Path raises, as for a name that is too long)

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from batchloom.cli.exits import OutputError
from batchloom.cli.terminal import note
from batchloom.cli.wording import in_command_terms
from batchloom.core.errors import count

_FORMATS = (".parquet", ".jsonl", ".csv", ".npy")


def require_writable(out: Path | None, report: Path | None) -> None:
    """Before the run, and not after it."""
    if out is not None:
        if out.suffix.lower() in _FORMATS and not os.path.isdir(out):
            raise typer.BadParameter(
                f"it takes a folder. Name one, and then run: batchloom export FOLDER {out.name!r}", param_hint="--out"
            )
        nearest = next(filter(os.path.lexists, (out, *out.absolute().parents)))
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
            raise OutputError(f"cannot write results to {out}: {nearest} is no folder that you may write in.")
    if report is not None:
        from batchloom.cli.report import page

        page.require_writable(report)


@contextmanager
def saying_how_to_resume(out: Path | None, overwrite: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as error:
        if out is None:
            advice = "Nothing was saved. With --out DIR, running the same command again would resume."
        elif not error.args:  # The folder has not been touched.
            advice = "Run the same command again to resume."
        else:
            advice = str(error) + (" Leave out --overwrite, which would start over." if overwrite else "")
        raise KeyboardInterrupt(advice) from None


def export(folder: Path, file: Path, column: str | None, partial: bool, overwrite: bool) -> dict[str, Any]:
    if file.suffix.lower() not in _FORMATS:
        raise typer.BadParameter(f"{file.name!r} must end in one of {', '.join(_FORMATS)}.", param_hint="FILE")
    if os.path.isfile(file) and file.stat().st_size and not overwrite:
        raise OutputError(f"{file} is there already. Name another file, or replace it with --overwrite.")
    from batchloom.results.results import Results

    with in_command_terms():
        results = Results.open(folder, partial=partial)
        results.export(file, column)
    columns = f", with {', '.join(['row_id', *([column] if column else results.names)])}"
    note(f"wrote {count(len(results), 'row')} to {file}{columns * (file.suffix.lower() != '.npy')}")
    return {"rows": len(results), "metrics": results.metrics, "stored": results.names, "file": str(file)}
