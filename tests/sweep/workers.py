"""Worker processes, so that a model that crashes or hangs costs only its own runs."""

import faulthandler
import io
import logging
import multiprocessing
import queue
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from tests.sweep.runs import FAILED, Outcome, sweep_model

SECONDS_A_MODEL = 120


def sweep_in_workers(models, processes, sweep=sweep_model, seconds=SECONDS_A_MODEL):
    """Yields the outcomes of each `(task, class name)`, in order."""
    # A pool for each process, because one death breaks a whole pool.
    idle = queue.SimpleQueue()
    for _ in range(processes):
        idle.put(new_worker())

    def run(model):
        task, name = model
        worker = idle.get()
        try:
            return worker.submit(within_time, seconds, sweep, task, name).result()
        except BrokenProcessPool:
            worker = new_worker()
            return [Outcome(name, task, "all", FAILED, f"Its process crashed, or ran for over {seconds} seconds.")]
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(processes) as threads:
        yield from threads.map(run, models)
    while not idle.empty():
        idle.get().shutdown()


def new_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=prepare)


def prepare():
    torch.set_num_threads(1)
    # Models log and print advice, which would bury the outcomes.
    logging.disable(logging.WARNING)
    sys.stdout = io.StringIO()
    faulthandler.enable()


def within_time(seconds, function, *arguments):
    faulthandler.dump_traceback_later(seconds, exit=True)  # Unlike a signal handler, this also ends a hang in C.
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
