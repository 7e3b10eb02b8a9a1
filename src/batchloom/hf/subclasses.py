"""Questions about a trainer: what its subclasses have changed, and how its model is spread over processes."""

from __future__ import annotations

from typing import Any

from batchloom.core.model import parameters_of


def overrides(trainer: Any, method: str, after: type | None = None) -> bool:
    """Whether a class other than the stock trainers and batchloom's defines the method; or one of the bases `after`."""
    kinds = type(trainer).__mro__
    owners = (kind for kind in kinds[kinds.index(after) if after else 0 :] if method in vars(kind))
    return method in vars(trainer) or any(not is_from(kind, "transformers", "batchloom") for kind in owners)


def arguments_after(trainer: Any, after: type) -> set[str]:
    """The names of the arguments that the constructors of the bases `after` take."""
    kinds = type(trainer).__mro__
    return {name for kind in kinds[kinds.index(after) + 1 : -1] for name in parameters_of(kind.__init__)[0]}  # type: ignore[misc]


def is_from(kind: Any, *packages: str) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in packages


def has_own_step(trainer: Any) -> bool:
    """Whether a subclass changes what `prediction_step` does to a batch, other than through `compute_loss`."""
    return any(overrides(trainer, method) for method in ("prediction_step", "_prepare_inputs", "_prepare_input"))


def has_own_loss(trainer: Any) -> bool:
    """Whether anything but the model has a say in the loss."""
    changed = overrides(trainer, "compute_loss") or has_own_step(trainer)
    return changed or trainer.compute_loss_func is not None or trainer.label_smoother is not None


def _parallel_size(trainer: Any, name: str) -> int:
    return getattr(getattr(trainer.accelerator, "parallelism_config", None), name, 1)


def uses_tensor_parallelism(trainer: Any) -> bool:
    return max(_parallel_size(trainer, "tp_size"), getattr(trainer.model, "tp_size", None) or 1) > 1


def uses_context_parallelism(trainer: Any) -> bool:
    return max(_parallel_size(trainer, "cp_size"), _parallel_size(trainer, "sp_size")) > 1


def shares_rows_between_ranks(trainer: Any) -> bool:
    """Whether several ranks work on one row."""
    return uses_tensor_parallelism(trainer) or uses_context_parallelism(trainer)


def uses_xla(trainer: Any) -> bool:
    return bool(trainer.args.device.type == "xla")


def uses_fsdp1(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled) and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2
