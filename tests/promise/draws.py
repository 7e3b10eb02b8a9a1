"""What every draw has: rows, a kind of source, a budget, workers and ranks."""

import datasets
import pyarrow as pa
import torch

from tests.distributed.ranks import on_ranks
from tests.support import VOCAB

# Fields that no model takes. They must come back as they were, and must not disturb anything else.
EXTRAS = {
    "weights": lambda rng, length: [rng.randint(-9, 9) / 4 for _ in range(length)],
    "vector": lambda rng, _: [rng.randint(-9, 9) / 4 for _ in range(3)],
    "spans": lambda rng, _: [[rng.randrange(9) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))],
    "marks": lambda rng, _: [rng.randrange(-5, 300) for _ in range(rng.randint(0, 4))],
    "about": lambda rng, _: {"title": rng.choice(["", "é", "NA"]), "year": rng.randrange(2000)},
}
_DISTINCT_ROWS = 40


def draw_rows(rng, number, lengths, fields, extras):
    """Each row has its own `n`. Beyond that, long data repeats a few rows, so that its reference stays cheap."""
    shortest, longest = lengths[0], rng.randint(lengths[0] + 1, lengths[1])
    edges = [shortest, longest, *(size for size in (2, 3, 8, 16) if size <= longest)]
    pick = rng.choice(
        [lambda: rng.randint(shortest, longest)] * 3 + [lambda: rng.choice(edges)] * 2 + [lambda: longest]
    )
    distinct = []
    for length in (pick() for _ in range(min(number, _DISTINCT_ROWS))):
        row = {"input_ids": [rng.randrange(5, VOCAB) for _ in range(length)], **fields(rng, length)}
        distinct.append(row | {name: EXTRAS[name](rng, length) for name in extras})
    repeats = rng.choices(distinct, k=number - len(distinct))
    return [{**row, "n": n} for n, row in enumerate(distinct + repeats)]


def draw_row_count(rng, most):
    return rng.choice([0, 1, 2]) if rng.random() < 0.12 else rng.randint(3, most)


def draw_budget(rng, rows):
    """Long data gets larger batches, to keep the number of steps down."""
    scale = max(rows // 25, 1)
    tokens, size = rng.choice([1, 8, 24, 48, 64, 200]) * scale, rng.choice([1, 2, 3, 4, 8, 16]) * scale
    return rng.choice([{"max_tokens": tokens}] * 2 + [{"batch_size": size}, {"max_tokens": tokens, "batch_size": size}])


def draw_workers(rng):
    return rng.choice([0] * 22 + [1, 2])


def draw_ranks(rng):
    return rng.choice([1] * 7 + [2, 2, 3])


def run_on(ranks, function, *args):
    return [function(0, *args)] if ranks == 1 else on_ranks(ranks, function, *args)


class Replayed:
    """A stream that can be read again."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Tensors(torch.utils.data.Dataset):
    """A map-style dataset whose flat token fields are tensors."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = dict(self.rows[index])
        for name in ("input_ids", "labels"):
            if isinstance(row.get(name), list) and row[name] and isinstance(row[name][0], int):
                row[name] = torch.tensor(row[name])
        return row


def _cut_table(rows):
    """In chunks, and a slice of a longer one."""
    table = pa.Table.from_pylist(rows[-1:] + rows)
    return pa.Table.from_batches(table.to_batches(len(rows) // 3 + 1), table.schema).slice(len(rows[-1:]))


def _dataset(rows):
    return datasets.Dataset(pa.Table.from_pylist(rows), fingerprint="drawn")


def _selected_dataset(rows):
    """With the index that `select` and `shuffle` leave."""
    return _dataset(rows[::-1]).select(list(range(len(rows)))[::-1], new_fingerprint="selected")


SOURCES = {
    "list": list,
    "tensors": Tensors,
    "arrow": pa.Table.from_pylist,
    "cut arrow": _cut_table,
    "datasets": _dataset,
    "selected datasets": _selected_dataset,
    "stream": Replayed,
    "stream of tables": lambda rows: Replayed(_cut_table(rows).to_batches()),
}


def draw_source(rng, rows):
    """A table without rows has no columns either, which `datasets` cannot select from."""
    return rng.choice([name for name in SOURCES if rows or name != "selected datasets"])
