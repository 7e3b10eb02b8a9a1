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
from batchloom.core.errors import BatchError, count, option, warn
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
        self._damaged: list[str] = []
        self._refuse_other_files()
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = WriterLock(folder)

    def _own_files(self) -> list[Path]:
        return [file for file in self.folder.iterdir() if any(name.fullmatch(file.name) for name in _OWN_NAMES)]

    def _refuse_other_files(self) -> None:
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise BatchError(f"{option('out')} takes a folder, but {self.folder} is a file.")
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

    def find_earlier(self, compare: Callable[[Manifest], None]) -> None:
        """Read the folder's earlier run, if `compare` accepts it. Nothing is changed until `begin`."""
        has_shards = any(SHARD_NAME.fullmatch(file.name) for file in self._own_files())
        if (self.folder / manifests.NAME).exists() and not self._overwrite:
            found = Manifest.read(self.folder)
            # A run that stopped before its first shard has nothing to lose, so any other may take its place.
            self.earlier = found if found.finished or found.shards or has_shards else None
        if self.earlier is not None:
            compare(self.earlier)
            self.shards, self._damaged = survey(self.folder, self.earlier)
        elif has_shards and not self._overwrite:
            fix = f"Restore it, or pass {option('overwrite', True)}."
            raise BatchError(f"{self.folder} has shards but no {manifests.NAME}. {fix}")

    def begin(self, fingerprint: Mapping[str, Any], *, start_over: bool = False) -> None:
        """Take up the earlier run, or start a new one."""
        if self.earlier is None or start_over:
            # The new run's name disowns the old shards at once, even if a crash comes before they are gone.
            self.earlier, self.shards = None, []
            self.manifest = Manifest(uuid.uuid4().hex, dict(fingerprint))
        else:
            self.manifest = Manifest(self.earlier.run, dict(fingerprint), rows=self.earlier.rows)
            if self._damaged:
                shards = count(len(self._damaged), "damaged or missing shard")
                warn(f"recomputing the rows of {shards}: {self._damaged[:5]}.")
        if self.earlier is None or self._damaged or not self.earlier.finished:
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
