"""Seeded damage to bytes and to JSON values, and a measure of what reading them costs."""

import copy
import resource
import sys
import time
from contextlib import contextmanager

SPLINTERS = [
    *(b'"', b'""', b",", b";", b"\t", b"\n", b"\r", b"\r\n", b"\n\n", b" ", b"#", b"\\", b":", b"[", b"]", b"{", b"}"),
    *(b"\0", b"\x1a", b"\xe9", b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"1e999", b"null", b"sep=", b"-DOCSTART-"),
    *(b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\xff" * 7 + b"\x7f", b"\xfe\xff\xff\xff\x0f"),
]
ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 2**31, 2**62, 10**30, 1.5, float("nan"), "", "x", "../x", "\0", "\ud800", "x" * 5000),
    *([], [[]], [None], [-1], [["a"]], [2**62, 2**62], {}, {"$": "x"}, {"$": "dict", "value": [[[], 1]]}),
    *({"$": tag, "value": "x"} for tag in ("tensor", "array", "bytes", "date", "decimal", "tuple")),
    *({"$": "tensor", "value": "AQE=", "dtype": dtype, "shape": [-1]} for dtype in ("uint8", "int64", "nn", 1)),
]


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, length, splinter = rng.randrange(len(data) + 1), rng.choice([1, 2, 8, 60]), rng.choice(SPLINTERS)
        way = rng.randrange(12)
        if way < 3:
            data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        elif way < 6:
            data[at : at + len(splinter)] = splinter
        elif way == 6:
            data[at : at + length] = rng.randbytes(length)
        elif way == 7:
            data[at:at] = splinter * rng.choice([1, 1, 3000])
        elif way == 8:
            del data[at : at + length]
        elif way == 9:
            data[at:at] = data[at : at + length] * rng.choice([1, 50])
        elif way == 10:
            del data[at:]
        else:
            data[at:at] = splinter
    return bytes(data)


def damage_json(value, rng):
    """The same value with one node dropped or replaced."""
    if not isinstance(value, (dict, list)) or not value or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD_VALUES))
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damage_json(value[key], rng)
    return value


@contextmanager
def bounded(what):
    """Not a speed target: a sound read takes milliseconds, and these bounds tell only a runaway from that."""

    def peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    start, peak = time.process_time(), peak_bytes()
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{what} raised {error!r}") from error
    assert time.process_time() - start < 20, what
    assert peak_bytes() - peak < 2**29, what
