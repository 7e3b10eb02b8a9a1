"""Resuming a stream through its own `state_dict`, against an unbroken pass."""

import json
import warnings

import datasets
import pyarrow as pa
import pytest
from torch.utils.data import IterableDataset

import batchloom as bl
from tests.distributed.ranks import on_ranks
from tests.support import plain, random_lengths, token_rows, word_tokenizer

ROWS = token_rows(random_lengths(100))
OPTIONS = {"max_tokens": 48, "shuffle": True, "window": 16}


class Stateful(IterableDataset):
    """It starts from a loaded state once, or with `holds` on every pass. `read` counts the items that it gave."""

    def __init__(self, items, holds=False):
        self.items, self.holds, self.start, self.at, self.read = items, holds, 0, 0, 0

    def __iter__(self):
        self.at, self.start = self.start, self.start * self.holds
        while self.at < len(self.items):
            self.at, self.read = self.at + 1, self.read + 1
            yield self.items[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def seen(batches):
    return [(batch.row_ids, plain(dict(batch))) for batch in batches]


def with_states(loader):
    """The batches of a pass, and the state after each, as it comes back from a file."""
    pairs = [(seen([batch])[0], json.loads(json.dumps(loader.state_dict()))) for batch in loader]
    return [batch for batch, _ in pairs], [state for _, state in pairs]


def resumed(stream, state, **options):
    loader = bl.loader(stream, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("options", [OPTIONS, {"batch_size": 7, "window": 10, "drop_last": True}])
@pytest.mark.parametrize("kind", ["rows", "holds its state", "tables"])
def test_it_goes_on_from_every_batch_without_reading_the_rows_before(kind, options):
    items = pa.Table.from_pylist(ROWS).to_batches(7) if kind == "tables" else ROWS
    whole, states = with_states(bl.loader(Stateful(items), **options))
    for done, state in enumerate(states, 1):
        loader = resumed(stream := Stateful(items, kind == "holds its state"), state, **options)
        rest, later = with_states(loader)
        assert rest == whole[done:]
        assert done < len(states) - 1 or stream.read < 0.4 * len(items)
        assert seen(loader) == whole  # The next pass starts from the first row again.
        if later:
            assert seen(resumed(Stateful(items), later[len(later) // 2], **options)) == rest[len(later) // 2 + 1 :]


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_datasets_stream(epoch):
    def stream():
        return datasets.Dataset.from_list(ROWS).to_iterable_dataset(5).map(lambda row: read.append(1) or row)

    read, loader = [], bl.loader(stream(), **OPTIONS)
    loader.set_epoch(epoch)
    whole, states = with_states(loader)
    read.clear()
    loader = resumed(stream(), states[-4], **OPTIONS)
    assert seen(loader) == whole[-3:]
    assert len(read) < 40
    assert seen(loader) == whole


def test_a_shuffle_buffer_which_its_state_loses_is_read_again():
    def stream():
        return datasets.Dataset.from_list(ROWS).to_iterable_dataset(5).shuffle(seed=1, buffer_size=20)

    whole, states = with_states(bl.loader(stream(), **OPTIONS))
    with pytest.warns(bl.BatchWarning, match="read from its start"):
        assert seen(resumed(stream(), states[12], **OPTIONS)) == whole[13:]


def test_a_state_is_refused_on_other_rows():
    states = with_states(bl.loader(Stateful(ROWS), **OPTIONS))[1]
    for rows in (ROWS[::-1], ROWS[:40]):
        with pytest.raises(bl.BatchError, match="over other data"):
            list(resumed(Stateful(rows), states[-4], **OPTIONS))


@pytest.mark.parametrize("of_datasets", [False, True])
def test_an_encoded_stream_passes_its_sources_state_on(of_datasets):
    def encoded():
        stream = datasets.Dataset.from_list(texts).to_iterable_dataset(3) if of_datasets else Stateful(texts)
        return bl.encode(stream.map(lambda row: read.append(1) or row) if of_datasets else stream, tokenizer), stream

    tokenizer, options = word_tokenizer(), {"max_tokens": 400, "shuffle": True, "window": 100}
    texts = [{"text": "ab c"[n % 3 :] * (n % 7 + 1)} for n in range(900)]
    read = []
    whole, states = with_states(bl.loader(encoded()[0], **options))
    for done in (1, 8, len(whole) // 2, len(whole) - 1):
        read.clear()
        rows, source = encoded()
        loader = resumed(rows, states[done - 1], **options)
        assert seen(loader) == whole[done:]
    assert (len(read) if of_datasets else source.read) < 450
    assert seen(loader) == whole


def _resume_on_a_rank(rank, is_part):
    def stream():
        return Stateful(rows[rank::2][: 1500 - 200 * rank] if is_part else rows)

    rows, options = token_rows([2, 3, 4] * 1000), {"batch_size": 50, "window": 150, "shard": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the ranks' streams differ")
        whole, states = with_states(bl.loader(stream(), **options))
        own = stream()
        assert seen(resumed(own, states[-6], **options)) == whole[-5:]
        of_first = bl.gather([states[-6]])[0]
        assert seen(resumed(stream(), of_first, **options)) == whole[-5:]
    return own.read - 1024, len(own.items)  # The ranks compare that many rows.


@pytest.mark.parametrize("is_part", [False, True])
def test_on_two_ranks_with_one_stream_or_a_part_each(is_part):
    for read, rows in on_ranks(2, _resume_on_a_rank, is_part):
        assert read < rows / 3
