import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import batchloom as bl
from tests.distributed.ranks import on_ranks, refusal
from tests.support import plain


def gather(rank, trees):
    return bl.gather(trees[rank])


def pad(rank, trees, options):
    return bl.pad_across_processes(trees[rank], **options)


def refused(rank, call, trees):
    return str(refusal(call, trees[rank]))


def test_each_row_keeps_its_own_shape():
    for found in on_ranks(2, gather, [torch.ones(2, 3), torch.zeros(3, 2)]):
        assert plain(found) == [[1] * 3] * 2 + [[0] * 2] * 3


@pytest.mark.parametrize("nothing", [None, {}, [], {"x": torch.zeros(0), "m": {"ids": []}}, {"x": None}], ids=str)
@pytest.mark.parametrize("empty_rank", [0, 1])
def test_strings_and_a_rank_without_rows(nothing, empty_rank):
    trees = [{"x": torch.tensor([[1, 2]]), "m": {"ids": ["a"]}}, {"m": {"ids": ("b", None)}, "x": np.array([[3], [4]])}]
    trees.insert(empty_rank, nothing)
    for found in on_ranks(3, gather, trees):
        assert plain(found) == {"x": [[1, 2], [3], [4]], "m": {"ids": ["a", "b", None]}}


def test_none_scalars_tuples_and_lists_of_tensors():
    trees = [
        {
            "none": None,
            "some": None,
            "loss": torch.tensor(1.5),
            "layers": (torch.ones(1, 1),) * 2,
            "each": [torch.ones(2, 1)],
        },
        {
            "none": None,
            "some": ["x"],
            "loss": torch.tensor(2.5),
            "layers": (torch.zeros(1, 2),) * 2,
            "each": [torch.zeros(())],
        },
    ]
    expected = {
        "none": None,
        "some": [None, "x"],
        "loss": [1.5, 2.5],
        "layers": [[[1], [0, 0]]] * 2,
        "each": [[[1], [1]], 0],
    }
    assert plain(on_ranks(2, gather, trees)) == [expected] * 2


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_trees_gather_to_the_joined_rows(size):
    for seed in range(20):
        rng = random.Random(seed)
        kinds = {
            name: (rng.choice([torch.bool, torch.int16, torch.bfloat16, torch.float64]), rng.randrange(4))
            for name in "abc"
        }
        trees = [
            {
                name: (9 * torch.rand(rows, *(rng.randrange(4) for _ in range(ndim)))).to(dtype)
                for name, (dtype, ndim) in kinds.items()
            }
            for rows in (rng.randrange(4) for _ in range(size))
        ]
        expected = {name: [row for tree in trees for row in tree[name]] for name in kinds}
        for found in on_ranks(size, gather, [{name: leaf.clone() for name, leaf in tree.items()} for tree in trees]):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_without_a_process_group_both_give_this_processs_own():
    tree = {"x": torch.ones(2, 1), "ids": ["a", "b"]}
    assert plain(bl.gather(tree)) == plain(bl.pad_across_processes(tree)) == plain(tree)


def test_padding_keeps_bool():
    first, second = on_ranks(2, pad, [torch.tensor([[True]]), torch.tensor([[False, True]])], {})
    assert (first.dtype, first.tolist(), second.tolist()) == (torch.bool, [[True, False]], [[False, True]])


def test_padding_reaches_every_axis_but_the_first():
    trees = [
        {"x": torch.ones(1, 1, 2), "id": "a"},
        {"x": torch.ones(2, 2, 1), "id": "b"},
        {"x": torch.ones(0), "id": "c"},
    ]
    first, second, third = on_ranks(3, pad, trees, {"fill": -1, "side": "left"})
    assert plain([first, second]) == [
        {"x": [[[-1, -1], [1, 1]]], "id": "a"},
        {"x": [[[-1, 1], [-1, 1]]] * 2, "id": "b"},
    ]
    assert third["x"].shape == (0, 2, 2)


@pytest.mark.parametrize("call", [bl.gather, bl.pad_across_processes])
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"y": torch.ones(1, 1)}, "trees differ"),
        ({"x": torch.ones(1, 1).long()}, "int64 tensor with 2 axes on rank 1"),
        ({"x": torch.ones(1)}, "1 axes"),
    ],
)
def test_ranks_that_disagree_all_get_the_same_error(call, other, cause):
    first, second = on_ranks(2, refused, call, [{"x": torch.ones(1, 1)}, other])
    assert first == second
    assert cause in first


def test_a_value_that_needs_pickle_fails_on_every_rank():
    assert all("rank 1: holds a object" in error for error in on_ranks(2, refused, bl.gather, [["a"], [object()]]))


def collectives_for(_, leaves):
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy:
        bl.gather({str(n): torch.ones(2, n) for n in range(leaves)})
    return spy.call_count


def test_the_number_of_collectives_does_not_grow_with_the_leaves():
    assert on_ranks(2, collectives_for, 1) == on_ranks(2, collectives_for, 50) == [2, 2]


def within_a_group(rank):
    group = dist.new_group([0, 2])
    if rank == 1:
        return "not a member" in str(refusal(bl.gather, [rank], group=group))
    rows = [{"x": n} for n in range(5)]
    results = bl.evaluate(
        None, rows, step=lambda *_: [rank], keep=["output"], axes={"output": ("row",)}, batch_size=1, group=group
    )
    return bl.gather([rank], group=group), set(results.column("output"))


def test_a_group_leaves_the_other_ranks_out():
    assert on_ranks(3, within_a_group) == [([0, 2], {0, 2}), True, ([0, 2], {0, 2})]


def test_the_shape_of_a_rank_without_rows_does_not_count():
    first, second = on_ranks(2, pad, [torch.ones(1, 2), torch.ones(0, 9, 9)], {})
    assert (first.shape, second.shape) == ((1, 2), (0, 2))
