import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics

import batchloom as bl
from tests.comparing.runs import labelled, logits_for, run, usual_metrics
from tests.support import choice_rows, random_lengths, tags, tiny, token_rows


def with_sources(rows):
    return [row | {"source": "ab"[number % 3 == 0]} for number, row in enumerate(rows)]


def assert_slices_are_as_alone(evaluate, rows, results=None):
    slices = (results or evaluate(rows)).by("source")
    assert list(slices) == sorted({row["source"] for row in rows})
    for source, found in slices.items():
        own = [row for row in rows if row["source"] == source]
        expected = {"rows": len(own), **evaluate(own).metrics}
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert found[name] == pytest.approx(value, rel=1e-5), name


@pytest.mark.parametrize("pack", [False, True])
def test_a_slices_loss_is_weighted_by_tokens(pack):
    model, rows = tiny("llama", "ForCausalLM"), with_sources(token_rows(random_lengths(20)))
    collator = bl.Collator(objective=bl.CausalLM(), pack=pack, model=model if pack else None)
    assert_slices_are_as_alone(lambda own: bl.evaluate(model, own, collator, keep="source", max_tokens=64), rows)


def test_a_slice_of_choices_has_both_accuracies():
    model, collator = tiny("llama", "ForCausalLM"), bl.Collator(objective=bl.Choices())
    assert_slices_are_as_alone(
        lambda own: bl.evaluate(model, own, collator, keep="source"), with_sources(choice_rows(15))
    )


def test_a_taggers_f1_leaves_out_ignored_tokens():
    model = tiny("bert", "ForTokenClassification", num_labels=3)
    rows = with_sources(token_rows(random_lengths(20), labels=tags))
    assert_slices_are_as_alone(lambda own: bl.evaluate(model, own, keep="source", metrics=usual_metrics()), rows)


@pytest.mark.parametrize("where", ["memory", "spilled", "folder"])
def test_every_kind_of_metric_is_sliced(where, tmp_path):
    rows = labelled(150)
    logits, keep = logits_for(rows, 1, 0), ["source", "logits", "label"]
    metrics = usual_metrics() | {
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
        "by class": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "padded": lambda results: results.padded("logits").amax(1).median(),
        "rows and metrics": lambda results: results.metrics["loss"] * sum(row["label"] for row in results),
    }
    options = {"memory": {}, "spilled": {"memory_limit": 100}, "folder": {"out": tmp_path}}[where]
    results = run(rows, logits, keep=keep, metrics=metrics, **options)
    assert_slices_are_as_alone(lambda own: run(own, logits, keep=keep, metrics=metrics), rows, results)


def test_a_folder_has_its_torchmetrics_but_must_be_given_functions(tmp_path):
    rows = labelled(60)
    function = {"longest": lambda results: max(map(len, results.column("text")))}
    results = run(rows, logits_for(rows, 1, 0), metrics=usual_metrics() | function, out=tmp_path)
    for opened in (bl.Results.open(tmp_path), pickle.loads(pickle.dumps(results))):
        with pytest.warns(bl.BatchWarning, match="the slices lack 'longest'.*metrics="):
            assert list(opened.by("source")["web"]) == ["rows", "loss", "accuracy", "f1"]
        assert opened.by("source", metrics=function) == results.by("source")
        assert opened.stats["model"] == "Given"


def test_a_column_may_be_given_and_may_have_gaps():
    rows = labelled(6)
    results = run(rows, logits_for(rows, 1, 0), keep=["loss"])
    gaps = [2, None, 1, float("nan"), 2, 2]
    for column in (gaps, np.array(gaps, float), pd.Series(gaps, dtype="Int64")):
        slices = results.by(column)
        assert [(value, own["rows"]) for value, own in slices.items()] == [(1, 1), (2, 3), (None, 2)]
        assert slices[1]["loss"] == pytest.approx(float(results[2]["loss"]))
    assert list(results.by(np.full(6, "2020-01-02", "datetime64[ns]"))) == [datetime.datetime(2020, 1, 2)]
    with pytest.raises(bl.BatchError, match=r"'source': was not kept.*keep="):
        results.by("source")
    with pytest.raises(bl.BatchError, match="each of 6 rows, but got 2"):
        results.by([1, 2])


def test_a_slice_with_nothing_to_score_has_only_its_size():
    rows = [{"input_ids": [5], "source": "short"}, {"input_ids": [5, 6, 7], "source": "long"}]
    results = bl.evaluate(tiny("gpt2", "ForCausalLM"), rows, bl.Collator(objective=bl.CausalLM()), keep="source")
    assert results.by("source")["short"] == {"rows": 1}


def test_a_loss_that_depends_on_the_batch_is_not_sliced():
    class InBatch(torch.nn.Module):
        def forward(self, x):
            return {"loss": torch.nn.functional.cross_entropy(x @ x.T, torch.arange(len(x)))}

    rows = with_sources([{"x": torch.randn(3, generator=torch.Generator().manual_seed(n))} for n in range(12)])
    with pytest.warns(bl.BatchWarning):
        results = bl.evaluate(InBatch(), rows, keep="source", batch_size=4)
    with pytest.warns(bl.BatchWarning, match="which rows share a batch"):
        assert results.by("source") == {"a": {"rows": 8}, "b": {"rows": 4}}


def test_metric_inputs_past_the_limit_are_not_held(monkeypatch):
    monkeypatch.setattr("batchloom.results.scoring.row_scores.HELD_BYTES", 100)
    rows = labelled(20)
    with pytest.warns(bl.BatchWarning, match="too large to hold"):
        assert list(run(rows, logits_for(rows, 1, 0), metrics=usual_metrics()).by("source")["news"]) == ["rows", "loss"]


@pytest.mark.parametrize("batch_size", [7, 100])
def test_regression_metrics_of_large_targets_keep_their_digits(batch_size):
    rng = np.random.default_rng(0)
    said = (2000 + rng.normal(size=100)).astype(np.float32)
    wanted = (said + rng.normal(size=100)).astype(np.float32)
    rows = [{"x": x, "label": label} for x, label in zip(said, wanted, strict=True)]
    metrics = {"r2": torchmetrics.R2Score(), "all": torchmetrics.MetricCollection([torchmetrics.ExplainedVariance()])}
    options = {"step": lambda _, batch: {"logits": batch["x"]}, "loss": False, "batch_size": batch_size}
    results = bl.evaluate(None, rows, metrics=metrics, **options)
    for found, own in ((results.metrics, slice(None)), (results.by(np.arange(100) % 2)[1], slice(1, None, 2))):
        errors, spread = (wanted - said)[own].astype(float), wanted[own].astype(float).var()
        assert found["r2"] == pytest.approx(1 - (errors**2).mean() / spread, rel=1e-6)
        assert found["all"]["ExplainedVariance"] == pytest.approx(1 - errors.var() / spread, rel=1e-6)
