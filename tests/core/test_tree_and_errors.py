import dataclasses
import pickle
from collections import namedtuple

import pytest
from torch.utils.data import DataLoader

import batchloom as bl
from batchloom.core.tree import map_leaves, name_of, nest, walk

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    item: object


def test_walk_names_every_leaf_and_map_keeps_the_containers():
    tree = {"a": (1, [2, Pair(3, Box(4))]), "b": {7: 5}}
    assert {name_of(path): leaf for path, leaf in walk(tree)} == {
        "a.0": 1,
        "a.1.0": 2,
        "a.1.1.left": 3,
        "a.1.1.right.item": 4,
        "b.7": 5,
    }
    assert map_leaves(lambda _, leaf: -leaf, tree) == {"a": (-1, [-2, Pair(-3, Box(-4))]), "b": {7: -5}}


def test_nest_tells_tuples_from_mappings_with_integer_keys():
    tree = {"layers": (1, (2, 3)), "by_id": {0: "x", 1: "y"}}
    assert nest(walk(tree)) == tree


def test_a_row_that_holds_itself_is_refused():
    row = {}
    row["again"] = row
    with pytest.raises(bl.BatchError, match="nested more than"):
        bl.collate([row])


def test_an_error_keeps_its_parts_through_pickle():
    error = pickle.loads(pickle.dumps(bl.BatchError("too wide.", field="a.b", row=41, position=2)))
    assert (error.field, error.row, error.position) == ("a.b", 41, 2)
    assert str(error) == "field 'a.b', dataset row 41: too wide."
    assert isinstance(error, ValueError)


@pytest.mark.parametrize("ours", [True, False], ids=["loader", "DataLoader"])
def test_an_error_keeps_its_parts_through_workers(ours):
    rows = [{"it's": [[1.0, 2.0]]} for _ in range(8)]
    rows[6] = {"it's": [[1.0]]}
    options = {"batch_size": 4, "num_workers": 1}
    batches = bl.loader(rows, **options) if ours else DataLoader(rows, collate_fn=bl.Collator(), **options)
    with pytest.raises(bl.BatchError) as caught:
        list(batches)
    assert (caught.value.field, caught.value.row, caught.value.position) == ("it's", 6 if ours else None, 2)
    assert str(caught.value).startswith('field "it\'s", ')
