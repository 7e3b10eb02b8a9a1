"""A Hugging Face model's config, tokenizer and weights, each loaded when it is first needed."""

# ruff: noqa: PTH111, PTH112, PTH113 (os.path answers no where Path raises, as for a name that is too long)

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from batchloom.cli.exits import ModelError

_NO_LIMIT = 10**9


class Checkpoint:
    """A hub name or a folder. The code that a repository brings along runs only with `trust_remote_code`."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self._trust = name, trust_remote_code
        self.unreachable: list[str] = []
        self._source = os.path.expanduser(name)
        if os.path.isfile(self._source):
            raise ModelError(f"{name} is a file, but the model is a hub name or a folder. It comes before the data.")
        if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not os.path.isdir(self._source):
            raise ModelError(f"the model folder {name} is not there. Give a folder or a hub name.")

    @contextmanager
    def _loading(self, part: str) -> Iterator[Any]:
        import huggingface_hub
        import transformers

        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        huggingface_hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            yield transformers
        except Exception as error:  # Each layer below has its own errors for a bad name, a cut file or no network.
            if "trust_remote_code" in str(error) and not self._trust:
                raise ModelError(
                    f"{self.name} needs Python code of its own, which would run with your rights. "
                    "If you have read and trust it, pass --trust-remote-code."
                ) from error
            cause = str(error).strip().partition("\n")[0][:400]
            fix = " Check the name, and the connection." if part == "config" and isinstance(error, OSError) else ""
            raise ModelError(f"cannot load the {part} of {self.name}: {cause}{fix}") from error

    @cached_property
    def config(self) -> Any:
        if Path(self._source, "adapter_config.json").is_file() and not Path(self._source, "config.json").is_file():
            raise ModelError(
                f"{self.name} holds a PEFT adapter without its model. Save both with "
                "model.merge_and_unload().save_pretrained(folder), or pass the model to batchloom.evaluate."
            )
        with self._loading("config") as transformers:
            return transformers.AutoConfig.from_pretrained(self._source, trust_remote_code=self._trust)

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_tokenizer()

    def load_tokenizer(self, **options: Any) -> Any:
        with self._loading("tokenizer") as transformers:
            found = transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=self._trust, **options)
        if len(found) <= len(found.all_special_ids):
            raise ModelError(f"{self.name} has no tokenizer files. Save them there with tokenizer.save_pretrained().")
        return found

    @cached_property
    def context(self) -> int | None:
        """The most tokens that the model and its tokenizer take, found without reading the weights."""
        import torch

        from batchloom.core.model import context_length

        try:
            with self._loading("config") as transformers, torch.device("meta"):
                shell = transformers.AutoModel.from_config(self.config, trust_remote_code=self._trust)
        except ModelError:  # A repository's own code need not have a bare model, and the config still has a limit.
            shell = self
        return token_limit(context_length(shell), self.tokenizer.model_max_length)

    def load_model(self, head: str, dtype: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
        """`AutoModel` plus `head`. Weights may be absent only if their names hold one of the words in `unused`."""
        import torch

        config = self.config
        with self._loading("weights") as transformers:
            # Loaded in its precision, not cast to it, which would also round the rotary frequencies.
            is_new = tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 56)
            model, loading = getattr(transformers, f"AutoModel{head}").from_pretrained(
                self._source,
                config=config,
                output_loading_info=True,
                trust_remote_code=self._trust,
                **{"dtype" if is_new else "torch_dtype": getattr(torch, dtype)},
                **options,
            )
        if missing := sorted(key for key in loading["missing_keys"] if not any(word in key for word in unused)):
            raise ModelError(
                f"{self.name} lacks the weights {missing[:4]}, so its answers would be random. "
                "Use a model that was trained for the task, or choose another with --task."
            )
        return model

    def file(self, name: str) -> Path | None:
        """One of the repository's files, if it has it. Those that it may have are noted in `unreachable`."""
        if os.path.isdir(self._source):
            return path if (path := Path(self._source, name)).is_file() else None
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        with self._loading(f"file {name}"):
            try:
                return Path(huggingface_hub.hf_hub_download(self._source, name))
            except LocalEntryNotFoundError:  # The cache also remembers which files a repository lacks.
                if huggingface_hub.try_to_load_from_cache(self._source, name) is None and name not in self.unreachable:
                    self.unreachable.append(name)
                return None
            except EntryNotFoundError:
                return None

    def read_json(self, name: str) -> Any:
        path = self.file(name)
        with self._loading(f"file {name}"):
            return None if path is None else json.loads(path.read_bytes())


class Weightless(Checkpoint):
    """A checkpoint whose model is built from its config alone, with no memory behind it. It cannot be run."""

    def __init__(self, name: str, trust_remote_code: bool, tokenizer: str | None) -> None:
        super().__init__(name, trust_remote_code)
        self._tokenizer_source = Checkpoint(tokenizer or name, trust_remote_code)

    def load_tokenizer(self, **options: Any) -> Any:
        return self._tokenizer_source.load_tokenizer(**options)

    def load_model(self, head: str, dtype: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
        import torch

        config = self.config
        with self._loading("config") as transformers, torch.device("meta"):
            return getattr(transformers, f"AutoModel{head}").from_config(config, trust_remote_code=self._trust)

    def own_model(self) -> Any:
        """With the head that it was saved with."""
        import torch

        config = self.config
        with self._loading("config") as transformers, torch.device("meta"):
            kind = getattr(transformers, (config.architectures or [""])[0], None)
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind(config)
        own = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModelFor")]
        return self.load_model(own[0].removeprefix("AutoModel") if own else "", "float32")


def token_limit(*limits: int | None) -> int | None:
    """The least of them. A tokenizer without a limit gives a huge number."""
    return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)
