"""Which files in a results folder are batchloom's, and so may be removed. A name alone proves nothing."""

from __future__ import annotations

import mmap
import re
from contextlib import suppress
from pathlib import Path

from batchloom.core.errors import BatchError, option
from batchloom.results import manifest as manifests
from batchloom.results.lock import LOCK_NAME
from batchloom.results.manifest import INDEX_NAME, Manifest
from batchloom.results.shard import SHARD_NAME, TEMPORARY_NAME, checksum

# What file systems and file browsers leave in a folder. These are neither removed nor held against it.
_LITTER = re.compile(r"\.(nfs|fuse_hidden|smbdelete|_).+|\.DS_Store|Thumbs\.db|desktop\.ini|lost\+found")


def holds(file: Path, text: str) -> bool:
    """Whether the text is among the file's bytes, which need not be sound."""
    if not file.is_file() or not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(text.encode()) >= 0


def is_of_run(file: Path, manifest: Manifest) -> bool:
    """Whether the run wrote this shard or index. A shard carries its run's name."""
    if file.name in manifest.shards or file.name == manifest.index:
        return True
    is_shard = SHARD_NAME.fullmatch(file.name) is not None and file.is_file()
    return is_shard and (not file.stat().st_size or holds(file, manifest.run))


def stored_files(folder: Path) -> list[str]:
    """The shards and indices of any run: those that the manifest vouches for, or whose name is their checksum."""
    manifest, found = None, []
    with suppress(BatchError):
        manifest = Manifest.read(folder)
    replaced = set(manifest.replaces if manifest else ())
    for file in folder.iterdir():
        if (SHARD_NAME.fullmatch(file.name) or INDEX_NAME.fullmatch(file.name)) and file.is_file():
            is_known = manifest is not None and (file.name in replaced or is_of_run(file, manifest))
            if is_known or checksum(file) == file.stem[-8:]:
                found.append(file.name)
    return found


def refuse_other_files(folder: Path, overwrite: bool) -> None:
    """Only a run that resumes may share its folder with other files."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise BatchError(f"{option('out')} takes a folder, but {folder} is a file.")
    has_manifest = (folder / manifests.NAME).exists()
    if has_manifest and not overwrite and (folder / LOCK_NAME).exists():
        return
    # Listed first: what a live writer adds meanwhile is not another's, and its lock will refuse this run.
    names, stored = sorted(file.name for file in folder.iterdir()), stored_files(folder)
    if has_manifest and not stored and not holds(folder / manifests.NAME, manifests.FORMAT):
        Manifest.read(folder)  # It is another program's.
    own = {*stored, manifests.NAME, LOCK_NAME}
    others = [name for name in names if not (name in own or TEMPORARY_NAME.fullmatch(name) or _LITTER.fullmatch(name))]
    if others and (overwrite or not has_manifest):
        raise BatchError(
            f"{folder} holds other files, such as {others[0]!r}, so it is left as it is. "
            "Choose a new or empty folder, or move them away."
        )
