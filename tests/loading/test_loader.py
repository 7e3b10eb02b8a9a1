import itertools
import json

import datasets
import pyarrow as pa
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, Dataset, IterableDataset

import batchloom as bl
from batchloom.loading import sources
from tests.support import a_class, a_target, plain, random_lengths, token_rows, word_tokenizer

ROWS = token_rows([*random_lengths(90), 70], label=a_class, text=lambda rng, _: str(rng.random()))


class MapStyle(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


class Replayable(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def chunked_table():
    return pa.Table.from_batches(pa.Table.from_pylist(ROWS).to_batches(max_chunksize=7))


SOURCES = {
    "list": lambda: ROWS,
    "map-style": MapStyle,
    "table": chunked_table,
    "dataset": lambda: datasets.Dataset.from_list(ROWS).with_format("torch"),
    "dataset with an index": lambda: datasets.Dataset.from_list(ROWS[::-1] + ROWS).select(range(90, -1, -1)),
    "data frame": lambda: pa.Table.from_pylist(ROWS).to_pandas(),
    "stream": lambda: Replayable(ROWS),
    "stream of tables": lambda: Replayable(chunked_table().to_batches()),
    "iterable dataset": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=3),
}
every_source = pytest.mark.parametrize("source", SOURCES)


def ids_of(batches):
    return [batch.row_ids for batch in batches]


def assert_each_row_once(batches):
    found = sorted(
        (row_id, plain(row)) for batch in batches for row_id, row in zip(batch.row_ids, batch.rows(), strict=True)
    )
    assert found == list(enumerate(ROWS))


@every_source
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_budget_gives_each_row_once_with_little_padding(source, shuffle):
    loader = bl.loader(SOURCES[source](), max_tokens=64, shuffle=shuffle)
    batches = list(loader)
    assert isinstance(loader, DataLoader)
    assert_each_row_once(batches)
    assert [batch.row_ids for batch in batches if batch["input_ids"].numel() > 64] == [[90]]
    real, total = (sum(int(f(batch["attention_mask"])) for batch in batches) for f in (torch.sum, torch.numel))
    assert real / total > 0.9
    assert len(batches) < 1.25 * real / 64


@pytest.mark.parametrize("source", ["table", "dataset", "dataset with an index"])
def test_large_arrow_data_is_read_in_place(source, monkeypatch):
    monkeypatch.setattr(sources, "_COMBINE_BELOW_BYTES", 0)
    assert_each_row_once(bl.loader(SOURCES[source](), max_tokens=64, shuffle=True))


@every_source
def test_a_fixed_size_keeps_the_input_order(source):
    found = ids_of(bl.loader(SOURCES[source](), batch_size=8, window=20))
    assert found == [list(range(start, min(start + 8, 91))) for start in range(0, 91, 8)]


@pytest.mark.parametrize("source", ["list", "dataset", "stream", "stream of tables"])
def test_workers_change_nothing(source):
    options = {"max_tokens": 64, "shuffle": True, "window": 30}
    with_workers = list(bl.loader(SOURCES[source](), num_workers=2, **options))
    assert_each_row_once(with_workers)
    assert ids_of(with_workers) == ids_of(bl.loader(SOURCES[source](), **options))


def test_spawned_workers_can_serve_a_generator():
    assert_each_row_once(
        bl.loader((row for row in ROWS), max_tokens=256, num_workers=1, multiprocessing_context="spawn")
    )


@pytest.mark.parametrize("source", ["list", "stream"])
@pytest.mark.parametrize("size", [{"max_tokens": 64}, {"batch_size": 8}])
def test_the_order_depends_on_the_seed_and_the_epoch_only(source, size):
    def order(seed, epoch):
        loader = bl.loader(SOURCES[source](), shuffle=True, seed=seed, **size)
        loader.set_epoch(epoch)
        return ids_of(loader)

    before = torch.get_rng_state()
    assert order(1, 1) == order(1, 1)
    assert len({str(order(*key)) for key in [(1, 1), (1, 2), (2, 1)]}) == 3
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"window": 25}, {"batch_size": 3}, {"sort": False}])
def test_len_is_the_number_of_batches(options):
    loader = bl.loader(ROWS, max_tokens=50, shuffle=True, **options)
    for epoch in range(3):
        loader.set_epoch(epoch)
        batches = list(loader)
        assert len(loader) == len(batches)
        assert all(batch["input_ids"].numel() <= 50 or batch.num_rows == 1 for batch in batches)
    assert (len(loader.dataset), loader.dataset[3]) == (len(ROWS), ROWS[3])


@pytest.mark.parametrize("source", ["list", "dataset", "stream"])
@pytest.mark.parametrize(("done", "workers"), [(0, 0), (1, 0), (7, 0), (7, 2), (99, 0)])
def test_resume_gives_exactly_the_rest(source, done, workers):
    def make():
        return bl.loader(SOURCES[source](), max_tokens=64, shuffle=True, seed=3, window=30, num_workers=workers)

    first, second = make(), make()
    first.set_epoch(2)
    whole = ids_of(first)
    head = ids_of(itertools.islice(first, done))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == first.state_dict()
    second.set_epoch(2)
    assert head + ids_of(second) == whole
    assert ids_of(second) == whole


def test_resuming_twice_with_persistent_workers():
    def make():
        return bl.loader(ROWS, batch_size=8, shuffle=True, num_workers=1, persistent_workers=True)

    loader, found = make(), []
    whole = ids_of(loader)
    for take in (3, 4, 99):
        found += ids_of(itertools.islice(loader, take))
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert found == whole


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (ROWS, {"seed": 1}, "seed"),
        (ROWS, {"max_tokens": 65}, "max_tokens"),
        (ROWS[1:], {}, "rows"),
        (ROWS[::-1], {}, "lengths"),
    ],
)
def test_the_state_of_other_batches_is_refused(rows, options, cause):
    state = bl.loader(ROWS, max_tokens=64, shuffle=True).state_dict()
    with pytest.raises(bl.BatchError, match=cause):
        bl.loader(rows, **{"max_tokens": 64, "shuffle": True, **options}).load_state_dict(state)


def test_a_version_1_state_resumes_at_the_same_rows():
    rows = [{"input_ids": [5] * (1 + index % 5)} for index in range(12)]
    loader = bl.loader(rows, max_tokens=8, shuffle=True, seed=7)
    state = {
        "version": 1,
        "epoch": 1,
        "batches_done": 2,
        "plan": {
            "max_tokens": 8,
            "batch_size": None,
            "shuffle": True,
            "seed": 7,
            "sort": True,
            "window": None,
            "pack": False,
            "ranks": 1,
            "rows": 12,
            "lengths_checksum": 2183238416,
        },
    }
    loader.load_state_dict(state)
    assert ids_of(loader) == [[0, 5], [6, 11, 1, 10], [8, 3], [4]]
    with pytest.raises(bl.BatchError, match="version"):
        loader.load_state_dict({**state, "version": 99})


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    ("makers", "options", "name"),
    [
        ({}, {"multiple_of": 8}, "input_ids"),
        ({"labels": lambda rng, n: a_target(rng, n) * 3}, {}, "labels"),
        ({"input_ids": lambda rng, _: [a_target(rng, 0) for _ in range(rng.randint(2, 4))]}, {}, "input_ids"),
    ],
)
def test_the_budget_counts_rounding_targets_and_choices(form, makers, options, name):
    batches = list(bl.loader(form(token_rows(random_lengths(60), **makers)), bl.Collator(**options), max_tokens=100))
    assert 80 < max(batch[name].numel() for batch in batches) <= 100


@pytest.mark.parametrize("lengths", [None, "audio", lambda row: len(row["audio"]), [4, 2, 4, 2]])
def test_rows_without_tokens_are_measured_too(lengths):
    rows = [{"audio": torch.zeros(n)} for n in (4, 2, 4, 2)]
    assert ids_of(bl.loader(rows, max_tokens=8, lengths=lengths)) == [[0, 2], [1, 3]]


def test_an_endless_stream_is_read_a_window_at_a_time():
    numbers = itertools.count()
    next(iter(bl.loader(({"input_ids": [5] * (1 + n % 9)} for n in numbers), max_tokens=64, window=100)))
    assert next(numbers) == 100


def test_a_spent_generator_is_refused_not_taken_for_an_empty_epoch():
    loader = bl.loader(iter(ROWS), batch_size=8)
    list(loader)
    with pytest.raises(bl.BatchError, match="read already"):
        list(loader)


@pytest.mark.parametrize("size", [{"batch_size": 1}, {"batch_size": 4}, {"max_tokens": 40}])
@pytest.mark.parametrize("lacking", [0, 33])
@pytest.mark.parametrize("bad", [{"input_ids": [5] * 39}, {"input_ids": [5] * 39, "label": "one"}, "text"])
def test_a_bad_row_is_named_at_every_batch_size(size, lacking, bad):
    with pytest.raises(bl.BatchError) as caught:
        list(bl.loader([*ROWS[:lacking], bad, *ROWS[lacking:]], **size))
    assert caught.value.row == lacking


def test_truncation_is_reported_once_with_its_total():
    with pytest.warns(bl.BatchWarning) as caught:
        list(bl.loader(ROWS, bl.Collator(max_length=10, overflow="truncate"), max_tokens=40, num_workers=1))
    too_long = sum(len(row["input_ids"]) > 10 for row in ROWS)
    assert [f"truncated {too_long} rows" in str(w.message) for w in caught if w.category is bl.BatchWarning] == [True]


def test_a_datasets_transform_and_column_choice_are_honoured():
    dataset = datasets.Dataset.from_list(ROWS)
    changed = dataset.with_transform(lambda rows: {"input_ids": [[9, *ids] for ids in rows["input_ids"]]})
    assert next(iter(bl.loader(changed, batch_size=1))).rows() == [{"input_ids": [9, *ROWS[0]["input_ids"]]}]
    assert next(iter(bl.loader(dataset.with_format("numpy", ["label"]), batch_size=1))).rows() == [
        {"label": ROWS[0]["label"]}
    ]


def test_a_datasets_array_feature_keeps_its_shape():
    features = datasets.Features({"x": datasets.Array2D((None, 2), "float32")})
    rows = [{"x": [[1.0, 2.0]]}, {"x": [[3.0, 4.0], [5.0, 6.0]]}]
    (batch,) = bl.loader(datasets.Dataset.from_list(rows, features), max_tokens=8)
    assert batch.rows() == rows[::-1]


def test_any_other_collate_fn_works():
    dataset = datasets.Dataset.from_list(ROWS).remove_columns("text")
    batches = list(bl.loader(dataset, transformers.DataCollatorWithPadding(word_tokenizer()), max_tokens=70))
    assert sum(len(batch["labels"]) for batch in batches) == len(ROWS)
    assert max(batch["input_ids"].numel() for batch in batches) == 70


@pytest.mark.parametrize("empty", [[], iter([]), pa.table({"x": []}), datasets.Dataset.from_dict({"x": []})])
def test_no_rows_give_no_batches(empty):
    assert list(bl.loader(empty, max_tokens=8, shuffle=True)) == []


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (ROWS, {}),
        (ROWS, {"max_tokens": 0}),
        (ROWS, {"batch_size": 2, "sampler": [0]}),
        (ROWS, {"max_tokens": 9, "lengths": [1]}),
        ("train.csv", {"batch_size": 2}),
        ({"input_ids": [[1]]}, {"batch_size": 2}),
        (DataLoader(ROWS), {"batch_size": 2}),
        ([{"text": "a"}], {"max_tokens": 9, "collator": list}),
    ],
)
def test_what_cannot_be_planned_is_refused(data, options):
    with pytest.raises(bl.BatchError):
        list(bl.loader(data, **options))


@pytest.mark.parametrize("options", [{"multiple_of": 8}, {"max_length": 2, "overflow": "truncate"}, {"pack": True}])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:truncated")
def test_on_a_stream_a_vector_as_long_as_its_rows_tokens_stays_a_vector(options, workers):
    rows = token_rows([3, 3, 5, 5], vector=lambda rng, _: [0.5, 1.5, 2.5])
    batches = bl.loader(iter(rows), bl.Collator(**options), batch_size=2, num_workers=workers)
    assert [batch["vector"].tolist() for batch in batches] == [[[0.5, 1.5, 2.5]] * 2] * 2


def test_too_few_lengths_for_a_stream_are_refused():
    with pytest.raises(bl.BatchError, match="has 1 entries, but the data has more rows"):
        list(bl.loader(iter(ROWS), max_tokens=50, lengths=[5]))


def test_a_batch_of_empty_lists_and_none_is_refused_only_if_the_field_is_numbers():
    def batches(first):
        return list(bl.loader([{"x": 1, "tags": tags} for tags in (first, first, [], None)], batch_size=2))

    assert batches(["a"])[1].meta["tags"] == [[], None]
    with pytest.raises(bl.BatchError, match="numeric in dataset row 0"):
        batches([7])
