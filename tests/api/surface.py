"""The public names, their parameters and the commands' flags. `python -m tests.api.surface` pins them as they are."""

import importlib
import inspect
import json
from pathlib import Path

import typer

from batchloom.cli.app import app

PINNED = Path(__file__).with_name("pinned.json")
MODULES = ("batchloom", "batchloom.hf", "batchloom.lightning", "batchloom.harness")
# The members of public classes that the manual names. Others are internal.
MEMBERS = {
    "Batch": ("num_rows", "rows", "select", "to", "pin_memory"),
    "Collator": ("__call__", "set_epoch"),
    "Results": (
        *("open", "names", "row_ids", "column", "padded"),
        *("to_arrow", "to_pandas", "to_dataset", "export"),
    ),
    "Generate": ("__call__",),
    "DataModule": ("from_text",),
    "Loader": ("set_epoch", "state_dict", "load_state_dict"),
}


def public_objects():
    """Each public function, class and member by its dotted name."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            yield from _members(f"{module.__name__}.{name}", value)
            if name == "loader":
                yield from _members("batchloom.loader(...)", type(value([], batch_size=1)))


def _members(prefix, owner):
    return ((f"{prefix}.{name}", getattr(owner, name)) for name in MEMBERS.get(owner.__name__, ()))


def signature_of(value):
    """Without annotations or `self`; `None` for a property, or a class that adds nothing to a built-in's."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def surface():
    found = {}
    for name, value in public_objects():
        parameters = getattr(signature_of(value), "parameters", {}).values()
        found[name] = {p.name: f"{p.kind.name}{'' if p.default is p.empty else f'={p.default!r}'}" for p in parameters}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"batchloom {name}"] = {
            flag: _describe(parameter)
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
    return found


def _describe(parameter):
    kind = "POSITIONAL_ONLY" if parameter.param_type_name == "argument" else "KEYWORD_ONLY"
    return kind if parameter.required else f"{kind}={getattr(parameter.default, 'value', parameter.default)!r}"


def breaks(pinned, found):
    """The ways in which a program written against `pinned` could fail under `found`."""
    for name, before in pinned.items():
        if name not in found:
            yield f"{name} is gone"
            continue
        now = found[name]
        for parameter, form in before.items():
            if now.get(parameter) != form:
                yield f"{name}: {parameter} was {form}, and is {now.get(parameter)}"
        for parameter, form in now.items():
            if parameter not in before and "=" not in form and not form.startswith("VAR"):
                yield f"{name}: {parameter} is new and required"
        order, new_order = ([p for p, form in each.items() if "POSITIONAL" in form] for each in (before, now))
        if new_order[: len(order)] != order:
            yield f"{name}: the positional parameters were {order}, and are {new_order}"


if __name__ == "__main__":
    if broken := list(breaks(json.loads(PINNED.read_text()) if PINNED.exists() else {}, surface())):
        raise SystemExit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in surface().items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
