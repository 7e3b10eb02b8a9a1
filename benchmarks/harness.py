"""Timing side by side, and the bounds that figures must keep."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import datasets
import pyarrow
import torch
import transformers

missed, short_of_target = [], []
# For ten times the rows. Sorting adds a logarithm, and they may no longer fit the processor's caches.
GROWTH = {"at_most": 18, "target": 12}
_M_MMAP_THRESHOLD = -3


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


def race(title, contenders, rounds, calls=1, seconds_in=None):
    """The least seconds a call, and each one's last result. They take turns, so that drift hits them alike.

    Other work on a shared machine only adds time, and can double it for most rounds, so a median would not do.
    Peak memory is taken in the first round. That starts each contender from an empty heap, and so is its slowest.
    Contenders that time themselves, to leave out their set-up, give `seconds_in` to read that from a result.
    """
    seconds, results, peaks = {name: [] for name in contenders}, {}, {}
    for _ in range(rounds):
        for name, function in contenders.items():
            before = None if name in peaks else forget_peak()
            started = time.perf_counter()
            for _ in range(calls):
                results[name] = function()
            seconds[name].append(seconds_in(results[name]) if seconds_in else (time.perf_counter() - started) / calls)
            if before is not None:
                peaks[name] = mebibytes("VmHWM") - before
    least = {name: min(times) for name, times in seconds.items()}
    print(f"\n{title} (least of {rounds}; peak growth)")
    for name, time_taken in least.items():
        shown = f"{time_taken:.2f} s" if time_taken >= 0.5 else f"{time_taken * 1000:.3f} ms"
        print(f"  {name:<48}{shown:>12}{peaks[name]:>9,.0f} MiB", flush=True)
    return least, results


def mebibytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def forget_peak():
    """Give back freed memory, reset the kernel's record of the peak, and return what is in use."""
    gc.collect()
    pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return mebibytes("VmRSS")


def return_freed_blocks(size):
    """glibc keeps freed blocks of up to 32 MiB for reuse. From now on it gives back those of `size` bytes or more."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)


def report(what, value, unit="x", at_least=None, at_most=None, target=None):
    """`target` is stricter than the one bound that it comes with."""
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bound = f"at least {at_least}" if at_least is not None else f"at most {at_most}" if at_most is not None else None
    notes = [bound] if met else [bound, "MISSED"]
    if not met:
        missed.append(what)
    if target is not None:
        notes.append(f"target {target}")
        if value > target if at_least is None else value < target:
            short_of_target.append(f"{what}: {value:.2f}{unit} for {target}")
    print(f"  {what}: {value:.2f}{unit}" + (f" ({', '.join(notes)})" if bound else ""), flush=True)


def finish():
    """What to exit with."""
    for figure in short_of_target:
        print(f"SHORT OF TARGET: {figure}")
    return f"missed: {'; '.join(missed)}" if missed else 0


def trainer(model, collator, folder, kind=transformers.Trainer, options=None, **arguments):
    """A `Trainer` at its defaults, but silent."""
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **arguments)
    made = kind(model, arguments, data_collator=collator, **options or {})
    made.remove_callback(transformers.PrinterCallback)
    return made


def quickest(sizes, run):
    """The batch size at which `run(size)` takes least time."""

    def seconds(size):
        started = time.perf_counter()
        run(size)
        return time.perf_counter() - started

    return min(sizes, key=seconds)


def distinct_prefixes(sequences):
    """Counted with a plain trie, apart from the code that is measured."""
    nodes = {}
    for sequence in sequences:
        node = -1
        for token in sequence:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def peak_growth(prepare, *args, measure="VmRSS"):
    """How many MiB a fresh process grows, at its peak, while it runs the function that `prepare(*args)` returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_growth, prepare, args, measure).result()


def _peak_growth(prepare, args, measure):
    silence()
    function = prepare(*args)
    forget_peak()
    before = peak = mebibytes(measure)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        while not wait([running], timeout=0.01).done:
            peak = max(peak, mebibytes(measure))
        running.result()
    return (mebibytes("VmHWM") if measure == "VmRSS" else peak) - before
