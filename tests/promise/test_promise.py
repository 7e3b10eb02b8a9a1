"""Batching is invisible, whatever is drawn.

BATCHLOOM_DRAWS=5000 runs the seeds 0 to 4,999. BATCHLOOM_SEEDS=17,4711 runs just those.
"""

import os

import pytest

from tests.promise.evaluating import Evaluation
from tests.promise.loading import Epoch


def seeds():
    if named := os.environ.get("BATCHLOOM_SEEDS"):
        return [int(seed) for seed in named.split(",")]
    return range(int(os.environ.get("BATCHLOOM_DRAWS", 100)))


@pytest.mark.parametrize("seed", seeds())
def test_each_row_gets_what_it_would_alone(seed):
    draw = Epoch(seed) if seed % 4 == 3 else Evaluation(seed)
    print(f"BATCHLOOM_SEEDS={seed} draws {draw}")  # pytest shows it if the draw fails.
    draw.check()
