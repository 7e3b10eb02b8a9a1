"""The step for generation, and the executor that runs it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, MASK
from batchloom.core.errors import BatchError, require_positive, warn
from batchloom.core.model import ModelInfo, config_value, parameters_of, unwrap
from batchloom.running.executors.base import Logits
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.ladder import ALONE, EQUAL_SHAPES
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options
from batchloom.running.scoring.loss import Terms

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

# In the order in which transformers applies them: the option, its class, and the value at which it does nothing.
_WARPERS = (
    ("temperature", "TemperatureLogitsWarper", 1.0),
    ("top_k", "TopKLogitsWarper", 0),
    ("top_p", "TopPLogitsWarper", 1.0),
    ("min_p", "MinPLogitsWarper", 0.0),
    ("typical_p", "TypicalLogitsWarper", 1.0),
    ("epsilon_cutoff", "EpsilonLogitsWarper", 0.0),
    ("eta_cutoff", "EtaLogitsWarper", 0.0),
)
_DEFAULT_TOP_K = 50
# So many of each step's highest logits are noted for the check.
_BEST_LOGITS = 16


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
        # Set by the executor: the run's model, and where to note the rows' logits for the check.
        self.known_model: ModelInfo | None = None
        self.logits: dict[int, Logits] | None = None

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
            raise BatchError(f"a {type(generator).__name__} has no generate method. Load a model with a language head.")
        info = self.known_model or ModelInfo.of(model)
        row_ids = batch.row_ids or list(range(batch.num_rows))
        groups: dict[Hashable, list[int]] = {}
        for position, key in enumerate(self.group_keys(info, batch)):
            groups.setdefault(key, []).append(position)
        sequences: list[Any] = [None] * batch.num_rows
        for positions in groups.values():
            rows = batch.select(positions, multiple_of=1)
            made = self._generate(generator, info, rows, [row_ids[position] for position in positions])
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

    def forced_rung(self, info: ModelInfo) -> str | None:
        """How the options make all rows run, if not padded."""
        model = info.inner
        if self._uses(model, _ONE_ROW_ONLY) or self._samples_alone(model):
            return ALONE.name
        reads = _READ_THE_INPUT if info.is_encoder_decoder else _READ_THE_INPUT | _READ_THE_PROMPT
        return EQUAL_SHAPES.name if self._uses(model, reads) else None

    def group_keys(self, info: ModelInfo, batch: Batch) -> list[Hashable]:
        """Rows generate together only where that cannot change what they generate."""
        if (rung := self.forced_rung(info)) == ALONE.name:
            return list(range(batch.num_rows))
        placed, is_seq2seq = batch.placements(), info.is_encoder_decoder
        lengths = {
            name: placed[name,][1].layout.shapes[:, 0].tolist() if (name,) in placed else [0] * batch.num_rows
            for name in (IDS, "decoder_input_ids")
        }
        by_length = rung == EQUAL_SHAPES.name
        # Alone, such a row may end in time; in a batch it would be carried on past the model's last position.
        room = None if is_seq2seq or info.context is None else info.context - self.max_new_tokens
        # A row that reaches the switch of a rotary scaling would take the others across it.
        below_switch = float("inf") if info.rope_switch is None else info.rope_switch - self.max_new_tokens
        return [
            ("alone", row)
            if room is not None and length > room
            else ((by_length or length > below_switch) and length, holds_the_answer(batch) or prefix)
            for row, (length, prefix) in enumerate(zip(*lengths.values(), strict=True))
        ]

    def _generate(self, model: Any, info: ModelInfo, batch: Batch, row_ids: list[int]) -> list[Any]:
        batch = batch if info.is_encoder_decoder else _ending_in_tokens(batch.padded_on("left"))
        inputs = self._inputs(model, info, batch)
        ends = self.setting(model, "eos_token_id")
        ends = torch.as_tensor([] if ends is None else ends, dtype=torch.int64).reshape(-1)
        options = {**self.options, "max_new_tokens": self.max_new_tokens}
        if hasattr(model, "generation_config"):
            options["return_dict_in_generate"] = False
            if info.is_transformers:
                options["synced_gpus"] = False  # batchloom keeps the ranks of a sharded model in step itself.
            if self.setting(model, "pad_token_id") is None and len(ends):
                options["pad_token_id"] = int(ends[0])
        if self.setting(model, "stop_strings"):
            options["tokenizer"] = self.collators_tokenizer if self.tokenizer is None else self.tokenizer
        if (allowed := options.get("prefix_allowed_tokens_fn")) is not None:
            options["prefix_allowed_tokens_fn"] = _as_if_alone(allowed, None if info.is_encoder_decoder else batch)
        steps: list[torch.Tensor] = []
        if self.logits is not None and info.is_transformers:
            options["logits_processor"] = _processors(options, lambda _, scores: _noted(scores, steps))
        seeds, samples_alone = [row_seed(self.seed, row) for row in row_ids], self._samples_alone(model)
        if self.setting(model, "do_sample") and not samples_alone:
            options = RowSampler(lambda name: self.setting(model, name), seeds).take_over(options)
        with torch.random.fork_rng(enabled=samples_alone):
            if samples_alone:
                torch.manual_seed(seeds[0])
            made = model.generate(**inputs, **options).cpu()

        copies = len(made) // batch.num_rows
        made = made[:, self._prompt_width(info, inputs, made, copies) :]
        if config_value(model, "model_type") == "whisper" and made.shape[1] < self.max_new_tokens and len(ends):
            # It strips the end token and then pads with it, so the longest row alone would be without one.
            made = torch.nn.functional.pad(made, (0, 1), value=int(ends[0]))
        is_end = torch.isin(made, ends)
        lengths = (is_end.cumsum(1) - is_end.long() == 0).sum(1).tolist()
        rows = [ids[:length].clone() for ids, length in zip(made, lengths, strict=True)]
        if self.logits is not None and steps and len(steps[0]) % len(row_ids) == 0:
            # Beams change places after the first step.
            alive = len(steps[0]) // len(row_ids)
            by_row = torch.stack([step for step in steps[: 1 if alive > 1 else None] if len(step) == len(steps[0])], 1)
            for row, values, tokens in zip(row_ids, by_row[::alive], rows[::copies], strict=True):
                self.logits[row] = Logits(values[: len(tokens)], tokens)
        return rows if copies == 1 else [rows[start : start + copies] for start in range(0, len(rows), copies)]

    def _prompt_width(self, info: ModelInfo, inputs: dict[str, Any], made: torch.Tensor, copies: int) -> int:
        """`generate` puts the prompt, or the decoder's start, in front of the new tokens; but not for every model."""
        model, is_seq2seq = info.inner, info.is_encoder_decoder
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

    def _inputs(self, model: Any, info: ModelInfo, batch: Batch) -> dict[str, Any]:
        inner = info.inner
        taken = {
            *parameters_of(model.generate)[0],
            *parameters_of(getattr(inner, "forward", inner.generate))[0],
            IDS,
            MASK,
        }
        # Positions are left to `generate`, which extends them.
        taken -= {LABELS, "position_ids", *(DECODER if holds_the_answer(batch) else ())}
        made = {path[0] for path, placement in batch.known_placements.items() if placement.derived}
        if left_out := [name for name in batch if name not in taken and name not in self.quiet_fields | made]:
            self.quiet_fields.update(left_out)
            warn(f"the fields {left_out} were left out, since neither the model's generate nor its forward names them.")
        return {name: value for name, value in batch.items() if name in taken}


class GenerateExecutor(ForwardExecutor):
    """Runs a `Generate` on groups of rows that may generate together."""

    sees_given_padding = False

    def __init__(
        self, model: ModelInfo, collator: CollatorInfo, options: Options, step: Generate, transfer: Transfer
    ) -> None:
        if collator.packs:
            raise BatchError("packed rows cannot generate. Use a Collator without pack=True.")
        self._generate = step = copy.copy(step)
        step.collators_tokenizer, step.known_model = collator.tokenizer, model
        step.quiet_fields = {*step.quiet_fields, *options.quiet_names}
        if options.predictions == "text" and step.tokenizer is None:  # Also where the rows have a `text` of their own.
            step.tokenizer = collator.tokenizer
        super().__init__(model, collator, options, step, transfer)
        self.growth = step.max_new_tokens, step.copies(model.model)
        self.forced_rung = step.forced_rung(model)

    def groups(self, batch: PreparedBatch) -> Sequence[Hashable] | None:
        others = super().groups(batch) or [None] * len(batch)
        return list(zip(others, self._generate.group_keys(self.model, batch.batch), strict=True))

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        """Without the quick kernels: a step of decoding has too few positions to gain from them."""
        self._generate.logits = logits
        return self._generate(self.model.model, batch.copy()), None


def _noted(scores: torch.Tensor, steps: list[torch.Tensor]) -> torch.Tensor:
    steps.append(scores.topk(min(_BEST_LOGITS, scores.shape[1])).values)
    return scores


def _processors(options: dict[str, Any], last: Callable[[Any, Any], Any]) -> Any:
    """The call's logits processors, and one more."""
    import transformers

    return transformers.LogitsProcessorList([*(options.get("logits_processor") or ()), last])


def _as_if_alone(
    allowed: Callable[[int, torch.Tensor], Any], batch: Batch | None
) -> Callable[[int, torch.Tensor], Any]:
    """A `prefix_allowed_tokens_fn` that gets each row without its left padding, and as row 0 of a batch of one."""
    mask = None if batch is None else batch.get(MASK)
    starts = (mask.cumsum(1) == 0).sum(1).tolist() if torch.is_tensor(mask) else None
    return lambda position, ids: allowed(0, ids[starts[position] :] if starts else ids)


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


def row_seed(seed: int, row_id: int) -> int:
    return int(np.random.SeedSequence([seed % 2**64, row_id]).generate_state(1, np.uint64)[0] >> np.uint64(1))


class RowSampler:
    """A logits processor that adds Gumbel noise, after which the greedy choice is an exact sample.

    `generate` itself draws for the whole batch from one generator, so a row's tokens would depend on its neighbours.
    """

    def __init__(self, setting: Callable[[str], Any], seeds: list[int]) -> None:
        self._setting, self._seeds = setting, seeds
        self._warpers: list[Any] = []
        self._generators: list[torch.Generator] = []

    def take_over(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options for a greedy `generate` that samples through this processor."""
        import transformers

        options = dict(options)
        for name, kind, neutral in _WARPERS:
            value = self._setting(name)
            if value is None and name == "top_k" and name not in options:
                value = _DEFAULT_TOP_K
            if value not in (None, neutral):
                self._warpers.append(getattr(transformers, kind)(type(neutral)(value)))
                options[name] = None
        return {**options, "do_sample": False, "logits_processor": _processors(options, self)}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._generators = self._generators or [torch.Generator(scores.device).manual_seed(s) for s in self._seeds]
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        waits = torch.empty_like(scores, dtype=torch.float32)
        for row, generator in zip(waits, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores - waits.clamp_(min=1e-30).log_()
