"""A model's shape without its weights."""

from __future__ import annotations

from typing import Any

import torch

from batchloom.cli.models import Checkpoint


class Weightless(Checkpoint):
    """A checkpoint whose model is built from its config alone, with no memory behind it. It cannot be run."""

    def __init__(self, name: str, trust_remote_code: bool, tokenizer: str | None) -> None:
        super().__init__(name, trust_remote_code)
        self._tokenizer_source = Checkpoint(tokenizer or name, trust_remote_code)

    def load_tokenizer(self, **options: Any) -> Any:
        return self._tokenizer_source.load_tokenizer(**options)

    def load_model(self, head: str, dtype: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
        config = self.config
        with self._loading("config") as transformers, torch.device("meta"):
            return getattr(transformers, f"AutoModel{head}").from_config(config, trust_remote_code=self._trust)

    def own_model(self) -> Any:
        """With the head that it was saved with."""
        config = self.config
        with self._loading("config") as transformers, torch.device("meta"):
            kind = getattr(transformers, (config.architectures or [""])[0], None)
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind(config)
        own = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModelFor")]
        return self.load_model(own[0].removeprefix("AutoModel") if own else "", "float32")
