"""What a results folder was made from, so that a resumed run cannot mix two evaluations."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from batchloom.batching.collator import Collator
from batchloom.batching.objectives.base import Objective
from batchloom.core import codec
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import unwrap
from batchloom.core.tree import map_leaves
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.models import is_sharded
from batchloom.loading.digest import BLOCK_ROWS, digest_rows, short_hex
from batchloom.loading.sources import IndexedRows
from batchloom.running.engine import Request
from batchloom.running.generate import Generate
from batchloom.running.run import Options, Run

START_OVER = "Use another folder, or start over with overwrite=True."
# These say where a model came from, or are filled in by running it.
_NOT_CONFIG = ("name_or_path", "version", "problem_type", "use_cache", "architectures", "dtype")


def fingerprint(run: Run, request: Request, options: Options) -> dict[str, Any]:
    """How rows are batched is left out, as are the device and the workers: they do not change a result."""
    model, collator = run.model, run.collator
    stream = f"a stream in {run.lockstep.ranks.size} parts" if run.sharded else "a stream"
    functions: dict[str, Any] = {
        "step": options.step,
        "loss": request.loss,
        "predictions": request.predictions,
        "targets": request.targets,
    }
    settings = {
        "keep": sorted(request.keep or ()),
        "metrics": request.wants_scores,
        "computes loss": request.wants_loss,
        "axes": dict(options.axes or {}),
        "dtype": options.dtype,
        "sliding window": run.window,
        **functions,
    }
    if isinstance(collator, Collator):
        settings |= {name: getattr(collator, name) for name in ("fields", "objective", "max_length", "overflow")}
        functions["objective"] = collator.objective
    else:
        settings["collator"] = functions["collator"] = collator
    if isinstance(options.step, Generate) and hasattr(unwrap(model), "generation_config"):
        settings["generation_config"] = _without_origin(unwrap(model).generation_config.to_diff_dict())
    return {
        "data": _digest_source(run.source, run.lockstep) if isinstance(run.source, IndexedRows) else stream,
        "weights": _digest_weights(run.model, functions.values(), run.lockstep),
        "options": {name: _describe(value) for name, value in settings.items()},
        "captured": {
            name: found for name, value in {**functions, "model": model}.items() if (found := _captured(value))
        },
    }


def compare(theirs: Mapping[str, Any], ours: Mapping[str, Any], folder: Path) -> None:
    differences = [
        f"the {part} ({theirs[part]}, now {ours[part]})" for part in ("data", "weights") if theirs[part] != ours[part]
    ]
    for name in {**theirs["options"], **ours["options"]}:
        before, now = theirs["options"].get(name), ours["options"].get(name)
        if before != now:
            differences.append(f"the options: {name} ({before}, now {now})")
    if differences:
        raise BatchError(
            f"{folder} holds another evaluation. It differs in {', and in '.join(differences)}. {START_OVER}"
        )
    if theirs["captured"] != ours["captured"]:
        warn(
            f"resuming {folder} with functions that hold other values: {theirs['captured']}, now {ours['captured']}. "
            "If these change what the functions return, start over with overwrite=True."
        )


def _describe(value: Any) -> str:
    """Text that is the same in every process for an equal option."""

    def leaf(_: Any, item: Any) -> Any:
        if isinstance(item, (Objective, Generate)):
            return f"{type(item).__name__}({_describe(item.settings())})"
        if isinstance(item, functools.partial):
            return f"partial({_describe([item.func, item.args, item.keywords])})"
        if torch.is_tensor(item):
            return short_hex(hashlib.sha256(codec.raw_bytes(item)))
        if callable(item):
            code = getattr(item, "__code__", None) or getattr(type(item).__call__, "__code__", None)
            return type(item).__name__ if code is None else f"code {_digest_code(code)}"
        is_plain = item is None or isinstance(item, (str, int, float, torch.dtype, list, tuple, dict))
        return item if is_plain else item.to_diff_dict() if hasattr(item, "to_diff_dict") else type(item).__name__

    described = map_leaves(leaf, dict(sorted(value.items())) if isinstance(value, Mapping) else value)
    return str(described)


def _digest_code(code: types.CodeType) -> str:
    def constant(value: Any) -> str:
        if isinstance(value, types.CodeType):
            return _digest_code(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    return short_hex(hashlib.sha256(code.co_code + repr([code.co_names, list(map(constant, code.co_consts))]).encode()))


def _held(thing: Any) -> dict[str, Any]:
    """What a function reads from outside itself, or what an object holds."""
    if isinstance(thing, (Objective, Generate, Collator)):
        return {}
    if isinstance(thing, types.MethodType):
        return {"self": thing.__self__} if isinstance(thing.__self__, torch.nn.Module) else _held(thing.__self__)
    if isinstance(thing, functools.partial):
        return {**_held(thing.func), **{str(n): arg for n, arg in enumerate(thing.args)}, **thing.keywords}
    values = dict(getattr(thing, "__dict__", {}))
    if isinstance(thing, types.FunctionType):
        code = thing.__code__
        values |= {name: thing.__globals__[name] for name in code.co_names if name in thing.__globals__}
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                values[name] = cell.cell_contents
        values |= {f"default {place}": value for place, value in enumerate(thing.__defaults__ or ())}
        values |= thing.__kwdefaults__ or {}
    return values


def _captured(function: Any) -> dict[str, str]:
    """Plain values may be settings or mere counters, which cannot be told apart. So a change is reported only."""
    plain = (str, int, float, list, tuple, dict, torch.Tensor)
    held = _held(function) if callable(function) and not isinstance(function, torch.nn.Module) else {}
    texts = {str(name): _describe(value) for name, value in held.items() if isinstance(value, plain)}
    return {
        name: text if len(text) < 60 else short_hex(hashlib.sha256(ascii(text).encode()))
        for name, text in texts.items()
    }


def _without_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {str(name): value for name, value in config.items() if not str(name).endswith(_NOT_CONFIG)}
    return {name: value for name, value in kept.items() if not name.startswith("_")}


def _digest_weights(model: Any, functions: Iterable[Any], lockstep: Lockstep) -> str:
    """Of the model, and of every module that a plain function or object uses in its place or beside it."""
    lockstep.settle()  # Reading sharded weights takes collectives.
    is_module = isinstance(model, torch.nn.Module)
    digest = hashlib.sha256(b"" if is_module else _describe(model).encode())
    held = [value for thing in (*functions, *([] if is_module else [model])) for value in _held(thing).values()]
    modules = {id(value): value for value in (model, *held) if isinstance(value, torch.nn.Module)}
    for module in modules.values():
        inner = unwrap(module)
        # Two models can have equal weights and other layers. A transformers model's config says which it has.
        config: Any = getattr(inner, "config", None)
        if hasattr(config, "to_diff_dict"):
            structure = [type(inner).__name__, _without_origin(config.to_diff_dict())]
        else:
            structure = [[type(part).__name__, part.extra_repr()] for part in inner.modules()]
        digest.update(json.dumps(structure, sort_keys=True, default=str).replace('"FSDP', '"').encode())
        for stored in module.state_dict().values():
            tensor = stored.full_tensor() if is_sharded(stored) else stored
            if torch.is_tensor(tensor) and not tensor.is_meta:
                digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
                digest.update(codec.raw_bytes(tensor.dequantize() if tensor.is_quantized else tensor.to_dense()))
    return short_hex(digest)


def _digest_source(source: IndexedRows, lockstep: Lockstep) -> str:
    """Each rank reads a slice of the blocks."""
    starts, ranks = range(0, len(source), BLOCK_ROWS), lockstep.ranks
    mine = starts[len(starts) * ranks.rank // ranks.size : len(starts) * (ranks.rank + 1) // ranks.size]
    digests = "".join(digest_rows(source.span(start, min(start + BLOCK_ROWS, len(source)))) for start in mine)
    return f"{len(source)} rows with digest {short_hex(hashlib.sha256(''.join(lockstep.share(digests)).encode()))}"
