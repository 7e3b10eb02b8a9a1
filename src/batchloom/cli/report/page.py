"""The page around the sections, and its file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element

from batchloom.cli.exits import OutputError
from batchloom.cli.report.tables import number
from batchloom.core.markup import as_html, tag

# The browser itself then refuses scripts and requests, should one ever slip into the page.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def require_writable(path: Path) -> None:
    """Refuse a report's path before the run, and not after it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"--report writes a web page, but {path} does not end in .html. Name it so.")
    try:
        if path.is_dir():
            raise OutputError(f"--report {path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise OutputError(f"--report {path}: the folder {path.parent} is not there. Make it, or name another.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OutputError(f"--report {path}: you may not write there. Name another place.")
    except OSError as error:
        raise OutputError(f"--report {path}: {error.strerror or error}.") from None


def write_report(path: Path, title: str, facts: Mapping[str, object], sections: Iterable[Element | None]) -> None:
    """`facts` say what was run, such as the model and the data. A section that is `None` is left out."""
    try:
        path.write_text(page(title, facts, sections), encoding="utf-8")
    except OSError as error:
        raise OutputError(f"the report {path} cannot be written: {error.strerror or error}.") from None


def page(title: str, facts: Mapping[str, object], sections: Iterable[Element | None]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", (resources.files(__package__) / "style.css").read_text(encoding="utf-8")),
    )
    given = [
        tag("div", tag("dt", name), tag("dd", number(value))) for name, value in facts.items() if value is not None
    ]
    header = tag("header", tag("p", "batchloom", class_="brand"), tag("h1", title), tag("dl", *given))
    document = tag("html", head, tag("body", header, tag("main", *sections)), lang="en")
    return f"<!doctype html>\n{as_html(document)}\n"
