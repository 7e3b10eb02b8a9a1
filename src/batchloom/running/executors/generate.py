"""The step for generation, and the executor that runs it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import COMPLETION, DECODER, IDS, IGNORE, LABELS, MASK
from batchloom.core.errors import BatchError, option, require_positive, warn
from batchloom.core.model import ModelInfo, config_value, parameters_of, unwrap
from batchloom.core.tree import Path, map_leaves
from batchloom.running.executors.assembly import wanted_outputs
from batchloom.running.executors.base import Logits, Rows
from batchloom.running.executors.completions import Completion, Stops, Watcher
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.ladder import ALONE, EQUAL_SHAPES, Rung
from batchloom.running.executors.sampling import Sampler, sample_seed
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
# With these a step takes several passes, and needs a batch of one.
_SEVERAL_PASSES = {"assistant_model": None, "prompt_lookup_num_tokens": None, "guidance_scale": 1.0}
# With the first two a row may end for reasons that only they know. Whisper aligns a row's padding with its sound too.
_ONE_ROW_ONLY = {"stopping_criteria": None, "max_time": None, "return_token_timestamps": False, **_SEVERAL_PASSES}
# These choose tokens in another way, or may keep a state that follows the steps of one call.
_STOCK_ONLY = {
    "num_beams": 1,
    "logits_processor": None,
    "watermarking_config": None,
    "token_healing": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "top_h": None,
    "assistant_early_exit": None,
    "use_cache": True,
    **_ONE_ROW_ONLY,
}
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window")
_LOG_PROBS = ("log_prob", "token_log_probs")
_TIMES = "token_timestamps"
# So many of each step's highest logits are noted for the check.
_BEST_LOGITS = 16


class Generate:
    """A step that generates: `evaluate(model, rows, collator, step=Generate(max_new_tokens=64), keep=["sequences"])`.

    `sequences` holds each row's new tokens, up to and including its end token, and with a tokenizer `text` holds them
    decoded. `finished` is false where only `max_new_tokens` ended the row. `log_prob` and `token_log_probs`, if kept,
    are the model's own, before any penalty or temperature. With several samples or beams returned, each is a list.
    Greedy and beam output equals that of the row alone.

    A field that the model's own `generate` names, such as Whisper's `language`, is that row's option, and takes the
    place of the one given here. With `return_token_timestamps=True`, Whisper also gives `token_timestamps`.

    Args:
        max_new_tokens: The most tokens to generate for a row.
        stop: Strings that end a row when it has generated one. `text` is cut before it.
        samples: How many to draw for each row, with `do_sample=True`.
        tokenizer: Decodes `text`. By default the collator's, unless the rows have a `text` of their own.
        seed: A sample depends only on this, its row's index in the dataset, and its number.
        **options: For the model's `generate`, such as `num_beams` or `do_sample`.
    """

    axes = MappingProxyType(dict.fromkeys(("sequences", "text", "finished", _TIMES, *_LOG_PROBS), ("row",)))

    def __init__(
        self,
        max_new_tokens: int,
        *,
        stop: str | Sequence[str] | None = None,
        samples: int = 1,
        tokenizer: Any = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        require_positive(max_new_tokens=max_new_tokens, samples=samples)
        for name in ("max_length", "return_dict_in_generate"):
            if options.get(name):
                raise BatchError(f"Generate takes no {name}=: it returns each row's new tokens, up to max_new_tokens.")
        self.stop, self.samples = [stop] if isinstance(stop, str) else list(stop or ()), samples
        if not all(isinstance(text, str) and text for text in self.stop):
            raise BatchError(f"{option('stop')} takes strings that are not empty, but got {stop!r}.")
        if samples > 1 and (options.get("num_return_sequences") or 1) > 1:
            raise BatchError("samples= and num_return_sequences= both say how many to return. Give one of them.")
        self.max_new_tokens, self.tokenizer, self.seed, self.options = max_new_tokens, tokenizer, seed, options
        self.collators_tokenizer: Any = None
        self.quiet_fields = {LABELS, COMPLETION, "position_ids", "special_tokens_mask", "token_type_ids", *DECODER}
        # Set by the executor: what it knows of the run's model, and where to note the rows' logits for the check.
        self.known_model: ModelInfo | None = None
        self.known_stops: Stops | None = None
        self.wants_log_probs = False
        self.logits: dict[int, Logits] | None = None

    def settings(self) -> dict[str, Any]:
        """What decides the output, to tell one evaluation from another."""
        return {
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
            "decodes": self.tokenizer is not None,
            **({"stop": self.stop} if self.stop else {}),
            **({"samples": self.samples} if self.samples > 1 else {}),
            **self.options,
        }

    # The options in effect.

    def setting(self, model: Any, name: str) -> Any:
        """A generation option as the call will have it."""
        config = self.options.get("generation_config")
        defaults = (
            getattr(source, name, None) for source in (config, getattr(unwrap(model), "generation_config", None))
        )
        return self.options.get(name, next((value for value in defaults if value is not None), None))

    def _uses(self, model: Any, neutral: dict[str, Any]) -> list[str]:
        return [name for name, value in neutral.items() if self.setting(model, name) not in (None, value)]

    def _samples_alone(self, model: Any) -> bool:
        """Whether `generate` has to do the sampling, which it does for a whole batch from one generator."""
        return bool(self.setting(model, "do_sample") and self._uses(model, {"num_beams": 1, "top_h": None}))

    def sample_count(self, model: Any) -> int:
        """How many times a row runs, each time with a seed of its own."""
        if self.samples > 1 and not self.setting(model, "do_sample"):
            raise BatchError(f"{self.samples} samples would all be the same. Add {option('do_sample', True)}.")
        is_ours = self.samples == 1 and self.sampler(model) is not None
        return (self.setting(model, "num_return_sequences") or 1) if is_ours else self.samples

    def copies(self, model: Any) -> int:
        """How many sequences a row keeps alive."""
        return self.sample_count(model) * (self.setting(model, "num_beams") or 1)

    def room(self, prompt_length: int) -> int:
        """The most tokens to generate after such a prompt."""
        return self.max_new_tokens

    def sampler(self, model: Any) -> Sampler | None:
        if not self.setting(model, "do_sample") or self._samples_alone(model):
            return None
        return Sampler(lambda name: self.setting(model, name), "top_k" in self.options)

    def stops(self, model: Any) -> Stops:
        tokenizer = self.collators_tokenizer if self.tokenizer is None else self.tokenizer
        ends, stock = self.setting(model, "eos_token_id"), self.setting(model, "stop_strings")
        return self.known_stops or Stops(ends, self.stop, stock, tokenizer)

    def why_stock_only(self, info: ModelInfo) -> str | None:
        """Why only the model's own `generate` can apply the options."""
        import transformers

        model, stock = info.inner, transformers.GenerationMixin.generate
        if getattr(model.generate, "__func__", None) is not stock or "custom_generate" not in parameters_of(stock)[0]:
            return "the model has a generate of its own, or transformers is older than 4.55"
        known = {*vars(transformers.GenerationConfig()), "generation_config", "prefix_allowed_tokens_fn"}  # type: ignore[no-untyped-call]
        others = [*self._uses(model, _STOCK_ONLY), *self.options.keys() - known]
        others += ["cache_implementation"] * (self.setting(model, "cache_implementation") not in _PLAIN_CACHES)
        others += ["num_return_sequences"] * (
            self.sample_count(model) < (self.setting(model, "num_return_sequences") or 1)
        )
        return f"{others[0]} needs that" if others else None

    def forced_rung(self, info: ModelInfo) -> tuple[Rung, str] | None:
        """How the options make the stock `generate` run all rows, if not padded, and which option does."""
        model = info.inner
        if names := self._uses(model, _ONE_ROW_ONLY) or ["sampling with beams or top_h"] * self._samples_alone(model):
            return ALONE, names[0]
        names = self._uses(model, _READ_THE_INPUT if info.is_encoder_decoder else _READ_THE_INPUT | _READ_THE_PROMPT)
        return (EQUAL_SHAPES, names[0]) if names else None

    def _call_options(self, info: ModelInfo, sampler: Sampler | None) -> dict[str, Any]:
        """For `generate`. Sampling and stop strings are done here, for each row as they would be alone."""
        model = info.model if hasattr(info.model, "generate") else info.inner
        options = {**self.options, "max_new_tokens": self.max_new_tokens, **(sampler.greedy_options if sampler else {})}
        if self.sample_count(model) > 1:
            options["num_return_sequences"] = 1
        if self.setting(model, "stop_strings"):
            options["stop_strings"] = None
        if hasattr(model, "generation_config"):
            options["return_dict_in_generate"] = False
            if info.is_transformers:
                options["synced_gpus"] = False  # batchloom keeps the ranks of a sharded model in step itself.
            if self.setting(model, "pad_token_id") is None and (ends := self.stops(model).ends):
                options["pad_token_id"] = ends[0]
        return options

    def processors(self, info: ModelInfo, prompt: torch.Tensor) -> Any:
        """The logits processors that `generate` would make for this prompt alone, less those of sampling."""
        options = self._call_options(info, self.sampler(info.inner)) | {"max_new_tokens": self.room(len(prompt))}
        options |= {
            "custom_generate": lambda *_, logits_processor, **__: logits_processor,
            "cache_implementation": None,
        }
        return info.inner.generate(input_ids=prompt[None], attention_mask=torch.ones_like(prompt)[None], **options)

    # Generating with the model's own `generate`.

    def __call__(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        """The outputs, each with one entry a row."""
        return self.outputs(model, batch, self.complete(model, batch))

    def outputs(self, model: Any, batch: Batch, completions: list[list[Completion]]) -> dict[str, list[Any]]:
        makers: dict[str, Callable[[Completion], Any]] = {"sequences": lambda own: own.tokens}
        tokenizer, stops = self.tokenizer, self.stops(model)
        if tokenizer is None and "text" not in batch.meta:
            tokenizer = self.collators_tokenizer
        if hasattr(tokenizer, "decode"):
            makers["text"] = lambda own: stops.cut(tokenizer.decode(own.tokens.tolist(), skip_special_tokens=True))
        if "finished" not in batch and "finished" not in batch.meta:
            makers["finished"] = lambda own: own.is_finished
        if self.setting(model, "return_token_timestamps"):
            makers[_TIMES] = lambda own: own.times
        if self.wants_log_probs:
            makers["log_prob"] = lambda own: float(own.log_probs.double().sum())
            makers["token_log_probs"] = lambda own: own.log_probs
        return {
            name: [make(row[0]) if len(row) == 1 else list(map(make, row)) for row in completions]
            for name, make in makers.items()
        }

    def complete(self, model: Any, batch: Batch) -> list[list[Completion]]:
        generator = model if hasattr(model, "generate") else unwrap(model)
        if not hasattr(generator, "generate"):
            raise BatchError(f"a {type(generator).__name__} has no generate method. Load a model with a language head.")
        info = self.known_model or ModelInfo.of(model)
        row_ids, numbers = batch.row_ids or list(range(batch.num_rows)), range(self.sample_count(model))
        is_alone = (self.forced_rung(info) or [None])[0] is ALONE
        groups: dict[Hashable, list[tuple[int, int]]] = {}
        for position, key in enumerate(self.group_keys(info, batch)):
            for number in numbers:
                groups.setdefault((key, number * is_alone), []).append((position, number))
        completions: list[list[Completion]] = [[] for _ in row_ids]
        for group in groups.values():
            rows = batch.select([position for position, _ in group], multiple_of=1)
            seeds = [sample_seed(self.seed, row_ids[position], number) for position, number in group]
            made = self._generate(generator, info, rows, [row_ids[position] for position, _ in group], seeds)
            for (position, _), own in zip(group, made, strict=True):
                completions[position] += own
        return completions

    def group_keys(self, info: ModelInfo, batch: Batch) -> list[Hashable]:
        """Rows generate together only where that cannot change what they generate."""
        if (rung := (self.forced_rung(info) or [None])[0]) is ALONE:
            return list(range(batch.num_rows))
        placed, is_seq2seq = batch.placements(), info.is_encoder_decoder
        lengths = {
            name: placed[name,][1].layout.shapes[:, 0].tolist() if (name,) in placed else [0] * batch.num_rows
            for name in (IDS, "decoder_input_ids")
        }
        by_length = rung is EQUAL_SHAPES
        # Alone, such a row may end in time; in a batch it would be carried on past the model's last position.
        room = None if is_seq2seq or info.context is None else info.context - self.max_new_tokens
        # A row that reaches the switch of a rotary scaling would take the others across it.
        below_switch = float("inf") if info.rope_switch is None else info.rope_switch - self.max_new_tokens
        are_long = _long_clips(info, batch)
        options = [repr(map_leaves(_as_python, own)) for own in row_options(info, batch)]
        return [
            ("alone", row)
            if are_long[row] or (room is not None and length > room)
            else (
                (by_length or length > below_switch) and length,
                holds_the_answer(batch) or prefix,
                self.room(length),
                own,
            )
            for row, (length, prefix, own) in enumerate(zip(*lengths.values(), options, strict=True))
        ]

    def _generate(
        self, model: Any, info: ModelInfo, batch: Batch, row_ids: list[int], seeds: list[int]
    ) -> list[list[Completion]]:
        batch = batch if info.is_encoder_decoder else _ending_in_tokens(batch.padded_on("left"))
        inputs, stops, sampler = self.inputs(info, batch), self.stops(model), self.sampler(model)
        options, mask = self._call_options(info, sampler), None if info.is_encoder_decoder else batch.get(MASK)
        options |= row_options(info, batch)[0]
        paddings = (mask.cumsum(1) == 0).sum(1).tolist() if torch.is_tensor(mask) else [0] * len(row_ids)
        most = options["max_new_tokens"] = self.room(inputs[IDS].shape[1] - paddings[0] if IDS in inputs else 0)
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
        with torch.random.fork_rng(enabled=self._samples_alone(model)), ExitStack() as hooks:
            if self._samples_alone(model):
                torch.manual_seed(seeds[0])
            # With an assistant or guidance, the last pass is not that of the last token.
            if self.wants_log_probs and not self._uses(model, _SEVERAL_PASSES):
                hooks.enter_context(info.inner.register_forward_hook(watcher.see_outputs))
            made = model.generate(**inputs, **options)

        made, times = (made["sequences"].cpu(), made.get(_TIMES)) if isinstance(made, Mapping) else (made.cpu(), None)
        copies = len(made) // batch.num_rows
        made = made[:, (start := self._prompt_width(info, inputs, made, copies)) :]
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

    def inputs(self, info: ModelInfo, batch: Batch) -> dict[str, Any]:
        inner, model = info.inner, info.model if hasattr(info.model, "generate") else info.inner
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
        taken -= option_names(info, batch)
        return {name: value for name, value in batch.items() if name in taken}


class GenerateExecutor(ForwardExecutor):
    """Runs a `Generate` on groups of rows that may generate together."""

    sees_given_padding = False

    def __init__(
        self, model: ModelInfo, collator: CollatorInfo, options: Options, step: Generate, transfer: Transfer
    ) -> None:
        if collator.packs:
            raise BatchError("packed rows cannot generate. Use a Collator without pack=True.")
        self.generate = step = copy.copy(step)
        step.collators_tokenizer, step.known_model = collator.tokenizer, model
        step.quiet_fields = {*step.quiet_fields, *options.quiet_names}
        if options.predictions == "text" and step.tokenizer is None:  # Also where the rows have a `text` of their own.
            step.tokenizer = collator.tokenizer
        step.known_stops = None
        step.known_stops, step.wants_log_probs = step.stops(model.model), not {*_LOG_PROBS}.isdisjoint(options.names)
        super().__init__(model, collator, options, step, transfer)
        self.growth, self._slow = (step.max_new_tokens, step.copies(model.model)), step.forced_rung(model)

    def groups(self, batch: PreparedBatch) -> Sequence[Hashable] | None:
        others = super().groups(batch) or [None] * len(batch)
        keys = self.generate.group_keys(self.model, batch.batch)
        if self._slow is not None and self.forced_rung is None:
            self.forced_rung = self._slow[0].name
            how = "one at a time" if self._slow[0] is ALONE else "only beside rows of the same length"
            warn(f"with {self._slow[1]}, rows generate {how}, which is slow.")
        return list(zip(others, keys, strict=True))

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        self.generate.logits = logits
        with self.kernels():
            return self.generate(self.model.model, batch.copy()), None

    def rows_of(self, batch: PreparedBatch, positions: list[int], completions: list[list[Completion]]) -> Rows:
        """The results of some of a batch's rows, which were generated elsewhere."""
        batch = batch.take(positions)
        outputs = self.generate.outputs(self.model.model, batch.inputs(), completions)
        returned = wanted_outputs(outputs, outputs, batch.batch, self.options)
        returned.outputs = self.transfer.to_cpu(returned.outputs)()
        return self._finish(batch, lambda: returned)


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
    """Rows that came padded on the right are turned round, or the model would go on from their padding."""
    mask = batch.get(MASK)
    if not torch.is_tensor(mask) or mask.ndim != 2 or mask[:, -1:].all():
        return batch
    trailing = (mask.flip(1).cumsum(1) == 0).sum(1).tolist()
    for name, value in batch.items():
        if torch.is_tensor(value) and value.shape[:2] == mask.shape and batch.known_placements[name,].left:
            batch[name] = torch.stack([row.roll(places, 0) for row, places in zip(value, trailing, strict=True)])
    return batch
