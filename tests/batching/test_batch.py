import copy
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import batchloom as bl
from tests.support import plain, tiny

ROWS = [
    {
        "input_ids": [2049, 70001],
        "x": [0.5],
        "label": 1234.5625,
        "n": {"t": [1.5]},
        "loss_mask": [1.0, 0.0],
        "text": "a",
    },
    {"input_ids": [3], "x": [1.5], "label": 2.0, "n": {"t": [2.5, 3.5]}, "loss_mask": [1.0], "text": "b"},
]


@pytest.mark.parametrize(
    ("args", "kwargs", "device", "dtype"),
    [
        ((torch.float16,), {}, "cpu", torch.float16),
        (("meta", torch.bfloat16), {}, "meta", torch.bfloat16),
        ((torch.zeros(1, dtype=torch.float64, device="meta"),), {}, "meta", torch.float64),
        ((torch.zeros(1, dtype=torch.int64, device="meta"),), {}, "meta", torch.float32),
        ((torch.device("meta"), torch.float16, True), {}, "meta", torch.float16),
        ((), {"device": "meta", "non_blocking": True}, "meta", torch.float32),
        ((), {"dtype": torch.float16, "memory_format": torch.channels_last}, "cpu", torch.float16),
    ],
)
def test_to_moves_everything_and_casts_floating_inputs_only(args, kwargs, device, dtype):
    batch = bl.collate(ROWS)
    moved = batch.to(*args, **kwargs)
    assert type(moved) is bl.Batch
    assert (moved["x"].dtype, moved["n"]["t"].dtype) == (dtype, dtype)
    assert [moved[name].dtype for name in ("input_ids", "attention_mask", "labels", "loss_mask")] == [
        torch.int64
    ] * 2 + [torch.float32] * 2
    assert {moved["input_ids"].device.type, moved["n"]["t"].device.type} == {device}
    assert moved.meta == {"text": ["a", "b"]}
    assert batch.rows() == ROWS
    if device == "cpu":
        assert moved.rows() == ROWS


def test_to_refuses_to_turn_floats_into_integers():
    with pytest.raises(bl.BatchError, match="floating"):
        bl.collate(ROWS).to(torch.int32)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2", "llama", "t5"])
def test_passing_the_batch_itself_says_what_to_write(family):
    with pytest.raises(bl.BatchError, match=r"\['input_ids', 'attention_mask'\].*model\(\*\*batch\)"):
        tiny(family)(bl.collate([{"input_ids": [5, 6]}]))


def test_asking_about_attributes_is_harmless():
    batch = bl.collate(ROWS)
    assert not hasattr(batch, "shape")
    assert not hasattr(batch, "unheard_of")
    assert batch.input_ids is batch["input_ids"]


@pytest.mark.parametrize(
    "again",
    [
        lambda batch: pickle.loads(pickle.dumps(batch)),
        copy.deepcopy,
        copy.copy,
        bl.Batch.copy,
        lambda _: next(iter(DataLoader(ROWS, batch_size=2, collate_fn=bl.Collator(), num_workers=1))),
    ],
)
def test_copies_keep_everything(again):
    batch = bl.collate(ROWS)
    found = again(batch)
    assert type(found) is bl.Batch
    assert (plain(found), found.meta, found.rows()) == (plain(batch), batch.meta, ROWS)


def test_a_host_can_rebuild_the_batch_from_its_items():
    batch = bl.collate([{"input_ids": [5, 6], "label": 1, "id": "a"}, {"input_ids": [7], "label": 0, "id": "b"}])
    rebuilt = type(batch)(dict(batch)).to("cpu")
    assert (rebuilt.meta, rebuilt.row_ids, rebuilt.num_rows) == ({}, None, 2)
    assert plain(rebuilt.rows()[1]) == {"input_ids": [7], "attention_mask": [1], "labels": 0}


@pytest.mark.parametrize("indices", [[1], [-1], slice(1, None), torch.tensor([1]), torch.tensor([False, True])])
@pytest.mark.parametrize("side", ["left", "right"])
def test_select_narrows_and_keeps_the_side_information(indices, side):
    batch = next(iter(bl.loader(ROWS, bl.Collator(padding_side=side), batch_size=2)))
    batch["added"] = batch["input_ids"] + 1
    chosen = batch.select(indices)
    assert plain(chosen) == {**plain(bl.collate(ROWS[1:])), "added": [[4]]}
    assert (chosen.row_ids, chosen.meta, chosen.num_rows) == ([1], {"text": ["b"]}, 1)


@pytest.mark.parametrize("indices", [[2], []])
def test_select_refuses_rows_that_are_not_there(indices):
    with pytest.raises(bl.BatchError):
        bl.collate(ROWS).select(indices)


@pytest.mark.cuda
def test_pinning_reaches_nested_tensors():
    (batch,) = bl.loader(ROWS, batch_size=2, pin_memory=True)
    assert batch["input_ids"].is_pinned()
    assert batch["n"]["t"].is_pinned()
    assert (batch.row_ids, batch.to("cuda", non_blocking=True).rows()) == ([0, 1], ROWS)


def test_positions_of_tokens_move_with_left_padding():
    rows = [
        {"input_ids": ids, "start_positions": start, "end_positions": end}
        for ids, start, end in [([5, 6], 0, 1), ([7, 8, 9, 10, 11], 2, 4), ([12, 13, 14], 1, -100)]
    ]
    batch = bl.Collator(padding_side="left", multiple_of=4)(rows)
    for moved, starts in [(batch, [5, 9, 13]), (batch.select([2, 0]), [13, 5]), (batch.padded_on("right"), [5, 9, 13])]:
        assert moved["input_ids"].gather(1, moved["start_positions"][:, None]).flatten().tolist() == starts
    assert batch["end_positions"].tolist() == [7, 7, -100]
    assert batch.rows() == rows
