"""A results folder: opening one to read, and holding one to write."""

from __future__ import annotations

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchloom.core import codec
from batchloom.core.errors import BatchError, count, warn
from batchloom.results import manifest as manifests
from batchloom.results.chunk import Contents
from batchloom.results.columns import path_from_json, path_to_json
from batchloom.results.lock import LOCK_NAME, WriterLock
from batchloom.results.manifest import Manifest
from batchloom.results.shard import SHARD_NAME, TEMPORARY_NAME, DamageError, Shard, read_table, write_table

_INDEX_NAME = re.compile(r"index-[0-9a-f]{8}\.arrow")
_OWN_NAMES = (SHARD_NAME, _INDEX_NAME, TEMPORARY_NAME)
_HARMLESS_NAMES = (manifests.NAME, LOCK_NAME, ".DS_Store")
# Smaller folders are verified whole when opened. In larger ones, each shard is when it is first read.
_VERIFY_AT_OPEN_BYTES = 64 * 2**20


def open_folder(folder: Path, partial: bool) -> tuple[Contents, dict[str, Any], dict[str, Any]]:
    """A folder's contents, metrics and stats."""
    manifest = Manifest.read(folder)
    if partial:
        shards, damaged = _survey(folder, manifest)
        if damaged:
            warn(f"left out {count(len(damaged), 'damaged or missing shard')} of {folder}: {damaged[:5]}.")
        if damaged or not manifest.finished:
            return Contents.of(shards, None), {}, {}
    elif not manifest.finished:
        raise BatchError(
            f"{folder} holds an unfinished run. Run the same evaluation again to resume it, "
            "or read its finished rows with Results.open(folder, partial=True)."
        )
    else:
        shards = []
    names = [*manifest.shards, manifest.index or ""]
    if not all(SHARD_NAME.fullmatch(name) for name in names[:-1]) or not _INDEX_NAME.fullmatch(names[-1]):
        raise BatchError(f"{folder / manifests.NAME} lists files that are not shards of this folder.")
    known = {shard.file.name: shard for shard in shards}
    shards = [known.get(name) or Shard(folder / name) for name in manifest.shards]
    for shard, size in zip(shards, manifest.shards.values(), strict=True):
        if not shard.file.is_file():
            raise DamageError.of(shard.file, "missing")
        if shard.file.stat().st_size != size:
            raise DamageError.of(shard.file, f"damaged: it has {shard.file.stat().st_size:,} bytes, not {size:,}")
    if partial or sum(manifest.shards.values()) < _VERIFY_AT_OPEN_BYTES:
        contents = Contents.of(shards, manifest.rows)
    else:
        index = read_table(folder / names[-1])
        paths = list(map(path_from_json, manifest.paths))
        contents = Contents(shards, len(index), index["shard"].to_numpy(), index["position"].to_numpy(), paths)
    return contents, codec.loads(json.dumps(manifest.metrics)), codec.loads(json.dumps(manifest.stats))


def _survey(folder: Path, manifest: Manifest) -> tuple[list[Shard], list[str]]:
    """The folder's sound shards, and the names of those that are damaged, missing or not of this run."""
    names = sorted({*(file.name for file in folder.iterdir()), *manifest.shards})
    sound, damaged, seen = [], [], np.zeros(0, bool)
    for name in filter(SHARD_NAME.fullmatch, names):
        shard = Shard(folder / name)
        try:
            ids = shard.row_ids if shard.run == manifest.run else None
        except DamageError:
            ids = None
        if ids is not None and ids.max() >= len(seen):
            seen = np.concatenate([seen, np.zeros(ids.max() + 1, bool)])
        if ids is None or seen[ids].any():
            damaged.append(name)
        else:
            seen[ids] = True
            sound.append(shard)
    return sound, damaged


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
        if (self.folder / manifests.NAME).exists() and not self._overwrite:
            self.earlier = Manifest.read(self.folder)
            compare(self.earlier.fingerprint)
            self.shards, damaged = _survey(self.folder, self.earlier)
            if damaged:
                warn(f"recomputing the rows of {count(len(damaged), 'damaged or missing shard')}: {damaged[:5]}.")
            self.manifest = Manifest(self.earlier.run, self.earlier.fingerprint, rows=self.earlier.rows)
            if damaged and self.earlier.finished:
                self.manifest.write(self.folder)
        elif not self._overwrite and any(SHARD_NAME.fullmatch(file.name) for file in self._own_files()):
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
