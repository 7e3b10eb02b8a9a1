import pickle

import pytest
import torch

import batchloom as bl
from tests.support import plain

ROWS = [{"input_ids": list(range(5, 5 + n)), "name": f"r{n}"} for n in (3, 1, 4, 2)]


def step(_, batch):
    ids = batch["input_ids"]
    return {
        "layers": (ids, -ids),
        "grid": ids[:, :, None] * ids[:, None],
        "count": batch["attention_mask"].sum(1).tolist(),
    }


@pytest.fixture
def results():
    return bl.evaluate(None, ROWS, step=step, keep=["layers", "grid", "count", "name"], batch_size=2)


def test_rows_by_index_slice_and_iteration(results):
    assert plain(results[1]) == {"layers": [[5], [-5]], "grid": [[25]], "count": 1, "name": "r1"}
    assert type(results[1]["layers"]) is tuple
    assert [row["name"] for row in results] == ["r3", "r1", "r4", "r2"]
    assert [row["name"] for row in [results[-1], *results[::2]]] == ["r2", "r3", "r4"]
    assert results.names == ["layers", "grid", "count", "name"]
    with pytest.raises(IndexError):
        results[4]


def test_columns(results):
    assert list(results.column("count")) == [3, 1, 4, 2]
    assert plain(results.column("layers")[3]) == [[5, 6], [-5, -6]]
    assert plain(results.column("layers.1")[3]) == [-5, -6]


def test_padded(results):
    assert results.padded("layers.0", fill=-1).tolist() == [
        [5, 6, 7, -1],
        [5, -1, -1, -1],
        [5, 6, 7, 8],
        [5, 6, -1, -1],
    ]
    assert torch.equal(results.padded("layers")[1], -results.padded("layers.0"))
    assert results.padded("grid")[3].tolist() == [[25, 30, 0, 0], [30, 36, 0, 0], [0] * 4, [0] * 4]
    assert results.padded("count").tolist() == [3, 1, 4, 2]


@pytest.mark.parametrize(
    ("call", "advice"),
    [(lambda r: r.column("logits"), "keep="), (lambda r: r.padded("name"), "column"), (lambda r: r["name"], "column")],
)
def test_mistakes_say_what_to_write(results, call, advice):
    with pytest.raises(bl.BatchError, match=advice):
        call(results)


def test_results_hold_real_positions_only(results):
    storages = {row["grid"].untyped_storage().data_ptr(): row["grid"].untyped_storage().nbytes() for row in results}
    assert sum(storages.values()) == 8 * (9 + 1 + 16 + 4)


def test_results_can_be_pickled(results):
    assert plain(list(pickle.loads(pickle.dumps(results)))) == plain(list(results))


def test_nothing_is_kept_by_default():
    assert list(bl.evaluate(None, ROWS, step=step)) == [{}] * 4
