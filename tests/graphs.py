"""Random graphs, and a tiny network that takes them joined."""

import random

import torch
from torch import nn

import batchloom as bl

FIELDS = {"x": bl.Field(join="concat", index="batch"), "edge_index": bl.Field(join="concat", axis=1, offset_by="x")}


def graphs(number, seed=0, sizes=None):
    """`sizes` has the nodes and edges of each."""
    rng, draws = random.Random(seed), torch.Generator().manual_seed(seed)
    return [
        {
            "x": torch.randn(nodes, 4, generator=draws),
            "edge_index": torch.randint(nodes, (2, edges), generator=draws),
            "label": rng.randrange(3),
        }
        for nodes, edges in sizes or [(rng.randint(1, 7), rng.randint(0, 9)) for _ in range(number)]
    ]


def joined_by_hand(rows):
    nodes = torch.tensor([len(row["x"]) for row in rows])
    return {
        "x": torch.cat([row["x"] for row in rows]),
        "batch": torch.arange(len(rows)).repeat_interleave(nodes),
        "edge_index": torch.cat([row["edge_index"] + nodes[:at].sum() for at, row in enumerate(rows)], 1),
        "labels": torch.cat([torch.as_tensor(row["label"]).reshape(-1) for row in rows]),
    }


class GraphNetwork(nn.Module):
    def __init__(self, labels_nodes=False, leaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.labels_nodes, self.leaks = nn.Linear(4, 3), labels_nodes, leaks

    def forward(self, x, edge_index, batch, labels):
        states = self.layer(x - x.mean(0) * self.leaks)
        nodes = states.index_add(0, edge_index[1], states[edge_index[0]]).tanh()
        logits = nodes if self.labels_nodes else torch.zeros(int(batch.max()) + 1, 3).index_add(0, batch, nodes)
        edges = (nodes[edge_index[0]] * nodes[edge_index[1]]).T
        loss = nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits, "nodes": nodes, "edges": edges, "pairs": nodes @ nodes.T}
