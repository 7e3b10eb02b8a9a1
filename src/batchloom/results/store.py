"""A results folder, held for writing."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchloom.core import codec
from batchloom.core.errors import BatchError, count, option, warn
from batchloom.core.tree import path_to_json
from batchloom.results import manifest as manifests
from batchloom.results.chunk import Contents
from batchloom.results.lock import WriterLock
from batchloom.results.manifest import Manifest
from batchloom.results.opening import survey
from batchloom.results.ownership import holds, is_of_run, refuse_other_files, stored_files
from batchloom.results.shard import SHARD_NAME, TEMPORARY_NAME, Shard, write_table


def take_over(folder: Path, manifest: Manifest) -> None:
    """Make the folder this run's, and remove the run that it replaces. Any rank may, and several at once."""
    manifest.write(folder)  # The new run's name disowns the old shards, even if a crash comes before they are gone.
    _remove(folder, manifest.replaces)


def is_taken_over(folder: Path, run: str) -> bool:
    return holds(folder / manifests.NAME, run)


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


class Store:
    """A folder held for writing.

    Attributes:
        shards: Those that an earlier run of the same evaluation left whole.
        waits: Whether the folder stays another run's until this one has stored rows and calls `take_over`.
    """

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self.shards: list[Shard] = []
        self.earlier: Manifest | None = None
        self.manifest = Manifest(uuid.uuid4().hex, {})
        self.waits = False
        self._damaged: list[str] = []
        refuse_other_files(folder, overwrite)
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = WriterLock(folder)

    def _has_shards(self) -> bool:
        return any(map(SHARD_NAME.fullmatch, stored_files(self.folder)))

    def find_earlier(self, compare: Callable[[Manifest], None]) -> None:
        """Read the folder's earlier run, if `compare` accepts it. Nothing is changed until `begin`."""
        if self._overwrite:
            return
        if (self.folder / manifests.NAME).exists():
            found = Manifest.read(self.folder)
            # A run that stopped before its first shard has nothing to lose, so any other may take its place.
            if found.finished or found.shards or self._has_shards():
                compare(found)
                self.earlier = found
                self.shards, self._damaged = survey(self.folder, found)
        elif self._has_shards():
            fix = f"Restore it, or pass {option('overwrite', True)}."
            raise BatchError(f"{self.folder} has shards but no {manifests.NAME}. {fix}")

    def begin(self, fingerprint: Mapping[str, Any], *, start_over: bool = False) -> None:
        """Take up the earlier run, or start a new one. With `start_over`, the rows so far were found wrong."""
        _remove(self.folder, filter(TEMPORARY_NAME.fullmatch, [file.name for file in self.folder.iterdir()]))
        if self.earlier is not None and not start_over:
            self._take_up(self.earlier, fingerprint)
            return
        so_far = self.earlier or self.manifest
        wrong = [file.name for file in self.folder.iterdir() if start_over and is_of_run(file, so_far)]
        self.waits = self._overwrite and not is_taken_over(self.folder, self.manifest.run)
        if self.waits:
            _remove(self.folder, wrong)
        replaced = stored_files(self.folder) if self._overwrite else wrong
        self.waits &= bool(replaced)
        self.earlier, self.shards = None, []
        self.manifest = Manifest(uuid.uuid4().hex, dict(fingerprint), replaces=replaced)
        if not self.waits:
            take_over(self.folder, self.manifest)

    def _take_up(self, earlier: Manifest, fingerprint: Mapping[str, Any]) -> None:
        if self._damaged:
            shards = count(len(self._damaged), "damaged or missing shard")
            warn(f"recomputing the rows of {shards}: {self._damaged[:5]}.")
        _remove(self.folder, earlier.replaces)
        self.manifest = Manifest(earlier.run, dict(fingerprint), rows=earlier.rows)
        if self._damaged or not earlier.finished:
            self.manifest.write(self.folder)
        _remove(self.folder, self._damaged)

    @property
    def next_number(self) -> int:
        return max((int(shard.file.name.split("-")[1]) + 1 for shard in self.shards), default=0)

    def finish(
        self,
        shards: Sequence[Shard],
        contents: Contents,
        metrics: Mapping[str, Any],
        stats: Mapping[str, Any],
        about: dict[str, Any],
    ) -> None:
        table = pa.record_batch({"shard": contents.chunk_of, "position": contents.position_of})
        manifest = self.manifest
        if not is_taken_over(self.folder, manifest.run) and any(map(SHARD_NAME.fullmatch, manifest.replaces)):
            raise BatchError(
                f"the data has no rows, so the results in {self.folder} are not replaced. "
                "Check the data, or choose another folder."
            )
        manifest.finished, manifest.rows = True, contents.num_rows
        manifest.index = write_table(self.folder, "index", table).name
        manifest.shards = {shard.file.name: shard.file.stat().st_size for shard in shards}
        manifest.paths = list(map(path_to_json, contents.paths))
        manifest.metrics, manifest.stats, manifest.about = _storable(metrics), _storable(stats), about
        stale = {*manifest.replaces, self.earlier.index if self.earlier else None} - {manifest.index}
        manifest.replaces = []
        manifest.write(self.folder)
        _remove(self.folder, filter(None, stale))

    def release(self) -> None:
        self._lock.release()


def _storable(values: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    for name, value in values.items():
        with contextlib.suppress(codec.NotStorableError):
            stored[str(name)] = json.loads(codec.dumps(value))
        if str(name) not in stored:
            warn(f"the metric {name!r} is a {type(value).__name__}, which cannot be stored; the folder has the others.")
    return stored
