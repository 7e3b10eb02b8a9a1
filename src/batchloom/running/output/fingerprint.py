"""What a results folder was made from: its settings, and digests of its data and weights.

Functions are not described here. Whether they do the same is found by running them, in `resume.py`.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn

from batchloom.batching.collator import Collator
from batchloom.batching.field import DEFAULT_FIELD, MediaField
from batchloom.batching.objectives.base import Objective
from batchloom.batching.processors import usual_fields
from batchloom.core.errors import BatchError, option
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.models import is_sharded
from batchloom.loading.digest import BLOCK_ROWS, digest_rows, digest_tensors, short_hex
from batchloom.loading.sources import IndexedRows
from batchloom.results.manifest import Manifest
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.generate import Generate
from batchloom.running.executors.ladder import AS_GIVEN
from batchloom.running.inputs.schedule import Schedule
from batchloom.running.output import version_1

# What stands in the settings for a value that JSON cannot hold.
_OBJECT = "an object"
_COMMAND: ContextVar[Mapping[str, Any] | None] = ContextVar("command", default=None)


@contextmanager
def command_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """Runs inside are known by these too: what a command has decided that no option of `evaluate` shows.

    Computing a few stored rows again would not show a change that touches only others, such as a rare class's new name.
    """
    token = _COMMAND.set(settings)
    try:
        yield
    finally:
        _COMMAND.reset(token)


def another_evaluation(folder: Path, how: str) -> BatchError:
    start_over = f"Use another folder, or start over with {option('overwrite', True)}."
    return BatchError(f"{folder} holds another evaluation{how} {start_over}")


def stores_predictions(folder: Path) -> bool:
    """Whether an earlier run has stored its metrics' whole predictions there, as a resumed one then must."""
    try:
        stored = Manifest.read(folder).fingerprint
    except BatchError:
        return False
    return str(stored.get("settings", stored.get("options", {})).get("metrics")) == "True"


class Fingerprint:
    """This one matches no earlier run. It is for callers that choose the batches themselves, and so cannot resume."""

    stored: Mapping[str, Any] = {}
    machine = ""

    def require_same(self, manifest: Manifest, folder: Path) -> None:
        raise BatchError(f"{folder} holds results already. Choose another folder, or pass {option('overwrite', True)}.")


class RunFingerprint(Fingerprint):
    """The batch size counts only for a loss that depends on it. The device and the workers never change a result."""

    def __init__(self, executor: ForwardExecutor, schedule: Schedule, lockstep: Lockstep) -> None:
        self._executor, source, model = executor, schedule.source, executor.model
        stream = f"a stream in {lockstep.ranks.size} parts" if schedule.sharded else "a stream"
        data = _digest_source(source, lockstep) if isinstance(source, IndexedRows) else stream
        lockstep.settle()  # Reading sharded weights takes collectives.
        # Only rank 0 reads the manifest, and alone it could not gather sharded weights for the digest of version 1.
        is_spread = isinstance(model.model, nn.Module) and any(map(is_sharded, model.model.parameters()))
        self._weights_1 = version_1.digest_weights(executor) if is_spread else None
        self.stored = {
            "data": data,
            "weights": _digest_weights(model.model),
            "settings": settings_of(executor),
            "where known": _as_json(_optional_settings(executor)),
            "checked": executor.options.check,
            "batch_size": executor.options.batch_size if executor.options.has_own_batches else None,
        }
        self.machine = short_hex(hashlib.sha256(_machine(executor.transfer.device).encode()))

    def require_same(self, manifest: Manifest, folder: Path) -> None:
        theirs, ours = manifest.fingerprint, dict(self.stored)
        if not theirs.get("settings" if manifest.version > 1 else "options"):
            super().require_same(manifest, folder)
        if manifest.version == 1:
            _require_same_classes(str(theirs["options"].get("step")), folder)
            theirs = version_1.upgrade(theirs, ours)
            ours["weights"] = self._weights_1 or version_1.digest_weights(self._executor) or theirs["weights"]
        differences = [
            f"the {part} ({theirs[part]}, now {ours[part]})"
            for part in ("data", "weights")
            if theirs[part] != ours[part]
        ]
        changes = [
            *_changes(theirs["settings"], ours["settings"], absent_differs=True),
            *_changes(theirs["where known"], ours["where known"], absent_differs=False),
        ]
        differences += [f"the options: {name} ({before}, now {now})" for name, before, now in changes]
        if theirs.get("batching") == AS_GIVEN.name and theirs.get("batch_size") != ours["batch_size"]:
            size = option("batch_size", theirs.get("batch_size"))
            differences.append(f"the batches, on which its loss depends ({size} without {option('max_tokens')})")
        if differences:
            raise another_evaluation(folder, f". It differs in {', and in '.join(differences)}.")


def _require_same_classes(step: str, folder: Path) -> None:
    """Of a command's settings, version 1 has only the classes, in the text of its step."""
    classes = (_COMMAND.get() or {}).get("classes")
    if classes is not None and "'names': " in step and f"'names': {classes!r}" not in step:
        raise another_evaluation(folder, ". It differs in the names of the classes, which --label-map sets.")


def _changes(theirs: Any, ours: Any, absent_differs: bool, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """An absent setting equals `None`, so a later release can add one without changing a folder's fingerprint."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in {**theirs, **ours}:
            if absent_differs or (theirs.get(key) is not None and ours.get(key) is not None):
                yield from _changes(theirs.get(key), ours.get(key), absent_differs, f"{name}.{key}".lstrip("."))
    elif json.dumps(theirs) != json.dumps(ours):
        yield name, theirs, ours


def settings_of(executor: ForwardExecutor) -> dict[str, Any]:
    """The options that decide a row's results, as JSON values."""
    options, collator, step = executor.options, executor.collator, executor.options.step
    settings: dict[str, Any] = {
        "keep": sorted(options.keep or ()),
        "metrics": "log-probabilities" if options.log_probs_suffice else options.wants_scores,
        "computes loss": options.wants_loss,
        "axes": options.axes or {},
        "dtype": options.dtype,
        # A tagger's default follows from its config, and is absent from older folders.
        "sliding window": executor.window if collator.objective or options.context or options.stride else None,
        "step": {"Generate": step.settings()} if isinstance(step, Generate) else None,
        "predictions": options.predictions,
        "targets": options.targets,
        "queries": options.queries,
        "adapters": _adapters(executor.model.model),
        "command": _COMMAND.get(),
    }
    if isinstance(own := collator.collate, Collator):
        objective, defaults = own.objective, dataclasses.asdict(DEFAULT_FIELD)
        settings |= {
            "fields": {
                name: {key: value for key, value in vars(field).items() if value != defaults[key]}
                for name, field in own.fields.items()
                if not isinstance(field, MediaField) and field != usual_fields(own.processor).get(name)
            },
            "objective": {type(objective).__name__: objective.settings()} if isinstance(objective, Objective) else None,
            "max_length": own.max_length,
            "overflow": own.overflow,
            "truncation_side": "left" if own.truncation_side == "left" else None,
        }
    return dict(_as_json(settings))


def _optional_settings(executor: ForwardExecutor) -> dict[str, Any]:
    """Those that are compared only where both runs have them. A config gains and loses keys as transformers changes."""
    inner, step = executor.model.inner, executor.options.step
    configs = ("config", "generation_config") if isinstance(step, Generate) else ("config",)
    settings: dict[str, Any] = {
        name: version_1.without_origin(getattr(inner, name).to_dict())
        for name in configs
        if hasattr(getattr(inner, name, None), "to_dict")
    }
    tokenizer = getattr(step, "tokenizer", None) or executor.collator.tokenizer
    if hasattr(tokenizer, "get_vocab"):
        settings["tokenizer"] = short_hex(hashlib.sha256(ascii(sorted(tokenizer.get_vocab().items())).encode()))
    return settings


def _adapters(model: Any) -> list[Any] | None:
    """Which of its PEFT adapters a model uses. In half precision, a few rows might not show a small one."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    states = {
        ", ".join(layer.active_adapters) if not layer.disable_adapters else "none"  # type: ignore[arg-type]
        for layer in layers
        if isinstance(getattr(type(layer), "disable_adapters", None), property)
    }
    return sorted(states) or None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(child) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    if hasattr(value, "to_diff_dict"):
        return _as_json(version_1.without_origin(value.to_diff_dict()))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, torch.dtype):
        return str(value)
    return value if value is None or isinstance(value, (str, int, float)) else _OBJECT


def _machine(device: torch.device) -> str:
    """What decides the rounding. Where it is the same, a stored batch can be held to its last bits."""
    cpu = f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} threads"
    versions = [f"{name} {sys.modules[name].__version__}" for name in ("torch", "transformers") if name in sys.modules]
    return ", ".join(
        [torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {cpu}", *versions]
    )


def _digest_weights(model: Any) -> str | None:
    if not isinstance(model, nn.Module):
        return None
    digest = hashlib.sha256()
    digest_tensors(digest, _weights(model))
    return short_hex(digest)


def _weights(model: nn.Module) -> Iterable[Any]:
    """Accelerate leaves an empty tensor in place of a weight that it has offloaded."""
    for name, tensor in model.state_dict().items():
        if torch.is_tensor(tensor) and tensor.is_meta and "accelerate" in sys.modules:
            owner, _, attribute = name.rpartition(".")
            with sys.modules["accelerate"].utils.align_module_device(module := model.get_submodule(owner), "cpu"):
                tensor = getattr(module, attribute).detach()
        yield tensor


def _digest_source(source: IndexedRows, lockstep: Lockstep) -> str:
    """Each rank reads a slice of the blocks."""
    starts, ranks = range(0, len(source), BLOCK_ROWS), lockstep.ranks
    mine = starts[len(starts) * ranks.rank // ranks.size : len(starts) * (ranks.rank + 1) // ranks.size]
    digests = "".join(digest_rows(source.span(start, min(start + BLOCK_ROWS, len(source)))) for start in mine)
    return f"{len(source)} rows with digest {short_hex(hashlib.sha256(''.join(lockstep.share(digests)).encode()))}"
