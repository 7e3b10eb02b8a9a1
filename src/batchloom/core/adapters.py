"""What the adapters need of transformers or Lightning: that it is installed, and a way to swap a setting."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

_ABSENT = object()


def require(adapter: str, **oldest: str) -> None:
    """Refuse, before it is imported, a package that is missing or older than the version given for it."""
    problems, wanted = [], []
    for package, version in oldest.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or _numbers(found) < _numbers(version):
            state = "it is not installed" if found is None else f"{found} is installed"
            problems.append(f"{package} {version} or later, but {state}")
            wanted.append(f'"{package}>={version}"')
    if problems:
        raise ImportError(f"{adapter} needs {'; and '.join(problems)}. Run: pip install {' '.join(wanted)}")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object these attributes for a while. One that shadows a method is removed again, not assigned back."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value
