import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import batchloom as bl
from tests.support import plain, random_lengths, token_rows, word_tokenizer


@pytest.fixture(params=[list, pa.Table.from_pylist], ids=["python", "arrow"])
def collate(request):
    return lambda rows, **options: bl.collate(request.param(rows), **options)


def refusal(collate, rows, **options):
    with pytest.raises(bl.BatchError) as caught:
        collate(rows, **options)
    return caught.value


def test_any_ragged_field_is_padded_and_comes_back(collate):
    rows = [
        {"input_ids": [5, 6, 7], "w": [0.5, 1, 1], "f": [[1.0, 2.0], [3.0, 4.0]]},
        {"input_ids": [8], "w": [2.0], "f": [[5.0, 6.0]]},
    ]
    batch = collate(rows, pad_id=0)
    assert plain(batch) == {
        "input_ids": [[5, 6, 7], [8, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "w": [[0.5, 1, 1], [2, 0, 0]],
        "f": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]],
    }
    assert batch.rows() == rows


@pytest.mark.parametrize("form", [torch.zeros, np.zeros, lambda shape: np.zeros(shape).tolist()])
@pytest.mark.parametrize("odd", [0, 2])
def test_an_odd_inner_shape_names_the_field_the_row_and_both_shapes(form, odd):
    rows = [{"image": form((145, 1024) if row == odd else (577, 768))} for row in range(3)]
    error = refusal(bl.collate, rows)
    assert (error.field, error.position, error.row) == ("image", odd, None)
    assert "shape (145, 1024), but the other 2 rows of its batch have (577, 768)" in str(error)
    assert "Field(vary=(0, 1))" in str(error)


@pytest.mark.parametrize("side", ["left", "right"])
def test_images_vary_on_the_named_axes(side):
    rows = [{"pixels": torch.ones(3, 2, 4)}, {"pixels": torch.ones(3, 5, 1)}]
    batch = bl.collate(rows, fields={"pixels": bl.Field(vary=(1, 2), mask="pixel_mask")}, padding_side=side)
    expected = torch.zeros(2, 5, 4, dtype=torch.int64)
    expected[0, :2], expected[1, :, :1] = 1, 1
    assert torch.equal(batch["pixel_mask"], expected)
    assert torch.equal(batch["pixels"], expected[:, None].expand(2, 3, 5, 4).float())
    assert plain(batch.rows()) == plain(rows)


def test_strings_stay_by_row(collate):
    rows = [{"m": {"tags": ["a", "b"]}, "x": 1}, {"m": {"tags": ["c", "d"]}, "x": 2}]
    batch = collate(rows)
    assert batch.meta["m.tags"] == batch.meta["m"]["tags"] == [["a", "b"], ["c", "d"]]
    assert plain(batch) == {"x": [1, 2]}
    assert batch.rows() == rows


@pytest.mark.parametrize("lacking", [0, 2])
@pytest.mark.parametrize(("form", "blank"), [(list, {}), (list, {"y": None}), (pa.Table.from_pylist, {"y": None})])
def test_a_missing_number_is_refused_unless_optional(form, blank, lacking):
    rows = form([{"x": 1, **(blank if row == lacking else {"y": row + 1.5})} for row in range(3)])
    error = refusal(bl.collate, rows)
    assert (error.field, error.position) == ("y", lacking)
    batch = bl.collate(rows, fields={"y": bl.Field(optional=True, mask="has_y")})
    assert batch["y"].tolist() == [0 if row == lacking else row + 1.5 for row in range(3)]
    assert batch["has_y"].tolist() == [row != lacking for row in range(3)]
    assert batch.rows()[lacking]["y"] is None


@pytest.mark.parametrize("blank", [{}, {"image": None}])
def test_an_optional_field_with_a_shape_is_there_even_when_no_row_has_it(collate, blank):
    fields = {"image": bl.Field(shape=(4, 3), optional=True, mask="image_mask")}
    batch = collate([{"x": 1, **blank}, {"x": 2, **blank}], fields=fields)
    assert torch.equal(batch["image"], torch.zeros(2, 4, 3))
    assert batch["image_mask"].tolist() == [0, 0]


def test_a_declared_shape_is_enforced_at_the_right_row(collate):
    rows = [{"f": None}, {"f": [[1.0, 2.0]]}, {"f": [[1.0], [2.0]]}]
    error = refusal(collate, rows, fields={"f": bl.Field(shape=(None, 2), optional=True)})
    assert (error.field, error.position) == ("f", 2)


def test_optional_token_labels_stay_as_wide_as_the_tokens(collate):
    rows = [{"input_ids": [5], "labels": [1]}, {"input_ids": [5, 6, 7], "labels": None}]
    assert collate(rows, fields={"labels": bl.Field(optional=True)})["labels"].tolist() == [[1, -100, -100], [-100] * 3]


def test_every_row_decides_the_dtype(collate):
    labels = collate([{"label": 1}, {"label": 2.75}])["labels"]
    assert (labels.dtype, labels.tolist()) == (torch.float32, [1.0, 2.75])
    assert torch.equal(collate([{"label": [0.2, 0.8]}])["labels"], torch.tensor([[0.2, 0.8]]))
    assert collate([{"w": [1, 2]}, {"w": [3, 2.75]}])["w"].tolist() == [[1, 2], [3, 2.75]]


@pytest.mark.parametrize("empty", [[], np.array([]), torch.tensor([])])
@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_an_empty_row_does_not_make_ids_floats(empty, form):
    batch = bl.collate([{"input_ids": empty}, {"input_ids": form([4, 9])}])
    assert batch["input_ids"].dtype == torch.int64
    assert plain(batch) == {"input_ids": [[0, 0], [4, 9]], "attention_mask": [[0, 0], [1, 1]]}


def test_every_token_field_pads_on_the_left(collate):
    rows = [{"input_ids": [5, 6, 7], "keep": [0, 1, 1]}, {"input_ids": [8, 9], "keep": [0, 1]}]
    batch = collate(rows, padding_side="left")
    assert [batch[name][1].tolist() for name in ("input_ids", "keep", "attention_mask")] == [
        [0, 8, 9],
        [0, 0, 1],
        [0, 1, 1],
    ]
    assert batch.rows() == rows


def test_decoder_labels_pad_on_the_right_whatever_the_side(collate):
    rows = [{"input_ids": [5, 6, 7], "labels": [8]}, {"input_ids": [9], "labels": [4, 4]}]
    assert collate(rows, padding_side="left")["labels"].tolist() == [[8, -100], [4, 4]]


@pytest.mark.parametrize(
    ("side", "ids"),
    [
        ("right", [[[5, 6], [7, 0], [0, 0]], [[8, 0], [9, 0], [10, 11]]]),
        ("left", [[[5, 6], [0, 7], [0, 0]], [[0, 8], [0, 9], [10, 11]]]),
    ],
)
def test_choices_pad_on_both_axes(collate, side, ids):
    rows = [{"input_ids": [[5, 6], [7]]}, {"input_ids": [[8], [9], [10, 11]]}]
    batch = collate(rows, padding_side=side)
    assert batch["input_ids"].tolist() == ids
    assert torch.equal(batch["attention_mask"], (torch.tensor(ids) > 0).long())
    assert batch.rows() == rows


def test_widths_round_up(collate):
    batch = collate([{"input_ids": [5, 6, 7], "labels": [8]}, {"input_ids": [9], "labels": [4, 4]}], multiple_of=4)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 0], [9, 0, 0, 0]]
    assert batch["labels"].tolist() == [[8, -100, -100, -100], [4, 4, -100, -100]]


def test_rounding_leaves_vectors_alone_and_widens_token_fields(collate):
    batch = collate([{"input_ids": [5, 6, 7], "w": [1.0, 2.0, 3.0], "label": [0.2, 0.8]}], multiple_of=8)
    assert {name: tensor.shape[1] for name, tensor in batch.items()} == {
        "input_ids": 8,
        "attention_mask": 8,
        "w": 8,
        "labels": 2,
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        (pa.table({"x": []}), "no rows"),
        ([{"x": 1}, [1, 2]], "row 1 of the batch: a row must be a mapping"),
        ({"input_ids": [[1], [2]]}, "expected a list of rows"),
        ([{1: 2}], "must be distinct strings"),
    ],
)
def test_what_is_not_rows_is_refused(rows, message):
    assert message in str(refusal(bl.collate, rows))


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (1, "positive"),
        ("positive", 1),
        ([1, 2], [1, None]),
        ([1.0], [1.0, "2"]),
        ([1, 2], 3),
        ([1, 2], [[1], [2, 3]]),
        ([[1], [2]], [1, [2]]),
        ([1], [2**63]),
        (1, -(2**70)),
        ([1.0], [1e300]),
        ([[1.0, 2.0]], [[1.0, 2.0], [3.0]]),
        (np.zeros((2, 2)), np.zeros(2)),
        (torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 4, dtype=torch.int64)),
        (1, {"a": 1}),
    ],
    ids=repr,
)
def test_a_bad_value_names_its_field_and_row(good, bad):
    error = refusal(bl.collate, [{"a": {"b": value}} for value in (good, good, bad, good)])
    assert (error.field, error.position) == ("a.b", 2)


def test_a_null_inside_an_arrow_list_names_its_row():
    assert refusal(bl.collate, pa.table({"x": [[1], [], [2, None]]})).position == 2


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, torch.bool),
        ([True, 2], torch.int64),
        (np.int32(1), torch.int64),
        (np.zeros(2, np.int16), torch.int16),
        (np.zeros(2), torch.float64),
        (torch.zeros(2, dtype=torch.bfloat16), torch.bfloat16),
        (torch.tensor(1.0, requires_grad=True), torch.float32),
        ([torch.ones(2, dtype=torch.int32), torch.ones(3, dtype=torch.int32)], torch.int32),
        (np.array([np.array([1]), np.array([2, 3])], dtype=object), torch.int64),
    ],
    ids=repr,
)
def test_dtypes(value, dtype):
    assert bl.collate([{"x": value}] * 2)["x"].dtype == dtype


def test_a_dtype_override_converts_once_and_refuses_loss(collate):
    stamp = 1_700_000_000.25
    assert collate([{"t": [stamp]}], fields={"t": bl.Field(dtype=torch.float64)})["t"].item() == stamp
    for value, dtype in [(2.5, torch.int64), (300, torch.uint8), (70001, torch.float16)]:
        assert refusal(collate, [{"x": 1}, {"x": value}], fields={"x": bl.Field(dtype=dtype)}).position == 1


def test_masks_come_from_lengths_not_from_the_pad_id(collate):
    batch = collate([{"input_ids": [5, 2, 2]}, {"input_ids": [2]}], pad_id=2)
    assert plain(batch) == {"input_ids": [[5, 2, 2], [2, 2, 2]], "attention_mask": [[1, 1, 1], [1, 0, 0]]}


def test_a_mask_of_the_wrong_length_is_refused(collate):
    error = refusal(collate, [{"input_ids": [5, 6], "attention_mask": mask} for mask in ([1, 1], [1])])
    assert (error.field, error.position) == ("attention_mask", 1)


def test_nested_token_fields_follow_the_same_conventions(collate):
    batch = collate([{"query": {"input_ids": [5, 6]}}, {"query": {"input_ids": [7]}}], pad_id=1)
    assert plain(batch) == {"query": {"input_ids": [[5, 6], [7, 1]], "attention_mask": [[1, 1], [1, 0]]}}


def test_meta_and_pad_options(collate):
    rows = [{"id": 7, "info": {"n": 1}, "w": [1]}, {"id": 8, "info": {"n": 2}, "w": [1, 2]}]
    batch = collate(rows, fields={"id": bl.Field(meta=True), "info": bl.Field(meta=True), "w": bl.Field(pad=-1)})
    assert batch.meta == {"id": [7, 8], "info": [{"n": 1}, {"n": 2}]}
    assert plain(batch) == {"w": [[1, -1], [1, 2]]}


def test_a_misspelt_field_name_is_reported():
    with pytest.warns(bl.BatchWarning, match="wieght"):
        bl.collate([{"weight": [1]}], fields={"wieght": bl.Field(pad=1)})


def test_a_long_row_is_refused_or_cut_aloud(collate):
    rows = [{"input_ids": ids, "tags": ids, "vector": [0.5] * 9} for ids in ([5], [5, 6, 7, 8], [5, 6])]
    error = refusal(collate, rows, max_length=2)
    assert (error.field, error.position) == ("input_ids", 1)
    with pytest.warns(bl.BatchWarning, match="truncated 1 row"):
        batch = collate(rows, max_length=2, overflow="truncate")
    assert batch.truncated_rows == [1]
    assert batch.rows()[1] == {"input_ids": [5, 6], "tags": [5, 6], "vector": [0.5] * 9}


def test_cutting_choices_shortens_each_and_loses_none(collate):
    with pytest.warns(bl.BatchWarning):
        batch = collate([{"input_ids": [[5, 6, 7], [8], [9, 9]]}], max_length=2, overflow="truncate")
    assert batch.rows() == [{"input_ids": [[5, 6], [8], [9, 9]]}]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 8])
def test_the_same_tensors_as_the_stock_collator(side, multiple):
    tokenizer = word_tokenizer(
        padding_side=side, pad_token="[UNK]", model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    )
    options = {"return_special_tokens_mask": True, "return_token_type_ids": True}
    rows = [{**tokenizer("a" * n, "b", **options), "label": n} for n in random_lengths(9)]
    stock = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)(rows)
    collator = pickle.loads(pickle.dumps(bl.Collator(tokenizer, multiple_of=multiple)))
    assert plain(collator(rows)) == plain(dict(stock))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("lengths", [[3], [3, 2]])
def test_the_rows_are_neither_edited_nor_shared(form, lengths):
    rows = [{"input_ids": form(row["input_ids"]), "label": 1} for row in token_rows(lengths)]
    before = copy.deepcopy(rows)
    bl.collate(rows)["input_ids"].zero_()
    assert plain(rows) == plain(before)


def test_an_objective_may_edit_the_batch_or_build_a_new_one():
    def objective(batch):
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    batch = bl.collate([{"input_ids": [5, 6], "id": "a"}, {"input_ids": [7], "id": "b"}], objective=objective)
    assert batch.rows()[1] == {"input_ids": [7], "labels": [7], "id": "b"}


@pytest.mark.parametrize(
    "options",
    [{"padding_side": "up"}, {"overflow": "drop"}, {"multiple_of": 0}, {"fields": {"x": {}}}, {"tokenizer": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(bl.BatchError):
        bl.Collator(**options)
