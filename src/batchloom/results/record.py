"""What results know of their run beside its rows, for slicing and comparing."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from batchloom.results.scoring.objects import describe
from batchloom.results.scoring.row_scores import RowScores

# What the commands of version 1 kept for a language model.
_OF_LANGUAGE = "'log_prob', 'loss', 'loss_weight'"


@dataclass
class Record:
    """
    Attributes:
        about: What the manifest stores: a description or `None` for each of the user's `metrics`, and the
            `tokenizer`. Format version 1 has neither.
        fingerprint: The folder's, if there is one.
        given: The metrics that `evaluate` got, in the process that ran it.
        rows: For results in memory. A folder has these in its shards.
    """

    about: dict[str, Any] = field(default_factory=dict)
    fingerprint: Mapping[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    rows: RowScores | None = None

    @classmethod
    def of_run(cls, given: dict[str, Any], rows: RowScores | None) -> Record:
        return cls({"metrics": {str(name): describe(metric) for name, metric in given.items()}}, {}, given, rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "given": {}}  # A lambda cannot be pickled.

    @property
    def data(self) -> str | None:
        """The digest of all the data. A stream has none."""
        digest = self.fingerprint.get("data")
        return digest if isinstance(digest, str) and "digest" in digest else None

    @property
    def command(self) -> Mapping[str, Any] | None:
        """The settings of the command that made the folder, if one did. Version 1 shows only the `classes`."""
        with suppress(KeyError, TypeError):
            return dict(self.fingerprint["settings"]["command"])
        with suppress(KeyError, TypeError, ValueError, SyntaxError, AttributeError):
            options = self.fingerprint["options"]
            is_ours = options["step"].startswith(("partial(", "Answering(")) or _OF_LANGUAGE in options["keep"]
            if is_ours and options["metrics"] == "False" and self.stored_inputs:
                return {"classes": ast.literal_eval(self.fingerprint["captured"].get("step", {}).get("names", "None"))}
        return None

    @property
    def stored_inputs(self) -> list[str]:
        """In version 1, the fields that were declared to be not for the model."""
        with suppress(KeyError, TypeError, ValueError, SyntaxError, AttributeError):
            fields: Any = ast.parse(self.fingerprint["options"]["fields"], mode="eval").body
            pairs = zip(fields.keys, fields.values, strict=True)
            return [name.value for name, given in pairs if "meta=True" in ast.unparse(given)]
        return []
