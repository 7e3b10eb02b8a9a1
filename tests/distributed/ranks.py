"""Real processes in a gloo group over loopback, kept alive between tests because they take seconds to start."""

import datetime
import multiprocessing
import pickle
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist

import batchloom as bl
from tests.support import SLOW_IMPORTS

TIME_LIMIT = 60
START_METHOD = "forkserver"
_pools = {}


def _serve(rank, size, rendezvous, pipe):
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would under a launcher.
    warnings.simplefilter("error", bl.BatchWarning)
    timeout = datetime.timedelta(seconds=2 * TIME_LIMIT)
    dist.init_process_group("gloo", f"file://{rendezvous}/group", timeout, size, rank)
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            reply = True, function(rank, *args)
        except BaseException:
            reply = False, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))


def on_ranks(size, function, *args):
    """`function(rank, *args)` on each rank, and their results. A rank that raises or hangs fails the test."""
    if size not in _pools:
        context, folder = multiprocessing.get_context(START_METHOD), tempfile.TemporaryDirectory()
        context.set_forkserver_preload(SLOW_IMPORTS)
        pipes = [context.Pipe() for _ in range(size)]
        processes = [
            context.Process(target=_serve, args=(rank, size, folder.name, pipes[rank][1])) for rank in range(size)
        ]
        for process in processes:
            process.start()
        _pools[size] = [ours for ours, _ in pipes], processes, folder
    pipes = _pools[size][0]
    try:
        for pipe in pipes:
            pipe.send((function, args))
        for rank, pipe in enumerate(pipes):
            assert pipe.poll(TIME_LIMIT), f"rank {rank} hangs"
        replies = [pickle.loads(pipe.recv_bytes()) for pipe in pipes]
        assert all(ok for ok, _ in replies), "\n".join(text for ok, text in replies if not ok)
    except BaseException:
        stop()
        raise
    return [result for _, result in replies]


def stop():
    while _pools:
        _, processes, folder = _pools.popitem()[1]
        for process in processes:
            process.kill()
            process.join()
        folder.cleanup()


def refusal(call, *args, **options):
    """The `BatchError` that the call must raise."""
    try:
        call(*args, **options)
    except bl.BatchError as error:
        return error
    raise AssertionError("no BatchError was raised")
