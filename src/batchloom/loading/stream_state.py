"""A stream's own `state_dict` and `load_state_dict`, if it has them, as `datasets` streams do."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from batchloom.core import codec


class StreamState:
    """States are text, so that a loader's stays plain JSON.

    Attributes:
        start: The state from which the stream gives its first row.
    """

    def __init__(self, data: Any) -> None:
        self._data = data
        # It tells where it was last read, and starts from what was last loaded, on every pass, until that is empty.
        self._is_of_datasets = any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)
        self.start = "{}" if self._is_of_datasets else self.now()
        self._after_loading: str | None = None

    def now(self) -> str | None:
        """`None` if there is no state, or none yet, or one that only pickle could store."""
        try:
            state = self._data.state_dict() if hasattr(self._data, "load_state_dict") else None
            return None if state is None else codec.dumps(state)
        except Exception:
            return None

    def rewind(self) -> None:
        self._after_loading = None
        if self.start is not None:
            self._data.load_state_dict(codec.loads(self.start))

    def items(self, state: str | None) -> Iterator[Any]:
        """From that state on, or else from the start, even if the stream holds on to a state that it was given."""
        if state is not None:
            self._data.load_state_dict(codec.loads(state))
        try:
            first = list(islice(items := iter(self._data), 1))
        finally:
            if state is not None and self._is_of_datasets:
                self.rewind()
        if state is not None:
            self._after_loading = self.now()
        elif self._after_loading is not None and self._after_loading == self.now():
            self.rewind()
            first, items = [], iter(self._data)
        return chain(first, items)
