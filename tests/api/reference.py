"""Writes docs/api.md from the docstrings: `make docs`."""

import inspect
import re
import textwrap
from pathlib import Path

from tests.api.surface import MODULES, public_objects, signature_of

PAGE = Path(__file__).parents[2] / "docs/api.md"
_INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. These names, and the command line, are the public API. Everything in
batchloom's other subpackages is internal, as is any attribute that the manual does not name.
"""


def page():
    parts, module = [_INTRODUCTION], None
    for name, value in public_objects():
        owner = max((known for known in MODULES if name.startswith(f"{known}.")), key=len)
        if owner != module:
            parts.append(f"## {owner}\n")
        module, short = owner, name.removeprefix(f"{owner}.")
        parts.append(f"{'####' if '.' in short else '###'} `{short}`\n")
        if (signature := signature_of(value)) is not None and not _takes_only_stars(signature):
            call = textwrap.fill(f"{short.rpartition('.')[2]}{signature}", 116, subsequent_indent="    ")
            parts.append(f"```\n{call}\n```\n")
        parts += _markdown(inspect.cleandoc(value.__doc__ or ""))
    return "\n".join(parts)


def _takes_only_stars(signature):
    return all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values())


def _markdown(docstring):
    for block in filter(None, docstring.split("\n\n")):
        title, _, body = block.partition("\n")
        if title in ("Args:", "Attributes:"):
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=    \S)", body))
            rows = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in entries)
            yield f"| {'Argument' if title == 'Args:' else 'Attribute'} | Meaning |\n|---|---|\n{rows}"
        else:
            yield f"```\n{textwrap.dedent(block)}\n```\n" if block.startswith("    ") else f"{block}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
