import math

import pytest
import torch

import batchloom as bl
from tests.cli.commands import TEXTS, figures, predicted, run, save, write_texts
from tests.cli.references import causal_losses, forward, masked_loss


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return save(tmp_path_factory.mktemp("causal"), "llama", "ForCausalLM")


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return save(tmp_path_factory.mktemp("masked"), "bert", "ForMaskedLM")


def test_perplexity_weighs_each_token_and_counts_blank_rows(causal, tmp_path):
    folder, model, tokenizer = causal
    losses = [causal_losses(model, tokenizer(text)["input_ids"]) for text in TEXTS]
    data = write_texts(tmp_path, [TEXTS[0], " ", *TEXTS[1:]])
    found, mean = figures("evaluate", folder, data), torch.cat(losses).mean().item()
    assert found["metrics"] == pytest.approx({"loss": mean, "perplexity": math.exp(mean)}, rel=1e-5)
    assert (found["task"], found["rows"], found["tokens"]) == ("causal", 8, sum(map(len, losses)))
    assert (found["skipped_rows"], "skipped 1 row with no text in 'text'" in found["said"]) == (1, True)
    rows = predicted(folder, data, tmp_path / "out")
    assert [row["text"] for row in rows] == TEXTS
    assert [row["log_prob"] for row in rows] == pytest.approx([-loss.sum().item() for loss in losses], rel=1e-5)


def test_a_long_row_is_scored_whole_unless_it_is_cut(causal, tmp_path):
    folder, model, tokenizer = causal
    data, ids = write_texts(tmp_path, ["abcdefg " * 14]), tokenizer("abcdefg " * 14)["input_ids"]
    found = figures("evaluate", folder, data, "--stride", 36)
    losses = torch.cat([causal_losses(model, ids[:64]), causal_losses(model, ids[36:])[-36:]])
    assert (len(ids), found["tokens"], found["windowed_rows"], found["truncated_rows"]) == (100, 99, 1, 0)
    assert found["metrics"]["loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert "Choose another with --stride." in figures("evaluate", folder, data)["said"]
    cut = figures("evaluate", folder, data, "--max-length", 10)
    assert (cut["tokens"], cut["truncated_rows"]) == (9, 1)


def test_masked_loss(masked, tmp_path):
    folder, model, tokenizer = masked
    collator = bl.Collator(tokenizer, objective=bl.MaskedLM(0.4, seed=3))
    expected = masked_loss(model, [collator([dict(tokenizer(text))]) for text in TEXTS])
    found = figures("evaluate", folder, write_texts(tmp_path), "--mask-rate", 0.4, "--seed", 3)
    assert (found["task"], found["metrics"]["loss"]) == ("masked", pytest.approx(expected, rel=1e-5))


def test_nothing_to_score_gives_no_invented_loss(masked, tmp_path):
    found = figures("evaluate", masked[0], write_texts(tmp_path), "--mask-rate", 0, "--report", tmp_path / "a.html")
    assert (found["metrics"], "no token was scored" in found["said"]) == ({}, True)


def test_predict_fills_in_the_masks(masked, tmp_path):
    folder, model, tokenizer = masked
    texts = ["a [MASK] film [MASK]", "none", "[MASK]"]
    for text, row in zip(texts, predicted(folder, write_texts(tmp_path, texts), tmp_path / "out"), strict=True):
        ids = tokenizer(text)["input_ids"]
        best = forward(model, {"input_ids": ids}).logits[0, torch.tensor(ids) == 3].softmax(-1).max(-1)
        assert row["prediction"] == [tokenizer.decode([id_]) for id_ in best.indices]
        assert row["score"] == pytest.approx(best.values.tolist(), abs=1e-5)


def test_a_model_that_sees_ahead_is_refused_as_causal(masked, tmp_path):
    result = run("evaluate", masked[0], write_texts(tmp_path), "--task", "causal")
    assert (result.exit_code, "Use --task masked" in result.stderr) == (4, True)
    result = run("evaluate", save(tmp_path, "xlnet", "ForCausalLM")[0], write_texts(tmp_path))
    assert (result.exit_code, "sees the tokens that follow" in result.stderr) == (4, True)


@pytest.mark.parametrize("flags", [["--context", 65], ["--stride", 64], ["--pooling", "mean"], ["--mask-rate", 0.1]])
def test_flags_that_do_not_fit(causal, tmp_path, flags):
    result = run("evaluate", causal[0], write_texts(tmp_path), *flags)
    assert (result.exit_code, flags[0] in result.stderr) == (2, True)
