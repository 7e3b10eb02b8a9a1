"""The step for generation."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from types import MappingProxyType
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, MASK
from batchloom.core.errors import BatchError, require_positive, warn
from batchloom.core.model import config_value, context_length, is_transformers_model, parameters_of, unwrap
from batchloom.running.forward import StepError
from batchloom.running.sampling import RowSampler, row_seed

# These read the prompt or its length, and would take left padding for part of it.
_READ_THE_PROMPT = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "forced_bos_token_id": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "logits_processor": None,
    "watermarking_config": None,
}
_READ_THE_INPUT = {"encoder_repetition_penalty": 1.0, "encoder_no_repeat_ngram_size": 0}
# With these a row may end without an end token, after which its padding could not be told from its text. The last
# three need a batch of one anyway.
_ONE_ROW_ONLY = {
    "stop_strings": None,
    "stopping_criteria": None,
    "max_time": None,
    "assistant_model": None,
    "prompt_lookup_num_tokens": None,
    "guidance_scale": 1.0,
}


class Generate:
    """A step that generates: `evaluate(model, rows, collator, step=Generate(max_new_tokens=64), keep=["sequences"])`.

    `sequences` holds each row's new tokens, up to and including its end token; with `num_return_sequences`, a list of
    such. With a tokenizer, `text` holds them decoded. Greedy and beam output equals that of the row alone.

    Args:
        max_new_tokens: The most tokens to generate for a row.
        tokenizer: Decodes `text`. By default the collator's, unless the rows have a `text` of their own.
        seed: When sampling, a row's tokens depend only on this and its index in the dataset.
        **options: For the model's `generate`, such as `num_beams` or `do_sample`.
    """

    axes = MappingProxyType({"sequences": ("row",), "text": ("row",)})

    def __init__(self, max_new_tokens: int, *, tokenizer: Any = None, seed: int = 0, **options: Any) -> None:
        require_positive(max_new_tokens=max_new_tokens)
        for name in ("max_length", "return_dict_in_generate"):
            if options.get(name):
                raise BatchError(f"Generate takes no {name}=: it returns each row's new tokens, up to max_new_tokens.")
        self.max_new_tokens, self.tokenizer, self.seed, self.options = max_new_tokens, tokenizer, seed, options
        self.collators_tokenizer: Any = None
        self.quiet_fields = {LABELS, "position_ids", "special_tokens_mask", "token_type_ids", *DECODER}

    def within(self, collator: Any, kept: list[str]) -> Generate:
        """A copy for one run."""
        if getattr(collator, "packing", None) is not None:
            raise BatchError("packed rows cannot generate. Use a Collator without pack=True.")
        bound = copy.copy(self)
        bound.collators_tokenizer, bound.quiet_fields = (
            getattr(collator, "tokenizer", None),
            {*self.quiet_fields, *kept},
        )
        return bound

    def settings(self) -> dict[str, Any]:
        """What decides the output, to tell one evaluation from another."""
        return {
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
            "decodes": self.tokenizer is not None,
            **self.options,
        }

    def setting(self, model: Any, name: str) -> Any:
        """A generation option as the call will have it."""
        config = self.options.get("generation_config")
        defaults = (
            getattr(source, name, None) for source in (config, getattr(unwrap(model), "generation_config", None))
        )
        return self.options.get(name, next((value for value in defaults if value is not None), None))

    def copies(self, model: Any) -> int:
        """How many sequences a row keeps alive."""
        return max(self.setting(model, "num_beams") or 1, self.setting(model, "num_return_sequences") or 1)

    def __call__(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        """`sequences`, and `text` where there is a tokenizer, each with one entry a row."""
        generator = model if hasattr(model, "generate") else unwrap(model)
        if not hasattr(generator, "generate"):
            raise StepError(f"a {type(generator).__name__} has no generate method. Load a model with a language head.")
        row_ids = batch.row_ids or list(range(batch.num_rows))
        groups: dict[Hashable, list[int]] = {}
        for position, key in enumerate(self._group_keys(model, batch)):
            groups.setdefault(key, []).append(position)
        sequences: list[Any] = [None] * batch.num_rows
        for positions in groups.values():
            made = self._generate(generator, batch.select(positions, multiple_of=1), [row_ids[p] for p in positions])
            for position, own in zip(positions, made, strict=True):
                sequences[position] = own
        tokenizer = self.tokenizer
        if tokenizer is None and "text" not in batch.meta:
            tokenizer = self.collators_tokenizer
        if not hasattr(tokenizer, "decode"):
            return {"sequences": sequences}

        def decode(ids: Any) -> Any:
            return (
                list(map(decode, ids))
                if isinstance(ids, list)
                else tokenizer.decode(ids.tolist(), skip_special_tokens=True)
            )

        return {"sequences": sequences, "text": list(map(decode, sequences))}

    def _uses(self, model: Any, neutral: dict[str, Any]) -> bool:
        return any(self.setting(model, name) not in (None, value) for name, value in neutral.items())

    def _samples_alone(self, model: Any) -> bool:
        return bool(self.setting(model, "do_sample")) and (self.copies(model) > 1 or bool(self.setting(model, "top_h")))

    def _group_keys(self, model: Any, batch: Batch) -> list[Hashable]:
        """Rows generate together only where that cannot change what they generate."""
        if self._uses(model, _ONE_ROW_ONLY) or self._samples_alone(model):
            return list(range(batch.num_rows))
        placed, is_seq2seq = batch.placements(), config_value(model, "is_encoder_decoder")
        lengths = {
            name: placed[name,][1].layout.shapes[:, 0].tolist() if (name,) in placed else [0] * batch.num_rows
            for name in (IDS, "decoder_input_ids")
        }
        by_length = self._uses(model, _READ_THE_INPUT) or (not is_seq2seq and self._uses(model, _READ_THE_PROMPT))
        # Alone, such a row may end in time; in a batch it would be carried on past the model's last position.
        room = None if is_seq2seq or (limit := context_length(model)) is None else limit - self.max_new_tokens
        return [
            ("alone", row)
            if room is not None and length > room
            else (by_length and length, holds_the_answer(batch) or prefix)
            for row, (length, prefix) in enumerate(zip(*lengths.values(), strict=True))
        ]

    def _generate(self, model: Any, batch: Batch, row_ids: list[int]) -> list[Any]:
        is_seq2seq = config_value(model, "is_encoder_decoder")
        inputs = self._inputs(model, batch if is_seq2seq else _ending_in_tokens(batch.padded_on("left")))
        ends = self.setting(model, "eos_token_id")
        ends = torch.as_tensor([] if ends is None else ends, dtype=torch.int64).reshape(-1)
        options = {**self.options, "max_new_tokens": self.max_new_tokens}
        if hasattr(model, "generation_config"):
            options["return_dict_in_generate"] = False
            if is_transformers_model(unwrap(model)):
                options["synced_gpus"] = False  # batchloom keeps the ranks of a sharded model in step itself.
            if self.setting(model, "pad_token_id") is None and len(ends):
                options["pad_token_id"] = int(ends[0])
        if self.setting(model, "stop_strings"):
            options["tokenizer"] = self.collators_tokenizer if self.tokenizer is None else self.tokenizer
        seeds, samples_alone = [row_seed(self.seed, row) for row in row_ids], self._samples_alone(model)
        if self.setting(model, "do_sample") and not samples_alone:
            options = RowSampler(lambda name: self.setting(model, name), seeds).take_over(options)
        with torch.random.fork_rng(enabled=samples_alone):
            if samples_alone:
                torch.manual_seed(seeds[0])
            made = model.generate(**inputs, **options).cpu()

        copies = len(made) // batch.num_rows
        made = made[:, self._prompt_width(model, inputs, made, copies) :]
        if config_value(model, "model_type") == "whisper" and made.shape[1] < self.max_new_tokens and len(ends):
            # It strips the end token and then pads with it, so the longest row alone would be without one.
            made = torch.nn.functional.pad(made, (0, 1), value=int(ends[0]))
        is_end = torch.isin(made, ends)
        lengths = (is_end.cumsum(1) - is_end.long() == 0).sum(1).tolist()
        rows = [ids[:length].clone() for ids, length in zip(made, lengths, strict=True)]
        return rows if copies == 1 else [rows[start : start + copies] for start in range(0, len(rows), copies)]

    def _prompt_width(self, model: Any, inputs: dict[str, Any], made: torch.Tensor, copies: int) -> int:
        """`generate` puts the prompt, or the decoder's start, in front of the new tokens; but not for every model."""
        is_seq2seq = config_value(model, "is_encoder_decoder")
        prompt = inputs.get("decoder_input_ids" if is_seq2seq else IDS)
        starts = (self.setting(model, "decoder_start_token_id"), config_value(model, "decoder_start_token_id"))
        start = next((id_ for id_ in (*starts, self.setting(model, "bos_token_id")) if id_ is not None), None)
        has_start = int(start is not None and bool((made[:, :1] == start).all()))
        if prompt is None:
            return has_start
        for skip in (0, has_start):
            if torch.equal(made[:, skip : skip + prompt.shape[1]], prompt.cpu().long().repeat_interleave(copies, 0)):
                return skip + int(prompt.shape[1])
        return has_start if is_seq2seq else 0

    def _inputs(self, model: Any, batch: Batch) -> dict[str, Any]:
        inner = unwrap(model)
        taken = {
            *parameters_of(model.generate)[0],
            *parameters_of(getattr(inner, "forward", inner.generate))[0],
            IDS,
            MASK,
        }
        # Positions are left to `generate`, which extends them.
        taken -= {LABELS, "position_ids", *(DECODER if holds_the_answer(batch) else ())}
        if left_out := [name for name in batch if name not in taken and name not in self.quiet_fields]:
            self.quiet_fields.update(left_out)
            warn(f"the fields {left_out} were left out, since neither the model's generate nor its forward names them.")
        return {name: value for name, value in batch.items() if name in taken}


def holds_the_answer(batch: Batch) -> bool:
    """Whether the decoder's inputs are the labels shifted, and not a prefix to go on from."""
    inputs, labels = batch.get("decoder_input_ids"), batch.get(LABELS)
    if not (torch.is_tensor(inputs) and torch.is_tensor(labels)) or inputs.shape != labels.shape:
        return False
    return bool(((inputs[:, 1:] == labels[:, :-1]) | (labels[:, :-1] == IGNORE) | (labels[:, 1:] == IGNORE)).all())


def _ending_in_tokens(batch: Batch) -> Batch:
    """Rows that came padded on the right are turned round, or the model would go on from their padding."""
    mask = batch.get(MASK)
    if not torch.is_tensor(mask) or mask.ndim != 2 or mask[:, -1:].all():
        return batch
    trailing = (mask.flip(1).cumsum(1) == 0).sum(1).tolist()
    for name, value in batch.items():
        if torch.is_tensor(value) and value.shape[:2] == mask.shape and batch.known_placements[name,].left:
            batch[name] = torch.stack([row.roll(places, 0) for row, places in zip(value, trailing, strict=True)])
    return batch
