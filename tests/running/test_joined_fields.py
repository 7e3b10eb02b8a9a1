"""Evaluating rows with joined fields and lists, against each row alone."""

import pytest
import torch
from torch import nn

import batchloom as bl
from tests.graphs import FIELDS, GraphNetwork, graphs, joined_by_hand
from tests.support import assert_close

KEPT = ["logits", "nodes", "edges", "pairs", "loss"]


@torch.no_grad()
def assert_as_alone(results, model, rows):
    for found, row in zip(results, rows, strict=True):
        alone = model(**joined_by_hand([row]))
        alone["logits"] = alone["logits"] if model.labels_nodes else alone["logits"][0]
        for name in KEPT:
            assert torch.as_tensor(found[name]).shape == alone[name].shape, name
            assert_close(torch.as_tensor(found[name]).float(), alone[name])


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 3}, {"max_tokens": 16}])
@pytest.mark.parametrize(
    "sizes",
    [
        None,
        [(3, 3)] * 4 + [(2, 2), (4, 4), (3, 3), (5, 2), (2, 5)],  # Nodes and edges that only later batches tell apart.
        [(1, 0), (1, 1), (1, 1), (1, 1), (2, 0), (3, 2), (1, 2), (4, 1)],  # As many of either as there are rows.
        [(2, 4), (4, 2), (3, 3)],
    ],
)
def test_outputs_are_cut_back_to_their_graphs(sizes, options):
    model, rows = GraphNetwork(), graphs(14, sizes=sizes)
    results = bl.evaluate(model, rows, bl.Collator(fields=FIELDS), keep=KEPT, **options)
    assert_as_alone(results, model, rows)
    assert results.stats["batching"] == "padded"


@pytest.mark.parametrize("sizes", [None, [(2, 1), (4, 2), (3, 3)]])
def test_the_loss_of_nodes_is_split_by_graph_and_stored(tmp_path, sizes):
    model, rows = GraphNetwork(labels_nodes=True), graphs(10, sizes=sizes)
    for number, row in enumerate(rows):
        row["label"] = (torch.arange(len(row["x"])) + number) % 3
    collator = bl.Collator(fields={**FIELDS, "label": bl.Field(join="concat")})
    for _ in range(2):
        results = bl.evaluate(model, rows, collator, keep=[*KEPT, "edge_index"], batch_size=4, out=tmp_path)
        assert_as_alone(results, model, rows)
        assert all(torch.equal(own["edge_index"], row["edge_index"]) for own, row in zip(results, rows, strict=True))
        assert results.metrics["loss"] == pytest.approx(model(**joined_by_hand(rows))["loss"].item(), abs=1e-6)
        assert results.stats["batching"] == "padded"


def test_a_network_that_mixes_its_graphs_runs_them_alone():
    model, rows = GraphNetwork(leaks=True), graphs(8)
    with pytest.warns(bl.BatchWarning, match="differs from that row run alone"):
        results = bl.evaluate(
            model,
            rows,
            bl.Collator(fields=FIELDS),
            keep=KEPT[:-1],
            step=lambda model, batch: {**model(**batch), "loss": None},
        )
    for found, row in zip(results, rows, strict=True):
        assert_close(found["nodes"], model(**joined_by_hand([row]))["nodes"].detach())


def test_an_output_may_be_declared_to_follow_a_joined_field():
    model, rows = GraphNetwork(), graphs(5)
    results = bl.evaluate(model, rows, bl.Collator(fields=FIELDS), keep=["nodes"], axes={"nodes": ("row*x", None)})
    assert [len(own["nodes"]) for own in results] == [len(row["x"]) for row in rows]


def test_a_budget_counts_the_sum_of_the_joined_entries():
    rows = graphs(0, sizes=[(30, 1), *[(2, 1)] * 5, (20, 1), (20, 1)])
    batches = list(bl.loader(rows, bl.Collator(fields=FIELDS), max_tokens=40))
    assert [len(batch["x"]) for batch in batches] == [40, 40]


class Detector(nn.Module):
    def forward(self, images, labels):
        found = [{"scores": image.mean() * own["boxes"].sum(1)} for image, own in zip(images, labels, strict=True)]
        return {"found": found, "size": torch.tensor([float(image.numel()) for image in images])}


def test_lists_reach_the_model_and_come_back_by_row():
    rows = [{"images": torch.rand(3, n + 1, 5 - n), "labels": {"boxes": torch.rand(n, 4)}} for n in range(5)]
    collator = bl.Collator(fields=dict.fromkeys(["images", "labels"], bl.Field(join="list")))
    results = bl.evaluate(Detector(), rows, collator, keep=["found", "size", "labels"], batch_size=3)
    assert results.stats["batching"] == "padded"
    for own, row in zip(results, rows, strict=True):
        assert_close(own["found"]["scores"], row["images"].mean() * row["labels"]["boxes"].sum(1))
        assert own["size"] == row["images"].numel()
        assert torch.equal(own["labels"]["boxes"], row["labels"]["boxes"])


@pytest.mark.parametrize("sizes", [[(1, 1)], [(1, 2), (1, 1)], [(1, 1)] * 20 + [(3, 2)] + [(1, 3)] * 20])
def test_a_graph_of_one_node_keeps_its_axis_of_nodes(sizes):
    rows, network = graphs(len(sizes), sizes=sizes), GraphNetwork()
    results = bl.evaluate(network, rows, bl.Collator(fields=FIELDS), keep=["nodes", "edges", "logits"], batch_size=2)
    for found, row in zip(results, rows, strict=True):
        alone = network(**joined_by_hand([row]))
        assert_close(found, {"nodes": alone["nodes"], "edges": alone["edges"], "logits": alone["logits"][0]})
