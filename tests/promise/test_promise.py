"""Batching is invisible, whatever is drawn.

BATCHLOOM_DRAWS=5000 runs the seeds 0 to 4,999, and BATCHLOOM_DRAWS=5000:6000 the next thousand.
BATCHLOOM_SEEDS=17,4711 runs just those.
"""

import os

import pytest

from tests.promise.evaluating import Evaluation
from tests.promise.loading import Epoch
from tests.promise.variations import Varied


def seeds():
    if named := os.environ.get("BATCHLOOM_SEEDS"):
        return [int(seed) for seed in named.split(",")]
    return range(*map(int, os.environ.get("BATCHLOOM_DRAWS", "30").split(":")))


@pytest.mark.parametrize("seed", seeds())
def test_each_row_gets_what_it_would_alone(seed):
    draw = Epoch(seed) if seed % 4 == 3 else Evaluation(seed)
    print(f"BATCHLOOM_SEEDS={seed} draws {draw}")  # pytest shows it if the draw fails.
    draw.check()


@pytest.mark.parametrize("seed", seeds() if os.environ.get("BATCHLOOM_SEEDS") else seeds()[: len(seeds()) * 2 // 5])
def test_so_it_does_with_adapters_other_collators_and_models_that_see_their_padding(seed):
    draw = Varied(seed)
    print(f"BATCHLOOM_SEEDS={seed} draws {draw}")
    draw.check()
