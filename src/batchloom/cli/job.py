"""One run of `evaluate` or `predict`: from a model's name and a table to the figures that are printed."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import typer

from batchloom.batching.collator import Collator
from batchloom.batching.column import collecting_rounded_fields
from batchloom.batching.field import Field
from batchloom.cli.amend import Additions, amend
from batchloom.cli.exits import ModelError, OutputError
from batchloom.cli.pages import write_evaluation_page
from batchloom.cli.rows import Spool, carried_columns, fill, listing_columns, with_stored_names
from batchloom.cli.slices import Grouping
from batchloom.cli.tasks.base import SKIPPED, TRUNCATED, Setup, Task
from batchloom.cli.tasks.selection import choose_task, make_task
from batchloom.cli.terminal import is_first_rank, note, print_report
from batchloom.cli.wording import in_command_terms
from batchloom.core.errors import BatchError
from batchloom.distributed.keepalive import noticing_lost_hosts
from batchloom.results.results import Results, plain_column, scorecard_of
from batchloom.running.api import evaluate
from batchloom.running.output.fingerprint import command_settings

_MEMORY_LIMIT = 32 * 2**20


def run_job(setup: Setup, grouping: Grouping, out: Path | None, report: Path | None, as_json: bool) -> None:
    checkpoint, table, options = setup.checkpoint, setup.table, setup.options
    device = choose_device(options.device)
    name = choose_task(setup)
    task = make_task(name, setup)
    task.announce(name)
    carried, asked = carried_columns(task)
    try:
        model = task.load().to(device)
    except torch.OutOfMemoryError:
        raise ModelError(f"{checkpoint.name} does not fit on {device}. Try --dtype bfloat16 or --device cpu.") from None
    keep = list(task.scored if task.scores else ())
    if out is not None:
        keep = list(dict.fromkeys([*carried, *task.stored, *task.outputs, *keep, *asked]))
    with closing(Spool()) as spool:
        fill(spool, task, carried, grouping)
        settings = command_settings({"task": name, **task.settings()})
        with process_group(device), listing_columns(table, asked), in_command_terms(spool.where), settings:
            results = _run(task, model, spool, [*carried, *task.notes], keep, out)
        if not is_first_rank():
            return
        with in_command_terms():
            added = with_stored_names(task, (name for name in grouping.values if name not in carried.values()), carried)
            if out is not None and (task.derived or added):
                additions = Additions(task.derived, task.derive, {name: grouping.values[added[name]] for name in added})
                results = amend(out.absolute(), additions, functools.partial(_score, task, spool))
            task.conclude(results)
            summary = {**_summary(task, results), "task": name, "model": checkpoint.name}
            if task.scores:
                card = scorecard_of(results, measures=task.measures)
                summary |= grouping.figures(card, summary["metrics"], options.seed)
        summary |= {} if out is None else {"out": str(out), "stored": results.names}
        print_report(summary, as_json)  # First, so that a report that cannot be written does not cost the figures.
        if report is not None:
            texts = [field for field, column in carried.items() if column in task.texts]
            try:
                write_evaluation_page(report, summary, task, spool, results, texts)
            except BatchError as error:
                raise OutputError(str(error)) from None
            note(f"wrote the report {report}")


@collecting_rounded_fields()  # Rounded labels need no warning, since the metrics use the file's own numbers.
def _run(task: Task, model: Any, spool: Spool, notes: list[str], keep: list[str], out: Path | None) -> Results:
    options = task.options
    scores: dict[str, float] = {}

    def metric(name: str, results: Results) -> float:
        if not scores:
            scores.update(_score(task, spool, results))
        return scores[name]

    # A folder's metrics must agree with its derived columns, so `amend` writes both.
    names = task.metrics if task.scores and (out is None or not task.derived) else ()
    collator = Collator(task.tokenizer, fields=dict.fromkeys(notes, Field(meta=True)), objective=task.objective)
    chosen: dict[str, Any] = {"max_tokens": options.max_tokens, "batch_size": options.batch_size}
    chosen |= {"lengths": spool.lengths} | task.run_options(model, keep)
    return evaluate(
        model,
        spool,
        collator,
        keep=keep,
        metrics={name: functools.partial(metric, name) for name in names},
        out=out,
        overwrite=options.overwrite,
        memory_limit=_MEMORY_LIMIT,
        **chosen,
    )


def _score(task: Task, spool: Spool, results: Results) -> dict[str, float]:
    def column(name: str) -> Iterable[Any]:
        return plain_column(results, name) if name in results.names else (row[name] for row in spool)

    if task.scores and not task.measures:
        task.measures = task.score(column)
    return {name: measure.value(np.arange(len(results))) for name, measure in task.measures.items()}


def _summary(task: Task, results: Results) -> dict[str, Any]:
    stats, metrics = results.stats, {name: results.metrics[name] for name in task.metrics if name in results.metrics}
    task.facts |= task.figures(stats)
    resumed = stats.get("resumed_rows", 0)
    if resumed:
        note(f"{resumed:,} of {len(results):,} rows were in the folder already, and were not run again")
    return {
        "rows": len(results),
        "metrics": metrics | results.metrics,
        **task.facts,
        "rows_per_second": (len(results) - resumed) / stats["seconds"],
        "padding": stats["padding"],
        "truncated_rows": task.notices.counts[TRUNCATED],
        "skipped_rows": task.notices.counts[SKIPPED],
        "resumed_rows": resumed,
        "columns": {"text": task.texts, "label": task.label if task.scores else None},
    }


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        sample = torch.empty(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        sample.cpu()  # The device "meta" takes tensors, but gives none back.
        return sample.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise typer.BadParameter(str(error).splitlines()[0], param_hint="--device") from None


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other ranks, if a launcher such as `torchrun` has started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with noticing_lost_hosts():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
