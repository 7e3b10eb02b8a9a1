"""What an evaluation is compared with: `Trainer` at its defaults and at its best, and the model's own time."""

import functools
import time
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch

import batchloom as bl
from batchloom.running.executors.check import Check
from batchloom.running.executors.cpu_kernels import quick_kernels
from batchloom.running.executors.decode import DecodeExecutor
from batchloom.running.executors.prefixes import PrefixExecutor
from batchloom.running.executors.vocabulary_head import Head
from benchmarks.harness import quickest, report, trainer

DEFAULT, GROUPED, OURS, LIMIT = "Trainer", "Trainer, grouping by length", "batchloom", "limit: real tokens alone"
# The target for `own_share`, in percent.
OWN_SHARE = 3
_TOKENS_A_BATCH = 1024


def trainers(model, collator, dataset, folder, method, sizes=(8, 16, 32)):
    """The stock contenders, and the order of the last one's rows.

    The last gets its rows sorted beforehand, at no cost, and the quickest of these batch sizes on a sample of them.
    """

    def contender(rows, **arguments):
        return functools.partial(getattr(trainer(model, collator, folder, **arguments), method), rows)

    order = np.argsort([-len(ids) for ids in dataset["input_ids"]], kind="stable")
    peers = {DEFAULT: contender(dataset), GROUPED: contender(dataset, train_sampling_strategy="group_by_length")}
    if sizes:
        rows, most = dataset.select(order).flatten_indices(), max(sizes)
        sample = rows.select([row for row in range(len(rows)) if row // most % 4 == 0])
        size = quickest(sizes, lambda size: contender(sample, per_device_eval_batch_size=size)())
        peers[f"Trainer, rows sorted, batches of {size}"] = contender(rows, per_device_eval_batch_size=size)
    return peers, order


def real_tokens_alone(model, rows, scored=None):
    """The model with batchloom's kernels on as many tokens, in rows of about their lengths, with no padding or mask.

    With `scored`, the vocabulary head's product follows for that share of the tokens, without a loss.
    """
    lengths, shapes = sorted(map(len, rows), reverse=True), []
    while lengths:
        count = max(_TOKENS_A_BATCH // lengths[0], 1)
        batch, lengths = lengths[:count], lengths[count:]
        shapes.append((len(batch), round(sum(batch) / len(batch))))
    batches, kernels = [torch.randint(1000, 20000, shape) for shape in shapes], quick_kernels(model)

    @torch.no_grad()
    def run():
        with kernels():
            for ids in batches:
                if scored is None:
                    model(ids)
                else:
                    states = model.base_model(ids)[0].flatten(0, 1)
                    for weights in model.get_output_embeddings().weight.split(4096):
                        torch.nn.functional.linear(states[: round(len(states) * scored)], weights)

    return run


def own_share(model, run, processor=None):
    """The share of a run that is spent outside the model and its vocabulary head. Checks count as batchloom's.

    With a `processor`, its calls on the rows' pictures are not batchloom's either. Those that `encode` makes are.
    """
    depth, seconds = 0, {"model": 0.0, "check": 0.0, "processor": 0.0, "encode": 0.0}

    def timed(function, kind):
        def outermost_counts(*args, **kwargs):
            nonlocal depth
            depth, started = depth + 1, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1
                seconds[kind] += 0 if depth else time.perf_counter() - started

        return outermost_counts

    parts = {
        "model": {type(model): ["__call__"], Head: ["scores", "logits"]},
        "check": {
            Check: ["verify", "compare_alone"],
            PrefixExecutor: ["_require_fit", "_compare_alone"],
            DecodeExecutor: ["_try_out", "_compare_alone"],
        },
        "processor": {type(processor): ["__call__"]} if processor else {},
        "encode": {bl: ["encode"]} if processor else {},
    }
    with ExitStack() as stack:
        for kind, owners in parts.items():
            for owner, name in ((owner, name) for owner, names in owners.items() for name in names):
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), kind)))
        started = time.perf_counter()
        run()
        whole = time.perf_counter() - started
    print(f"  of {whole:.2f} s, the model takes {seconds['model']:.2f} and the checks {seconds['check']:.2f}")
    if processor:
        print(f"  the stock processor takes {seconds['processor']:.2f} and encode {seconds['encode']:.2f}")
    return 1 - (seconds["model"] + seconds["processor"]) / whole


def report_evaluation(what, seconds, peers, at_least):
    """`at_least` has two gains: beside the defaults, and beside the best."""
    best = min(map(seconds.get, peers))
    report(f"{what}, beside the defaults", seconds[DEFAULT] / seconds[OURS], at_least=at_least[0])
    report(f"{what}, beside the best Trainer", best / seconds[OURS], at_least=at_least[1])
    report("our time over the limit's", seconds[OURS] / seconds[LIMIT])
