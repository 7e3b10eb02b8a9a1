"""Multiple choice on ARC-Easy beside lm-eval's `HFLM`, and what sharing prefixes costs where it cannot help.

python -m benchmarks.choices [CASE ...] [--model NAME] [--scale 0.1]
"""

import argparse
import itertools
import json
import logging
import math
import random
import sys
import time
from functools import cache, partial
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import batchloom as bl
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.harness import HarnessModel
from batchloom.running.inputs.schedule import Schedule
from batchloom.running.options import Options
from batchloom.running.run import Run
from benchmarks import harness
from benchmarks.harness import GROWTH, distinct_prefixes, public_data, race, report
from benchmarks.peers import OWN_SHARE, own_share

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
# For each case: its title, how many questions are timed, the least gain, and the most percent that may be our own.
RACES = {
    "no-examples": ("no examples", 100, 2.1, 10),
    "fixed-examples": ("five fixed examples", 60, 6.2, 10),
    "other-examples": ("five other examples for each question", 12, 2.4, 7),
}
# The case and the questions on which `HFLM`'s batch size is chosen. With any five examples, rows are about as long.
SAMPLES = {
    "no-examples": ("no-examples", 16),
    **dict.fromkeys(("fixed-examples", "other-examples"), ("fixed-examples", 4)),
}
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
UNSHARED_ROWS, PLANNED_ROWS = 64, 1_000_000


@cache
def load(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    for weight in model.parameters():
        weight.sum()  # Weights are mapped lazily. Touched now, they count against neither side.
    return model, transformers.AutoTokenizer.from_pretrained(MODELS[name])


def read(name):
    return list(map(json.loads, public_data(f"arc/{name}.jsonl").read_text("utf-8").splitlines()))


def requests(case, number=None):
    """Those of lm-eval's arc_easy, for the first questions of the file."""

    def asked(row):
        return f"Question: {row['question']}\nAnswer:"

    def answered(row):
        return f"{asked(row)} {row['choices']['text'][row['choices']['label'].index(row['answerKey'])]}\n\n"

    examples, rng, made = list(map(answered, read("easy-train-200"))), random.Random(0), []
    for row in read("easy-validation")[:number]:
        shots = {"no-examples": [], "fixed-examples": examples[:5], "other-examples": rng.sample(examples, 5)}[case]
        context = "".join(shots) + asked(row)
        made += [Instance("loglikelihood", row, (context, f" {choice}"), 0) for choice in row["choices"]["text"]]
    return made


def hflm(name, size):
    model, tokenizer = load(name)
    return partial(HFLM(model, tokenizer=tokenizer, batch_size=size).loglikelihood, disable_tqdm=True)


@cache
def best_batch_size(name, case, number):
    """Sizes double until one holds the whole sample."""
    sample = requests(case, number)
    peers = {size: hflm(name, size) for size in BATCH_SIZES if size < 2 * len(sample)}
    peers[1](sample[:2])  # The first call is slow, at any size.
    return harness.quickest(peers, lambda size: peers[size](sample))


def beside_hflm(name, case, scale):
    """Both sides get the same requests as text, and so both tokenise."""
    (title, number, least, _), (tuned_case, tuned_on) = RACES[case], SAMPLES[case]
    size = best_batch_size(name, tuned_case, math.ceil(tuned_on * scale))
    number = min(math.ceil(number * scale), len(read("easy-validation")))
    asked, peer, ours = requests(case, number), hflm(name, size), HarnessModel(*load(name), progress=False)
    ours.loglikelihood(requests("no-examples", 1))
    theirs = f"HFLM, batch size {size}"
    seconds, found = race(
        f"{name} on {len(asked):,} choices of {number} questions, {title}",
        {theirs: lambda: peer(asked), "batchloom": lambda: ours.loglikelihood(asked)},
        rounds=1,
    )
    differences = np.abs(np.array(found[theirs]) - np.array(found["batchloom"]))
    print(f"  the log-probabilities differ by at most {differences[:, 0].max():.1e}")
    assert differences.max() <= 1e-3, "batchloom and HFLM disagree"
    report(f"{name}, {title}, beside HFLM", seconds[theirs] / seconds["batchloom"], at_least=least)


def tokens(name, scale):
    model, tokenizer = load(name)
    for case, (title, *_, most) in RACES.items():
        number = math.ceil(len(read("easy-validation")) * min(scale, 1))
        asked, counts = requests(case, number), []
        embeddings = model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, ids, __, counts=counts: counts.append(ids[0].numel())):
            share = own_share(model, partial(HarnessModel(model, tokenizer, progress=False).loglikelihood, asked))
        ids = tokenizer(["".join(request.args) for request in asked])["input_ids"]
        distinct, needed = distinct_prefixes(ids), distinct_prefixes(own[:-1] for own in ids)
        print(f"\n{name} on {number} questions, {title}: {sum(map(len, ids)):,} tokens, {distinct:,} distinct")
        what = f"{name}, {title}: {sum(counts):,} computed"
        report(f"{what}, over the distinct ones", sum(counts) / distinct, at_most=1.05)
        report(f"over the {needed:,} that another follows, which alone must be computed", sum(counts) / needed)
        report(f"{name}, {title}: our share, tokenising included", 100 * share, "%", at_most=most, target=OWN_SHARE)


def nothing_to_share(name, scale):
    """Lines of WikiText-2, no two of which start with the same token."""
    model, tokenizer = load(name)
    lines = filter(None, map(str.strip, public_data("wikitext2/valid.txt").read_text("utf-8").splitlines()))
    by_start = {ids[0]: ids[:48] for ids in tokenizer(list(itertools.islice(lines, 1000)))["input_ids"]}
    rows = [{"input_ids": ids} for ids in by_start.values()][: math.ceil(UNSHARED_ROWS * scale)]
    collator = bl.Collator(tokenizer, objective=bl.CausalLM())

    def loss(share):
        return bl.evaluate(model, rows, collator, share=share, progress=False).metrics["loss"]

    contenders = {"share=False": lambda: loss(False), "by default": lambda: loss(None)}
    seconds, found = race(f"{name} on {len(rows)} rows with nothing to share", contenders, rounds=7)
    assert math.isclose(*found.values(), rel_tol=1e-5), found
    report(f"{name}, the default over share=False", seconds["by default"] / seconds["share=False"], at_most=1.15)


def choice_table(number):
    """Rows of four choices: 8 tokens that all have, a question of 8 to 23, and 1 to 4 for each choice."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(5, 50_000, (number, 1, 31), np.int32)
    prompts[:, :, :8] = np.arange(5, 13)
    ids = np.concatenate([prompts.repeat(4, 1), rng.integers(5, 50_000, (number, 4, 4), np.int32)], 2)
    places, is_choice = np.arange(35), np.arange(35) >= 31
    kept = (places < rng.integers(16, 32, (number, 1, 1))) | (
        is_choice & (places < rng.integers(32, 36, (number, 4, 1)))
    )
    offsets = np.append(0, kept.sum(2).cumsum()).astype(np.int32)

    def nested(values):
        return pa.ListArray.from_arrays(
            np.arange(number + 1, dtype=np.int32) * 4, pa.ListArray.from_arrays(offsets, values)
        )

    masks = np.broadcast_to(is_choice.astype(np.int8), kept.shape)
    return pa.table({"input_ids": nested(ids[kept]), "completion_mask": nested(masks[kept])})


def planning_seconds(model, rows):
    """A run's own schedule, up to the point at which every row has its batch. Nothing is collated or run."""
    started, lockstep = time.perf_counter(), Lockstep(Ranks(alone=True))
    with lockstep.guard(), mock.patch.object(Schedule, "_prepared", return_value=iter(())) as prepared:
        schedule = Run(model, rows, bl.Collator(objective=bl.Choices()), Options(), lockstep)._schedule  # noqa: SLF001
        for window in schedule.windows():
            schedule.batches(window, None)
    seconds, batches = time.perf_counter() - started, [own for call in prepared.call_args_list for own in call.args[1]]
    assert schedule.families is not None and sum(map(len, batches)) == len(rows)
    return seconds


def planning(scale):
    model, number = load("distilgpt2")[0], math.ceil(PLANNED_ROWS * scale)
    print("\nPlanning rows of four choices, about 26 tokens each: reading, measuring, sorting and batching")
    for form, convert in {"an Arrow table": lambda table: table, "a Python list": pa.Table.to_pylist}.items():
        few, many = (
            min(planning_seconds(model, rows) for _ in range(2))
            for rows in map(convert, map(choice_table, (number // 10, number)))
        )
        report(f"{number:,} rows of {form}", many, " s", at_most=7 if "Arrow" in form else 20)
        report(f"that over {number // 10:,} rows of {form} ({few:.2f} s)", many / few, **GROWTH)


CASES = [*RACES, "tokens", "nothing-to-share", "planning"]


def main(cases=CASES, models=tuple(MODELS), scale=1.0):
    """The cases that do not race `HFLM` take the first model only."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    for name, case in itertools.product(models, RACES):
        if case in cases:
            beside_hflm(name, case, scale)
    if "tokens" in cases:
        tokens(models[0], scale)
    if "nothing-to-share" in cases:
        nothing_to_share(models[0], scale)
    if "planning" in cases:
        planning(scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {CASES}; by default all")
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--scale", type=float, default=1.0, help="times the usual number of questions and rows")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"there is no case {sorted(unknown)}; choose from {CASES}")
    harness.start()
    main(given.cases or CASES, [given.model] if given.model else list(MODELS), given.scale)
    sys.exit(harness.finish())
