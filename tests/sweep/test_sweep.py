"""A dozen models of the sweep, others at each commit, and proof that the sweep can fail."""

import os
import random
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import batchloom as bl
from tests.sweep import page
from tests.sweep.reference import TOLERANCE, difference, same_tokens
from tests.sweep.runs import FAILED, RIGHT, WRONG, Outcome, all_models, sweep_model
from tests.sweep.workers import sweep_in_workers


def rotation_seed():
    if seed := os.environ.get("BATCHLOOM_SWEEP_SEED"):
        return seed
    try:
        command = ["git", "rev-parse", "--short=12", "HEAD"]
        return subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return time.strftime("%Y-%m-%d")


@pytest.mark.slow
def test_a_dozen_models_give_the_values_of_their_rows_alone():
    # One test, not twelve: a model that cannot be tested gives way to the next, and workers need not agree on a list.
    seed, outcomes, tested = rotation_seed(), [], 0
    for task, name in random.Random(seed).sample(all_models(), 24):
        found = sweep_model(task, name)
        outcomes += found
        tested += any(outcome.verdict in (RIGHT, WRONG, FAILED) for outcome in found)
        if tested == 12:
            break
    repeat = f"Repeat with BATCHLOOM_SWEEP_SEED={seed}"
    faults = [str(outcome) for outcome in outcomes if outcome.verdict in (WRONG, FAILED)]
    assert not faults, "\n".join([*faults, repeat])
    assert tested == 12, "\n".join([*map(str, outcomes), repeat])


def test_the_sweep_finds_a_model_that_sees_its_padding(monkeypatch):
    monkeypatch.setattr(bl, "evaluate", partial(bl.evaluate, check=False))
    assert {outcome.verdict for outcome in sweep_model("tagging", "FNetForTokenClassification")} == {WRONG}


def test_an_error_from_batchloom_is_a_failure(monkeypatch):
    monkeypatch.setattr(bl, "evaluate", partial(bl.evaluate, batch_size=0))
    assert {outcome.verdict for outcome in sweep_model("tagging", "BertForTokenClassification")} == {FAILED}


@pytest.mark.parametrize("found", [[1.001, -1e9], [float("nan"), -1e9], [1.0], [1.0, 0.0]])
def test_no_difference_hides(found):
    assert difference(found, [1.0, -1e9]) > TOLERANCE


@pytest.mark.parametrize(
    ("found", "same"),
    [([0, 2], True), ([1, 0], True), ([2, 2], False), ([0, 1], False), ([0], False), ([0, 2, 2], False)],
)
def test_only_a_near_tie_excuses_other_tokens(found, same):
    scores = torch.tensor([[1.0, 1.0 - 1e-6, 0.99], [-torch.inf, 0.0, 1.0]])
    assert same_tokens(found, [0, 2], scores) == same


def hang_or_pass(task, name):
    time.sleep(60 * (name == "Hangs"))
    return [Outcome(name, task, "padded", RIGHT)]


@pytest.mark.slow
def test_the_sweep_goes_on_after_a_worker_dies():
    found = sweep_in_workers([("causal", "Hangs"), ("causal", "Passes")], 1, hang_or_pass, seconds=1)
    assert [outcome.verdict for (outcome,) in found] == [FAILED, RIGHT]


def test_the_page_lists_the_lower_rungs_only(tmp_path):
    copy = tmp_path / "models.md"
    copy.write_text(page.PAGE.read_text())
    ends = {"A": ("packed", "packed"), "B": ("packed, loss only", "padded"), "C": ("generating", "continuous")}
    page.write([Outcome(name, "causal", run, RIGHT, rung=rung) for name, (run, rung) in ends.items()], copy)
    assert copy.read_text().startswith(page.PAGE.read_text().partition(page.MARK)[0])
    assert copy.read_text().endswith("| Run | Ended on | Models |\n|---|---|---|\n| packed | padded | B |\n")
