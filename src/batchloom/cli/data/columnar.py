"""Parquet and Arrow files.

They are decoded in a second process, whose memory is capped. No look at a file's footer can promise that its pages will
not crash the decoder or unpack to terabytes, and this way either is an error message. It also decodes the next block
while the command works on this one.
"""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import IO, Any, cast

import pyarrow as pa

from batchloom.cli.data.block import Block
from batchloom.cli.data.decoder import END, ERROR, FRAME, ROWS
from batchloom.cli.data.files import DataFile
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import Part
from batchloom.core.errors import BatchError

_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # The others reserve more than the cap allows.
    "OPENBLAS_NUM_THREADS": "1",  # So does a thread for each core of a large machine.
    "OMP_NUM_THREADS": "1",
    # glibc would give each block's memory back, only to fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
# The decoder that each process has waiting, since to start one takes far longer than to read a small file.
_IDLE: dict[int, _Decoder] = {}


def read(file: DataFile, dialect: Dialect) -> Part:
    file = file.unpacked()
    request = {"path": str(file.path), "name": file.name, "format": dialect.format}
    (facts,) = map(json.loads, _ask(request))

    def blocks(most_rows: int) -> Iterator[Block]:
        file.check_unchanged()
        start = 0
        with closing(_ask({**request, "most_rows": most_rows})) as answers:  # type: ignore[type-var]
            for payload in answers:
                file.check_unchanged()
                if payload:
                    rows = pa.ipc.open_stream(payload).read_all()
                    if (start := start + len(rows)) > facts["rows"]:
                        break
                    yield Block(file.name, "row", range(start - len(rows) + 1, start + 1), arrow=rows)
        if start != facts["rows"]:
            raise BatchError(f"{file.name} is damaged: it does not have the {facts['rows']:,} rows that it lists.")

    return Part(file.name, blocks=blocks, **facts)


def _ask(request: dict[str, Any]) -> Iterator[bytes]:
    decoder = _IDLE.pop(os.getpid(), None)
    decoder = decoder if decoder is not None and decoder.is_running() else _Decoder()
    kind = None
    try:
        decoder.send(request)
        while (frame := decoder.receive())[0] == ROWS:
            yield frame[1]
        kind, payload = frame
    finally:
        if kind is None or _IDLE.setdefault(os.getpid(), decoder) is not decoder:
            decoder.stop()
    if kind == ERROR:
        raise BatchError(json.loads(payload))
    if kind != END:
        raise BatchError(f"{request['name']} is damaged or too large: decoding it crashed. Fetch or save it again.")
    yield payload


class _Decoder:
    def __init__(self) -> None:
        # With `-c` and this process's own path, nothing is imported from the folder that holds the data.
        program = "import sys; sys.path[:] = sys.argv[1:]; from batchloom.cli.data.decoder import main; main()"
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_ENVIRONMENT},
        )
        self._requests, self._answers = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        with suppress(ImportError, AttributeError, OSError):  # A wider pipe is quicker, where the system gives one.
            import fcntl

            fcntl.fcntl(self._answers, fcntl.F_SETPIPE_SZ, 2**20)
        if self.receive()[0] != END:
            self.stop()
            raise BatchError(f"the reader of Parquet and Arrow files did not start. Check that {sys.executable} runs.")

    def is_running(self) -> bool:
        return self._process.poll() is None

    def send(self, request: dict[str, Any]) -> None:
        with suppress(OSError):  # If it has died, `receive` finds that out.
            self._requests.write(f"{json.dumps(request)}\n".encode())
            self._requests.flush()

    def receive(self) -> tuple[bytes | None, bytes]:
        """The next frame's kind and bytes. The kind is `None` if the process has died."""
        head = self._answers.read(FRAME.size)
        kind, size = FRAME.unpack(head) if len(head) == FRAME.size else (None, 0)
        payload = self._answers.read(size) if kind in (ROWS, END, ERROR) else b""
        return kind if len(payload) == size else None, payload

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self._process.kill()
            with suppress(OSError), self._process:  # Leaving closes the pipes, and waits.
                pass


@atexit.register
def _stop_idle() -> None:
    for decoder in _IDLE.values():
        decoder.stop()
