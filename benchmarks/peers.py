"""What an evaluation is compared with: `Trainer` at its defaults and at its best, and the model's own time."""

import functools
import time

import numpy as np
import torch

from batchloom.running.executors.cpu_kernels import quick_kernels
from benchmarks.harness import quickest, report, trainer

DEFAULT, GROUPED, OURS, LIMIT = "Trainer", "Trainer, grouping by length", "batchloom", "limit: real tokens alone"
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


def own_share(model, run):
    """The share of a run that is not the model's forward pass on its batches. A probe counts as batchloom's."""
    passes, started = [], []

    def before(_, __, inputs):
        started.append(time.perf_counter())

    def after(_, __, inputs, ___):
        ids = inputs["input_ids"]
        if len(ids) == 1 or (ids != ids[0]).any():  # A probe is one row several times over.
            passes.append(time.perf_counter() - started[-1])

    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after, with_kwargs=True),
    ):
        begun = time.perf_counter()
        run()
        return 1 - sum(passes) / (time.perf_counter() - begun)


def report_evaluation(what, seconds, peers, at_least):
    report(f"{what}, beside the defaults", seconds[DEFAULT] / seconds[OURS], at_least=at_least)
    report(f"{what}, beside the best Trainer", min(map(seconds.get, peers)) / seconds[OURS], at_least=1.15)
    report("our time over the limit's", seconds[OURS] / seconds[LIMIT])
