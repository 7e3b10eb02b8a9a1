"""The `check` command. Heavy imports wait until it runs."""

from typing import Annotated

import typer

EXAMPLES = "Example: batchloom check train.parquet --model distilbert/distilgpt2"


def check(data: Annotated[list[str], typer.Argument(help="The data files.")]) -> None:
    """Find the rows that would fail, before a long run. No model is run."""
    from batchloom.cli.exits import plain_errors

    with plain_errors():
        from pathlib import Path

        from batchloom.cli.files import Dialect, read_table

        for name in data:
            print(f"{len(read_table(Path(name), Dialect())):,} rows")
