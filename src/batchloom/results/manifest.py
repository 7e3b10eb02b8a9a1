"""A results folder's `manifest.json`."""

from __future__ import annotations

import dataclasses
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchloom.core.errors import BatchError
from batchloom.results.shard import write_whole

NAME = "manifest.json"
FORMAT, VERSION = "batchloom-results", 1


@dataclass
class Manifest:
    """Everything after `finished` is filled in when the run finishes."""

    run: str
    fingerprint: dict[str, Any]
    finished: bool = False
    rows: int | None = None
    index: str | None = None
    shards: dict[str, int] = field(default_factory=dict)
    paths: list[list[Any]] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        text = json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"
        write_whole(folder, lambda stream: stream.write(text.encode()), lambda _: NAME)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            content = json.loads((folder / NAME).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise BatchError(f"{folder} is not a results folder: it has no {NAME}. Check the path.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise _damaged(folder, str(error)) from None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise BatchError(f"{folder} is not a results folder: its {NAME} is not of the format {FORMAT!r}.")
        if content.get("version") != VERSION:
            raise BatchError(
                f"{folder} has results format version {content.get('version')!r}, but this batchloom reads version "
                f"{VERSION}. Upgrade batchloom."
            )
        if content.pop("checksum", None) != _checksum(content):
            raise _damaged(folder, "its checksum does not match")
        try:
            return cls(**{known.name: content[known.name] for known in dataclasses.fields(cls)})
        except KeyError as error:
            raise _damaged(folder, f"it lacks {error}") from None


def _checksum(content: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _damaged(folder: Path, cause: str) -> BatchError:
    return BatchError(
        f"{folder / NAME} is damaged: {cause}. Restore it from a copy, or start over with overwrite=True."
    )
