"""Generating with the model's own `generate`, so that each row gets what it would alone."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, MASK
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import ModelInfo, config_value, parameters_of
from batchloom.core.tree import Path, map_leaves
from batchloom.running.executors.base import Logits
from batchloom.running.executors.completions import Completion, Watcher
from batchloom.running.executors.generation_options import GenerationOptions, generator_of
from batchloom.running.executors.ladder import ALONE, EQUAL_SHAPES, Rung
from batchloom.running.executors.sampling import sample_seed

TIMES = "token_timestamps"
# So many of each step's highest logits are noted for the check.
_BEST_LOGITS = 16


class _Step(Protocol):
    max_new_tokens: int
    seed: int

    def room(self, prompt_length: int) -> int: ...

    def options_for(self, batch: Batch) -> dict[str, Any]: ...


class StockGenerate:
    """Calls the model's `generate` on each group of rows that may generate together.

    A field that it has warned of is added to `quiet_fields`. While `logits` is set, it stores each row's highest logits
    there, for the check.
    """

    def __init__(
        self, step: _Step, info: ModelInfo, options: GenerationOptions, quiet_fields: set[str], wants_log_probs: bool
    ) -> None:
        self._step, self._info, self._quiet_fields = step, info, quiet_fields
        self.options, self.wants_log_probs = options, wants_log_probs
        self.forced_rung: Rung | None
        self.forced_rung, self.forced_by = options.forced_rung(info) or (None, "")
        self.logits: dict[int, Logits] | None = None

    def __call__(self, model: Any, batch: Batch) -> list[list[Completion]]:
        row_ids = batch.row_ids or list(range(batch.num_rows))
        groups: dict[Hashable, list[tuple[int, int]]] = {}
        for position, key in enumerate(self.group_keys(batch)):
            for number in range(self.options.sample_count):
                groups.setdefault((key, number * (self.forced_rung is ALONE)), []).append((position, number))
        completions: list[list[Completion]] = [[] for _ in row_ids]
        for group in groups.values():
            rows = batch.select([position for position, _ in group], multiple_of=1)
            seeds = [sample_seed(self._step.seed, row_ids[position], number) for position, number in group]
            made = self._generate(generator_of(model), rows, [row_ids[position] for position, _ in group], seeds)
            for (position, _), own in zip(group, made, strict=True):
                completions[position] += own
        return completions

    def group_keys(self, batch: Batch) -> list[Hashable]:
        """Rows generate together only where that cannot change what they generate."""
        if self.forced_rung is ALONE:
            return list(range(batch.num_rows))
        info, placed = self._info, batch.placements()
        lengths = {
            name: placed[name,][1].layout.shapes[:, 0].tolist() if (name,) in placed else [0] * batch.num_rows
            for name in (IDS, "decoder_input_ids")
        }
        by_length = self.forced_rung is EQUAL_SHAPES
        # A prompt longer than `room` runs alone: it may end in time, but a batch would carry it past the last position.
        room = None if info.is_encoder_decoder or info.context is None else info.context - self._step.max_new_tokens
        # A row that reaches the switch of a rotary scaling would take the others across it.
        below_switch = float("inf") if info.rope_switch is None else info.rope_switch - self._step.max_new_tokens
        are_long = _long_clips(info, batch)
        options = [repr(map_leaves(_as_python, own)) for own in row_options(info, batch)]
        return [
            ("alone", row)
            if are_long[row] or (room is not None and length > room)
            else (
                (by_length or length > below_switch) and length,
                holds_the_answer(batch) or prefix,
                self._step.room(length),
                own,
            )
            for row, (length, prefix, own) in enumerate(zip(*lengths.values(), options, strict=True))
        ]

    def _generate(self, model: Any, batch: Batch, row_ids: list[int], seeds: list[int]) -> list[list[Completion]]:
        info, stops, sampler = self._info, self.options.stops, self.options.sampler
        batch = batch if info.is_encoder_decoder else _ending_in_tokens(batch.padded_on("left"))
        inputs, mask = self.inputs(batch), None if info.is_encoder_decoder else batch.get(MASK)
        paddings = (mask.cumsum(1) == 0).sum(1).tolist() if torch.is_tensor(mask) else [0] * len(row_ids)
        most = self._step.room(inputs[IDS].shape[1] - paddings[0] if IDS in inputs else 0)
        options = self.options.for_generate(info, most) | self._step.options_for(batch) | row_options(info, batch)[0]
        options["max_new_tokens"] = most
        if (allowed := options.get("prefix_allowed_tokens_fn")) is not None:
            options["prefix_allowed_tokens_fn"] = lambda position, ids: allowed(0, ids[paddings[position] :])
        watcher, steps = Watcher(stops, paddings, self.wants_log_probs), list[torch.Tensor]()
        processors: list[Any] = []
        if self.logits is not None and info.is_transformers:
            processors.append(lambda _, scores: _noted(scores, steps))
        if stops.has_strings or self.wants_log_probs:
            processors.append(watcher.see_prefixes)
            options["stopping_criteria"] = _with(options, "stopping_criteria", "StoppingCriteriaList", [watcher])
        if processors := processors + ([sampler.processor(seeds)] if sampler else []):
            options["logits_processor"] = _with(options, "logits_processor", "LogitsProcessorList", processors)
        with torch.random.fork_rng(enabled=self.options.samples_alone), ExitStack() as hooks:
            if self.options.samples_alone:
                torch.manual_seed(seeds[0])
            # With an assistant or guidance, the last pass is not that of the last token.
            if self.wants_log_probs and not self.options.takes_several_passes:
                hooks.enter_context(info.inner.register_forward_hook(watcher.see_outputs))
            made = model.generate(**inputs, **options)

        made, times = (made["sequences"].cpu(), made.get(TIMES)) if isinstance(made, Mapping) else (made.cpu(), None)
        copies = len(made) // batch.num_rows
        made = made[:, (start := self._prompt_width(inputs, made, copies)) :]
        if _is_whisper(info) and made.shape[1] < most and stops.ends:
            # It strips the end token and then pads with it, so the longest row alone would be without one.
            made = torch.nn.functional.pad(made, (0, 1), value=stops.ends[0])
        rows = [watcher.completion(place // copies, own, most) for place, own in enumerate(made.tolist())]
        if times is not None:  # The end token has the time of the one before.
            times = torch.cat([times[:, start:], times[:, -1:] if times.numel() else times.new_zeros(len(times), 1)], 1)
            rows = [row._replace(times=own[: len(row.tokens)].cpu()) for row, own in zip(rows, times, strict=True)]
        if self.logits is not None and steps and len(steps[0]) % len(row_ids) == 0:
            # Beams are reordered after the first step, so only that step is compared.
            alive = len(steps[0]) // len(row_ids)
            by_row = torch.stack([step for step in steps[: 1 if alive > 1 else None] if len(step) == len(steps[0])], 1)
            for row, values, (tokens, *_) in zip(row_ids, by_row[::alive], rows[::copies], strict=True):
                self.logits.setdefault(row, Logits(values[: len(tokens)], tokens))
        return [rows[start : start + copies] for start in range(0, len(rows), copies)]

    def _prompt_width(self, inputs: dict[str, Any], made: torch.Tensor, copies: int) -> int:
        """`generate` puts the prompt, or the decoder's start, in front of the new tokens; but not for every model."""
        model, is_seq2seq = self._info.inner, self._info.is_encoder_decoder
        prompt = inputs.get("decoder_input_ids" if is_seq2seq else IDS)
        starts = (self.options["decoder_start_token_id"], config_value(model, "decoder_start_token_id"))
        start = next((id_ for id_ in (*starts, self.options["bos_token_id"]) if id_ is not None), None)
        has_start = int(start is not None and bool((made[:, :1] == start).all()))
        if prompt is None:
            return has_start
        for skip in (0, has_start):
            if torch.equal(made[:, skip : skip + prompt.shape[1]], prompt.cpu().long().repeat_interleave(copies, 0)):
                return skip + int(prompt.shape[1])
        return has_start if is_seq2seq else 0

    def inputs(self, batch: Batch) -> dict[str, Any]:
        inner, model = self._info.inner, generator_of(self._info.model)
        taken = {
            *parameters_of(model.generate)[0],
            *parameters_of(getattr(inner, "forward", inner.generate))[0],
            IDS,
            MASK,
        }
        # Positions are left to `generate`, which extends them.
        taken -= {LABELS, "position_ids", *(DECODER if holds_the_answer(batch) else ())}
        made = {path[0] for path, placement in batch.known_placements.items() if placement.derived}
        if left_out := [name for name in batch if name not in taken and name not in self._quiet_fields | made]:
            self._quiet_fields.update(left_out)
            warn(f"the fields {left_out} were left out, since neither the model's generate nor its forward names them.")
        taken -= option_names(self._info, batch)
        if taken.isdisjoint(batch):  # `generate` would make up a text from its start token.
            fields = f"the batch has the fields {list(batch)} and the meta fields {list(batch.meta)}"
            raise BatchError(f"there is nothing to generate from: {fields}. Tokenise the rows with encode().")
        return {name: value for name, value in batch.items() if name in taken}


def option_names(info: ModelInfo, batch: Batch) -> set[str]:
    """The fields that the model's own `generate` takes as options. Except for Whisper, a tensor is an input."""
    import transformers

    if not hasattr(info.inner, "generate"):
        return set()
    others = transformers.GenerationMixin.generate, getattr(info.inner, "forward", info.inner.generate)
    names = set(parameters_of(info.inner.generate)[0]).difference(*(parameters_of(other)[0] for other in others))
    return names & {*batch.meta, *(batch if _is_whisper(info) else ())}


def _is_whisper(info: ModelInfo) -> bool:
    return bool(config_value(info.inner, "model_type") == "whisper")


def _long_clips(info: ModelInfo, batch: Batch) -> list[bool]:
    """Whisper transcribes a clip of over 30 seconds in another way, and with it all the clips of its batch."""
    if not _is_whisper(info) or (features := batch.placed("input_features")) is None:
        return [False] * batch.num_rows
    return (features[1].layout.shapes[:, -1] > 2 * info.inner.config.max_source_positions).tolist()  # type: ignore[no-any-return]


def row_options(info: ModelInfo, batch: Batch) -> list[dict[str, Any]]:
    columns = {name: batch.meta.get(name) for name in sorted(option_names(info, batch))}
    for name in columns.keys() - batch.meta.keys():
        tensor, placement = batch.placements()[name,]
        values = (own if own is None else torch.as_tensor(own).to(tensor) for own in placement.values(tensor))
        columns[name] = [own if own is None or own.ndim else own.item() for own in values]
    return [
        {name: values[row] for name, values in columns.items() if values and values[row] is not None}
        for row in range(batch.num_rows)
    ]


def _as_python(_: Path, leaf: Any) -> Any:
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf


def _noted(scores: torch.Tensor, steps: list[torch.Tensor]) -> torch.Tensor:
    steps.append(scores.topk(min(_BEST_LOGITS, scores.shape[1])).values)
    return scores


def _with(options: dict[str, Any], name: str, kind: str, more: list[Any]) -> Any:
    """The call's logits processors or stopping criteria, and more."""
    import transformers

    return getattr(transformers, kind)([*(options.get(name) or ()), *more])


def holds_the_answer(batch: Batch) -> bool:
    """Whether the decoder's inputs are the labels shifted, and not a prefix to go on from."""
    inputs, labels = batch.get("decoder_input_ids"), batch.get(LABELS)
    if not (torch.is_tensor(inputs) and torch.is_tensor(labels)) or inputs.shape != labels.shape:
        return False
    return bool(((inputs[:, 1:] == labels[:, :-1]) | (labels[:, :-1] == IGNORE) | (labels[:, 1:] == IGNORE)).all())


def _ending_in_tokens(batch: Batch) -> Batch:
    """Move padding that rows came with from the right to the left, or the model would continue from it."""
    mask = batch.get(MASK)
    if not torch.is_tensor(mask) or mask.ndim != 2 or mask[:, -1:].all():
        return batch
    trailing = (mask.flip(1).cumsum(1) == 0).sum(1).tolist()
    for name, value in batch.items():
        if torch.is_tensor(value) and value.shape[:2] == mask.shape and batch.known_placements[name,].left:
            batch[name] = torch.stack([row.roll(places, 0) for row, places in zip(value, trailing, strict=True)])
    return batch
