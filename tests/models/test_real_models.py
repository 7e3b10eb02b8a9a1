"""Pretrained models on public data, against published or one-row figures."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]
SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def command(*args):
    done = subprocess.run(
        [sys.executable, "-m", "batchloom", *args, "--json"], capture_output=True, text=True, check=True
    )
    assert "warning" not in done.stderr
    return json.loads(done.stdout)


def test_sst2_matches_the_model_card(public_data):
    report = command("evaluate", SST2_MODEL, public_data / "sst2/dev.tsv")
    assert (report["rows"], report["metrics"]["accuracy"]) == (872, 794 / 872)
    assert report["metrics"]["loss"] == pytest.approx(0.3902, abs=5e-5)
    assert report["padding"] < 0.08


def test_the_demo():
    report = command("demo")
    assert (report["rows"], report["correct"]) == (60, 51)
