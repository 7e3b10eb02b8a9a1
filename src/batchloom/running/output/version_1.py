"""Reading the fingerprint of a results folder of version 1, so that it resumes."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import json
import types
from collections.abc import Mapping
from typing import Any

from torch import nn

from batchloom.batching.collator import Collator
from batchloom.batching.objectives.base import Objective
from batchloom.core.model import unwrap
from batchloom.loading.digest import digest_tensors, short_hex
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.generate import Generate

_LITERALS = ("keep", "metrics", "computes loss", "sliding window", "max_length")
# These say where a model came from, or are filled in by running it.
_NOT_CONFIG = ("name_or_path", "version", "problem_type", "use_cache", "architectures", "dtype")


def upgrade(old: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """The fingerprint in today's form. What it had as code or as an object's text is taken to be as in `ours`, and is
    left to the recomputation of stored rows.
    """
    options, settings = old["options"], dict(ours["settings"])
    settings |= {name: _literal(options[name]) for name in _LITERALS if name in options and name in settings}
    settings["dtype"] = None if options["dtype"] == "None" else options["dtype"]
    if "overflow" in options and "overflow" in settings:
        settings["overflow"] = options["overflow"]
    for name in ("step", "objective"):  # Ours were written as `Name({...})`.
        kind, _, inside = options.get(name, "").partition("(")
        if kind.isidentifier() and isinstance(stored := _literal(inside[:-1]), dict) and name in settings:
            now: dict[str, Any] = next(iter((settings[name] or {"": {}}).values()))
            plain = {key: value for key, value in stored.items() if _is_plain(now.get(key))}
            objects = {key: value for key, value in now.items() if not _is_plain(value)}
            settings[name] = {"Generate" if name == "step" else kind: plain | objects}
    generation = {"generation_config": _literal(options.get("generation_config", "None"))}
    return {"data": old["data"], "weights": old["weights"], "settings": settings, "where known": generation}


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def _is_plain(value: Any) -> bool:
    return not isinstance(value, dict) and "an object" not in json.dumps(value)


def without_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {str(name): value for name, value in config.items() if not str(name).endswith(_NOT_CONFIG)}
    return {name: value for name, value in kept.items() if not name.startswith("_")}


def digest_weights(executor: ForwardExecutor) -> str | None:
    """It covered the model and the modules that the run's functions hold. `None` where it also covered bytecode."""
    model, options, collator = executor.model.model, executor.options, executor.collator
    if not isinstance(model, nn.Module):
        return None
    last = collator.objective if isinstance(collator.collate, Collator) else collator.collate
    functions = (options.step, options.loss, options.predictions, options.targets, last)
    held = [value for function in functions for value in _held(function).values()]
    digest = hashlib.sha256()
    for module in {id(value): value for value in (model, *held) if isinstance(value, nn.Module)}.values():
        inner = unwrap(module)
        if hasattr(config := getattr(inner, "config", None), "to_diff_dict"):
            structure = [type(inner).__name__, without_origin(config.to_diff_dict())]  # type: ignore[union-attr]
        else:
            structure = [[type(part).__name__, part.extra_repr()] for part in inner.modules()]
        digest.update(json.dumps(structure, sort_keys=True, default=str).replace('"FSDP', '"').encode())
        digest_tensors(digest, module.state_dict().values())
    return short_hex(digest)


def _held(thing: Any) -> dict[str, Any]:
    """What a function reads from outside itself, or what an object holds."""
    if isinstance(thing, (Objective, Generate, Collator)):
        return {}
    if isinstance(thing, types.MethodType):
        return {"self": thing.__self__} if isinstance(thing.__self__, nn.Module) else _held(thing.__self__)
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
