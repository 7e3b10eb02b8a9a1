"""The step for generation, and the executor that runs it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import MappingProxyType
from typing import Any

from batchloom.batching.batch import Batch
from batchloom.batching.names import COMPLETION, DECODER, LABELS
from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError, option, require_positive, warn
from batchloom.core.model import ModelInfo
from batchloom.running.executors.assembly import wanted_outputs
from batchloom.running.executors.base import Logits, Rows
from batchloom.running.executors.completions import Completion
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.generation_options import GenerationOptions
from batchloom.running.executors.ladder import ALONE
from batchloom.running.executors.stock_generate import TIMES, StockGenerate
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options
from batchloom.running.scoring.loss import Terms

_LOG_PROBS = ("log_prob", "token_log_probs")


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

    axes = MappingProxyType(dict.fromkeys(("sequences", "text", "finished", TIMES, *_LOG_PROBS), ("row",)))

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
        self.quiet_fields = {LABELS, COMPLETION, "position_ids", "special_tokens_mask", "token_type_ids", *DECODER}
        self._collators_tokenizer: Any = None
        self._stock: StockGenerate | None = None

    def bind(self, model: ModelInfo, tokenizer: Any, options: Options) -> StockGenerate:
        """Tell a run's own copy of the step about the model, the collator's tokenizer and what is kept."""
        self._collators_tokenizer = tokenizer
        if options.predictions == "text" and self.tokenizer is None:  # Also where the rows have a `text` of their own.
            self.tokenizer = tokenizer
        quiet, wants_log_probs = {*self.quiet_fields, *options.quiet_names}, not {*_LOG_PROBS}.isdisjoint(options.names)
        step = weakref.proxy(self)  # A cycle would hold the model's memory until a garbage collection.
        self._stock = StockGenerate(step, model, self._in_effect(model.model), quiet, wants_log_probs)
        return self._stock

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

    def _in_effect(self, model: Any) -> GenerationOptions:
        tokenizer = self._collators_tokenizer if self.tokenizer is None else self.tokenizer
        return GenerationOptions(model, self.options, self.samples, self.stop, tokenizer)

    def setting(self, model: Any, name: str) -> Any:
        """A generation option as the call will have it."""
        return self._in_effect(model)[name]

    def copies(self, model: Any) -> int:
        """How many sequences a row keeps alive."""
        return self._in_effect(model).copies

    def __call__(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        """The outputs, each with one entry a row."""
        return self.outputs(model, batch, self.complete(model, batch))

    # What subclasses change.

    def room(self, prompt_length: int) -> int:
        """The most tokens to generate after such a prompt."""
        return self.max_new_tokens

    def options_for(self, batch: Batch) -> dict[str, Any]:
        """More options for the stock `generate`, which depend on the rows of the call."""
        return {}

    def complete(self, model: Any, batch: Batch) -> list[list[Completion]]:
        if self._stock is not None:
            return self._stock(model, batch)
        return StockGenerate(self, ModelInfo.of(model), self._in_effect(model), self.quiet_fields, False)(model, batch)

    def outputs(self, model: Any, batch: Batch, completions: list[list[Completion]]) -> dict[str, list[Any]]:
        makers: dict[str, Callable[[Completion], Any]] = {"sequences": lambda own: own.tokens}
        tokenizer, options = self.tokenizer, self._stock.options if self._stock else self._in_effect(model)
        if tokenizer is None and "text" not in batch.meta:
            tokenizer = self._collators_tokenizer
        if hasattr(tokenizer, "decode"):
            cut = options.stops.cut
            makers["text"] = lambda own: cut(tokenizer.decode(own.tokens.tolist(), skip_special_tokens=True))
        if "finished" not in batch and "finished" not in batch.meta:
            makers["finished"] = lambda own: own.is_finished
        if options["return_token_timestamps"]:
            makers[TIMES] = lambda own: own.times
        if self._stock and self._stock.wants_log_probs:
            makers["log_prob"] = lambda own: float(own.log_probs.double().sum())
            makers["token_log_probs"] = lambda own: own.log_probs
        return {
            name: [make(row[0]) if len(row) == 1 else list(map(make, row)) for row in completions]
            for name, make in makers.items()
        }


class GenerateExecutor(ForwardExecutor):
    """Runs a `Generate` on groups of rows that may generate together."""

    sees_given_padding = False

    def __init__(
        self, model: ModelInfo, collator: CollatorInfo, options: Options, step: Generate, transfer: Transfer
    ) -> None:
        if collator.packs:
            raise BatchError("packed rows cannot generate. Use a Collator without pack=True.")
        self.generate = copy.copy(step)
        self.stock = self.generate.bind(model, collator.tokenizer, options)
        super().__init__(model, collator, options, self.generate, transfer)
        self.growth = step.max_new_tokens, self.stock.options.copies

    def groups(self, batch: PreparedBatch) -> Sequence[Hashable] | None:
        others = super().groups(batch) or [None] * len(batch)
        keys = self.stock.group_keys(batch.batch)
        if (rung := self.stock.forced_rung) is not None and self.forced_rung is None:
            self.forced_rung = rung.name
            how = "one at a time" if rung is ALONE else "only beside rows of the same length"
            warn(f"with {self.stock.forced_by}, rows generate {how}, which is slow.")
        return list(zip(others, keys, strict=True))

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        with self.kernels(), swapped(self.stock, logits=logits):
            return self.generate(self.model.model, batch.copy()), None

    def rows_of(self, batch: PreparedBatch, positions: list[int], completions: list[list[Completion]]) -> Rows:
        """The results of some of a batch's rows, which were generated elsewhere."""
        batch = batch.take(positions)
        outputs = self.generate.outputs(self.model.model, batch.inputs(), completions)
        returned = wanted_outputs(outputs, outputs, batch.batch, self.options)
        returned.outputs = self.transfer.to_cpu(returned.outputs)()
        return self._finish(batch, lambda: returned)
