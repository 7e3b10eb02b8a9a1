"""The tree of prefixes, against a set of every prefix."""

import random

import numpy as np
import pytest

from batchloom.core.prefixes import Tree


@pytest.mark.parametrize("seed", range(40))
def test_each_prefix_has_one_node_whose_descendants_follow_it(seed):
    rng = random.Random(seed)
    start = [7] * rng.choice([0, 0, 5, 2500])
    sequences = [start + rng.choices([0, 1, 256], k=rng.randint(1, 6)) for _ in range(rng.randint(1, 25))]
    first = rng.choice([[], min(sequences, key=lambda own: np.array(own, np.int32).tobytes())])
    lengths = np.array(list(map(len, sequences)))
    padded = np.array([own + [9] * (lengths.max() - len(own)) for own in sequences])
    tree = Tree.of(padded, lengths, np.array(first, np.int64))

    skipped = max(len(start) - 2, 0)
    prefix_of = {}
    for own, nodes in zip(sequences, tree.nodes, strict=True):
        assert tree.tokens[nodes[: len(own)]].tolist() == own
        assert tree.depths[nodes[: len(own)]].tolist() == list(range(len(own)))
        assert set(tree.roots[nodes[: len(own)]]) == {nodes[0]}
        prefix_of |= {nodes[depth]: own[skipped : depth + 1] for depth in range(skipped, len(own))}
    assert len(tree.tokens) == skipped + len({tuple(prefix) for prefix in prefix_of.values()})
    for node, prefix in prefix_of.items():
        descendants = sorted(other for other, own in prefix_of.items() if own[: len(prefix)] == prefix)
        assert descendants == list(range(node, tree.ends[node]))
    assert tree.nodes[tree.last, lengths[tree.last] - 1] == len(tree.tokens) - 1
