"""A row's sound, in whatever form the row has it."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping
from importlib import import_module
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.core.cell_files import file_in
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array

AUDIO, RATE = "audio", "sampling_rate"
_MOST_CHANNELS = 8


class Clip(NamedTuple):
    """`read` gives `(frames, channels)` floats. Until then, only a file's header has been read."""

    frames: int
    rate: float
    read: Callable[[], Array]

    def samples(self, rate: int) -> Array:
        """One channel, at this rate."""
        mono = self.read().mean(1, dtype=np.float32)
        if not np.isfinite(mono).all():
            raise BatchError("has a sample that is NaN or infinite. Fix the row.", AUDIO)
        return mono if rate == self.rate else _library("soxr").resample(mono, self.rate, rate)  # type: ignore[no-any-return]


def open_clip(audio: Any, rate: Any) -> Clip:
    """`rate` is that of samples that do not state their own."""
    if hasattr(audio, "get_all_samples"):  # As `datasets` gives it.
        decoded = audio.get_all_samples()
        audio, rate = decoded.data, decoded.sample_rate
    elif isinstance(audio, Mapping) and audio.get("array") is not None:
        audio, rate = audio["array"], audio.get(RATE, rate)
    audio = file_in(audio, AUDIO)
    clip = _open_file(audio) if isinstance(audio, (str, bytes, os.PathLike)) else _of_samples(audio, rate)
    if not clip.frames:
        raise BatchError("has no samples. Fix or drop the row.", AUDIO)
    return clip


def _open_file(file: str | bytes | os.PathLike[str]) -> Clip:
    soundfile = _library("soundfile")

    def reading(read: Callable[[Any], Any]) -> Any:
        try:
            with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as opened:  # noqa: PTH123
                return read(opened)
        except (OSError, soundfile.SoundFileError) as error:
            name = "its bytes" if isinstance(file, bytes) else repr(os.fspath(file))
            cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
            raise BatchError(f"cannot read {name} as sound ({cause}). Use WAV, FLAC, Ogg or MP3.", AUDIO) from None

    header = reading(soundfile.info)
    return Clip(
        header.frames,
        header.samplerate,
        lambda: reading(lambda opened: soundfile.read(opened, dtype="float32", always_2d=True)[0]),
    )


def _of_samples(given: Any, rate: Any) -> Clip:
    if not (isinstance(rate, Real) and float(rate) > 0):
        raise BatchError(f"expected samples a second, such as 16000, but got {rate!r}. Fix the row.", RATE)
    try:
        samples = np.asarray(given.detach().cpu() if torch.is_tensor(given) else given)
    except (ValueError, TypeError):
        samples = np.array(None)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -np.float32(np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or not (
        samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS)
    ):
        found = f"{samples.dtype} of shape {samples.shape}" if samples.ndim else f"a {type(given).__name__}"
        raise BatchError(
            f"expected a sound file, or samples as floats, int16 or int32 in at most {_MOST_CHANNELS} channels, but "
            f"got {found}. Fix the row.",
            AUDIO,
        )
    # Libraries differ in whether channels come first or last.
    samples = samples[:, None] if samples.ndim == 1 else samples.T if len(samples) < samples.shape[1] else samples
    return Clip(len(samples), float(rate), lambda: samples)


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise BatchError(f"reading or resampling it needs {name}: pip install 'batchloom[audio]'.", AUDIO) from None
