"""`log_probs`: every form of batch becomes the model's inputs, and for each token its place among them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.flat import Branches
from batchloom.batching.isolation import require_isolation
from batchloom.batching.media import media_in, repeated_media
from batchloom.batching.names import COMPLETION, IDS, IGNORE, LABELS, MASK, PLACES, POSITIONS
from batchloom.batching.packing import PACK_ITEMS
from batchloom.batching.placement import Placement, from_positions
from batchloom.core.errors import BatchError
from batchloom.core.model import ModelInfo, parameters_of, shifts_labels
from batchloom.core.tree_masks import TreeMasks
from batchloom.core.turns import own_turn
from batchloom.distributed.models import without_ddp
from batchloom.running.executors.model_call import refuse_unknown_ids
from batchloom.running.executors.training_head import target_log_probs

Inputs = dict[str, Any]


def log_probs(model: Any, batch: Mapping[str, Any], *, per_token: bool = False) -> torch.Tensor:
    """The log-probability of each row's or choice's scored tokens under a causal language model, with gradients.

        scores = log_probs(model, batch)    # (rows,) under CausalLM(), (rows, choices) under Choices()

    The model runs as it is, in its own mode and precision, and the logits of all positions are never held. A row with
    no scored token gets 0, as does a filler. A choice that a row lacks gets `-inf`.

    Args:
        model: It may be inside PEFT, DDP, FSDP2 or `torch.compile`.
        batch: Padded, packed or shared. Another collator's needs `input_ids`, and `labels` or a `completion_mask`.
        per_token: Give each scored token's own value, and 0 for the others, in the shape of the labels or the mask.
    """
    if shifts_labels(model) is False:
        raise BatchError("log_probs is for causal language models, such as those of AutoModelForCausalLM.")
    if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get(IDS)) or batch[IDS].ndim not in (2, 3):
        raise BatchError("log_probs takes a collated batch of token ids. Write log_probs(model, collator(rows)).")
    info, pack = ModelInfo.of(model), _pack_of(batch)
    inputs, is_packed = _taken(info, batch), pack is not None or PLACES in batch
    targets = _targets(batch, pack)
    refuse_unknown_ids(info, Batch({IDS: _by_row(batch), LABELS: targets}))
    own = batch.known_placements.get((POSITIONS,)) if isinstance(batch, Batch) and targets.ndim == 2 else None
    has_axes = own is not None and bool(own.sequence_axis) and inputs.pop(POSITIONS, None) is not None
    inputs, places = (_packed if is_packed else _padded)(info, batch, inputs)
    if has_axes and isinstance(batch, Batch):  # transformers has these as (3, rows, tokens).
        inputs[POSITIONS] = batch.padded_on("right")[POSITIONS].transpose(0, int(info.is_transformers))
    _refuse_rescaling(info, batch, pack)
    scored = targets[..., 1:] != IGNORE
    # Rows that share a prefix also share its targets.
    size = int(targets.max()) + 1 if scored.any() else 1
    pairs, which = torch.unique(places[..., :-1][scored] * size + targets[..., 1:][scored], return_inverse=True)
    with own_turn(model):
        found = target_log_probs(info, inputs, inputs[IDS].shape[1], pairs // size, pairs % size)
    values = found.new_zeros(targets.shape)
    values[..., 1:][scored.to(found.device)] = found[which.to(found.device)] * getattr(batch, "weight", 1)
    if per_token:
        return values
    if pack is not None:
        lengths = pack.layout.shapes[:, 0].tolist()
        return torch.stack([row.sum() for row in torch.split(values[0, : sum(lengths)], lengths)])
    is_absent = (targets == IGNORE).all(-1) & (targets.ndim == 3)
    return values.sum(-1).masked_fill(is_absent.to(values.device), -torch.inf)


def _pack_of(batch: Mapping[str, Any]) -> Placement | None:
    """Where the rows lie, if they and their labels are end to end."""
    if PLACES in batch or batch.get(MASK) is not None or POSITIONS not in batch:
        return None
    known = batch.known_placements.get((IDS,)) if isinstance(batch, Batch) else None
    if known is not None and known.packed:
        return known
    if len(batch[IDS]) > 1 and (batch[POSITIONS][..., 1:] == 0).any():
        raise BatchError("a batch of several packs is not supported. Join them into one row.", field=POSITIONS)
    return from_positions(batch[POSITIONS])


def _by_row(batch: Mapping[str, Any]) -> torch.Tensor:
    ids: torch.Tensor = batch[IDS][0, batch[PLACES]] if PLACES in batch else batch[IDS]
    return ids


def _targets(batch: Mapping[str, Any], pack: Placement | None) -> torch.Tensor:
    """For each token, what the output before it should predict. A sequence's first has nothing before it."""
    ids = _by_row(batch)
    labels, mask = (batch.get(name) if ids.ndim == 2 or name != LABELS else None for name in (LABELS, COMPLETION))
    given = [value for value in (labels, mask) if value is not None]
    if not given or any(getattr(value, "shape", None) != ids.shape for value in given):
        raise BatchError(
            f"log_probs needs labels or a completion_mask in the tokens' shape, {tuple(ids.shape)}; the batch has the "
            f"fields {list(batch)}. Give the Collator objective=CausalLM() or objective=Choices()."
        )
    scored = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    scored[..., :1] = False
    if pack is not None:
        starts = pack.layout.offsets()
        scored[0, starts[starts < ids.shape[1]].tolist()] = False
    elif PLACES not in batch and (real := batch.get(MASK)) is not None:
        if real.shape != ids.shape:
            raise BatchError(f"has the shape {tuple(real.shape)}, but needs one entry for each token.", field=MASK)
        scored[..., 1:] &= (real[..., 1:] != 0) & (real[..., :-1] != 0)
    return torch.where(scored, ids if labels is None else labels, IGNORE).long()


def _taken(model: ModelInfo, batch: Mapping[str, Any]) -> Inputs:
    """The fields that the model takes. Others, such as a reference model's scores, are the caller's."""
    named, has_kwargs = parameters_of(getattr(model.inner, "forward", model.inner))
    wanted = {IDS, *named, *((MASK, *PACK_ITEMS) if has_kwargs else ())} - {LABELS}
    inputs = {name: value for name, value in batch.items() if name in wanted}
    return inputs | ({"use_cache": False} if "use_cache" in named else {})


def _refuse_others(inputs: Inputs, fitting: tuple[int, ...] | None, fix: str) -> None:
    for name, value in inputs.items():
        if name not in (IDS, MASK, *PACK_ITEMS) and tuple(getattr(value, "shape", ())[:3]) != fitting:
            raise BatchError(f"the model takes it, but {fix}", field=name)


def _packed(model: ModelInfo, batch: Mapping[str, Any], inputs: Inputs) -> tuple[Inputs, torch.Tensor]:
    ids, tree = batch[IDS], batch.get(MASK)
    if PLACES in batch:
        _refuse_others(inputs, None, "only tokens can be shared, or packed by choice. Use pack=False.")
    packs = Collator(pack=True, cu_seq_lens="cu_seq_lens_q" in batch, seq_idx="seq_idx" in batch)
    require_isolation(without_ddp(model.model, together=False), packs, isinstance(tree, Branches))
    if isinstance(tree, Branches):
        inputs[MASK] = tree.masks(TreeMasks(model, ids.device))
    return inputs, batch[PLACES] if PLACES in batch else torch.arange(ids.shape[1], device=ids.device)[None]


def _padded(model: ModelInfo, batch: Mapping[str, Any], inputs: Inputs) -> tuple[Inputs, torch.Tensor]:
    """Each sequence becomes a row that starts at the first position, as it would alone."""
    ids, mask = batch[IDS], batch.get(MASK)
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    width, present = ids.shape[-1], real.any(-1) if ids.ndim == 3 else torch.ones_like(real[:, 0])
    media = {name: inputs.pop(name) for name in media_in(batch) if name in inputs} if isinstance(batch, Batch) else {}
    if ids.ndim == 3:
        if isinstance(batch, Batch):
            repeated = repeated_media(batch, present.nonzero()[:, 0].numpy(force=True))
            inputs |= {name: media[name] for name in media.keys() - repeated.keys()}
            media = {name: repeated[name][0] for name in media.keys() & repeated.keys()}
        _refuse_others(inputs, ids.shape, "it has no entry for each token of each choice. Score these as rows.")
        inputs = {name: value[present] if torch.is_tensor(value) else value for name, value in inputs.items()}
    starts, steps = real.byte().argmax(-1, keepdim=True), torch.arange(width, device=ids.device)
    if starts.any():
        order = (steps + starts[present]) % width
        rows = torch.arange(len(order), device=ids.device)[:, None]
        for name, value in inputs.items():
            if name == POSITIONS:
                inputs[name] = value.expand(*value.shape[:-2], *order.shape)[..., rows, order]
            elif torch.is_tensor(value) and value.shape[:2] == order.shape and not name.startswith(("pixel", "image")):
                inputs[name] = value[rows, order]
    numbers = present.flatten().cumsum(0).view(present.shape) - 1
    return inputs | media, numbers[..., None] * width + (steps - starts) % width


def _refuse_rescaling(model: ModelInfo, batch: Mapping[str, Any], pack: Placement | None) -> None:
    """Past a width, some models rescale the rotary positions of the whole batch."""
    if model.rope_switch is None:
        return
    if pack is not None:
        lengths = torch.from_numpy(pack.layout.shapes[:, 0])
    elif PLACES in batch:
        lengths = batch[POSITIONS][0, batch[PLACES]].amax(-1) + 1
    else:
        lengths = batch.get(MASK, torch.ones_like(batch[IDS])).sum(-1)
    width = int(lengths.max()) if pack is not None or PLACES in batch else batch[IDS].shape[-1]
    shortest = int(lengths.masked_fill(lengths < 2, width).min())
    if model.rope_switch < width and shortest < (width if model.dynamic_rotaries else model.rope_switch + 1):
        raise BatchError(
            f"the model rescales its positions past {model.rope_switch:,} tokens, so this batch's {width:,} would "
            f"change a row of {shortest:,}. Give longer rows batches of their own, without padding."
        )
    model.forget_widths()
