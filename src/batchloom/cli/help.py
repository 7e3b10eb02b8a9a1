"""Help as plain text. Drawing it with rich takes as long again as the whole program needs to start."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup


def examples(*commands: str) -> str:
    return "\n".join(["Examples:", *(f"batchloom {command}" for command in commands)])


def _write_examples(epilog: str | None, formatter: Any) -> None:
    """Unwrapped, so that each can be copied."""
    lines = [line.strip() for line in (epilog or "").splitlines() if line.strip()]
    if lines:
        formatter.write("\n" + "\n  ".join(lines) + "\n")


class Group(TyperGroup):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog, formatter)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")  # Newer versions of typer add this prefix.
            raise

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                title = getattr(parameter, "rich_help_panel", None) or ("Arguments" if is_argument else "Options")
                name = record[0].partition(" <")[0] if is_argument else record[0]
                sections.setdefault(title, []).append((name, record[1].replace("  [x>=1]", "")))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog, formatter)
