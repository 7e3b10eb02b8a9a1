"""Running a test against a broken copy of the library. This module must not import the sound one."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import SLOW_IMPORTS


def first_failure(folder, test):
    """The exception with which the test fails when `batchloom` comes from the folder, or `None`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_run, str(folder), test).result()


class _Failures(list):
    __hash__ = object.__hash__

    def pytest_runtest_makereport(self, call):
        if call.when == "call" and call.excinfo is not None:
            self.append(call.excinfo.exconly())


def _run(folder, test):
    sys.path.insert(0, folder)
    assert importlib.import_module("batchloom").__file__.startswith(folder)
    importlib.import_module("tests.distributed.ranks").START_METHOD = "fork"  # Safe, as nothing has run here yet.
    failures = _Failures()
    status = pytest.main(["-xq", "--tb=no", "-p", "no:cacheprovider", test], [failures])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), f"{test} did not run"
    return failures[0] if failures else None
