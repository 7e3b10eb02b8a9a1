"""Opening a results folder to read."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from batchloom.core.errors import BatchError, count, phrase, warn
from batchloom.core.tree import path_from_json
from batchloom.results import soundness
from batchloom.results.chunk import Contents
from batchloom.results.manifest import Manifest
from batchloom.results.ownership import is_of_run
from batchloom.results.shard import SHARD_NAME, Shard, read_table
from batchloom.results.soundness import DamageError, damage_in

# Smaller folders are verified whole when opened. In larger ones, each shard is when it is first read.
_VERIFY_AT_OPEN_BYTES = 64 * 2**20


def open_folder(folder: Path, partial: bool) -> tuple[Contents, Manifest | None]:
    """A folder's contents, and its manifest unless they are only a part of the run."""
    manifest, shards = Manifest.read(folder), list[Shard]()
    if partial:
        shards, damaged = survey(folder, manifest)
        if damaged:
            warn(f"left out {count(len(damaged), 'damaged or missing shard')} of {folder}: {damaged[:5]}.")
        if damaged or not manifest.finished:
            return Contents.of(shards, None), None
    elif not manifest.finished:
        raise BatchError(
            f"{folder} holds an unfinished run. Run {phrase('the same call')} again to resume it, "
            f"or read its finished rows with {phrase('Results.open(folder, partial=True)')}."
        )
    for name, size in manifest.shards.items():
        with damage_in(folder / name):
            if (found := (folder / name).stat().st_size) != size:
                raise DamageError.of(folder / name, f"damaged: it has {found:,} bytes, not {size:,}")
    if not partial and sum(manifest.shards.values()) >= _VERIFY_AT_OPEN_BYTES:
        return _by_index(folder, manifest), manifest
    known = {shard.file.name: shard for shard in shards}
    shards = [known.get(name) or Shard(folder / name) for name in manifest.shards]
    if strangers := [shard for shard in shards if shard.run != manifest.run]:
        raise DamageError.of(strangers[0].file, "of another run")
    return Contents.of(shards, manifest.rows), manifest


def _by_index(folder: Path, manifest: Manifest) -> Contents:
    with damage_in(file := folder / str(manifest.index)):
        shard_of, position_of, sizes = soundness.read_index(read_table(file), manifest.rows, len(manifest.shards))
    check = functools.partial(soundness.check_indexed, shard_of=shard_of, position_of=position_of)
    shards = [
        Shard(folder / name, check=functools.partial(check, place=place, rows=sizes[place]))
        for place, name in enumerate(manifest.shards)
    ]
    return Contents(shards, len(shard_of), shard_of, position_of, list(map(path_from_json, manifest.paths)))


def survey(folder: Path, manifest: Manifest) -> tuple[list[Shard], list[str]]:
    """The folder's sound shards, and the names of those that are damaged or missing. Other runs' do not count."""
    with damage_in(folder):
        found = {file.name for file in folder.iterdir() if is_of_run(file, manifest)}
    names = sorted(filter(SHARD_NAME.fullmatch, {*found, *manifest.shards}))
    shards = [shard for name in names if _belongs(shard := Shard(folder / name), manifest)]
    # Of two shards with one row, the later goes. A sort finds them in memory that no forged id can inflate.
    ids = np.concatenate([np.zeros(0, np.int64), *(shard.row_ids for shard in shards)])
    order, ends = ids.argsort(kind="stable"), np.cumsum([len(shard.row_ids) for shard in shards])
    repeating = set(np.searchsorted(ends, order[1:][np.diff(ids[order]) == 0], side="right").tolist())
    sound = [shard for place, shard in enumerate(shards) if place not in repeating]
    return sound, sorted(set(names) - {shard.file.name for shard in sound})


def _belongs(shard: Shard, manifest: Manifest) -> bool:
    try:
        return shard.run == manifest.run and (manifest.rows is None or int(shard.row_ids.max()) < manifest.rows)
    except DamageError:
        return False
