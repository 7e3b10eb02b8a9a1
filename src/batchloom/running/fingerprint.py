"""What a results folder was made from, so that a resumed run cannot mix two evaluations."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchloom.batching.collator import Collator
from batchloom.batching.objectives.base import Objective
from batchloom.batching.reading import ARROW_TABLES, Rows, as_objects, check_rows, raw_columns, read_column
from batchloom.core import codec
from batchloom.core.errors import BatchError, warn
from batchloom.core.layout import Ints
from batchloom.core.model import unwrap
from batchloom.core.tree import map_leaves, name_of
from batchloom.loading.sources import IndexedRows, Stream
from batchloom.running.engine import Request
from batchloom.running.generate import Generate
from batchloom.running.run import Options, Run

# Digests are part of the stored format: with another block size, old folders could not resume.
_BLOCK_ROWS = 256
_START_OVER = "Use another folder, or start over with overwrite=True."
# These say where a model came from, or are filled in by running it.
_NOT_CONFIG = ("name_or_path", "version", "problem_type", "use_cache", "architectures", "dtype")


def fingerprint(model: Any, run: Run, request: Request, options: Options) -> dict[str, Any]:
    """How rows are batched is left out, as are the device and the workers: they do not change a result."""
    collator = run.collator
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
        "data": _digest_source(run.source) if isinstance(run.source, IndexedRows) else "a stream",
        "weights": _digest_model(model),
        "options": {name: _describe(value) for name, value in settings.items()},
        "captured": {name: found for name, value in functions.items() if (found := _captured(value))},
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
            f"{folder} holds another evaluation. It differs in {', and in '.join(differences)}. {_START_OVER}"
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
            return _hex(hashlib.sha256(codec.raw_bytes(item)))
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

    return _hex(hashlib.sha256(code.co_code + repr([code.co_names, list(map(constant, code.co_consts))]).encode()))


def _captured(function: Any) -> dict[str, str]:
    """The plain values that a function reads from outside, or that a callable object holds.

    They may be settings or mere counters, which cannot be told apart, so a change is reported and not refused.
    """
    if not callable(function) or isinstance(function, (Objective, Generate)):
        return {}
    values = dict(getattr(function, "__dict__", {}))
    if isinstance(function, types.FunctionType):
        code = function.__code__
        values |= {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
        values |= dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
        values |= {f"default {place}": value for place, value in enumerate(function.__defaults__ or ())}
    return {name: repr(value)[:80] for name, value in values.items() if isinstance(value, (str, int, float))}


def _hex(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def _without_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {str(name): value for name, value in config.items() if not str(name).endswith(_NOT_CONFIG)}
    return {name: value for name, value in kept.items() if not name.startswith("_")}


def _digest_model(model: Any) -> str:
    inner = unwrap(model)
    if not isinstance(inner, torch.nn.Module):
        return _describe(inner)
    digest = hashlib.sha256(type(inner).__name__.encode())
    if hasattr(getattr(inner, "config", None), "to_diff_dict"):
        digest.update(json.dumps(_without_origin(inner.config.to_diff_dict()), sort_keys=True, default=str).encode())  # type: ignore[union-attr,operator]
    for tensor in model.state_dict().values():
        if torch.is_tensor(tensor) and not tensor.is_meta:
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(codec.raw_bytes(tensor.dequantize() if tensor.is_quantized else tensor.to_dense()))
    return _hex(digest)


def _digest_source(source: IndexedRows) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(source), _BLOCK_ROWS):
        digest.update(_digest_rows(source.span(start, min(start + _BLOCK_ROWS, len(source)))).encode())
    return f"{len(source)} rows with digest {_hex(digest)}"


def _digest_rows(rows: Rows) -> str:
    """Of the values alone, so that a list and an Arrow table of the same rows agree."""
    digest = hashlib.sha256()
    try:
        columns = {name_of(path): values for path, values in raw_columns(check_rows(rows), {})}
    except BatchError:  # Rows for another collator need not be mappings.
        columns = {"": list(rows)}
    for name in sorted(columns):
        try:
            column = read_column(columns[name], exact=True)
        except BatchError:
            column = None
        digest.update(name.encode(errors="backslashreplace"))
        if column is None:
            digest.update(codec.dumps(as_objects(columns[name]), _stand_in).encode())
        else:
            layout = column.ragged.layout
            for part in (*(layout.levels or [layout.shapes]), *([] if column.present is None else [column.present])):
                digest.update(np.ascontiguousarray(part).tobytes())
            digest.update(str(column.ragged.values.dtype).encode())
            digest.update(codec.raw_bytes(column.ragged.values))
    return _hex(digest)


def _stand_in(value: Any) -> str:
    """For an object such as a picture: its bytes if it has any, and otherwise its text without memory addresses."""
    if hasattr(value, "tobytes"):
        return _hex(hashlib.sha256(value.tobytes()))
    return re.sub(
        r"0x[0-9a-fA-F]+", "", repr(sorted(map(repr, value)) if isinstance(value, (set, frozenset)) else value)
    )


class StreamCheck:
    """A stream's rows, passed on once each block's digest has matched the one that earlier runs stored."""

    def __init__(self, stream: Stream, notes: Iterable[Mapping[str, Any]], rows: int | None, folder: Path) -> None:
        self._stream, self._rows, self._folder = stream, rows, folder
        self._digests = {int(block): digest for batch in notes for block, digest in batch["stream"].items()}

    def __iter__(self) -> Iterator[Any]:
        reader, start = self._stream.open(), 0
        while len(held := reader.read(_BLOCK_ROWS)):
            digest = _digest_rows(held.data)
            if self._digests.setdefault(start // _BLOCK_ROWS, digest) != digest:
                raise self._differs(f"between rows {start} and {start + _BLOCK_ROWS - 1}")
            start += len(held)
            if self._rows is not None and start > self._rows:
                raise self._differs(f"in having more than {self._rows} rows")
            yield from [held.data] if isinstance(held.data, ARROW_TABLES) else held.data
        if start <= max(self._digests, default=-1) * _BLOCK_ROWS or start < (self._rows or 0):
            raise self._differs(f"in ending after {start} rows")

    def _differs(self, how: str) -> BatchError:
        return BatchError(
            f"{self._folder} holds another evaluation: the data differs {how}. "
            f"A stream must give the same rows in the same order each time. {_START_OVER}"
        )

    def digests_for(self, row_ids: Ints) -> dict[str, str]:
        return {str(block): self._digests[block] for block in np.unique(row_ids // _BLOCK_ROWS).tolist()}
