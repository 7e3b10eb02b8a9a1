"""The commands. Heavy imports wait until a command runs, so that help and usage errors come at once."""

from enum import Enum
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated

import typer

from batchloom.cli.exits import plain_errors
from batchloom.cli.terminal import note, print_report

DEMO_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")]


class Task(str, Enum):
    classify = "classify"


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"batchloom {metadata.version('batchloom')}")
        raise typer.Exit


@app.callback()
def batchloom(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Evaluate PyTorch models exactly and fast: batching never changes a result."""


@app.command(epilog=f"Example: batchloom evaluate {DEMO_MODEL} reviews.csv --text review --label stars")
def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub name, or a folder.")],
    data: Annotated[Path, typer.Argument(help="A .csv, .tsv, .jsonl or .parquet file.")],
    task: Annotated[Task, typer.Option(help="What the model does.")] = Task.classify,
    text: Annotated[list[str] | None, typer.Option(help="The text column. Give it twice for a pair.")] = None,
    label: Annotated[str | None, typer.Option(help="The label column: class ids or the model's names.")] = None,
    keep: Annotated[list[str] | None, typer.Option(help="An output to keep in --out, such as logits.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the results. Running again resumes.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start over in --out.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in a batch.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most rows in a batch.")] = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="Cut texts to this many tokens.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
    dtype: Annotated[Precision, typer.Option(help="The precision to run in.")] = Precision.float32,
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, if it is not found rightly.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The character between cells, or the word tab.")] = None,
    quotes: Annotated[bool | None, typer.Option(help="Whether quotes mark cells, or are plain text.")] = None,
    as_json: Json = False,
) -> None:
    """Report a classifier's accuracy, F1 and loss on a labelled file."""
    if keep and out is None:
        raise typer.BadParameter("kept outputs need a folder. Add --out.", param_hint="--keep")
    with plain_errors():
        from batchloom.cli.files import Dialect, read_table

        table = read_table(data, Dialect(encoding, delimiter, quotes))

        import torch

        from batchloom.cli.classify import choose_columns, classify
        from batchloom.cli.launch import choose_device, process_group
        from batchloom.cli.models import load_classifier

        columns = choose_columns(table, text or [], label)
        options = {"max_tokens": max_tokens, "batch_size": batch_size, "keep": keep, "out": out, "overwrite": overwrite}
        place = choose_device(device)
        loaded, tokenizer = load_classifier(model)
        loaded.to(place, getattr(torch, dtype.value))
        with process_group(place):
            report = classify(loaded, tokenizer, table, columns, max_length, **options)
        print_report({**report, "task": task.value, "model": model}, as_json)


@app.command()
def demo(as_json: Json = False) -> None:
    """Evaluate a sentiment model on a small bundled file. The first run downloads the model (270 MB)."""
    note(f"Evaluating {DEMO_MODEL} on short reviews that a language model wrote and labelled (model-labelled).")
    with resources.as_file(resources.files("batchloom.cli") / "demo.csv") as path:
        evaluate(DEMO_MODEL, path, as_json=as_json)
    note("Now with your own file: batchloom evaluate MODEL FILE")


def main() -> None:
    app(prog_name="batchloom")
