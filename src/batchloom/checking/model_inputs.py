"""Whether a batch has the fields, dtypes and shapes that the model's forward takes, told without running it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS, MASK
from batchloom.checking.findings import Findings
from batchloom.checking.pictures import PIXELS, picture_faults
from batchloom.core.codec import dtype_name
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints
from batchloom.core.model import ModelInfo, config_value, parameters_of
from batchloom.core.tree import name_of
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.options import Options

_INDEX_DTYPES = (torch.int64, torch.int32)
_WHOLE_ROW_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_PER_TOKEN_HEADS = ("ForTokenClassification", "ForMaskedLM", "ForCausalLM", "LMHeadModel")
# A field, what is wrong with it, and the kind of finding.
_Problems = Iterator[tuple[str, str, str]]


class ModelInputs:
    """Any model needs its forward's arguments. The other rules are those of transformers' own classes."""

    def __init__(self, model: Any, batch_size: int, has_choices: bool) -> None:
        self._has_choices = has_choices
        self._model = info = ModelInfo.of(model)
        self._head = type(info.inner).__name__
        self._is_stock = type(info.inner).__module__.startswith("transformers.")
        self._named = parameters_of(type(info.inner).forward)[0] if self._is_stock else {}
        self._call: ModelCall | None = None
        with suppress(TypeError, ValueError):  # A scripted module may have no signature.
            self._call = None if self._is_stock else ModelCall(info, Options())
        self._lacks_pad_id = batch_size > 1 and info.reads_pad_id and info.pad_id is None
        self._is_seq2seq = info.is_encoder_decoder and info.head is not None
        self._has_position_table = not any(config_value(model, name) for name in ("rope_parameters", "rope_theta"))
        # GPT-2 flattens its ids itself, and models of sound have an axis of codebooks.
        self._takes_nested_ids = config_value(model, "model_type") == "gpt2" or config_value(model, "num_codebooks")
        self._setup: dict[tuple[str | None, str], bool] = {}

    def check(self, batch: Batch, rows: Ints, findings: Findings) -> None:
        """`rows` are the batch's dataset rows. They are alike, so what is wrong with the batch is wrong with each."""
        if (problem := self._missing(batch)) is not None:
            findings.add("input", None, rows, problem)
        elif self._is_stock:
            for name, problem, kind in (*self._tokens(batch), *self._picture(batch), *self._labels(batch)):
                source = getattr(batch.known_placements.get((name,)), "source", None)
                findings.add(kind, name_of(source or (name,)), rows, problem)
            for name, position, problem in picture_faults(batch, self._model.inner.config):
                findings.add("placeholders", name, rows[[position]], problem)
            self._positions(batch, rows, findings)
            self._note_setup(batch)

    @property
    def classifies(self) -> bool:
        return self._is_stock and self._head.endswith("Classification")

    def finish(self, findings: Findings) -> None:
        for (field, problem), is_fault in self._setup.items():
            findings.add_setup(field, problem, is_fault=is_fault)

    def _missing(self, batch: Batch) -> str | None:
        # A model of text and pictures takes either. Any other needs its main input.
        main = getattr(self._model.inner, "main_input_name", None)
        inputs = [name for name in self._named if name.startswith(("input_", "inputs_", "pixel_values"))]
        if main in self._named and not any(name in batch for name in (main, *inputs)):
            return (
                f"the model takes {main!r}, but the batch has the fields {list(batch)} and the meta fields "
                f"{list(batch.meta)}. Tokenise the rows, or rename the field."
            )
        try:
            if self._call is not None:
                self._call(lambda *_, **__: None, batch)
        except BatchError as error:
            return error.problem
        return None

    def _tokens(self, batch: Batch) -> _Problems:
        if not torch.is_tensor(ids := batch.get(IDS)) or self._model.vocabulary is None or IDS not in self._named:
            return
        for name in (IDS, "decoder_input_ids", "token_type_ids"):
            own = batch.get(name) if name in self._named else None
            # Floats for token ids are found with their values.
            if (
                torch.is_tensor(own)
                and own.dtype not in _INDEX_DTYPES
                and not (name == IDS and own.is_floating_point())
            ):
                yield name, _needs_int64(own), "type"
        if self._has_choices:
            if ids.ndim != 3:
                yield IDS, f"{_shape(ids)}, but the model takes a list of token ids for each choice.", "shape"
        elif ids.ndim == 1 or (ids.ndim > 2 and not self._takes_nested_ids):
            advice = "Tokenise each row without return_tensors, which adds an axis."
            yield IDS, f"{_shape(ids)}, but the model takes one flat list of token ids. {advice}", "shape"
        elif torch.is_tensor(mask := batch.get(MASK)) and mask.ndim == 1:
            yield MASK, "is one number, but the model takes one for each token. Fix the row.", "shape"

    def _picture(self, batch: Batch) -> _Problems:
        picture, config = batch.get(PIXELS), self._model.inner.config
        if not torch.is_tensor(picture) or not self._head.endswith("ForImageClassification"):
            return
        channels = getattr(config, "num_channels", None)
        if channels is not None and (picture.ndim != 4 or picture.shape[1] != channels):
            expected = f"({channels}, height, width)"
        elif config.model_type == "vit" and picture.shape[2:] != tuple(np.broadcast_to(config.image_size, 2)):
            expected = str((channels, *np.broadcast_to(config.image_size, 2).tolist()))
        else:
            return
        yield PIXELS, f"shape {tuple(picture.shape[1:])}, but the model takes {expected}. Fix the row.", "shape"

    def _labels(self, batch: Batch) -> _Problems:
        for name in ("start_positions", "end_positions"):
            if name in self._named and torch.is_tensor(span := batch.get(name)) and span.dtype != torch.int64:
                yield name, _needs_int64(span), "label"
        if not torch.is_tensor(labels := batch.get(LABELS)) or LABELS not in self._named or self._has_choices:
            return
        classes, is_float = self._model.classes, labels.is_floating_point()
        if self._head.endswith(_WHOLE_ROW_HEADS):
            kind = config_value(self._model.inner, "problem_type")
            takes_vector = kind in ("regression", "multi_label_classification") or (kind is None and is_float)
            # Float class labels are reported by the check of values.
            if classes is None or (is_float and labels.ndim == 1):
                return
            if takes_vector and (labels.shape[1:] != (classes,) or not (is_float or kind == "regression")):
                problem = (
                    f"{dtype_name(labels.dtype)} of shape {tuple(labels.shape[1:])}, but the model takes {classes}"
                )
                yield LABELS, f"{problem} floats. Fix the row.", "label"
            elif not takes_vector and labels.shape[1:] not in ((), (1,)):
                advice = "For several labels, give a float for each class."
                yield LABELS, f"{_shape(labels)}, but the model takes one class id. {advice}", "label"
            elif not takes_vector and labels.dtype != torch.int64:
                yield LABELS, _needs_int64(labels), "label"
        elif self._head.endswith(_PER_TOKEN_HEADS) or self._is_seq2seq:
            if labels.ndim == 1 and not (is_float and classes):
                yield LABELS, "is one number, but the model takes one for each token. Rename the field.", "label"
            elif labels.ndim > 1 and labels.dtype != torch.int64:
                yield LABELS, _needs_int64(labels), "label"

    def _positions(self, batch: Batch, rows: Ints, findings: Findings) -> None:
        """Rows within the context may still reach past a table of positions, by their padding or their own ids."""
        ids, context = batch.placed(IDS), self._model.context
        if ids is None or context is None or batch.packing is not None or not self._has_position_table:
            return
        given = batch.placed("position_ids") if "position_ids" in self._named else None
        if given is not None and not given[1].derived and given[0].ndim == 2 and given[0].shape[1]:
            size = config_value(self._model.inner, "max_position_embeddings")
            last = given[0].long().amax(1).numpy()
            problem = f"position {{:,}} is past the model's last, which is {size - 1:,}. Fix the row."
            findings.add("context", "position_ids", rows[last >= size], problem.format, last[last >= size])
        elif ids[1].layout.ndim and (multiple := ids[1].multiple) > 1:
            lengths = ids[1].layout.shapes[:, -1]
            is_past = (lengths <= context) & (lengths + -lengths % multiple > context)
            problem = f"{{:,}} tokens, which multiple_of={multiple} pads past the context of {context:,}. Lower it."
            findings.add("context", IDS, rows[is_past], problem.format, lengths[is_past])

    def _note_setup(self, batch: Batch) -> None:
        if self._lacks_pad_id and hasattr(self._model.inner, "score"):  # The head of a decoder's classifier.
            problem = "the model finds each row's last token by the pad id, but its config has no pad_token_id."
            self._setup[None, f"{problem} Set one."] = True
        if batch.packing is not None and (self._is_seq2seq or self._head.endswith("ForMaskedLM")):
            self._setup[None, "the model is not causal, so the rows of a pack would see each other. Do not pack."] = (
                True
            )
        picture = batch.get(PIXELS)
        if torch.is_tensor(picture) and picture.dtype in (torch.float64, torch.uint8) and PIXELS in self._named:
            # Some models convert their pictures, and the others fail.
            problem = f"is {dtype_name(picture.dtype)}, but the model computes in another dtype. Convert it."
            self._setup[PIXELS, problem] = self._model.inner.config.model_type in ("resnet", "convnext")
        if self._is_seq2seq and not self._has_choices and LABELS not in batch and "decoder_input_ids" not in batch:
            self._setup[LABELS, "the rows have none, so the model can generate from them but has no loss."] = False


def _shape(tensor: torch.Tensor) -> str:
    """Without its sizes, which are those of the longest row."""
    return "is one number" if tensor.ndim == 1 else "is a list" + " of lists" * (tensor.ndim - 2)


def _needs_int64(tensor: torch.Tensor) -> str:
    return f"holds {dtype_name(tensor.dtype)}, but the model takes int64. Use Field(dtype=torch.int64)."
