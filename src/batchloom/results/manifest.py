"""A results folder's `manifest.json`."""

from __future__ import annotations

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchloom.core import codec
from batchloom.core.errors import BatchError, option
from batchloom.results.shard import SHARD_NAME, write_whole
from batchloom.results.soundness import check_path, require

NAME = "manifest.json"
INDEX_NAME = re.compile(r"index-[0-9a-f]{8}\.arrow")
FORMAT, VERSION = "batchloom-results", 2


@dataclass
class Manifest:
    """Everything from `finished` to `about` is filled in when the run finishes."""

    run: str
    fingerprint: dict[str, Any]
    finished: bool = False
    rows: int | None = None
    index: str | None = None
    shards: dict[str, int] = field(default_factory=dict)
    paths: list[list[Any]] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)
    replaces: list[str] = field(default_factory=list)  # An earlier run's files, which a crash may have left.
    version: int = VERSION  # Version 1 differs in its fingerprint, and has no `about` or `replaces`.

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        text = json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"
        write_whole(folder, lambda stream: stream.write(text.encode()), lambda _: NAME)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            if not (folder / NAME).is_file():
                raise BatchError(f"{folder} is not a results folder: it has no {NAME}. Check the path.")
            content = json.loads((folder / NAME).read_bytes())
            cls._check_format(folder, content)
            require(content.pop("checksum", None) == _checksum(content), "its checksum does not match")
            content = {"replaces": [], "about": {}, **content}
            manifest = cls(**{known.name: content[known.name] for known in dataclasses.fields(cls)})
            manifest._check_values()
        except BatchError:
            raise
        except Exception as error:  # A malformed value makes JSON and torch raise errors of many types.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise BatchError(
                f"{folder / NAME} is damaged: {cause}. "
                f"Restore it from a copy, or start over with {option('overwrite', True)}."
            ) from None
        return manifest

    def figures(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The metrics and the stats, as Python values."""
        metrics, stats = (
            {name: codec.loads(json.dumps(value)) for name, value in stored.items()}
            for stored in (self.metrics, self.stats)
        )
        return metrics, stats

    def _check_values(self) -> None:
        kinds = {"run": str, "fingerprint": dict, "finished": bool, "shards": dict, "paths": list, "replaces": list}
        for name, kind in (kinds | {"about": dict}).items():
            require(type(getattr(self, name)) is kind, f"its {name!r} is not a {kind.__name__}")
        counts = [*self.shards.values(), *([self.rows] if self.finished or self.rows is not None else [])]
        require(all(type(number) is int and number >= 0 for number in counts), "a size or count is not one")
        require(all(map(SHARD_NAME.fullmatch, self.shards)), "it lists files that are not shards of this folder")
        are_stored = (SHARD_NAME.fullmatch(name) or INDEX_NAME.fullmatch(name) for name in self.replaces)
        require(all(are_stored), "it lists files that are not shards of this folder")
        if self.finished:
            require(INDEX_NAME.fullmatch(self.index or ""), "it lists files that are not shards of this folder")
            require(self.shards or not self.rows, "it has rows but no shards")
        for path in self.paths:
            check_path(path)
        self.figures()

    @staticmethod
    def _check_format(folder: Path, content: Any) -> None:
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise BatchError(f"{folder} is not a results folder: its {NAME} is not of the format {FORMAT!r}.")
        if type(version := content.get("version")) is not int or not 1 <= version <= VERSION:
            raise BatchError(
                f"{folder} has results format version {version!r}, but this batchloom reads versions up to "
                f"{VERSION}. Upgrade batchloom."
            )


def _checksum(content: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True, separators=(',', ':')).encode()):08x}"
