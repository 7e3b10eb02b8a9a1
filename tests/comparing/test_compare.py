import shutil

import numpy as np
import pyarrow as pa
import pytest
import torchmetrics
from scipy import special, stats

import batchloom as bl
from batchloom.results.scoring.bootstrap import Bootstrap
from batchloom.results.scoring.measures import Mean
from tests.comparing.runs import labelled, logits_for, run, usual_metrics
from tests.stored import jobs
from tests.support import random_lengths, tiny, token_rows

ROWS = labelled(400)
LABELS = np.array([row["label"] for row in ROWS])
LOGITS = logits_for(ROWS, 1.0, 1), logits_for(ROWS, 1.4, 2)


@pytest.fixture(scope="module")
def runs():
    return [run(ROWS, logits, metrics=usual_metrics()) for logits in LOGITS]


@pytest.fixture(scope="module")
def compared(runs):
    return bl.compare(*runs, resamples=1000)


def losses(logits, rows):
    return -special.log_softmax(logits[rows], 1)[np.arange(len(rows)), LABELS[rows]]


def macro_f1(logits, rows):
    said, wanted = logits[rows].argmax(1), LABELS[rows]
    return np.mean(
        [2 * ((said == n) & (wanted == n)).sum() / ((said == n).sum() + (wanted == n).sum()) for n in range(3)]
    )


PLAIN = {
    "loss": lambda logits, rows: losses(logits, rows).mean(),
    "accuracy": lambda logits, rows: (logits[rows].argmax(1) == LABELS[rows]).mean(),
    "f1": macro_f1,
}


def assert_as_scipy(interval, statistic, size, share=0.1):
    options = {"vectorized": False, "n_resamples": 2000, "method": "percentile", "random_state": 0}
    expected = stats.bootstrap([np.arange(size)], statistic, **options).confidence_interval
    assert interval == pytest.approx(tuple(map(float, expected)), abs=share * float(expected.high - expected.low))


@pytest.mark.parametrize("name", PLAIN)
def test_the_interval_is_that_of_scipys_paired_bootstrap(compared, name):
    found, (a, b) = compared.metrics[name], (PLAIN[name](logits, np.arange(400)) for logits in LOGITS)
    assert list(found) == ["a", "b", "difference", "interval"]
    assert [found["a"], found["b"], found["difference"]] == pytest.approx([a, b, b - a], abs=1e-6)
    assert_as_scipy(found["interval"], lambda rows: PLAIN[name](LOGITS[1], rows) - PLAIN[name](LOGITS[0], rows), 400)


def test_clusters_are_drawn_whole():
    clusters = np.argsort(losses(LOGITS[1], np.arange(400)) - losses(LOGITS[0], np.arange(400))).reshape(100, 4)
    found = bl.compare(*(run(ROWS, logits) for logits in LOGITS), cluster=np.argsort(clusters.ravel()) // 4)

    def difference(drawn):
        return (losses(LOGITS[1], clusters[drawn].ravel()) - losses(LOGITS[0], clusters[drawn].ravel())).mean()

    assert (found.unit, found.units) == ("clusters", 100)
    assert_as_scipy(found.metrics["loss"]["interval"], difference, 100)


def test_many_rows_in_random_groups_give_the_same_interval():
    values = np.random.default_rng(0).exponential(size=50_000)
    (interval,) = Bootstrap().intervals([Mean(np.sort(values))], np.arange(50_000), [""], [{"": 1.0}])
    half = 1.96 * stats.sem(values)
    assert interval == pytest.approx((values.mean() - half, values.mean() + half), abs=0.12 * half)


def test_equally_good_models_are_called_different_in_one_trial_of_twenty():
    rng, rates = np.random.default_rng(0), {}
    for kind, size, together in (("loss", 200, 1), ("accuracy", 200, 1), ("few rows", 15, 1), ("clusters", 200, 10)):
        clusters, ours, students = np.arange(size) // together, [], []
        for trial in range(400):
            values = rng.normal(size=size) + rng.normal(size=(2, size)) + rng.normal(size=(2, size))[:, clusters]
            values = 1.0 * (values > 0) if kind == "accuracy" else values
            bootstrap, measures = Bootstrap(clusters, trial, 500), list(map(Mean, values))
            ((low, high),) = bootstrap.intervals(measures, np.arange(size), [""], [{"": 0.0}] * 2)
            ours.append(not low <= 0 <= high)
            students.append((values[1] - values[0]).reshape(-1, together).mean(1))
        rates[kind] = np.mean(ours)
        assert rates[kind] == pytest.approx((stats.ttest_1samp(students, 0, axis=1).pvalue < 0.05).mean(), abs=0.02)
    assert np.mean(list(rates.values())) == pytest.approx(0.05, abs=0.015)


def test_a_metric_that_does_not_add_up_is_worked_out_for_each_resample():
    rows, keep = ROWS[:100], ["loss"]
    metrics = {
        "median": lambda results: results.padded("loss").quantile(0.5),
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
    }
    found = bl.compare(*(run(rows, own, keep=keep, metrics=metrics) for own in LOGITS), resamples=200).metrics
    difference = lambda drawn: np.median(losses(LOGITS[1], drawn)) - np.median(losses(LOGITS[0], drawn))  # noqa: E731
    assert_as_scipy(found["median"]["interval"], difference, 100, 0.2)
    assert found["auroc"]["interval"][0] < found["auroc"]["difference"] < found["auroc"]["interval"][1]


def test_the_seed_decides_and_batches_and_folders_do_not(tmp_path):
    rows, metrics = ROWS[:60], {"f1": usual_metrics()["f1"]}
    runs = [run(rows, logits, metrics=metrics) for logits in LOGITS]
    for name, logits, size in zip("ab", LOGITS, (50, 17), strict=True):
        run(pa.Table.from_pylist(rows), logits, metrics=metrics, batch_size=size, out=tmp_path / name)
    first, again, other = (
        bl.compare(*pair, seed=seed, resamples=100).metrics
        for pair, seed in ((runs, 0), ((tmp_path / "a", str(tmp_path / "b")), 0), ((runs[0], tmp_path / "b"), 1))
    )
    for name in ("loss", "f1"):
        assert first[name]["interval"] == pytest.approx(again[name]["interval"], abs=1e-6)
    assert first["loss"]["interval"] != pytest.approx(other["loss"]["interval"], abs=1e-6)


def test_mended_and_broken_rows_come_with_their_text(compared):
    before, after = (logits.argmax(1) == LABELS for logits in LOGITS)
    assert sorted(compared.mended) == np.flatnonzero(after & ~before).tolist()
    assert sorted(compared.broken) == np.flatnonzero(before & ~after).tolist()
    row = compared.mended[0]
    inputs = {"row_id": row, "source": ROWS[row]["source"], "text": ROWS[row]["text"]}
    assert compared.show([row]) == [inputs | {"a": {"top class": 0}, "b": {"top class": 1}}]
    assert f"{len(compared.mended)} mended" in repr(compared)


def test_a_slices_comparison_is_that_of_the_slice_alone():
    rows, metrics = [row for row in ROWS[:80] if row["source"] == "web"], {"f1": usual_metrics()["f1"]}
    alone, whole = (
        bl.compare(*(run(own, logits, metrics=metrics) for logits in LOGITS), resamples=100)
        for own in (rows, ROWS[:80])
    )
    found = whole.by("source")["web"]
    assert found.pop("rows") == len(rows)
    for name, figures in alone.metrics.items():
        assert [found[name]["difference"], *found[name]["interval"]] == pytest.approx(
            [figures["difference"], *figures["interval"]]
        )


def test_a_language_models_rows_are_judged_by_their_loss_and_weighted_by_their_tokens():
    rows, collator = token_rows(random_lengths(60)), bl.Collator(objective=bl.CausalLM())
    keep = ["loss", "loss_weight"]
    a, b = (bl.evaluate(tiny(family, "ForCausalLM"), rows, collator, keep=keep) for family in ("gpt2", "llama"))
    found, weights = bl.compare(a, b), a.padded("loss_weight").numpy()
    gaps = (b.padded("loss") - a.padded("loss")).nan_to_num().numpy()
    assert_as_scipy(
        found.metrics["loss"]["interval"], lambda drawn: np.average(gaps[drawn], weights=weights[drawn]), 60
    )
    assert (found.judged_by, found.mended[0], found.broken[0]) == ("loss", gaps.argmin(), gaps.argmax())
    same = bl.compare(a, a)
    assert (same.metrics["perplexity"]["interval"], same.mended, same.broken) == ((0, 0), [], [])


def changed(name, value, row=7):
    return [own | {name: value} if place == row else own for place, own in enumerate(ROWS[:20])]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:19], "have 20 and 19 rows"),
        (ROWS[:20][::-1], "another order"),
        (changed("label", (ROWS[7]["label"] + 1) % 3), "other rows: 'label' differs in 1 row, first in row 7"),
        (changed("index", 300), "other rows: 'index'"),
        (changed("text", "another"), "other rows: 'text'"),
    ],
)
def test_runs_on_other_rows_are_refused(rows, message, stored, tmp_path):
    a, b = (
        run(own, LOGITS[0], keep=[], out=tmp_path / name if stored else None)
        for name, own in (("a", ROWS[:20]), ("b", rows))
    )
    with pytest.raises(bl.BatchError, match=message):
        bl.compare(a, b)


def test_same_names_what_must_agree_where_other_fields_differ_on_purpose():
    a, b = run(ROWS[:20], LOGITS[0]), run(iter(changed("text", "another")), LOGITS[0])
    assert bl.compare(a, b, same="index").metrics["loss"]["difference"] == 0
    with pytest.raises(bl.BatchError, match="'text' differs"):
        bl.compare(a, b, same=["index", "text"])


def test_two_tokenizers_are_paired_by_the_text_but_not_by_a_source():
    def evaluate(seed, **fields):
        rows = token_rows(random_lengths(12, seed=seed), seed)
        rows = [row | {name: make(place) for name, make in fields.items()} for place, row in enumerate(rows)]
        return bl.evaluate(
            tiny("gpt2", "ForCausalLM", vocab_size=60 + seed), rows, bl.Collator(objective=bl.CausalLM())
        )

    assert "two tokenizers" in bl.compare(evaluate(0, text=str), evaluate(1, text=str)).notes[0]
    with pytest.raises(bl.BatchError, match=r"'input_ids' differs.*same="):
        bl.compare(*(evaluate(seed, source=lambda place: "ab"[place // 6]) for seed in (0, 1)))


def test_what_cannot_be_compared_is_named():
    micro = {"f1": torchmetrics.F1Score("multiclass", num_classes=3)}
    found = bl.compare(run(ROWS[:4], LOGITS[0], metrics=usual_metrics()), run(ROWS[:4], LOGITS[1], metrics=micro))
    assert found.metrics["loss"]["interval"] is None
    assert found.notes == [
        "accuracy is left out: only one run has it.",
        "f1 is left out: the runs define it differently.",
        "loss has no interval: it takes at least 5 rows, but there are 4.",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "typo"}, "was not kept"),
        ({"cluster": [None, *range(399)]}, "empty in 1 row"),
        ({"cluster": 3}, "a column's name"),
        ({"seed": -1}, "seed"),
        ({"resamples": 5}, "at least 100"),
    ],
)
def test_bad_options_are_refused(runs, options, message):
    with pytest.raises(bl.BatchError, match=message):
        bl.compare(*runs, **options)


def test_a_folder_of_version_1_compares_as_a_new_one_does(tmp_path):
    teacher = jobs.classify(tmp_path / "teacher", model=jobs.pooler("teacher"))
    expected = bl.compare(jobs.classify(tmp_path / "new"), teacher, resamples=200)
    shutil.copytree(jobs.FOLDER / "half-classify", tmp_path / "resumed")
    for old in (jobs.FOLDER / "finished", jobs.classify(tmp_path / "resumed")):
        found = bl.compare(old, teacher, resamples=200)
        for name in ("loss", "accuracy"):
            assert found.metrics[name]["interval"] == pytest.approx(expected.metrics[name]["interval"], abs=1e-5)
        assert found.mended == expected.mended
    with pytest.raises(bl.BatchError, match="another order"):
        bl.compare(jobs.FOLDER / "finished", jobs.classify(tmp_path / "turned", jobs.ROWS[::-1]))
    with pytest.warns(bl.BatchWarning, match="paired by position"):
        bl.compare(jobs.FOLDER / "finished", jobs.classify(None), resamples=100)


def test_a_folder_of_version_1_without_its_rows_losses_has_no_interval(tmp_path):
    shutil.copytree(jobs.FOLDER / "half-perplexity", tmp_path / "old")
    found = bl.compare(jobs.perplexity(tmp_path / "old"), jobs.perplexity(tmp_path / "new"))
    assert found.metrics["loss"]["difference"] == pytest.approx(0, abs=1e-5)
    assert found.metrics["loss"]["interval"] is None
    assert "did not store each row's loss" in found.notes[0]
    with pytest.raises(bl.BatchError, match="only a part"):
        bl.compare(*[bl.Results.open(jobs.FOLDER / "half-perplexity", partial=True)] * 2)


def test_transcripts_are_judged_by_their_errors(tmp_path):
    rows = [{"index": row, "sentence": "a b c"} for row in range(6)]
    scoring = {"metrics": {"wer": torchmetrics.text.WordErrorRate()}, "predictions": "text", "targets": "sentence"}

    def transcribe(name, *texts):
        step = lambda _, batch: {"text": [texts[row] for row in batch["index"]]}  # noqa: E731
        bl.evaluate(None, rows, step=step, out=tmp_path / name, **scoring)
        return tmp_path / name

    found = bl.compare(
        transcribe("a", "a b", "", "a b c", "a b c", "x b c", "a"),
        transcribe("b", "a b c", "a b c", "a b c d", "a b c", "a x c", "a"),
    )
    assert (found.judged_by, found.mended, found.broken) == ("wer", [1, 0], [2])
    assert found.metrics["wer"]["difference"] == pytest.approx(-3 / 18)
