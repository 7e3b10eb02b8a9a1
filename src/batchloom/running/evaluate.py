"""Metrics and kept outputs for a whole dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.loading.sizes import Lengths
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.running.axes import Declared
from batchloom.running.engine import Choice, Request, Step
from batchloom.running.fingerprint import fingerprint
from batchloom.running.loss import LossFunction
from batchloom.running.metrics import Metrics
from batchloom.running.run import Options, Run, kept_names
from batchloom.running.sinks import InMemory, OnDisk, Sink, conclude
from batchloom.running.tally import Tally


def evaluate(
    model: Any,
    data: Any,
    collator: Callable[[Any], Any] | None = None,
    *,
    keep: str | Iterable[str] | None = None,
    metrics: Mapping[str, Any] | None = None,
    step: Step | None = None,
    loss: LossFunction | Literal[False] | None = None,
    predictions: Choice = None,
    targets: Choice = None,
    axes: Declared | None = None,
    check: bool = True,
    context: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    batch_size: int | None = None,
    lengths: Lengths = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    num_workers: int = 0,
    progress: bool | None = None,
    distributed: bool = True,
    group: Any = None,
    sharded: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Results:
    """Run a model over data. Each row's result, and each metric, is what it would be had every row run alone.

        results = evaluate(model, dataset, Collator(tokenizer), keep=["logits"], metrics={"f1": f1})
        results.metrics["loss"], results[17]["logits"]

    Args:
        model: Any `nn.Module`, or anything that `step` can call.
        data: As for `loader`.
        collator: A `Collator`, or another `collate_fn` that returns a mapping.
        keep: Outputs to keep for each row, and input fields to carry along. Nothing by default.
        metrics: By name: functions of the finished `Results`, or objects with `update` and `compute`.
        step: `step(model, batch)` returns any tree of outputs. By default, the model's `forward`.
        loss: `loss(outputs, batch)` returns each row's `(sum, weight)`. `False` computes no loss.
        predictions: What metric objects get first: a name, or a function of `(outputs, batch)`. By default `logits`.
        targets: What they get second. By default `labels`.
        axes: Output axes by output name, such as `("row", "input_ids", None)`, in place of the probe's findings.
        check: Run a row again alone, and warn if its results differ.
        context: With a language objective, longer rows are scored by a sliding window. By default the model's.
        stride: How far the window moves. By default half the context.
        max_tokens: The most tokens in a batch, padding included. By default a budget that suits the device.
        batch_size: The most rows in a batch.
        lengths: As for `loader`.
        device: Where to run. By default where the model is; it is back there afterwards.
        dtype: The float dtype to run in. The model's own weights are back afterwards, unrounded.
        num_workers: Processes that fetch and collate rows.
        progress: Show a progress bar on standard error. By default only on a terminal or in a notebook.
        distributed: Inside a process group, share the rows among its ranks, which must all make this call.
        group: The process group; by default all ranks.
        sharded: Whether each rank has a part of the data already. By default the ranks compare their first rows.
        out: A folder to write the results to as they come. The same call again resumes an interrupted run.
        overwrite: Start over, whatever results `out` holds.
        memory_limit: Without `out`, kept values past this many bytes move to a temporary folder.
    """
    scorer = Metrics(metrics)
    request = Request(
        kept_names(keep or ()), loss is not False, loss or None, bool(scorer.objects), predictions, targets
    )
    options = Options(
        step,
        axes,
        check,
        context,
        stride,
        max_tokens,
        batch_size,
        lengths,
        device,
        dtype,
        num_workers,
        progress,
        sharded,
    )
    lockstep = Lockstep(Ranks(group, alone=not distributed))
    with lockstep.guard():
        run = Run(model, data, collator, request, options, lockstep)
        sink: Sink = InMemory(scorer, Keeper(memory_limit), lockstep)
        if out is not None:
            sink = OnDisk(
                Path(out).absolute(), overwrite, scorer, lockstep, lambda: fingerprint(run, request, options), run
            )
        results, tally = complete(run, sink)
    tally.report(run.window if stride is None else None)
    return results


def complete(run: Run, sink: Sink) -> tuple[Results, Tally]:
    """Run every batch into the sink. Call it inside the guard of the run's lockstep."""
    with sink, run.borrowed.active():
        for ends_window in run.batches(sink.add, sink.done):
            if ends_window:
                sink.end_window()
        finished = conclude(sink, run.started, run.window)
    run.lockstep.settle()
    return finished
