"""A results folder, held for writing."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchloom.core import codec
from batchloom.core.errors import BatchError, count, warn
from batchloom.core.tree import path_to_json
from batchloom.results import manifest as manifests
from batchloom.results.chunk import Contents
from batchloom.results.lock import LOCK_NAME, WriterLock
from batchloom.results.manifest import Manifest
from batchloom.results.opening import survey
from batchloom.results.shard import SHARD_NAME, TEMPORARY_NAME, Shard, write_table

_OWN_NAMES = (SHARD_NAME, manifests.INDEX_NAME, TEMPORARY_NAME)
_HARMLESS_NAMES = (manifests.NAME, LOCK_NAME, ".DS_Store")


class Store:
    """A folder held for writing. `shards` are those that an earlier run of the same evaluation left whole."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self.shards: list[Shard] = []
        self.earlier: Manifest | None = None
        self._refuse_other_files()
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = WriterLock(folder)

    def _own_files(self) -> list[Path]:
        return [file for file in self.folder.iterdir() if any(name.fullmatch(file.name) for name in _OWN_NAMES)]

    def _refuse_other_files(self) -> None:
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise BatchError(f"out= takes a folder, but {self.folder} is a file.")
        own = {*(file.name for file in self._own_files()), *_HARMLESS_NAMES}
        others = sorted(file.name for file in self.folder.iterdir() if file.name not in own)
        has_manifest = (self.folder / manifests.NAME).exists()
        if has_manifest and not (self.folder / LOCK_NAME).exists() and not self._own_files():
            Manifest.read(self.folder)  # It may be another program's.
        if others and (self._overwrite or not has_manifest):
            raise BatchError(
                f"{self.folder} holds other files, such as {others[0]!r}, so it is left as it is. "
                "Choose a new or empty folder, or move them away."
            )

    def begin(self, fingerprint: Mapping[str, Any], compare: Callable[[dict[str, Any]], None]) -> None:
        """Start, or take up an earlier run once `compare` has accepted its fingerprint."""
        has_shards = any(SHARD_NAME.fullmatch(file.name) for file in self._own_files())
        if (self.folder / manifests.NAME).exists() and not self._overwrite:
            found = Manifest.read(self.folder)
            # A run that stopped before its first shard has nothing to lose, so any other may take its place.
            self.earlier = found if found.finished or found.shards or has_shards else None
        if self.earlier is not None:
            compare(self.earlier.fingerprint)
            self.shards, damaged = survey(self.folder, self.earlier)
            if damaged:
                warn(f"recomputing the rows of {count(len(damaged), 'damaged or missing shard')}: {damaged[:5]}.")
            self.manifest = Manifest(self.earlier.run, self.earlier.fingerprint, rows=self.earlier.rows)
            if damaged and self.earlier.finished:
                self.manifest.write(self.folder)
        elif has_shards and not self._overwrite:
            raise BatchError(f"{self.folder} has shards but no {manifests.NAME}. Restore it, or pass overwrite=True.")
        else:
            # The new run's name disowns the old shards at once, even if a crash comes before they are gone.
            self.manifest = Manifest(uuid.uuid4().hex, dict(fingerprint))
            self.manifest.write(self.folder)
        keep = {shard.file.name for shard in self.shards} | {self.earlier.index if self.earlier else None}
        for file in self._own_files():
            if file.name not in keep:
                file.unlink()

    @property
    def next_number(self) -> int:
        return max((int(shard.file.name.split("-")[1]) + 1 for shard in self.shards), default=0)

    def finish(
        self, shards: Sequence[Shard], contents: Contents, metrics: Mapping[str, Any], stats: Mapping[str, Any]
    ) -> None:
        table = pa.record_batch({"shard": contents.chunk_of, "position": contents.position_of})
        manifest = self.manifest
        manifest.finished, manifest.rows = True, contents.num_rows
        manifest.index = write_table(self.folder, "index", table).name
        manifest.shards = {shard.file.name: shard.file.stat().st_size for shard in shards}
        manifest.paths = list(map(path_to_json, contents.paths))
        manifest.metrics, manifest.stats = _storable(metrics), _storable(stats)
        manifest.write(self.folder)
        if self.earlier and self.earlier.index not in (None, manifest.index):
            for file in self._own_files():
                if file.name == self.earlier.index:
                    file.unlink()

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
