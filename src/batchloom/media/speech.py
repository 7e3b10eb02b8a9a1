"""Rows with a clip, and perhaps its transcript, to a speech model's inputs and labels."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchloom.batching.names import LABEL_ALIASES, LABELS, SECONDS
from batchloom.core.clips import AUDIO, RATE, open_clip
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array
from batchloom.media.rows import Outlines, remaining, require_field

_TRANSCRIPTS = ("text", "sentence", "transcription")


class Speech:
    def __init__(self, processor: Any) -> None:
        self._extractor = getattr(processor, "feature_extractor", processor)
        self._tokenizer = getattr(processor, "tokenizer", None)
        self._rate: int = self._extractor.sampling_rate
        # Whisper pads a clip to 30 seconds, and would cut a longer one in silence.
        self._window: int = getattr(self._extractor, "n_samples", 0)
        self._outlines = Outlines()

    def __call__(self, row: Mapping[str, Any], outline: bool) -> dict[str, Any]:
        clip = open_clip(require_field(row, AUDIO), self._rate if row.get(RATE) is None else row[RATE])
        if outline:
            length = max(round(clip.frames * self._rate / clip.rate), self._window)
            inputs = self._outlines.of(length, lambda: self._inputs(np.zeros(length, np.float32)))
        else:
            inputs = self._inputs(clip.samples(self._rate))
        return remaining(row, AUDIO, RATE) | inputs | {SECONDS: clip.frames / clip.rate} | self._labels(row)

    def _inputs(self, samples: Array) -> dict[str, Array]:
        whole = {"truncation": False, "padding": "longest"} if 0 < self._window < len(samples) else {}
        try:
            made = self._extractor(samples, sampling_rate=self._rate, return_attention_mask=True, **whole)
        except (ValueError, RuntimeError) as error:
            raise BatchError(f"the processor refused its {len(samples):,} samples: {error}", AUDIO) from error
        return {name: np.asarray(values[0]) for name, values in made.items()}

    def _labels(self, row: Mapping[str, Any]) -> dict[str, list[int]]:
        name = next((name for name in _TRANSCRIPTS if row.get(name) is not None), None)
        if name is None or self._tokenizer is None or not row.keys().isdisjoint((LABELS, *LABEL_ALIASES)):
            return {}
        if not isinstance(text := row[name], str):
            raise BatchError(f"expected a transcript as text, but got a {type(text).__name__}. Fix the row.", name)
        if hasattr(self._tokenizer, "set_prefix_tokens"):
            ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
            return {LABELS: [*self._whispers_prefix(row), *ids, self._tokenizer.eos_token_id]}
        ids = self._tokenizer(text)["input_ids"]
        if 2 * ids.count(self._tokenizer.unk_token_id) > len(ids):
            raise BatchError(
                f"the tokenizer does not know most of {text[:40]!r}, so its loss would mean nothing. Write it in the "
                "model's letters, which may be capitals only.",
                name,
            )
        return {LABELS: ids}

    def _whispers_prefix(self, row: Mapping[str, Any]) -> list[int]:
        """For the row's language and task. The start token is left out, since the model puts it in front."""
        own: Any = copy.copy(self._tokenizer)
        own.language = row.get("language") or own.language
        own.task = row.get("task") or own.task or (own.language and "transcribe")
        try:
            return own.prefix_tokens[1:]  # type: ignore[no-any-return]
        except (ValueError, AttributeError):
            raise BatchError(
                f"Whisper has no language {own.language!r}, or no task {own.task!r}. Give a code such as 'en', and "
                "'transcribe' or 'translate'; or rename the column."
            ) from None
