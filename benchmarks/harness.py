"""Timing side by side, and targets."""

import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import datasets
import torch
import transformers

missed = []


def silence():
    warnings.filterwarnings("ignore", ".*pin_memory")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


def start():
    silence()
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


def peak_growth(prepare, *args, measure="VmRSS"):
    """How many MiB a fresh process grows, at its peak, while it runs the function that `prepare(*args)` returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_growth, prepare, args, measure).result()


def _peak_growth(prepare, args, measure):
    def mebibytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    silence()
    function = prepare(*args)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's record of the peak.
    before = peak = mebibytes(measure)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        while not wait([running], timeout=0.01).done:
            peak = max(peak, mebibytes(measure))
        running.result()
    return (mebibytes("VmHWM") if measure == "VmRSS" else peak) - before
