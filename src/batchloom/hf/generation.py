"""`predict_with_generate`: the trainer's generation options as a step, with ids laid out as the stock loop has them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS, MASK
from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError
from batchloom.core.model import config_value
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, PREDICTIONS
from batchloom.running.executors.completions import Completion
from batchloom.running.executors.generate import Generate
from batchloom.running.executors.generation_options import generator_of
from batchloom.running.executors.stock_generate import holds_the_answer
from batchloom.running.scoring.loss import LOSS_NAMES

# What transformers generates where no length is set.
_DEFAULT_NEW_TOKENS = 20


class TrainerGenerate(Generate):
    """`predictions` are the `sequences` after what came before them: the prompt, or the decoder's start token."""

    axes = MappingProxyType(dict.fromkeys(("sequences", PREDICTIONS, LABEL_IDS, INPUTS, LOSSES, *LOSS_NAMES), ("row",)))

    def __init__(self, trainer: Any, options: Mapping[str, Any], losses: Mapping[str, Any]) -> None:
        """`losses` has columns with an entry for each dataset row, to hand on beside its predictions."""
        args, config = trainer.args, trainer.model.generation_config
        options = {name: value for name, value in options.items() if value is not None and name != "synced_gpus"}
        config = options.get("generation_config", config)
        if getattr(args, "generation_num_beams", None) is not None:
            options.setdefault("num_beams", args.generation_num_beams)
        unset = GenerationConfig().max_length  # type: ignore[no-untyped-call]
        own_length = None if config.max_length == unset else config.max_length
        length = options.pop("max_length", None) or getattr(args, "generation_max_length", None) or own_length
        new_tokens = options.pop("max_new_tokens", None) or config.max_new_tokens
        self._is_seq2seq = bool(config_value(trainer.model, "is_encoder_decoder"))
        self._max_length = None if new_tokens else length
        self._trainer, self._losses, self.prediction_names = trainer, losses, [PREDICTIONS]
        super().__init__(new_tokens or (length - 1 if length else _DEFAULT_NEW_TOKENS), seed=args.seed, **options)

    def room(self, prompt_length: int) -> int:
        return self.max_new_tokens if self._max_length is None or self._is_seq2seq else self._max_length - prompt_length

    def outputs(self, model: Any, batch: Batch, completions: list[list[Completion]]) -> dict[str, list[Any]]:
        prompts = self._prompts(model, batch)
        sequences = [row[0].tokens if len(row) == 1 else [own.tokens for own in row] for row in completions]
        labels = _by_row(batch, LABELS)
        predictions: list[Any] = [
            [torch.cat([prompt, one]) for one in own] if isinstance(own, list) else torch.cat([prompt, own])
            for prompt, own in zip(prompts, sequences, strict=True)
        ]
        if (preprocess := self._trainer.preprocess_logits_for_metrics) is not None:
            predictions = [
                preprocess(own[None], labels[row][None] if labels else None)[0] for row, own in enumerate(predictions)
            ]
        inputs = INPUTS in self._trainer.args.include_for_metrics and _by_row(batch, model.main_input_name)
        losses = {name: [column[row] for row in batch.row_ids or ()] for name, column in self._losses.items()}
        return {"sequences": sequences, PREDICTIONS: predictions, LABEL_IDS: labels, INPUTS: inputs or [], **losses}

    def complete(self, model: Any, batch: Batch) -> list[list[Completion]]:
        if self._max_length is None:
            return super().complete(model, batch)
        prompts = self._prompts(model, batch)
        # `max_length` counts the prompt, so only rows of one length have the same room.
        lengths, generator = np.array(list(map(len, prompts))), generator_of(model)
        sequences: list[Any] = [None] * len(prompts)
        generate = generator.generate

        @functools.wraps(generate)
        def up_to_max_length(max_new_tokens: int, **options: Any) -> Any:
            return generate(max_length=self._max_length, **options)

        for length in np.unique(lengths).tolist():
            positions = np.flatnonzero(lengths == length).tolist()
            if length >= self._max_length:
                problem = f"{length} tokens leave no room within max_length={self._max_length}. Pass max_new_tokens=."
                raise BatchError(problem, field=IDS, position=positions[0])
            with swapped(generator, generate=up_to_max_length):
                made = super().complete(model, batch.select(positions))
            for position, own in zip(positions, made, strict=True):
                sequences[position] = own
        return sequences

    def _prompts(self, model: Any, batch: Batch) -> list[torch.Tensor]:
        if self._is_seq2seq:
            starts = (self.setting(model, "decoder_start_token_id"), self.setting(model, "bos_token_id"))
            start = torch.tensor([id_ for id_ in starts if id_ is not None][:1], dtype=torch.int64)
            given = [] if holds_the_answer(batch) else _by_row(batch, "decoder_input_ids")
            return [
                ids if torch.equal(ids[:1], start) else torch.cat([start, ids])
                for ids in given or [start] * batch.num_rows
            ]
        ids, masks = _by_row(batch, IDS), _by_row(batch, MASK)
        return [own[mask != 0] for own, mask in zip(ids, masks, strict=True)] if masks else ids


def _by_row(batch: Batch, name: str) -> list[torch.Tensor]:
    if (found := batch.placed(name)) is None:
        return []
    cells = found[1].extract(found[0].cpu())
    return [cells[row] for row in range(batch.num_rows)]
