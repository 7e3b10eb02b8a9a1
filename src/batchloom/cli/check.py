"""The `check` command. `--help` imports this, so heavy imports wait until it runs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from batchloom.cli.data.options import Dialect, with_dialect
from batchloom.cli.exits import BAD_DATA, plain_errors
from batchloom.cli.flags import with_flags
from batchloom.cli.options import TaskName
from batchloom.core.errors import BatchError

EXAMPLES = """Examples:

batchloom check train.parquet --model distilbert/distilgpt2

batchloom check reviews.csv --tokenizer google-bert/bert-base-uncased --report check.html
"""


def _flag(panel: str | None, text: str, metavar: str | None, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **options)


_TEXT, _TOKENS, _PADDING = "Files of text", "Files with input_ids", "Padding"


@dataclass(frozen=True)
class CheckOptions:
    tokenizer: Annotated[str | None, _flag(None, "Tokenises text, and gives the vocabulary and context.", "NAME")] = (
        None
    )
    model: Annotated[str | None, _flag(None, "Also gives the task and classes. Only its config is read.", "NAME")] = (
        None
    )
    context: Annotated[int | None, _flag(None, "The most tokens in a row, if not the model's.", "N", min=1)] = None
    max_length: Annotated[int | None, _flag(None, "Longer rows will be cut, so are no fault.", "N", min=1)] = None
    trust_remote_code: Annotated[bool, _flag(None, "Run the model's own code.", None, "--trust-remote-code")] = False

    text: Annotated[list[str] | None, _flag(_TEXT, "The text column. Give it twice for a pair.", "COLUMN")] = None
    label: Annotated[str | None, _flag(_TEXT, "The column of labels, tags or answers.", "COLUMN")] = None
    task: Annotated[TaskName | None, _flag(_TEXT, "As for evaluate. It needs --model.", "NAME")] = None
    label_map: Annotated[list[str] | None, _flag(_TEXT, "As for evaluate. It needs --model.", "OLD=NEW")] = None
    prompt: Annotated[str | None, _flag(_TEXT, "As for evaluate. It needs --model.", "TEXT")] = None

    optional: Annotated[list[str] | None, _flag(_TOKENS, "A numeric field that rows may lack.", "FIELD")] = None
    meta: Annotated[list[str] | None, _flag(_TOKENS, "A field that is not for the model.", "FIELD")] = None

    batch_size: Annotated[int, _flag(_PADDING, "The rows in a fixed batch. By default 32.", "N", min=1)] = 32
    max_tokens: Annotated[int, _flag(_PADDING, "The budget of a batch or pack. By default 4096.", "N", min=1)] = 4096


@with_dialect
@with_flags("options", CheckOptions)
def check(
    data: Annotated[
        list[str],
        typer.Argument(metavar="DATA", help="Files, a data set's folder or hub name, or - for standard input."),
    ],
    options: CheckOptions,
    dialect: Dialect,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page to look at.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every finding.")] = False,
) -> None:
    """Find every row that would fail, before a long run. No model is run."""
    for flag in ("task", "label_map", "prompt") if options.model is None else ():
        if getattr(options, flag) is not None:
            raise typer.BadParameter("it needs --model.", param_hint=f"--{flag.replace('_', '-')}")
    with plain_errors():
        from batchloom.cli.data.sources import open_table
        from batchloom.cli.report.page import require_writable

        if report is not None:
            require_writable(report)
        advice = f"check takes only data as arguments. Name a model with --model {data[0]}"
        if os.path.isfile(Path(data[0], "config.json")):  # noqa: PTH113 (Path raises for a name that is too long)
            raise BatchError(f"{data[0]} is a model's folder, but {advice}")
        try:
            table = open_table(data, dialect)
        except BatchError as error:
            if data[1:] and options.model is None and not os.path.lexists(data[0]) and data[0] in str(error):
                raise BatchError(f"{error} If it is a model: {advice}") from None
            raise

        from batchloom.cli.checks.job import run_check

        is_ok = run_check(table, options, report, as_json)
    if not is_ok:
        raise typer.Exit(BAD_DATA)
