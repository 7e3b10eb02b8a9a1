"""A dataclass's fields as a command's flags, so that commands can share them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

Command = Callable[..., None]


def with_flags(argument: str, kind: Any) -> Callable[[Command], Command]:
    """Give a command one flag for each field of the dataclass `kind`, and hand it their values as `argument`."""
    flags = get_type_hints(kind, include_extras=True)
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}

    def decorate(command: Command) -> Command:
        hints = get_type_hints(command, include_extras=True)
        own = [p.replace(annotation=hints[p.name]) for p in inspect.signature(command).parameters.values()]
        parameters = [parameter for parameter in own if parameter.name != argument] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=flags[name])
            for name, default in defaults.items()
        ]

        @functools.wraps(command)
        def gathering(*args: Any, **kwargs: Any) -> None:
            given = {name: kwargs.pop(name) for name in defaults if name in kwargs}
            command(*args, **{argument: kind(**given), **kwargs})

        gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathering

    return decorate
