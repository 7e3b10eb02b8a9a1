"""Real processes that are killed, interrupted, or run out of disk."""

import contextlib
import itertools
import multiprocessing
import os
import random
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest

import batchloom as bl
from batchloom.results import writer
from tests.results.job import ROWS, Step, assert_ran, evaluate, outcome

# A fork server starts each process in milliseconds, and unlike this process has no threads of its own.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.results.job", "batchloom.running.api", __name__])
OLD, NEW = ROWS[:20], ROWS[20:50]


def work(out, messages, stream=False, pause=0.002, file_limit=None, **options):
    writer.SHARD_BYTES = 8000
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if file_limit:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    messages.send("started")
    try:
        evaluate(out, Step(pause=pause), iter(ROWS) if stream else ROWS, **options)
    except (KeyboardInterrupt, bl.BatchError) as error:
        messages.send(str(error))


def start(out, **options):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=work, args=(out, theirs), kwargs=options)
    process.start()
    theirs.close()
    assert ours.recv() == "started"
    return process, ours


def wait_for_a_shard(out):
    while not list(out.glob("shard-*")):
        time.sleep(0.005)


@pytest.mark.parametrize("kills", [3, pytest.param(200, marks=[pytest.mark.fuzz, pytest.mark.timeout(1800)])])
def test_sigkill_at_any_moment_loses_no_row_and_repeats_none(tmp_path, kills):
    expected = {
        stream: outcome(evaluate(tmp_path / str(stream), data=iter(ROWS) if stream else ROWS))
        for stream in (False, True)
    }
    started = time.monotonic()
    start(tmp_path / "timed")[0].join()
    duration, midway = time.monotonic() - started, 0
    for seed in range(kills):
        out, stream, rng = tmp_path / str(seed), seed % 2 == 1, random.Random(seed)
        process, _ = start(out, stream=stream)
        if seed % 4 < 2:
            wait_for_a_shard(out)
        time.sleep(rng.random() * min(duration, 0.3))
        process.kill()
        process.join()
        done = bl.Results.open(out, partial=True).row_ids if (out / "manifest.json").exists() else []
        midway += 0 < len(done) < len(ROWS)
        evaluate(out, step := Step(), iter(ROWS) if stream else ROWS)
        assert_ran([*done, *step.seen], range(len(ROWS)))
        assert outcome(bl.Results.open(out)) == expected[stream], seed
        assert not list(out.glob("*.tmp"))
    assert midway >= kills / 4


def overwrite_and_die(out, moment):
    """Dies just before the folder's change of this number."""
    changes, writer.SHARD_BYTES = itertools.count(), 3000

    def dying(change):
        return lambda *args, **options: os._exit(9) if next(changes) == moment else change(*args, **options)

    Path.replace, Path.unlink = dying(Path.replace), dying(Path.unlink)
    evaluate(out, data=NEW, overwrite=True)


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_overwrites_leaves_the_old_run_whole_or_rows_of_its_own(tmp_path):
    survivors = []
    for moment in range(7):
        evaluate(out := tmp_path / str(moment), data=OLD)
        old_files = {file.name for file in out.glob("shard-*")}
        process = CONTEXT.Process(target=overwrite_and_die, args=(out, moment))
        process.start()
        process.join()
        names = list(bl.Results.open(out, partial=True).column("name"))
        is_old = names == [row["name"] for row in OLD]
        assert (process.exitcode, is_old or set() < set(names) <= {row["name"] for row in NEW}) == (9, True)
        survivors.append("old" if is_old else "new")
        resumed = evaluate(out, data=OLD if is_old else NEW)
        assert repr(list(resumed)) == repr(list(evaluate(data=OLD if is_old else NEW)))
        assert is_old or not old_files & {file.name for file in out.iterdir()}
    assert set(survivors) == {"old", "new"}


@pytest.mark.slow
def test_a_second_writer_is_refused_until_the_first_dies_even_if_its_workers_linger(tmp_path):
    process, _ = start(tmp_path, pause=0.2, num_workers=1)
    wait_for_a_shard(tmp_path)
    with pytest.raises(bl.BatchError, match="another run is writing"):
        evaluate(tmp_path, overwrite=True)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.join()
    try:
        assert len(evaluate(tmp_path)) == len(ROWS)
    finally:
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


def test_ctrl_c_says_how_to_resume(tmp_path):
    process, messages = start(tmp_path, pause=0.2)
    wait_for_a_shard(tmp_path)
    os.kill(process.pid, signal.SIGINT)
    message = messages.recv()
    process.join()
    assert f"holds {len(bl.Results.open(tmp_path, partial=True))} finished rows. Run the same call again" in message


def test_a_disk_that_takes_no_more_leaves_finished_rows_usable(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate(tmp_path, step := Step(100))
    process, messages = start(tmp_path, file_limit=3000)
    assert "cannot write results" in messages.recv()
    process.join()
    assert bl.Results.open(tmp_path, partial=True).row_ids == sorted(step.seen)
    assert not list(tmp_path.glob("*.tmp"))
    assert evaluate(tmp_path).metrics == pytest.approx(evaluate().metrics)
