"""Timing side by side, and targets."""

import os
import platform
import statistics
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers

missed = []


def start():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, Python {platform.python_version()}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}, datasets {datasets.__version__}"
    )


def public_data(name):
    if "BATCHLOOM_DATA" not in os.environ:
        sys.exit("set BATCHLOOM_DATA to the folder that docs/benchmarks.md describes")
    return Path(os.environ["BATCHLOOM_DATA"]) / name


def race(title, contenders, rounds, calls=1):
    """Median seconds a call, and each one's last result. They take turns, so that drift hits them alike."""
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(rounds):
        for name, function in contenders.items():
            started = time.perf_counter()
            for _ in range(calls):
                results[name] = function()
            seconds[name].append((time.perf_counter() - started) / calls)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"\n{title} (median of {rounds})")
    for name, median in medians.items():
        print(f"  {name:<44}{f'{median:.2f} s' if median >= 0.5 else f'{median * 1000:.3f} ms':>12}", flush=True)
    return medians, results


def report(what, value, unit="x", at_least=None, at_most=None):
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bound = f"at least {at_least}" if at_least is not None else f"at most {at_most}" if at_most is not None else None
    print(
        f"  {what}: {value:.2f}{unit}" + (f" (target {bound}{'' if met else ', MISSED'})" if bound else ""), flush=True
    )
    if not met:
        missed.append(what)


def trainer(model, collator, folder, **arguments):
    """The stock `Trainer` at its defaults, but silent."""
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **arguments)
    made = transformers.Trainer(model, arguments, data_collator=collator)
    made.remove_callback(transformers.PrinterCallback)
    return made
