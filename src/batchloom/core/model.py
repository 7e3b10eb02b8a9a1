"""Looking inside a model, and leaving it as it was found."""

from __future__ import annotations

import inspect
import math
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from batchloom.core.compare import HALF
from batchloom.core.errors import BatchError
from batchloom.core.turns import own_turn

_CUDNN_LAYERS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
)


def unwrap(model: Any) -> Any:
    """The module whose `forward` names the inputs, inside `torch.compile`, DDP, PEFT and the like."""
    while isinstance(model, nn.Module):
        children = list(model.children())
        if callable(getattr(type(model), "get_base_model", None)):
            inner = model.get_base_model()  # type: ignore[operator]
        elif len(children) == 1 and _passes_through(model, children[0]):
            inner = children[0]
        else:
            break
        if inner is model:
            break
        model = inner
    return model


def _passes_through(model: nn.Module, child: nn.Module) -> bool:
    named, _ = parameters_of(type(model).forward)
    is_wrapper = type(model).__module__.startswith("torch.") or hasattr(child, "config")
    return is_wrapper and named.keys() <= {"self"}  # A decorator on DeepSpeed's `forward` hides even `self`.


def parameters_of(function: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """A function's named parameters, and whether it also takes `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def is_transformers_model(model: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def config_value(model: Any, name: str) -> Any:
    return getattr(getattr(unwrap(model), "config", None), name, None)


def text_config(model: Any) -> Any:
    """The config of the language model, which a model for pictures or sound has inside its own."""
    config = getattr(unwrap(model), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]


def context_length(model: Any) -> int | None:
    """The most tokens that the model has positions for, if it says."""
    limit = config_value(model, "max_position_embeddings")
    if not isinstance(limit, int) or limit <= 0:
        return None
    # RoBERTa and its kin count positions from just after the pad id.
    embeddings = getattr(getattr(unwrap(model), "base_model", None), "embeddings", None)
    offset = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return limit if offset is None else limit - int(offset) - 1


def prompt_tokens(model: Any) -> int:
    """How many learnt tokens a PEFT model puts before each row."""
    config = getattr(model, "active_peft_config", None)
    return getattr(config, "num_virtual_tokens", None) or 0


def has_position_table(model: Any) -> bool:
    """Whether it looks its positions up in a learnt table, so that no longer row can run."""
    base = getattr(unwrap(model), "base_model", None)
    tables = getattr(getattr(base, "embeddings", None), "position_embeddings", None), getattr(base, "wpe", None)
    is_absolute = config_value(model, "position_embedding_type") in (None, "absolute")
    return is_absolute and any(type(table) is nn.Embedding for table in tables)


def rope_switch(model: Any) -> int | None:
    """The width past which rotary positions are rescaled, if their scaling follows the width."""
    scaling = config_value(model, "rope_scaling") or {}
    kind, original = scaling.get("rope_type", scaling.get("type")), "original_max_position_embeddings"
    if kind == "longrope":
        return scaling.get(original) or config_value(model, original) or context_length(model)
    return context_length(model) if kind == "dynamic" else None


def vocabulary_size(model: Any) -> int | None:
    try:
        size = unwrap(model).get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):
        return None
    return int(size)


def shifts_labels(model: Any) -> bool | None:
    """Whether its loss leaves out each row's first label, having nothing to predict it from; `None` if unknown."""
    inner = next(filter(is_transformers_model, model.modules()), None) if isinstance(model, nn.Module) else None
    if inner is None or (inner is not unwrap(model) and not inner.can_generate()):  # type: ignore[operator]
        return None
    is_permuted = config_value(inner, "model_type") in ("xlnet", "xlm")
    return inner.can_generate() and not (config_value(inner, "is_encoder_decoder") or is_permuted)  # type: ignore[operator]


def has_vocabulary_head(model: Any) -> bool:
    get_head = getattr(unwrap(model), "get_output_embeddings", None)
    return get_head is not None and get_head() is not None


def placeholder_ids(model: Any) -> tuple[int, ...]:
    """Ids that may lie past the vocabulary, as those for images and audio do: the model replaces them first."""
    config = getattr(getattr(unwrap(model), "config", None), "__dict__", {})
    return tuple(v for name, v in config.items() if name.endswith(("_token_id", "_token_index")) and type(v) is int)


def label_count(model: Any) -> int | None:
    """How many values an integer label may take, if the model's head says."""
    inner, classes = unwrap(model), config_value(model, "num_labels")
    if type(inner).__name__.endswith("Classification"):
        return classes if isinstance(classes, int) and classes > 1 else None
    if has_vocabulary_head(inner):
        return getattr(inner.get_output_embeddings(), "out_features", vocabulary_size(inner))
    return None


@dataclass(frozen=True)
class ModelInfo:
    """What a run needs to know of its model. It is asked once, at the start.

    Attributes:
        model: What the step gets. `inner` is the module inside its wrappers.
        uses_cudnn: Whether it has layers that a GPU runs in TF32 by default.
        context: The most tokens that it has positions for. With `has_position_table`, a longer row is sure to fail.
        prompt_tokens: How many learnt tokens it puts before each row. `context` is what they leave.
        rope_switch: The width past which its rotary positions are rescaled, for every row of the batch.
        shifts_labels: Whether its loss leaves out each row's first label.
        vocabulary, classes: How many values a token id and an integer label may take.
        placeholder_ids: Ids that stand for pictures or sound.
        reads_pad_id: Whether it looks for `pad_id` to find a row's last token, as a decoder's classifier does.
        reads_last_position: Whether it takes the batch's last position, padding or not, as XLNet's classifiers do.
        head: The layer that maps hidden states to the vocabulary, if it has one.
    """

    model: Any
    inner: Any
    is_transformers: bool
    is_compiled: bool
    is_encoder_decoder: bool
    has_experts: bool
    uses_cudnn: bool
    has_position_table: bool
    weight_count: int
    context: int | None
    prompt_tokens: int
    rope_switch: int | None
    shifts_labels: bool
    vocabulary: int | None
    classes: int | None
    placeholder_ids: tuple[int, ...]
    pad_id: int | None
    reads_pad_id: bool
    reads_last_position: bool
    head: Any
    dynamic_rotaries: tuple[Any, ...]

    @classmethod
    def of(cls, model: Any) -> ModelInfo:
        inner, pad_id = unwrap(model), config_value(model, "pad_token_id")
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        name = type(inner).__name__
        return cls(
            model=model,
            inner=inner,
            is_transformers=is_transformers_model(inner),
            is_compiled=type(model).__name__ == "OptimizedModule",
            is_encoder_decoder=bool(config_value(inner, "is_encoder_decoder")),
            has_experts=any("Experts" in type(module).__name__ for module in modules)
            or bool(config_value(inner, "num_experts_per_tok")),
            uses_cudnn=any(isinstance(module, _CUDNN_LAYERS) for module in modules),
            has_position_table=has_position_table(inner),
            weight_count=sum(weight.numel() for weight in model.parameters()) if modules else 0,
            context=(context := context_length(inner)) and context - prompt_tokens(model),
            prompt_tokens=prompt_tokens(model),
            rope_switch=rope_switch(inner),
            shifts_labels=bool(shifts_labels(model)),
            vocabulary=vocabulary_size(inner),
            classes=label_count(inner),
            placeholder_ids=placeholder_ids(inner),
            pad_id=pad_id if isinstance(pad_id, int) and pad_id >= 0 else None,
            reads_pad_id=name.endswith("ForSequenceClassification"),
            reads_last_position=name.endswith(("ForSequenceClassification", "ForMultipleChoice"))
            and config_value(inner, "summary_type") == "last",
            head=inner.get_output_embeddings() if has_vocabulary_head(inner) else None,
            dynamic_rotaries=tuple(module for module in modules if vars(module).get("rope_type") == "dynamic"),
        )

    def forget_widths(self) -> None:
        """Dynamic rotary scaling keeps the scale of the widest pass so far, which would change the next long row."""
        for rotary in self.dynamic_rotaries:
            if getattr(rotary, "max_seq_len_cached", 0) > getattr(rotary, "original_max_seq_len", math.inf):
                rotary.inv_freq = rotary.original_inv_freq.to(rotary.inv_freq.device)
                rotary.max_seq_len_cached = rotary.original_max_seq_len


def _kept_in_float32(modules: list[nn.Module], dtype: torch.dtype | None) -> set[int]:
    """The ids of the weights that `from_pretrained(dtype=)` would leave in float32, such as T5's, which overflow.

    A model lists them in these two attributes, and transformers has no public way to ask.
    """
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    kept: set[int] = set()
    for module in modules if dtype in HALF else ():
        if patterns := [name.replace("*", ".*") for listed in lists for name in getattr(module, listed, None) or ()]:
            named = chain(module.named_parameters(), module.named_buffers())
            kept.update(id(tensor) for name, tensor in named if re.search("|".join(patterns), name))
    return kept


class Borrowed:
    """A model on loan: inside `active()` it is in eval mode, on the device and in the dtype that were asked for.

    Outside, the model and the global random state are as the caller left them. `predict` goes in and out for each
    batch, since the caller's own code runs in between.
    """

    def __init__(self, model: Any, device: torch.device | str | int | None, dtype: torch.dtype | None) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise BatchError(f"dtype= takes a floating torch dtype such as torch.bfloat16, but got {dtype!r}.")
        is_module = isinstance(model, nn.Module)
        self._modules = list(model.modules()) if is_module else []
        named = list(chain(model.named_parameters(), model.named_buffers())) if is_module else []
        home = next((tensor.device for _, tensor in named if not tensor.is_meta), torch.device("cpu"))
        self.device = home if device is None else torch.empty(0, device=device).device
        own_dtype = next((tensor.dtype for _, tensor in named if tensor.is_floating_point()), torch.float32)
        # A float32 model gets inputs as they are, since it may want some of them in float64.
        self.input_dtype = dtype or (None if own_dtype == torch.float32 else own_dtype)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        kept = _kept_in_float32(self._modules, dtype)
        for name, tensor in named if device is not None or dtype is not None else []:
            # Rotary frequencies in half precision would shift every position.
            casts = tensor.is_floating_point() and not name.endswith("inv_freq")
            cast = None if not casts else torch.float32 if id(tensor) in kept else dtype
            copy = tensor.detach().to(device=None if device is None else self.device, dtype=cast)
            if (copy.device, copy.dtype) != (tensor.device, tensor.dtype):
                self._copies.append((tensor, copy))
        self._random_state: Any = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with own_turn(self._modules[0] if self._modules else None), self._changed():
            yield

    @contextmanager
    def _changed(self) -> Iterator[None]:
        training = [module for module in self._modules if module.training]
        originals = [tensor.data for tensor, _ in self._copies]
        callers_state = self._get_random_state()
        try:
            if self._random_state is not None:
                self._set_random_state(self._random_state)
            if training:
                self._modules[0].eval()
            for tensor, copy in self._copies:
                tensor.data = copy
            with torch.no_grad():  # `inference_mode` would leave tensors behind that later training cannot use.
                yield
        finally:
            for (tensor, _), original in zip(self._copies, originals, strict=True):
                tensor.data = original
            self._restore_modes(training)
            self._random_state = self._get_random_state()
            self._set_random_state(callers_state)

    def _restore_modes(self, training: list[nn.Module]) -> None:
        """Through `train()`, which some modules override, and then one by one, for models that are part frozen."""
        if training:
            self._modules[0].train(training[0] is self._modules[0])
            were_training = set(training)
            for module in self._modules:
                if module.training != (module in were_training):
                    module.train(module in were_training)

    def _get_random_state(self) -> Any:
        on_device = None if self.device.type in ("cpu", "meta") else self._backend().get_rng_state(self.device)
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device

    def _set_random_state(self, state: Any) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.set_rng_state(state[2])
        if state[3] is not None:
            self._backend().set_rng_state(state[3], self.device)

    def _backend(self) -> Any:
        return torch.get_device_module(self.device)
