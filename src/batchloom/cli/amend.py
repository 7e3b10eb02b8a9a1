"""Adding to a finished folder what follows from its rows: more columns, and the metrics that go with them.

They are no part of the run. So a command can score stored answers in another way, and generates nothing again.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchloom.cli.exits import OutputError
from batchloom.core.tree import nest, path_to_json
from batchloom.results.chunk import Contents
from batchloom.results.columns import make_storable, to_arrow
from batchloom.results.lock import WriterLock
from batchloom.results.manifest import Manifest
from batchloom.results.results import Results
from batchloom.results.shard import Shard, write_table
from batchloom.results.store import take_over

Derive = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Additions:
    """`derive` makes the columns in `derived` from a stored row. `given` has a value for each row, by name."""

    derived: Collection[str]
    derive: Derive
    given: Mapping[str, Sequence[Any]]

    def columns_for(self, shard: Shard) -> dict[str, list[Any]]:
        stored, places = shard.columns.items(), range(len(shard.row_ids) if self.derived else 1)
        rows = [self.derive(nest((path, cells[at]) for path, cells in stored)) for at in places]
        given = {name: [values[row] for row in shard.row_ids.tolist()] for name, values in self.given.items()}
        return {name: [row[name] for row in rows] for name in rows[0]} | given


def amend(folder: Path, additions: Additions, score: Callable[[Results], dict[str, Any]]) -> Results:
    """Add these columns, or replace them. They and the metrics change in one step."""
    try:
        with ExitStack() as held:
            held.callback(WriterLock(folder).release)
            metrics, manifest = score(Results.open(folder)), Manifest.read(folder)
            shards = [Shard(folder / name) for name in manifest.shards]
            if not all(_amended(shard, additions, shard.run).equals(shard.table) for shard in shards):
                manifest = _rewritten(folder, manifest, shards, additions)
            take_over(folder, replace(manifest, metrics=manifest.metrics | metrics))
            return Results.open(folder)
    except OSError as error:
        raise OutputError(
            f"cannot write results to {folder}: {error.strerror or error}. The rows are safe: make room or mend the "
            "cause, then run the same command again."
        ) from None


def _rewritten(folder: Path, old: Manifest, shards: list[Shard], additions: Additions) -> Manifest:
    """Shards never change, so these are a new run's. Their order and their rows' stay, and so does the index."""
    run, files = uuid.uuid4().hex, list[Path]()
    try:
        for number, shard in enumerate(shards):
            files.append(write_table(folder, f"shard-{number:06d}", _amended(shard, additions, run)))
    except BaseException:
        for file in files:
            file.unlink()
        raise
    paths = Contents.of([Shard(file, verified=True) for file in files], old.rows).paths
    sizes = {file.name: file.stat().st_size for file in files}
    return replace(old, run=run, shards=sizes, paths=list(map(path_to_json, paths)), replaces=list(old.shards))


def _amended(shard: Shard, additions: Additions, run: str) -> pa.RecordBatch:
    table, columns = shard.table, additions.columns_for(shard)
    replaced = {*additions.derived, *columns}
    pairs = [pair for pair in zip(table.schema, table.columns, strict=True) if pair[0].name not in replaced]
    for name, values in columns.items():
        kind, part = make_storable(values)
        pairs += to_arrow((name,), kind, [part])
    schema = pa.schema([field for field, _ in pairs], metadata={**table.schema.metadata, b"run": run})
    return pa.record_batch([array for _, array in pairs], schema=schema)
