"""Output axes that follow an input by a stride, which nobody declares."""

import random

import pytest
import torch
from torch import nn

import batchloom as bl
from tests.support import assert_close


def clips(lengths):
    return [{"audio": torch.randn(length)} for length in lengths]


def run(function, rows, **options):
    results = bl.evaluate(None, rows, step=lambda _, batch: function(batch["audio"]), keep="output", **options)
    assert_close(results.column("output"), [function(row["audio"][None])[0] for row in rows])
    return results.stats["batching"]


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_convolutions_is_found_and_runs_padded(seed):
    rng = random.Random(seed)
    strides = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    layers = nn.Sequential(*(nn.Conv1d(1, 1, rng.randint(stride + 1, 6), stride) for stride in strides))
    rows = clips(rng.choices(range(400, 900), k=20))
    options = {"batch_size": rng.choice([2, 7, 20]), "check": rng.random() < 0.5}
    assert run(lambda audio: layers(audio[:, None]), rows, **options) == "padded"


def test_frames_are_not_taken_for_fixed_where_the_first_rows_have_equally_many():
    rows = clips([200, 201, 203, 204, 207, 209, 231, 260, 500, 505])
    assert run(lambda audio: audio.unfold(1, 10, 10), rows, batch_size=2) == "padded"


def test_a_fixed_axis_is_not_taken_for_frames_where_both_have_one_size():
    rows = clips([101, 102, 95, 109, 300, 170])
    assert run(lambda audio: audio.unfold(1, 10, 10), rows, batch_size=2, check=False) == "padded"


def test_each_axis_of_a_feature_map_has_its_own_stride(device):
    model = nn.Sequential(nn.Conv2d(3, 2, (3, 2), (2, 3))).requires_grad_(False)
    rows = [{"image": torch.randn(3, *size)} for size in [(20, 20), (31, 31), (17, 40), (33, 25), (40, 19)]]
    collator = bl.Collator(fields={"image": bl.Field(vary=(1, 2))})
    results = bl.evaluate(model, rows, collator, keep="output", batch_size=2, device=device)
    assert_close(results.column("output"), [model(row["image"]) for row in rows], 2e-3)
    assert results.stats["batching"] == "padded"


@pytest.mark.parametrize(
    "function",
    [
        lambda audio: audio.repeat_interleave(3, 1),
        lambda audio: audio[:, : audio.shape[1] * 2 // 7],
        lambda audio: torch.cat([audio, audio[:, :5]], 1),
        lambda audio: audio[:, ::4] if audio.shape[1] < 150 else audio[:, ::5],
    ],
    ids=["more frames", "a fraction", "joined to others", "a stride that changes"],
)
@pytest.mark.parametrize("check", [True, False])
def test_an_axis_with_no_fixed_stride_runs_without_padding(function, check):
    with pytest.warns(bl.BatchWarning, match="no fixed stride"):
        assert run(function, clips([60, 83, 97, 120, 140, 190]), batch_size=2, check=check) == "equal shapes"
