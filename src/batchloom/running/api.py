"""`evaluate` and `predict`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import torch

from batchloom.batching.objectives.causal import CausalLM
from batchloom.core.errors import warn
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.loading.sizes import Lengths
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.results.scoring.metrics import Metrics
from batchloom.running.executors.generate import Generate
from batchloom.running.options import Choice, Options, Step, keeps_loss, kept_names
from batchloom.running.output.fingerprint import stores_predictions
from batchloom.running.output.sinks import InMemory, InOrder
from batchloom.running.run import Run
from batchloom.running.scoring.loss import LossFunction
from batchloom.running.unbatch.axes import Declared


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
    queries: str | None = None,
    axes: Declared | None = None,
    check: bool = True,
    share: bool | None = None,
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
        queries: For torchmetrics' retrieval metrics, the field that has each row's query. Without it a row is one.
        axes: Output axes by output name, such as `("row", "input_ids", None)`, in place of the probe's findings.
        check: Compare some rows with their results alone, and where they differ run the rows in a way that is right.
        share: Under `CausalLM()` and `Choices()`, compute a prefix that rows have in common once. By default where
            that pays and the model can. With `True`, a warning says why it cannot.
        context: Longer rows run in windows, for a language objective or any outputs by token. By default the model's.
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
    options = Options(
        keep=kept_names(keep or ()),
        wants_loss=loss is not False,
        loss=loss or None,
        wants_scores=bool(scorer.objects),
        log_probs_suffice=scorer.take_log_probs and (out is None or overwrite or not stores_predictions(Path(out))),
        predictions=predictions,
        targets=targets,
        queries=queries,
        step=step,
        axes=axes,
        check=check,
        share=share,
        context=context,
        stride=stride,
        has_own_batches=batch_size is not None and max_tokens is None,
        max_tokens=max_tokens,
        batch_size=batch_size,
        lengths=lengths,
        device=device,
        dtype=dtype,
        num_workers=num_workers,
        progress=progress,
        sharded=sharded,
    )
    lockstep = Lockstep(Ranks(group, alone=not distributed))
    with lockstep.guard():
        run = Run(model, data, collator, options, lockstep)
        if isinstance(step, Generate) and not (keep or metrics):
            warn("what is generated is neither kept nor scored. Pass keep=['text'].")
        if out is None:
            results = run.complete(InMemory(scorer, Keeper(memory_limit), lockstep))
        else:
            results = run.complete(run.folder(Path(out).absolute(), overwrite, scorer))
    is_causal = isinstance(getattr(collator, "objective", None), CausalLM)
    if is_causal and len(results) and not (results.metrics or keep or step or loss is False):
        warn("no row has a token to score. Give the rows text, a completion, or messages of the assistant's.")
    return results


def predict(
    model: Any,
    data: Any,
    collator: Callable[[Any], Any] | None = None,
    *,
    keep: str | Iterable[str] | None = None,
    step: Step | None = None,
    loss: LossFunction | None = None,
    axes: Declared | None = None,
    check: bool = True,
    share: bool | None = None,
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
) -> Iterator[dict[str, Any]]:
    """Yield one dict for each row, in input order and in bounded memory.

        for row in predict(model, stream, Collator(tokenizer), keep=["logits"]):
            print(row["row_id"], row["logits"].argmax())

    The options are those of `evaluate`. Without `keep`, every output is kept but the loss and caches. Inside a
    process group, each rank yields its own share of the rows.
    """
    names = None if keep is None else kept_names(keep)
    options = Options(
        keep=names,
        wants_loss=keeps_loss(names),
        may_compare=False,
        loss=loss,
        step=step,
        axes=axes,
        check=check,
        share=share,
        context=context,
        stride=stride,
        has_own_batches=batch_size is not None and max_tokens is None,
        max_tokens=max_tokens,
        batch_size=batch_size,
        lengths=lengths,
        device=device,
        dtype=dtype,
        num_workers=num_workers,
        progress=progress,
        sharded=sharded,
    )
    sink, lockstep = InOrder(), Lockstep(Ranks(group, alone=not distributed))
    with lockstep.guard():
        run = Run(model, data, collator, options, lockstep, sink.window_rows)
        lockstep.settle()
    return _rows(run, sink, lockstep)


def _rows(run: Run, sink: InOrder, lockstep: Lockstep) -> Iterator[dict[str, Any]]:
    """The caller's own code runs between the rows, with the model as it was and no collective under way."""
    with closing(run.steps(sink)) as steps:
        has_rows = True
        while has_rows:
            with lockstep.guard(), run.active():
                has_rows = any(steps)
            yield from sink.ready()
