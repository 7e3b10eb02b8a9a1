"""The default step: the model called with the fields that it takes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, INPUT, LABELS, MASK, POSITIONS, input_name
from batchloom.batching.packing import PACK_ITEMS
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import ModelInfo, config_value, is_transformers_model, parameters_of
from batchloom.core.tree import Path
from batchloom.results.chunk import Cells
from batchloom.running.inputs.adoption import AdoptedBatch
from batchloom.running.options import Options
from batchloom.running.unbatch.outputs import CACHE_NAMES

# A wrapper that takes `**kwargs` hands them to a model that needs these, whether or not it names them.
_ALWAYS_WANTED = (IDS, MASK, LABELS, "token_type_ids", "position_ids")


class ModelCall:
    """Calls the model with the fields that its `forward` names, and asks it for the outputs that are kept.

    Where no loss is wanted, labels are held back from a model that would only compute one from them.
    """

    def __init__(self, model: ModelInfo, options: Options) -> None:
        inner, is_stock = model.inner, model.is_transformers
        if not callable(inner):
            fix = "Load it with from_pretrained()." if isinstance(inner, str) else "Pass a step= to use it."
            raise BatchError(f"the model must be callable, but it is a {type(inner).__name__}. {fix}")
        self._named, has_kwargs = parameters_of(getattr(inner, "forward", inner))
        self._takes_all, self._is_stock = has_kwargs and not self._named, is_stock
        self._accepted = set(self._named) | set(_ALWAYS_WANTED if has_kwargs and not is_stock else ())
        self._pack_items = PACK_ITEMS if has_kwargs else ()
        if is_stock and not options.wants_loss and not model.is_encoder_decoder:
            self._accepted.discard(LABELS)
        roots = {name.partition(".")[0] for name in options.names}
        self._quiet = {LABELS, "special_tokens_mask", *options.quiet_names}
        if is_stock:  # Tokenizers give these to models that have no use for them.
            self._quiet.add("token_type_ids")
        # The caller's own functions get the batch too, and may be what a field is for.
        self._warns = not any(map(callable, (options.loss, options.predictions, options.targets)))
        self._options = requests_for(model, roots)
        if "use_cache" in self._named:
            self._options["use_cache"] = not roots.isdisjoint(CACHE_NAMES)
        if is_stock and config_value(inner, "return_dict") is False:
            self._options["return_dict"] = True

    def names(self, name: str) -> bool:
        return name in self._named

    def passes(self, name: str) -> bool:
        return self._takes_all or name in self._accepted

    def __call__(self, model: Any, batch: Batch) -> Any:
        accepted = self._accepted.union(self._pack_items) if batch.packing else self._accepted
        if INPUT in batch and (names := self._by_position(batch)):
            batch, accepted = _renamed(batch, names), accepted | {*names.values()}
        inputs = {name: value for name, value in batch.items() if self._takes_all or name in accepted}
        if isinstance(batch, AdoptedBatch):  # Lists that another collator made may be meant for the model.
            inputs |= {name: values for name, values in batch.meta.items() if name in self._named.keys() & accepted}
        own = batch.known_placements.get((POSITIONS,)) if self._is_stock and POSITIONS in inputs else None
        if own is not None and own.sequence_axis == 1 and batch[IDS].ndim == 2:
            inputs[POSITIONS] = inputs[POSITIONS].transpose(0, 1)  # transformers has these as (3, rows, tokens).
        missing = [name for name, p in self._named.items() if p.default is p.empty and name not in inputs]
        made = {path[0] for path, placement in batch.known_placements.items() if placement.derived and len(path) == 1}
        made.update(PACK_ITEMS if batch.packing else ())
        left_out = [name for name in batch if name not in inputs and name not in made]
        if missing == ["batch"]:
            return model(batch)
        spare = [name for name in left_out if name != LABELS]
        spare = spare if len(spare) == 1 else [name for name in spare if name not in self._quiet]
        if len(missing) == 1 and len(spare) == 1 and not inputs:  # As in `nn.Sequential`: one input, by position.
            return model(batch[spare[0]])
        if missing or not inputs:
            raise BatchError(
                f"the model's forward takes {missing or list(self._named)[:6]}, but the batch has the fields "
                f"{list(batch)} and the meta fields {list(batch.meta)}. Rename or tokenise the fields, or pass a step=."
            )
        if self._warns and (unreported := [name for name in left_out if name not in self._quiet]):
            self._quiet.update(unreported)
            warn(f"the fields {unreported} were left out, since the model's forward does not name them.")
        return model(**{**self._options, **inputs})

    def by_row(self, columns: dict[Path, Cells]) -> dict[Path, Cells]:
        """The outputs once they have been cut into rows."""
        return columns

    def _by_position(self, batch: Batch) -> dict[str, str]:
        """The parameter for each item of rows that were tuples. The last is an input too, if the model needs it."""
        parameters, given = list(self._named), list(takewhile(batch.__contains__, map(input_name, count())))
        if len(given) > len(parameters) or not batch.keys() <= {*given, LABELS} or parameters == ["batch"]:
            return {}
        if INPUT in parameters[1:]:  # The field is meant by its name.
            return {}
        if self._is_stock and (len(given) > 1 or (LABELS in batch and batch[LABELS].ndim > 1)):
            raise BatchError(
                "the rows are tuples, which do not say whether an item is a mask or labels. Name the items, as with "
                "torch.utils.data.StackDataset(input_ids=..., attention_mask=..., labels=...)."
            )
        needed = sum(p.default is p.empty for p in self._named.values())
        return dict(zip([*given, *[LABELS] * (needed > len(given) and LABELS in batch)], parameters, strict=False))


class ReadingStep(NamedTuple):
    """A step that adds outputs derived by `read`. For a row run in windows, `read` gets the joined outputs."""

    forward: ModelCall
    read: Callable[[Any, Batch], dict[str, Any]]

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        return self.after(self.forward(model, batch), batch)

    def after(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        return {**outputs, **self.read(outputs, batch)}


def _renamed(batch: Batch, names: dict[str, str]) -> Batch:
    renamed = batch.copy()
    renamed.clear()
    renamed.update({names.get(name, name): value for name, value in batch.items()})
    return renamed


def requests_for(model: ModelInfo, names: Collection[str]) -> dict[str, bool]:
    """The arguments that make a model return those of these outputs that it leaves out by default."""
    named, has_kwargs = parameters_of(getattr(model.inner, "forward", model.inner))
    passes_on = has_kwargs and (model.is_transformers or _holds_stock_model(model.inner))
    outputs = [output for output in ("hidden_states", "attentions") if any(name.endswith(output) for name in names)]
    requests = {f"output_{output}": True for output in outputs if passes_on or f"output_{output}" in named}
    return requests | ({"output_router_logits": True} if "router_logits" in names and model.is_transformers else {})


def _holds_stock_model(model: Any) -> bool:
    return any(map(is_transformers_model, model.modules())) if hasattr(model, "modules") else False


def refuse_unknown_ids(model: ModelInfo, batch: Batch) -> None:
    """Refuse token ids that are not in the model's vocabulary, and labels that are not among its classes."""
    ids, labels = batch.get(IDS), batch.get(LABELS)
    if torch.is_tensor(ids) and (size := model.vocabulary) is not None:
        marks = list(model.placeholder_ids)
        _refuse_outside(ids, size, marks, IDS, "token id", "Tokenise with the model's own tokenizer.")
    if torch.is_tensor(labels) and not labels.is_floating_point() and (size := model.classes) is not None:
        _refuse_outside(labels, size, [IGNORE], LABELS, "label", f"Use {IGNORE} for no label.")


def _refuse_outside(values: torch.Tensor, size: int, allowed: list[int], field: str, noun: str, fix: str) -> None:
    values = values.long()
    outside = (values < 0) | (values >= size)
    if (
        outside.any()
        and (outside := outside & ~torch.isin(values, values.new_tensor(allowed, dtype=torch.int64))).any()
    ):
        raise BatchError(
            f"{noun} {int(values[outside][0])} is outside the model's range of 0 to {size - 1}. {fix}",
            field=field,
            position=int(outside.nonzero()[0, 0]),
        )
