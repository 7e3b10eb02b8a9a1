"""A table to the rows that a task runs on, with the columns that its results carry along."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from batchloom.batching.names import DECODER, LABELS, PER_TOKEN
from batchloom.cli.columns import id_columns
from batchloom.cli.data.table import Block, Table
from batchloom.cli.spool import Spool
from batchloom.cli.tasks.base import Task
from batchloom.cli.terminal import is_first_rank
from batchloom.core.errors import BatchError
from batchloom.running.loss import LOSS_NAMES

_BLOCK_ROWS = 512
# A column of one of these names would be taken for an input or an output of the model.
_MODELS_OWN = {*PER_TOKEN, *DECODER, *LOSS_NAMES, LABELS, "word_ids", "completion_mask", "second_text", "row_id"}
_MODELS_OWN |= {
    "logits",
    "hidden_states",
    "attentions",
    "last_hidden_state",
    "pooler_output",
    "sequences",
    "probabilities",
}


def carried_columns(task: Task) -> tuple[dict[str, str], list[str]]:
    """The columns that the results carry, by the name that they get there; and the outputs that `--keep` names."""
    table, taken = task.table, {*_MODELS_OWN, *task.outputs, *task.notes}
    asked = task.options.keep or []
    kept = [name for name in asked if table.has(name) or table.reaches(name)]
    # Only a run shows all of a model's outputs, but a slip in a column's name need not wait for one.
    for name in asked:
        root = name.partition(".")[0]
        if name not in kept and root not in taken and difflib.get_close_matches(root, table.columns, cutoff=0.7):
            table.named(name, "--keep")
    label = [task.label] if task.label and not task.scores else []
    carried = {}
    for column in dict.fromkeys(
        [*id_columns(table), *task.quoted_columns(), *label, *(table.named(n, "--keep") for n in kept)]
    ):
        name = column
        while name.partition(".")[0] in taken or name in carried or (name != column and name in table.columns):
            name = f"input_{name}"
        carried[name] = column
    return carried, [name for name in asked if name not in kept]


@contextmanager
def listing_columns(table: Table, asked: list[str]) -> Iterator[None]:
    """A `--keep` that is none of the model's outputs may have been meant as a column."""
    try:
        yield
    except BatchError as error:
        if "--keep" in str(error) and any(repr(name) in str(error) for name in asked):
            raise BatchError(f"{error} The columns of {table.name} are {table.listing()}.") from None
        raise


def fill(spool: Spool, task: Task, carried: dict[str, str]) -> None:
    """Every row is read before the model runs, so a mistake in the last one does not cost the run."""
    table, hidden = task.table, None if is_first_rank() else True
    total = min(len(table), task.options.limit or len(table))
    with tqdm(total=total, desc="reading", unit=" rows", leave=False, delay=1, disable=hidden) as bar:
        for block in _small_blocks(table, total):
            task.notices.next_block()
            cells = {name: block.column(column) for name, column in carried.items()}
            for position, row in enumerate(task.encode(block)):
                if row is not None:
                    row |= {name: values[position] for name, values in cells.items()}
                    spool.append(row, task.length(row), block.where(position))
            bar.update(len(block))
    task.warn()
    if not len(spool):
        raise BatchError(f"{table.name} has no row that the model could run on.")


def _small_blocks(table: Table, rows: int) -> Iterator[Block]:
    """The first `rows` rows. A tokenizer's encodings take a hundred times the room of their text."""
    for block in table.blocks():
        wanted = min(len(block), rows - block.start)
        for start in range(0, wanted, _BLOCK_ROWS):
            yield block.cut(start, min(start + _BLOCK_ROWS, wanted))
        if block.start + len(block) >= rows:
            return
