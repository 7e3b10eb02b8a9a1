import numpy as np
import pytest
import torch
from torchmetrics import retrieval

import batchloom as bl

RNG = np.random.default_rng(0)
QUERIES = RNG.integers(30, size=200)
RELEVANCE = RNG.choice(3, 200, p=[0.7, 0.2, 0.1])
SCORES = RNG.normal(size=(2, 200)) + RELEVANCE - 4  # torchmetrics alone would take these for not retrieved.


def metrics():
    return {
        "ndcg": retrieval.RetrievalNormalizedDCG(top_k=3),
        "mrr": retrieval.RetrievalMRR(),
        "recall": retrieval.RetrievalRecall(top_k=3),
    }


def by_hand(scores, relevance):
    ranked, discounts = relevance[np.argsort(-scores)], 1 / np.log2(np.arange(2, 5))
    if not ranked.any():
        return {"ndcg": 0, "mrr": 0, "recall": 0}
    gain, best = (
        sum(own * discount for own, discount in zip(order, discounts, strict=False))
        for order in (ranked, -np.sort(-ranked))
    )
    return {
        "ndcg": gain / best,
        "mrr": 1 / (1 + (ranked > 0).argmax()),
        "recall": (ranked[:3] > 0).sum() / (ranked > 0).sum(),
    }


def mean_of(queries):
    return {name: np.mean([own[name] for own in queries]) for name in queries[0]}


def reranked(scores, **options):
    rows = [
        {"index": row, "label": int(RELEVANCE[row]), "query": f"q{QUERIES[row]}", "half": row % 2} for row in range(200)
    ]
    step = lambda _, batch: {"logits": torch.tensor(scores)[batch["index"], None]}  # noqa: E731
    options = {"queries": "query", "metrics": metrics(), "keep": "half", "batch_size": 32, "step": step, **options}
    return bl.evaluate(None, rows, loss=False, **options)


def test_candidates_are_grouped_by_their_query_across_batches(tmp_path):
    def expected(rows):
        return mean_of(
            [
                by_hand(SCORES[0, own], RELEVANCE[own])
                for query in set(QUERIES[rows])
                for own in [rows & (query == QUERIES)]
            ]
        )

    assert reranked(SCORES[0]).metrics == pytest.approx(expected(np.ones(200, bool)), abs=1e-6)
    reranked(SCORES[0], out=tmp_path, batch_size=7)
    odd = bl.Results.open(tmp_path).by("half")[1]
    assert odd == pytest.approx({"rows": 100, **expected(np.arange(200) % 2 == 1)}, abs=1e-6)


def test_a_comparison_resamples_queries():
    a, b = map(reranked, SCORES)
    found = bl.compare(a, b)
    gaps = [
        np.subtract(*(by_hand(own[query == QUERIES], RELEVANCE[query == QUERIES])["ndcg"] for own in SCORES[::-1]))
        for query in range(30)
    ]
    half = 2.045 * np.std(gaps, ddof=1) / 30**0.5
    assert (found.unit, found.units, len(found.mended)) == ("queries", 30, sum(gap > 1e-6 for gap in gaps))
    assert found.metrics["ndcg"]["interval"] == pytest.approx(
        (np.mean(gaps) - half, np.mean(gaps) + half), abs=half / 5
    )
    with pytest.raises(bl.BatchError, match="splits a query"):
        bl.compare(a, b, cluster="half")


def test_equal_scores_earn_nothing_from_the_order_of_the_rows():
    first, second = (reranked(np.zeros(200), batch_size=size).metrics for size in (200, 9))
    worst = mean_of([by_hand(-RELEVANCE[query == QUERIES], RELEVANCE[query == QUERIES]) for query in range(30)])
    assert first == second
    assert first["mrr"] == pytest.approx(worst["mrr"])


def test_a_recommenders_row_is_a_query_over_all_items():
    logits = torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    rows = [{"index": row, "label": row % 12, "half": row % 2} for row in range(40)]
    step = lambda _, batch: {"logits": logits[batch["index"]]}  # noqa: E731
    results = bl.evaluate(None, rows, step=step, loss=False, metrics=metrics(), keep="half", batch_size=7)
    each = [by_hand(logits[row].numpy(), 1 * (np.arange(12) == row % 12)) for row in range(40)]
    assert results.metrics == pytest.approx(mean_of(each), abs=1e-6)
    assert results.by("half")[1] == pytest.approx({"rows": 20, **mean_of(each[1::2])}, abs=1e-6)


@pytest.mark.parametrize(
    ("queries", "message"), [(None, "name the field that has its query"), ("typo", "input fields")]
)
def test_a_candidate_needs_its_query(queries, message):
    with pytest.raises(bl.BatchError, match=message):
        reranked(SCORES[0], queries=queries)


def test_a_reranker_with_two_classes_is_ranked_by_the_second():
    logits = torch.tensor(np.column_stack([SCORES[1], SCORES[1] + SCORES[0]]))
    found = reranked(None, step=lambda _, batch: {"logits": logits[batch["index"]]})
    assert found.metrics == pytest.approx(reranked(SCORES[0]).metrics)
