import gc
import os
from pathlib import Path

import pytest
import torch

from tests.simulated_device import simulated

pytest.register_assert_rewrite("tests.support")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through all that torch and transformers have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["simulated cuda", "simulated mps", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """The test runs on each simulated accelerator, and on a GPU if there is one."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
    else:
        with simulated(request.param.split()[1]) as made:
            yield made.device


@pytest.fixture(scope="session")
def public_data():
    if "BATCHLOOM_DATA" not in os.environ:
        pytest.skip("BATCHLOOM_DATA is not set; docs/benchmarks.md says what the folder holds")
    return Path(os.environ["BATCHLOOM_DATA"])
