"""The commands. Heavy imports wait until a command runs, so that help and usage errors come at once."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from batchloom.cli import outputs
from batchloom.cli.data.options import Dialect, with_dialect
from batchloom.cli.exits import BAD_DATA, plain_errors
from batchloom.cli.flags import with_flags
from batchloom.cli.help import Command, Group, examples
from batchloom.cli.options import By, CheckOptions, Cluster, CompareOptions, Options, flag_of
from batchloom.cli.terminal import note, print_json
from batchloom.core.errors import BatchError

DEMO_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


app = typer.Typer(
    cls=Group,
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    epilog=examples(
        "demo",
        "evaluate MODEL reviews.csv",
        "compare runs/a runs/b",
        "predict MODEL new.csv --out runs/a",
        "export runs/a predictions.csv",
    ),
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name, or a folder.")]
Data = Annotated[
    list[str], typer.Argument(metavar="DATA", help="Files, a data set's folder or hub name, or - for standard input.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")]
Page = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page to look at.")]
_OUT = typer.Option(metavar="DIR", help="A folder for each row's results. Running again resumes.")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"batchloom {metadata.version('batchloom')}")
        raise typer.Exit


@app.callback()
def batchloom(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Evaluate PyTorch models exactly and fast: batching never changes a result."""


@app.command(
    cls=Command,
    epilog=examples(
        "evaluate MODEL reviews.csv --text review --label stars --report run.html",
        "evaluate MODEL reviews.csv --by source --out runs/a",
        "evaluate dslim/bert-base-NER dev.conll --label-map person=PER",
        "evaluate distilbert/distilgpt2 book.txt --json",
        r"evaluate MODEL quiz.jsonl --task choice --prompt 'Q: {question}\nA:' --shots 5",
        "evaluate google/flan-t5-small qa.jsonl --prompt 'Answer: {question}'",
        "evaluate MODEL gsm8k.jsonl --numeric --shots 3 --samples 8 --temperature 0.7",
    ),
)
@with_dialect
@with_flags("options", Options)
def evaluate(
    model: Model,
    data: Data,
    options: Options,
    dialect: Dialect,
    out: Annotated[Path | None, _OUT] = None,
    by: By = None,
    cluster: Cluster = None,
    report: Page = None,
    as_json: Json = False,
) -> None:
    """Score a model on your data."""
    if options.keep and out is None:
        raise typer.BadParameter("kept outputs need a folder. Add --out.", param_hint="--keep")
    _run(model, data, options, dialect, True, out, report, as_json, by, cluster)


@app.command(
    cls=Command,
    epilog=examples(
        "predict MODEL reviews.csv --out runs/a --keep date",
        "predict sentence-transformers/all-MiniLM-L6-v2 texts.txt --out vectors",
        "predict distilbert/distilgpt2 prompts.jsonl --task generate --out answers",
    ),
)
@with_dialect
@with_flags("options", Options)
def predict(
    model: Model, data: Data, options: Options, dialect: Dialect, out: Annotated[Path, _OUT], as_json: Json = False
) -> None:
    """Store a model's answer for each row, ready to export."""
    _run(model, data, options, dialect, False, out, None, as_json)
    with plain_errors():
        note(f"next: batchloom export {shlex.quote(str(out))} predictions.jsonl (or .csv, .parquet)")


def _run(
    model: str,
    data: list[str],
    options: Options,
    dialect: Dialect,
    scores: bool,
    out: Path | None,
    report: Path | None,
    as_json: bool,
    by: str | None = None,
    cluster: str | None = None,
) -> None:
    with plain_errors(), outputs.saying_how_to_resume(out, options.overwrite):
        from batchloom.cli.data.sources import open_table
        from batchloom.cli.models import Checkpoint

        outputs.require_writable(out, report)
        checkpoint = Checkpoint(model, options.trust_remote_code)
        table = open_table(data, dialect)

        from batchloom.cli.job import run_job
        from batchloom.cli.slices import Grouping
        from batchloom.cli.tasks.base import Setup

        run_job(Setup(checkpoint, table, options, scores, dialect), Grouping(table, by, cluster), out, report, as_json)


@app.command(
    cls=Command,
    epilog=examples(
        "compare runs/a runs/b", "compare runs/a runs/b --by source --cluster document --report comparison.html"
    ),
)
@with_flags("options", CompareOptions)
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="What evaluate --out wrote.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same, of another model or other settings.")],
    options: CompareOptions,
    report: Page = None,
    as_json: Json = False,
) -> None:
    """Tell whether two runs on the same rows really differ, and where."""
    with plain_errors():
        outputs.require_writable(None, report)

        from batchloom.cli.compare import run_compare

        run_compare(a, b, options, report, as_json)


@app.command(cls=Command, epilog=examples("export runs/a predictions.csv", "export vectors vectors.npy"))
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What --out wrote.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .parquet, .jsonl, .csv or .npy file to write.")],
    column: Annotated[str | None, typer.Option(metavar="NAME", help="Write only this column.")] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Take the finished rows of an unfinished run.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it is there.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows, metrics and columns as JSON.")] = False,
) -> None:
    """Write a results folder as one table, in the order of the input."""
    with plain_errors():
        summary = outputs.export(folder, file, column, partial, overwrite)
        if as_json:
            print_json(summary)


@app.command(
    cls=Command,
    epilog=examples(
        "check train.parquet --model distilbert/distilgpt2",
        "check reviews.csv --tokenizer google-bert/bert-base-uncased --report check.html",
    ),
)
@with_dialect
@with_flags("options", CheckOptions)
def check(
    data: Data,
    options: CheckOptions,
    dialect: Dialect,
    report: Page = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every finding.")] = False,
) -> None:
    """Find every row that would fail, before a long run. No model is run."""
    for flag in ("task", "label_map", "prompt", "shots", "shots_from") if options.model is None else ():
        if getattr(options, flag) is not None:
            raise typer.BadParameter("it needs --model.", param_hint=flag_of(flag))
    with plain_errors():
        from batchloom.cli.data.data_sets import NotFoundError
        from batchloom.cli.data.sources import open_table

        outputs.require_writable(None, report)
        advice = f"check takes only data as arguments. Name a model with --model {data[0]}"
        if os.path.isfile(Path(data[0], "config.json")):  # noqa: PTH113 (Path raises for a name that is too long)
            raise BatchError(f"{data[0]} is a model's folder, but {advice}")
        try:
            table = open_table(data, dialect)
        except NotFoundError as error:
            if data[1:] and options.model is None and error.name == data[0]:
                raise BatchError(f"{error} If it is a model: {advice}") from None
            raise

        from batchloom.cli.check import run_check

        is_ok = run_check(table, dialect, options, report, as_json)
    if not is_ok:
        raise typer.Exit(BAD_DATA)


@app.command(cls=Command, epilog=examples("demo", "demo --json"))
def demo(as_json: Json = False) -> None:
    """Evaluate a sentiment model on a small bundled file. The first run downloads the model (270 MB)."""
    from importlib import resources

    note(f"Evaluating {DEMO_MODEL} on short reviews that a language model wrote and labelled (model-labelled).")
    with resources.as_file(resources.files("batchloom.cli") / "demo.csv") as path:
        evaluate(DEMO_MODEL, [str(path)], as_json=as_json)
    note("Now with your own file: batchloom evaluate MODEL FILE")


def main() -> None:
    app(prog_name="batchloom")
