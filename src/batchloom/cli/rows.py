"""A table to the rows that a task runs on, set aside on disk so that a file of any size can be sorted and resumed."""

from __future__ import annotations

import difflib
import pickle
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from batchloom.cli.columns import id_columns
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import OutputError
from batchloom.cli.slices import Grouping
from batchloom.cli.tasks.base import INPUT_NAMES, Task
from batchloom.cli.terminal import is_first_rank
from batchloom.core.errors import BatchError
from batchloom.running.scoring.loss import LOSS_NAMES

_IN_MEMORY_BYTES = 16 * 2**20
_BLOCK_ROWS = 512
# A column of one of these names would be taken for an input or an output of the model.
_MODELS_OWN = {*INPUT_NAMES, *LOSS_NAMES, "row_id"}
_MODELS_OWN |= {
    "logits",
    "hidden_states",
    "attentions",
    "last_hidden_state",
    "pooler_output",
    "sequences",
    "probabilities",
}


class Spool:
    """A map-style dataset that holds 16 bytes a row in memory. The file has no name, so only this process reads it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._starts, self.lengths = array("q", [0]), array("q")

    def append(self, row: dict[str, Any], length: int, where: str) -> None:
        """All rows go in before the first is read."""
        try:
            self._starts.append(self._starts[-1] + self._file.write(pickle.dumps((row, where))))
        except OSError as error:
            raise OutputError(
                f"cannot set the tokenised rows aside in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Set TMPDIR to a larger disk."
            ) from None
        self.lengths.append(length)

    def _record(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return pickle.loads(self._file.read(self._starts[index + 1] - self._starts[index]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Any:
        return self._record(index)[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def where(self, index: int) -> str:
        return str(self._record(index)[1])

    def close(self) -> None:
        self._file.close()


def _taken_names(task: Task) -> set[str]:
    return {*_MODELS_OWN, *task.outputs, *task.derived, *task.notes}


def with_stored_names(task: Task, columns: Iterable[str], earlier: Collection[str] = ()) -> dict[str, str]:
    """The columns by the names that the results give them, which no output and none of the `earlier` has."""
    taken, named = _taken_names(task), dict[str, str]()
    for column in dict.fromkeys(columns):
        name = column
        while (
            name.partition(".")[0] in taken
            or name in {*named, *earlier}
            or (name != column and name in task.table.columns)
        ):
            name = f"input_{name}"
        named[name] = column
    return named


def carried_columns(task: Task) -> tuple[dict[str, str], list[str]]:
    """The columns that the results carry, by the name that they get there; and the outputs that `--keep` names."""
    table, taken = task.table, _taken_names(task)
    asked = task.options.keep or []
    kept = [name for name in asked if table.has(name) or table.reaches(name)]
    # Only a run shows all of a model's outputs, but a typo in a column's name need not wait for one.
    for name in asked:
        root = name.partition(".")[0]
        if name not in kept and root not in taken and difflib.get_close_matches(root, table.columns, cutoff=0.7):
            table.named(name, "--keep")
    label = [task.label] if task.label and not task.scores else []
    named = (table.named(name, "--keep") for name in kept)
    carried = with_stored_names(task, [*id_columns(table), *task.quoted_columns(), *label, *named])
    return carried, [name for name in asked if name not in (*kept, *task.derived)]


@contextmanager
def listing_columns(table: Table, asked: list[str]) -> Iterator[None]:
    """A `--keep` that is none of the model's outputs may have been meant as a column."""
    try:
        yield
    except BatchError as error:
        if error.field in asked and error.position is None:
            raise BatchError(f"{error} The columns of {table.name} are {table.listing()}.") from None
        raise


def fill(spool: Spool, task: Task, carried: dict[str, str], grouping: Grouping) -> None:
    """Every row is read before the model runs, so a mistake in the last one does not cost the run."""
    table, hidden = task.table, None if is_first_rank() else True
    total = min(len(table), task.options.limit or len(table))
    with tqdm(total=total, desc="reading", unit=" rows", leave=False, delay=1, disable=hidden) as bar:
        for block in _small_blocks(table, total):
            task.notices.next_block()
            cells = {name: block.column(column) for name, column in carried.items()}
            for position, row in enumerate(rows := task.encode(block)):
                if row is not None:
                    row |= {name: values[position] for name, values in cells.items()}
                    spool.append(row, task.length(row), block.where(position))
            grouping.add(block, [position for position, row in enumerate(rows) if row is not None])
            bar.update(len(block))
    task.warn()
    grouping.check()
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
