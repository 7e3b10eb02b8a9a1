"""A task's settings, as part of what a results folder is known by.

A resumed run computes a few stored rows again, which does not show a change that touches only other rows, such as a
rare class's new name.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchloom.core.errors import BatchError
from batchloom.results.manifest import Manifest
from batchloom.running.output.fingerprint import another_evaluation


def attach_settings(model: Any, settings: Mapping[str, Any], out: Path | None, overwrite: bool) -> None:
    """Put them in the model's config, which a folder stores and compares key by key."""
    old = None if out is None or overwrite else _version_1_step(out)
    if old is None:
        # `None` would mean that the setting is not known.
        model.config.command = {name: "none" if value is None else value for name, value in settings.items()}
    elif out is not None and "'names': " in old and f"'names': {settings.get('classes')!r}" not in old:
        raise another_evaluation(out, ". It differs in the names of the classes, which --label-map sets.")


def _version_1_step(folder: Path) -> str | None:
    """Such a folder has the config in its digest of the weights, and the classes in the text of its step."""
    try:
        manifest = Manifest.read(folder)
        has_rows = manifest.finished or any(folder.glob("shard-*"))
        return str(manifest.fingerprint["options"]["step"]) if manifest.version == 1 and has_rows else None
    except (BatchError, KeyError, TypeError):  # `evaluate` says what is wrong with the folder.
        return None
