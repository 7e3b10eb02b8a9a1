"""Loading a Hugging Face model and its tokenizer."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from batchloom.cli.exits import ModelError


def load_classifier(name: str) -> tuple[Any, Any]:
    """A sequence classifier and its tokenizer, from a hub name or a folder. No remote code is run."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not Path(name).is_dir():
        raise ModelError(f"the model folder {name} is not there. Give a folder or a hub name.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kinds = config.architectures or ["ForSequenceClassification"]
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise ModelError(f"{name} is a {kinds[0]}, not a sequence classifier. Use a model fine-tuned to classify.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
    except ModelError:
        raise
    except Exception as error:  # Each layer below has its own errors for a bad name, a cut file or no network.
        raise ModelError(f"cannot load the model {name}: {error}") from error
    if loading["missing_keys"]:
        raise ModelError(
            f"{name} lacks the weights {sorted(loading['missing_keys'])[:4]}, so its answers would be random."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{name} has no tokenizer files. Save them there with tokenizer.save_pretrained().")
    return model, tokenizer
