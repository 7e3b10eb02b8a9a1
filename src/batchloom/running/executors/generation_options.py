"""The options of a generation as they apply to one model, and which ways of running rows they allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from batchloom.core.errors import BatchError, option
from batchloom.core.model import ModelInfo, parameters_of, unwrap
from batchloom.running.executors.completions import Stops
from batchloom.running.executors.ladder import ALONE, EQUAL_SHAPES, Rung
from batchloom.running.executors.sampling import Sampler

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
# The first two end a row at a point that its tokens do not show. Whisper's timestamps would be aligned to padding too.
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


class GenerationOptions:
    """`options["num_beams"]` is the `given` one, or else the given `generation_config`'s, or else the model's."""

    def __init__(self, model: Any, given: Mapping[str, Any], samples: int, stop: Sequence[str], tokenizer: Any) -> None:
        self._given, self._samples, self._stop, self._tokenizer = given, samples, stop, tokenizer
        self._configs = given.get("generation_config"), getattr(unwrap(model), "generation_config", None)

    def __getitem__(self, name: str) -> Any:
        defaults = (getattr(config, name, None) for config in self._configs)
        return self._given.get(name, next((value for value in defaults if value is not None), None))

    def _used(self, neutral: dict[str, Any]) -> list[str]:
        return [name for name, value in neutral.items() if self[name] not in (None, value)]

    @property
    def takes_several_passes(self) -> bool:
        return bool(self._used(_SEVERAL_PASSES))

    @property
    def samples_alone(self) -> bool:
        """Whether `generate` has to do the sampling, which it does for a whole batch from one generator."""
        return bool(self["do_sample"] and self._used({"num_beams": 1, "top_h": None}))

    @cached_property
    def sampler(self) -> Sampler | None:
        if not self["do_sample"] or self.samples_alone:
            return None
        return Sampler(self.__getitem__, "top_k" in self._given)

    @cached_property
    def stops(self) -> Stops:
        return Stops(self["eos_token_id"], self._stop, self["stop_strings"], self._tokenizer)

    @property
    def sample_count(self) -> int:
        """How many times a row runs, each time with a seed of its own."""
        if self._samples > 1 and not self["do_sample"]:
            raise BatchError(f"{self._samples} samples would all be the same. Add {option('do_sample', True)}.")
        is_ours = self._samples == 1 and self.sampler is not None
        return (self["num_return_sequences"] or 1) if is_ours else self._samples

    @property
    def copies(self) -> int:
        """How many sequences a row keeps alive."""
        return self.sample_count * (self["num_beams"] or 1)

    def why_stock_only(self, info: ModelInfo) -> str | None:
        """Why only the model's own `generate` can apply the options."""
        import transformers

        stock = transformers.GenerationMixin.generate
        is_stock = getattr(info.inner.generate, "__func__", None) is stock
        if not is_stock or "custom_generate" not in parameters_of(stock)[0]:
            return "the model has a generate of its own, or transformers is older than 4.55"
        known = {*vars(transformers.GenerationConfig()), "generation_config", "prefix_allowed_tokens_fn"}  # type: ignore[no-untyped-call]
        others = [*self._used(_STOCK_ONLY), *self._given.keys() - known]
        others += ["cache_implementation"] * (self["cache_implementation"] not in _PLAIN_CACHES)
        others += ["num_return_sequences"] * (self.sample_count < (self["num_return_sequences"] or 1))
        return f"{others[0]} needs that" if others else None

    def forced_rung(self, info: ModelInfo) -> tuple[Rung, str] | None:
        """The rung below padding that the options force on the stock `generate`, and the option that forces it."""
        if names := self._used(_ONE_ROW_ONLY) or ["sampling with beams or top_h"] * self.samples_alone:
            return ALONE, names[0]
        names = self._used(_READ_THE_INPUT if info.is_encoder_decoder else _READ_THE_INPUT | _READ_THE_PROMPT)
        return (EQUAL_SHAPES, names[0]) if names else None

    def for_generate(self, info: ModelInfo, max_new_tokens: int) -> dict[str, Any]:
        """The stock `generate`'s arguments. Sampling and stop strings are off where batchloom does them by row."""
        options = {**self._given, "max_new_tokens": max_new_tokens}
        options |= self.sampler.greedy_options if self.sampler else {}
        if self.sample_count > 1:
            options["num_return_sequences"] = 1
        if self["stop_strings"]:
            options["stop_strings"] = None
        if hasattr(generator_of(info.model), "generation_config"):
            options["return_dict_in_generate"] = False
            if info.is_transformers:
                options["synced_gpus"] = False  # batchloom keeps the ranks of a sharded model in step itself.
            if self["pad_token_id"] is None and self.stops.ends:
                options["pad_token_id"] = self.stops.ends[0]
        return options


def generator_of(model: Any) -> Any:
    """The model, or the one inside it, that has `generate`."""
    generator = model if hasattr(model, "generate") else unwrap(model)
    if not hasattr(generator, "generate"):
        raise BatchError(f"a {type(generator).__name__} has no generate method. Load a model with a language head.")
    return generator
