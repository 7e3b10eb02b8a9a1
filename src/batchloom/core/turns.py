"""One thread at a time on a model."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_changed = threading.Condition()
_holders: dict[int, int] = {}  # By a module's id, the thread whose turn it is.


@contextmanager
def own_turn(model: Any) -> Iterator[None]:
    """Wait until no other thread is running any of the model's modules. It may be nested.

    A run changes the model's mode, its weights' dtype and its hooks, and puts them back. Two at once would do so
    under each other's hands.
    """
    ids, thread = set(map(id, model.modules())) if isinstance(model, nn.Module) else set(), threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: all(_holders[key] == thread for key in ids & _holders.keys()))
        taken = ids - _holders.keys()
        _holders.update(dict.fromkeys(taken, thread))
    try:
        yield
    finally:
        with _changed:
            for key in taken:
                del _holders[key]
            _changed.notify_all()
