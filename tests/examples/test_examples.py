"""Each example in a small setting, as a user would start it."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from datasets import Dataset

import batchloom as bl
from tests.hosts import trainers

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


def test_finetune_pictures(public_data):
    printed = run("finetune_pictures.py", public_data / "scienceqa/problems.jsonl", "--rows", 4, "--side", 128)
    assert re.search(r"[1-3] of 4 rows have a picture", printed)


def test_finetune_chat(tmp_path):
    lines = [json.dumps({"question": f"What is {n} + 1?", "answer": f"It is {n + 1}, friend."}) for n in range(4)]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    assert "hardest held-out chat" in run("finetune_chat.py", file, "--epochs", 2)


def test_dpo(public_data, tmp_path):
    printed = run("dpo.py", public_data / "arc/easy-train-200.jsonl", "--rows", 2, "--reference", tmp_path / "scores")
    computed, tokens = map(int, re.search(r"6 pairs; (\d+) of (\d+) tokens", printed).groups())
    assert computed < tokens / 2
    assert len(bl.Results.open(tmp_path / "scores")) == 6


def test_the_first_dpo_step_has_trls_loss_and_gradients(public_data):
    trl, example = pytest.importorskip("trl"), runpy.run_path(EXAMPLES / "dpo.py")
    name, lines = "HuggingFaceTB/SmolLM2-135M-Instruct", (public_data / "arc/easy-train-200.jsonl").read_text()
    tokenizer, model = (
        tf.AutoTokenizer.from_pretrained(name),
        tf.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    )
    pairs = example["pairs_of"](json.loads(lines.partition("\n")[0]), tokenizer.eos_token)
    options = trainers.arguments(
        kind=trl.DPOConfig, bf16=False, precompute_ref_log_probs=True, gradient_checkpointing=False
    )
    theirs = trl.DPOTrainer(model, None, options, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)
    rows, collator = (
        bl.encode(pairs, tokenizer, separator=""),
        bl.Collator(objective=bl.Choices(), pack=True, share=True),
    )
    batch = collator(bl.evaluate(model, rows, collator, keep=["log_prob"]).join(rows, prefix="ref_"))
    model.model.norm.weight.data *= 0.8  # While it equals its reference, any model's loss is log 2.

    expected = theirs.compute_loss(model, next(iter(theirs.get_train_dataloader())))
    found = example["dpo_loss"](bl.log_probs(model, batch), batch["ref_log_prob"])
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    for ours, own in zip(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)), strict=True
    ):
        assert (ours - own).norm() < 1e-3 * own.norm()
