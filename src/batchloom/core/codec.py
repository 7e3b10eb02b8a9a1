"""Python values to JSON and back, without pickle: reading can run no code."""

from __future__ import annotations

import base64
import datetime
import decimal
import functools
import json
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.core.errors import BatchError
from batchloom.core.tree import is_numbers

_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
}
# The other dtypes that are no floats are quantised, raw bits or smaller than a byte.
_WHOLE_BYTES = re.compile(r"bool|u?int(8|16|32|64)")


class NotStorableError(BatchError):
    """A value that only pickle could store."""


def dumps(value: Any, stand_in: Callable[[Any], str] | None = None) -> str:
    """`stand_in` gives text for what cannot be stored, for a caller that will not read the result back."""
    return json.dumps(_encode(value, stand_in), separators=(",", ":"))


def loads(text: str | bytes) -> Any:
    return _DECODER.decode(text if isinstance(text, str) else text.decode())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise BatchError(f"this version of torch has no dtype {name!r}. Upgrade torch.")
    if not (dtype.is_floating_point or dtype.is_complex or _WHOLE_BYTES.fullmatch(dtype_name(dtype))):
        raise BatchError(f"values of dtype {name!r} cannot be stored or sent. Convert them to a plain dtype.")
    return dtype


def raw_bytes(tensor: torch.Tensor) -> Any:
    """A tensor's values as an array of bytes."""
    flat = tensor.detach().cpu().resolve_conj().reshape(-1)
    return flat.contiguous().view(torch.uint8).numpy() if flat.numel() and flat.stride(0) == 1 else _copied_bytes(flat)


def _copied_bytes(flat: torch.Tensor) -> Any:
    if not flat.numel():
        return np.zeros(0, np.uint8)
    return torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy()


def from_bytes(raw: Any, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor that owns a copy of these bytes."""
    array = np.frombuffer(raw, np.uint8)
    return torch.from_numpy(array.copy()).view(dtype) if len(array) else torch.zeros(0, dtype=dtype)


def from_array(array: Any) -> Any:
    """A NumPy array's copy: a tensor if it holds numbers, and otherwise lists."""
    return torch.from_numpy(array.copy()) if array.dtype.kind in "biufc" else array.tolist()


def _encode(value: Any, stand_in: Callable[[Any], str] | None) -> Any:
    encode = functools.partial(_encode, stand_in=stand_in)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    if isinstance(value, list):
        return value if is_numbers(value) else list(map(encode, value))
    if isinstance(value, tuple):
        return {"$": "tuple", "value": list(map(encode, value))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$": "dict", "value": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray):
        return {"$": "array", "value": encode(from_array(value))}
    if isinstance(value, torch.Tensor):
        raw = base64.b64encode(raw_bytes(value)).decode()
        return {"$": "tensor", "value": raw, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    for tag, (kind, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {"$": tag, "value": str(value)}
    if stand_in is not None:
        return stand_in(value)
    raise NotStorableError(
        f"holds a {type(value).__name__}, which cannot be stored without pickle. "
        "Turn it into numbers, text, bytes, tensors, lists or dicts, or do not keep it."
    )


def _decode(node: dict[str, Any]) -> Any:
    if "$" not in node:
        return node
    tag, value = node["$"], node["value"]
    if tag == "tensor":
        return from_bytes(base64.b64decode(value), dtype_named(node["dtype"])).view(node["shape"])
    if tag == "array":
        return value.numpy() if isinstance(value, torch.Tensor) else np.array(value, dtype=object)
    readers: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "dict": dict, "bytes": base64.b64decode}
    return readers[tag](value) if tag in readers else _AS_TEXT[tag][1](value)


_DECODER = json.JSONDecoder(object_hook=_decode)  # To make one takes longer than to read a number with it.
