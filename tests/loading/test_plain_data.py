"""Data as plain PyTorch, pandas and polars users have it."""

import collections
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

import batchloom as bl
from tests.support import Pooler, assert_close, plain, random_lengths, tiny, token_rows, word_tokenizer


class TwoInputs(nn.Module):
    def forward(self, user, item, scale=2):
        return {"logits": scale * torch.stack([user, item], 1)}


class OwnLoss(nn.Linear):
    def forward(self, x, y):
        return {"loss": (super().forward(x)[:, 0] - y).abs().mean()}


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"max_tokens": 20}], ids=str)
def test_a_tensor_dataset_is_inputs_and_a_label(size):
    x, y, model = torch.randn(11, 5), torch.randint(3, (11,)), nn.Sequential(nn.Linear(5, 3))
    accuracy = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}
    results = bl.evaluate(model, TensorDataset(x, y), keep=["output", "labels"], metrics=accuracy, **size)
    assert_close(torch.stack(results.column("output")), model(x))
    assert plain(results.column("labels")) == y.tolist()
    assert results.metrics["accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())
    assert bl.check(TensorDataset(x, y), model=model).ok
    batches = list(bl.loader(TensorDataset(x, y), **size))
    assert plain(batches[0]) == plain({"input": x[batches[0].row_ids], "labels": y[batches[0].row_ids]})


def test_a_tuples_items_reach_the_model_by_position():
    user, item, y = torch.randn(7), torch.randn(7), torch.randint(2, (7,))
    expected = TwoInputs()(user, item)["logits"]
    labelled = bl.evaluate(TwoInputs(), TensorDataset(user, item, y))
    assert labelled.metrics["loss"] == pytest.approx(nn.functional.cross_entropy(expected, y).item())
    assert_close(torch.stack([row["logits"] for row in bl.predict(TwoInputs(), TensorDataset(user, item))]), expected)
    model, x = OwnLoss(3, 1), torch.randn(7, 3)
    assert bl.evaluate(model, TensorDataset(x, user)).metrics["loss"] == pytest.approx(model(x, user)["loss"].item())


def test_tuples_that_have_names_keep_them():
    row = collections.namedtuple("Row", "input_ids label")([5, 6], 1)
    expected = {"input_ids": [[5, 6]], "attention_mask": [[1, 1]], "labels": [1]}
    assert plain(bl.collate([row])) == plain(bl.collate([({"input_ids": [5, 6]}, 1)])) == expected


def test_a_mask_in_a_tuple_is_not_taken_for_a_transformers_models_labels():
    model, ids = tiny("bert", "ForTokenClassification"), torch.randint(5, 60, (3, 6))
    with pytest.raises(bl.BatchError, match="StackDataset"):
        bl.evaluate(model, TensorDataset(ids, torch.ones_like(ids)))
    results = bl.evaluate(model, StackDataset(input_ids=ids, attention_mask=torch.ones_like(ids)), keep=["logits"])
    assert_close(torch.stack(results.column("logits")), model(ids).logits)


def test_another_collator_gets_tuples_as_they_are_and_decides_what_the_label_is():
    def collate(rows):
        return {"labels": torch.tensor([label for label, _ in rows]), "x": torch.tensor([x for _, x in rows])}

    results = bl.evaluate(lambda x: x, [(1, 0.5), (0, 2.5)], collate, keep=["labels"])
    assert plain(results.column("labels")) == [1, 0]


class OnlyAStream:
    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


def frame_of(rows):
    return pl.DataFrame(rows).with_columns(pl.col("kind").cast(pl.Categorical))


@pytest.mark.parametrize(
    "convert",
    [frame_of, lambda rows: OnlyAStream(frame_of(rows)), lambda rows: frame_of(rows).iter_slices(4)],
    ids=["polars", "stream", "slices"],
)
def test_anything_with_arrows_stream_interface_is_read(convert):
    rows, model = token_rows(random_lengths(13)), Pooler()
    for number, row in enumerate(rows):
        row |= {"id": f"a text that is too long to inline {number}", "kind": "ab"[number % 2], "words": ["a"] * number}
        row["about"] = {"source": str(number)}
    names = ["id", "kind", "words", "about"]
    results = bl.evaluate(model, convert(rows), keep=["logits", *names], max_tokens=40)
    for found, row in zip(results, rows, strict=True):
        assert_close(found["logits"], model(torch.tensor([row["input_ids"]]))["logits"][0])
        assert [found[name] for name in names] == [row[name] for name in names]
    assert bl.check(convert(rows)).ok


def test_a_polars_frame_is_collated_encoded_and_loaded_again_and_again():
    frame, tokenizer = pl.DataFrame({"text": ["ab c", "d"]}), word_tokenizer()
    assert bl.encode(frame, tokenizer)["input_ids"].to_pylist() == tokenizer(["ab c", "d"])["input_ids"]
    assert plain(bl.collate(pl.DataFrame({"x": [[1, 2], [3]]}))) == {"x": [[1, 2], [3, 0]]}
    loader = bl.loader(OnlyAStream(pa.table({"x": [1, 2, 3]})), batch_size=2)
    assert [batch["x"].tolist() for _ in range(2) for batch in loader] == [[1, 2], [3]] * 2
    with pytest.raises(bl.BatchError, match="not a table of named columns"):
        bl.loader(pl.Series([1, 2]), batch_size=2)


@pytest.mark.parametrize("form", [np.asarray, torch.tensor])
@pytest.mark.parametrize("others", [{}, {"object": [object(), None, object(), 5]}], ids=["arrays", "objects"])
def test_arrays_in_pandas_cells(form, others):
    arrays = [np.arange(2 * n, dtype=np.float32).reshape(n, 2) for n in (3, 1, 2)]
    cells = pd.Series([*map(form, arrays), None], dtype=object)
    frame = pd.DataFrame({"x": cells, "label": [0, 1, 0, 1], "id": [*"abc", None], **others}).iloc[::-1]
    fields = {"x": bl.Field(optional=True), **dict.fromkeys(others, bl.Field(meta=True))}
    (batch,) = bl.loader(frame, bl.Collator(fields=fields), batch_size=4)
    assert (batch["x"].shape, batch["x"].dtype, batch.meta["id"]) == ((4, 3, 2), torch.float32, [None, *"cba"])
    assert plain([row["x"] for row in batch.rows()]) == plain([None, *arrays[::-1]])


def test_a_pandas_cell_of_another_shape_is_named():
    frame = pd.DataFrame({"x": pd.Series([np.ones((2, 2)), np.ones((2, 2)), np.ones((2, 2, 2))], dtype=object)})
    with pytest.raises(bl.BatchError, match="'x', dataset row 2"):
        list(bl.loader(frame, batch_size=3))


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist], ids=["list", "table"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_on_the_left_keeps_the_last_events(convert, side):
    rng = random.Random(0)
    rows = [
        {"items": list(range(n)), "times": [[rng.randrange(8) / 4, 1.0] for _ in range(n)], "label": n}
        for n in (9, 2, 4, 5)
    ]
    collator = bl.Collator(max_length=4, truncation_side="left", padding_side=side)
    with pytest.warns(bl.BatchWarning, match="truncated 2 rows"):
        batch = collator(convert(rows))
    assert batch.rows() == [{**row, "items": row["items"][-4:], "times": row["times"][-4:]} for row in rows]


@pytest.mark.filterwarnings("ignore:truncated")
def test_truncation_on_the_left_moves_positions_and_spares_a_decoders_start():
    def cut(row, **options):
        return plain(bl.collate([row], max_length=3, truncation_side="left", **options))

    ids = [5, 6, 7, 8, 9]
    assert cut({"input_ids": ids, "labels": [1, 2, 3, 4]})["labels"] == [[1, 2, 3]]
    assert cut({"input_ids": [ids, [4, 3]]})["input_ids"] == [[[7, 8, 9], [4, 3, 0]]]
    spans = cut({"input_ids": ids, "start_positions": 3, "end_positions": -100})
    assert (spans["start_positions"], spans["end_positions"]) == ([1], [-100])
    with pytest.raises(bl.BatchError, match=r"'start_positions'.*cuts off"):
        cut({"input_ids": ids, "start_positions": 1})
    with pytest.raises(bl.BatchError, match="truncation_side is 'left' or 'right'"):
        bl.Collator(truncation_side="start")
    objective = bl.MaskedLM(0.5, whole_word=True, mask_id=3, vocab_size=60, special_ids=[])
    rows = [{"input_ids": ids, "word_ids": [0, 0, 1, 2, 2]}] * 50
    hidden = bl.collate(rows, max_length=3, truncation_side="left", objective=objective)["labels"] != -100
    assert (hidden[:, 1] == hidden[:, 2]).all()
    assert (hidden[:, 0] != hidden[:, 1]).any()


@pytest.mark.filterwarnings("ignore:truncated")
def test_a_run_that_cuts_on_one_side_is_not_resumed_on_the_other(tmp_path):
    rows, model = token_rows([9, 3, 7]), Pooler()
    results = bl.evaluate(model, rows, bl.Collator(max_length=4, truncation_side="left"), keep="logits", out=tmp_path)
    assert_close(results.column("logits"), [model(torch.tensor([r["input_ids"][-4:]]))["logits"][0] for r in rows])
    with pytest.raises(bl.BatchError, match="truncation_side"):
        bl.evaluate(model, rows, bl.Collator(max_length=4, overflow="truncate"), keep="logits", out=tmp_path)


@pytest.mark.filterwarnings("ignore:truncated")
def test_a_vector_beside_a_sessions_events_is_not_cut_unasked():
    rows = [{"items": list(range(n)), "user": [0.5, 1.0, 1.5, n]} for n in (5, 1)]

    def users(**fields):
        return bl.collate(rows, max_length=3, truncation_side="left", fields=fields)["user"].tolist()

    with pytest.raises(bl.BatchError, match=r"'user'.*'items' varies.*Field\(shape=\(4,\)\)"):
        users()
    assert users(user=bl.Field(shape=(4,))) == [row["user"] for row in rows]
    assert users(user=bl.Field(vary=(0,))) == [row["user"][1:] for row in rows]
