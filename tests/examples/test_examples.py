"""Each example in a small setting, as a user would start it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real_model
EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")


def run(name, *arguments, launcher=()):
    """What the example prints. Its first loss must fall, and batchloom must have nothing to warn of."""
    command = [sys.executable, *launcher, str(EXAMPLES / name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr[-3000:]
    assert "BatchWarning" not in done.stderr
    before, after = re.search(r"loss: (\S+) -> (\S+)", done.stdout).groups()
    assert float(after) < float(before)
    return done.stdout


def test_finetune_classifier(public_data):
    file = public_data / "sst2/train-4000.tsv"
    printed = run("finetune_classifier.py", file, file, "--rows", 32, "--epochs", 2, "--max-tokens", 128)
    tokens, attended = re.search(r"hidden states \((\d+), 768\), attentions \(12, (\d+), \2\)", printed).groups()
    assert tokens == attended == "10"


def test_masked_lm(public_data):
    printed = run("masked_lm.py", public_data / "wikitext2/valid.txt", "--lines", 100)
    first, again, smaller = re.findall(r"(?:training|again|size): +(\S+)", printed)[-3:]
    assert first == again
    assert float(smaller) == pytest.approx(float(first), abs=1e-5)


def test_recommend_on_one_rank_and_on_two(public_data):
    arguments = (public_data / "movielens/ratings.csv", "--events", 3000, "--windows", 3, "--epochs", 2)
    one, two = (run("recommend.py", *arguments, launcher=launcher) for launcher in ((), TWO_RANKS))
    # The untrained model is the same on both, so its loss must be.
    assert re.search(r"loss: \S+", one)[0] == re.search(r"loss: \S+", two)[0]
    assert two.count("of 2 windows") == 1


def test_picture_questions(public_data):
    printed = run("picture_questions.py", public_data / "scienceqa/problems.jsonl", "--rows", 12, "--epochs", 2)
    assert "field 'image', dataset row 2: shape (145, 1024)" in printed
