"""Shared prefixes and continuous decoding on several ranks."""

import random

import pytest

import batchloom as bl
from tests.distributed.ranks import on_ranks
from tests.support import assert_close, choice_rows, family_rows, plain, tiny

CHOICES = bl.Collator(objective=bl.Choices())


def documents():
    """Families of rows that each begin with one of seven long texts, in no order."""
    rows = [row for family in range(7) for row in choice_rows(3 + family % 3, prefix=40, seed=family)]
    return random.Random(0).sample(rows, len(rows))


def scores(rank, how, folder):
    model, rows, seen = tiny("llama", "ForCausalLM"), documents(), set()

    def note(_, __, inputs):
        if "position_ids" in inputs and inputs["input_ids"].numel() > 5:
            seen.update(inputs["input_ids"][inputs["position_ids"] == 20].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    if how == "one rank cannot" and rank:
        model.register_forward_hook(lambda _, __, made: type(made)(logits=made.logits + 1))
    data = {"stream": iter(rows), "parts": rows[rank::2]}.get(how, rows)
    results = bl.evaluate(model, data, CHOICES, keep="log_prob", out=folder, sharded=how == "parts", max_tokens=128)
    return [row["log_prob"] for row in results], results.metrics, seen


@pytest.mark.parametrize("how", ["list", "folder", "stream", "parts", "one rank cannot"])
def test_ranks_get_whole_families_and_the_scores_of_one_process(how, tmp_path):
    expected = bl.evaluate(tiny("llama", "ForCausalLM"), documents(), CHOICES, keep="log_prob", share=False)
    found = on_ranks(2, scores, how, tmp_path if how == "folder" else None)
    for log_probs, metrics, _ in found:
        assert metrics == expected.metrics
        assert_close(log_probs, [row["log_prob"] for row in expected], 1e-4)
    if how in ("list", "folder", "stream"):
        first, second = (seen for _, _, seen in found)
        assert sorted([len(first), len(second)]) == [3, 4]
        assert first.isdisjoint(second)


def samples(rank, how, folder, **options):
    model, rows = tiny("llama", "ForCausalLM"), family_rows(30)
    if how == "one rank cannot" and rank:
        model.register_forward_hook(lambda _, __, made: setattr(made, "logits", made.logits + 1))
    step = bl.Generate(6, samples=2, do_sample=True, eos_token_id=list(range(2, 60, 5)))
    data = iter(rows) if how == "stream" else rows
    results = bl.evaluate(model, data, step=step, keep="sequences", out=folder, batch_size=3, **options)
    return [plain(row["sequences"]) for row in results], results.stats["batching"]


@pytest.mark.parametrize("how", ["list", "folder", "stream", "one rank cannot"])
def test_ranks_draw_the_samples_that_the_stock_code_draws_in_one_process(how, tmp_path):
    expected, _ = samples(0, "list", None, share=False)
    assert on_ranks(2, samples, how, tmp_path if how == "folder" else None) == [(expected, "continuous")] * 2
