"""Logits over a vocabulary, and long lists of numbers, cost no more than they would by hand."""

import sys

import pytest
import torch
import torchmetrics
from torchmetrics.text import Perplexity

import batchloom as bl
from batchloom.results.scoring import metrics
from tests.support import POSITIONS, VOCAB, alone, random_lengths, tiny, token_rows

ROWS = [{**row, "labels": [9, -100, 0, *row["input_ids"][3:]]} for row in token_rows([9, 4, 17, 6, 12, 3])]
CAUSAL = {"objective": bl.CausalLM()}


def by_hand(model, metric):
    for row in ROWS:
        logits, targets = alone(model, row).logits[0, :-1], torch.tensor(row["labels"][1:])
        metric.update(logits[targets != -100][None], targets[targets != -100][None])
    return pytest.approx(float(metric.compute()), rel=1e-5)


@pytest.mark.parametrize("options", [CAUSAL, {"pack": True}, {}])
@pytest.mark.parametrize("ignored", [None, -100, 0])
def test_perplexity_needs_no_logits(options, ignored):
    model, made = tiny("llama", "ForCausalLM"), []
    expected, collator = by_hand(model, Perplexity(ignore_index=ignored)), bl.Collator(**options)
    model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits.shape[:-1].numel()))
    assert bl.evaluate(model, ROWS, collator, metrics={"p": Perplexity(ignore_index=ignored)}).metrics["p"] == expected
    if "objective" in options:
        assert max(made) <= 16


@pytest.mark.parametrize("options", [{"loss": False}, {"keep": "logits"}])
@pytest.mark.parametrize(("family", "pack"), [("llama", False), ("llama", True), ("t5", False)])
def test_logits_over_a_vocabulary_are_not_made_again_to_find_their_axes(family, pack, options):
    model, made = tiny(family, "ForSeq2SeqLM" if family == "t5" else "ForCausalLM"), []
    collator = bl.Collator(objective=bl.Seq2Seq() if family == "t5" else bl.CausalLM(), pack=pack)
    expected = bl.evaluate(model, ROWS, collator).metrics["perplexity"]
    model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits.shape[:-1].numel()))
    results = bl.evaluate(model, ROWS, collator, metrics={"p": Perplexity()}, max_tokens=18, check=False, **options)
    assert results.metrics["p"] == pytest.approx(expected, rel=1e-5)
    assert max(made) <= 18


def test_perplexity_of_a_row_past_the_context():
    rows, collator = token_rows([2 * POSITIONS, 9]), bl.Collator(**CAUSAL)
    with pytest.warns(bl.BatchWarning, match="window"):
        found = bl.evaluate(tiny("gpt2", "ForCausalLM"), rows, collator, metrics={"p": Perplexity()}).metrics
    assert found["p"] == pytest.approx(found["perplexity"])


def test_a_folder_holds_no_logits_for_perplexity_unless_it_was_begun_with_them(tmp_path):
    model = tiny("gpt2", "ForCausalLM", vocab_size=3000)
    expected, only = by_hand(model, Perplexity()), {"p": Perplexity()}
    both = {**only, "mean": torchmetrics.Accuracy("multiclass", num_classes=3000)}

    def run(name, chosen):
        results = bl.evaluate(model, ROWS, bl.Collator(**CAUSAL), metrics=chosen, out=tmp_path / name)
        assert results.metrics["p"] == expected
        return results.stats["resumed_rows"]

    assert [run("small", only), run("small", only), run("large", both), run("large", only)] == [0, 6, 0, 6]
    small, large = (sum(file.stat().st_size for file in (tmp_path / name).iterdir()) for name in ("small", "large"))
    assert small < large / 20
    with pytest.raises(bl.BatchError, match="another evaluation"):
        run("small", both)


def test_metrics_get_large_logits_a_slice_at_a_time(monkeypatch):
    seen = []

    class Watched(Perplexity):
        def update(self, preds, target):
            seen.append(preds.numel())
            super().update(preds, target)

    monkeypatch.setattr(metrics, "_SLICE_ELEMENTS", 5 * VOCAB)
    model = tiny("gpt2", "ForCausalLM")
    found = bl.evaluate(model, ROWS, bl.Collator(**CAUSAL), metrics={"p": Watched()}).metrics["p"]
    assert found == by_hand(model, Perplexity())
    assert max(seen) == 5 * VOCAB


@pytest.mark.parametrize("stores", [False, True])
def test_the_numbers_of_a_list_are_not_visited_one_by_one(tmp_path, stores):
    rows = token_rows(random_lengths(20))

    def calls(size):
        def step(_, batch):
            return {"vector": (batch["input_ids"][:, :1] * torch.arange(size) / 2).tolist()}

        made, before = [], sys.getprofile()
        sys.setprofile(lambda _, event, __: made.append(event == "call"))
        try:
            results = bl.evaluate(None, rows, step=step, keep=["vector"], out=tmp_path / str(size) if stores else None)
        finally:
            sys.setprofile(before)
        assert results.column("vector") == [[row["input_ids"][0] * n / 2 for n in range(size)] for row in rows]
        return sum(made)

    few = calls(10)
    assert calls(4000) < few + 4000
