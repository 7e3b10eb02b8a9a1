"""Every row comes, as its source gave it, whatever the source does and however a pass is looked into or resumed."""

import itertools
import json
import random
import traceback
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

import batchloom as bl
from tests.loading.test_loader import Replayable, ids_of

ROWS = [{"x": n} for n in range(60)]


def through_a_loader(data, **options):
    return [x for batch in bl.loader(data, batch_size=8, **options) for x in batch["x"].flatten().tolist()]


def through_evaluate(data, **options):
    results = bl.evaluate(None, data, step=lambda _, batch: batch["x"], keep="output", batch_size=8, **options)
    return results.padded("output").flatten().tolist()


def through_predict(data):
    return [row["output"].item() for row in bl.predict(None, data, step=lambda _, batch: batch["x"], batch_size=8)]


every_way = pytest.mark.parametrize("read", [through_a_loader, through_evaluate, through_predict])


class Made(Dataset):
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def refilling(buffer, wrap):
    def make(n):
        buffer[0] = n
        return wrap({"x": buffer})

    return make


@every_way
@pytest.mark.parametrize(
    "source",
    [lambda make: map(make, range(5)), lambda make: Made(make, 5), lambda make: Subset(Made(make, 5), range(5))],
    ids=["stream", "map-style", "subset"],
)
def test_a_source_that_refills_one_buffer_gives_each_rows_own_values(read, source):
    for buffer, wrap in itertools.product([np.zeros(1), torch.zeros(1), [0]], [dict, UserDict]):
        assert read(source(refilling(buffer, wrap))) == [0, 1, 2, 3, 4]


@every_way
def test_so_does_a_stream_of_tables_over_one_array(read):
    assert read(map(refilling(np.zeros(1), pa.table), range(5))) == [0, 1, 2, 3, 4]


def test_so_does_a_stream_of_one_object_for_another_collator():
    def rows(row):
        for row.x in range(5):
            yield row

    assert list(bl.loader(rows(SimpleNamespace()), lambda rows: [row.x for row in rows], batch_size=8)) == [[*range(5)]]


def stopping_at_30(index):
    return next(iter(ROWS[index : index + (index != 30)]))


@every_way
def test_a_dataset_that_stops_before_its_length_is_refused(read):
    with pytest.raises(bl.BatchError, match="StopIteration, but its length is 60") as caught:
        read(Made(stopping_at_30, 60))
    assert caught.value.row == 30


def test_nor_does_a_worker_or_a_collator_end_the_pass_by_stopping():
    with pytest.raises(bl.BatchError, match="StopIteration") as caught:
        through_a_loader(Made(stopping_at_30, 60), num_workers=1)
    traceback.clear_frames(caught.tb)  # Left to the garbage collector, the worker takes seconds to stop.
    with pytest.raises(RuntimeError, match="collator raised StopIteration"):
        list(bl.loader(ROWS, lambda rows: [stopping_at_30(row["x"]) for row in rows], batch_size=8))


@every_way
def test_a_dataset_that_drops_rows_from_a_batch_is_refused(read):
    class Filtering(Made):
        def __getitems__(self, indices):
            return [ROWS[index] for index in indices if index != 30]

    with pytest.raises(bl.BatchError, match="one for each"):
        read(Filtering(ROWS.__getitem__, 60))


class Counted(Replayable):
    def __len__(self):
        return 60


@every_way
def test_a_stream_with_a_length_must_give_that_many_rows(read):
    assert read(Counted(ROWS)) == list(range(60))
    for rows in (ROWS[:59], [*ROWS, ROWS[0]]):
        with pytest.raises(bl.BatchError, match=f"has 60 rows, but it gave {len(rows)}"):
            read(Counted(rows))


@every_way
def test_a_spent_iterator_is_refused_inside_a_dataset_and_in_a_second_call(read):
    for data in (Replayable(iter(ROWS)), (row for row in ROWS)):
        assert read(data) == list(range(60))
        with pytest.raises(bl.BatchError, match="read already"):
            read(data)
    assert read(empty := Replayable([])) == read(empty) == []


def state_after(batches, loader):
    list(itertools.islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("form", [list, Replayable, iter])
@pytest.mark.parametrize("other", [ROWS[::-1], ROWS[:10], ROWS[:32], [], [*ROWS[:7], {"x": -1}, *ROWS[8:]]])
def test_a_state_is_refused_on_other_or_shorter_data_before_any_batch(form, other):
    state = state_after(9, bl.loader(form(ROWS), batch_size=4, window=16))
    loader = bl.loader(form(other), batch_size=4, window=16)
    with pytest.raises(bl.BatchError, match="rows would be lost or repeated"):
        loader.load_state_dict(state)
        next(iter(loader))


def test_a_state_without_checksums_is_refused_on_a_stream_that_is_too_short():
    state = state_after(9, bl.loader(iter(ROWS), batch_size=4))
    loader = bl.loader(iter(ROWS[:10]), batch_size=4)
    loader.load_state_dict({name: state[name] for name in ("version", "epoch", "batches_done", "plan")})
    with pytest.raises(bl.BatchError, match="has only 3"):
        list(loader)


class Augmented(IterableDataset):
    def __init__(self, shuffles=False):
        self.shuffles, self.rng = shuffles, random.Random(next(SEEDS))

    def __iter__(self):
        rows = self.rng.sample(ROWS, 60) if self.shuffles else ROWS
        return ({**row, "kind": 1, "noise": self.rng.random()} for row in rows)


SEEDS = itertools.count()


def test_a_stream_with_random_augmentation_resumes_but_not_one_with_a_random_order():
    state, loader = state_after(5, bl.loader(Augmented(), batch_size=8)), bl.loader(Augmented(), batch_size=8)
    loader.load_state_dict(state)
    assert [x for batch in loader for x in batch["x"].tolist()] == list(range(40, 60))
    loader = bl.loader(Augmented(shuffles=True), batch_size=8)
    loader.load_state_dict(state)
    with pytest.raises(bl.BatchError, match="not the same"):
        list(loader)


@pytest.mark.parametrize(
    ("form", "options"), [(list, {}), (Replayable, {}), (list, {"num_workers": 1, "persistent_workers": True})]
)
def test_a_look_at_the_first_batch_keeps_the_place(form, options):
    def make():
        return bl.loader(form(ROWS), batch_size=8, shuffle=True, window=24, **options)

    loader, seen = make(), []
    whole = ids_of(loader)
    for batch in loader:
        seen.append(batch.row_ids)
        if len(seen) == 3:
            state = loader.state_dict()
            assert next(iter(loader)).row_ids == whole[0]
            assert ids_of(itertools.islice(loader, 2)) == whole[:2]
            next(held := iter(loader))
            assert loader.state_dict() == state
        assert loader.state_dict()["batches_done"] == len(seen)
    assert seen == whole
    del held

    loader = make()
    loader.load_state_dict(state)
    next(iter(loader))
    assert (ids_of(loader), ids_of(loader)) == (whole[3:], whole)
    state = state_after(4, loader)
    next(iter(loader))
    assert loader.state_dict() == state


def test_workers_draw_afresh_in_each_epoch_and_as_an_unbroken_run_does_after_a_restart():
    def make():
        return bl.loader(Made(lambda _: {"x": torch.rand(())}, 4), batch_size=2, num_workers=1)

    def draws(loader, epoch):
        loader.set_epoch(epoch)
        return [x for batch in loader for x in batch["x"].tolist()]

    unbroken = make()
    first, again, third = (draws(unbroken, epoch) for epoch in (0, 0, 3))
    assert len({*first, *again, *third}) == 12
    assert draws(make(), 3) == third
    resumed = make()
    resumed.load_state_dict({**unbroken.state_dict(), "batches_done": 1})
    assert not set(draws(resumed, 3)) & {*first, *third}
