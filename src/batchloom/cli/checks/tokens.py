"""Files whose rows go to a collator as they are, such as those with `input_ids`."""

from __future__ import annotations

from typing import Any

from batchloom.batching.collator import Collator
from batchloom.batching.field import Field
from batchloom.batching.names import IDS, LABEL_ALIASES, LABELS
from batchloom.batching.objectives.causal import CausalLM
from batchloom.checking.check import Checker
from batchloom.checking.limits import Limits
from batchloom.cli.check import CheckOptions
from batchloom.cli.checks.weightless import Weightless
from batchloom.cli.columns import as_list
from batchloom.cli.data.table import Block, Table
from batchloom.cli.models import Checkpoint

# Where each row has keys of its own, the work grows with the square of this.
_ROWS_AT_A_TIME = 1024


class TokenRows:
    def __init__(self, table: Table, options: CheckOptions) -> None:
        self._table, trust = table, options.trust_remote_code
        model = options.model and Weightless(options.model, trust, None).own_model()
        tokenizer = options.tokenizer and Checkpoint(options.tokenizer, trust).tokenizer
        is_causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        is_causal |= model is None and "completion_mask" in table.columns
        fields = dict.fromkeys(options.optional or (), Field(optional=True))
        # A tokenizer's word ids have None for its special tokens, and are never a model's input.
        fields |= dict.fromkeys([*(options.meta or ()), "word_ids"], Field(meta=True))
        self.collator = Collator(
            tokenizer,
            fields=fields,
            objective=CausalLM() if is_causal and IDS in table.columns else None,
            max_length=options.max_length,
            overflow="truncate",
            model=model,
        )
        self.limits = Limits.of(model, self.collator, options.context)
        self.texts: list[str] = []

    def feed(self, checker: Checker, block: Block) -> None:
        if block.arrow is not None:
            checker.see(block.arrow)
            return
        rows = list(block.records)
        if all(isinstance(row.get(IDS), str) for row in rows):
            rows = [{name: self._parsed(name, cell) for name, cell in row.items()} for row in rows]
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            checker.see(rows[start : start + _ROWS_AT_A_TIME])

    def conclude(self) -> None:
        pass

    def _parsed(self, name: str, cell: Any) -> Any:
        """In a CSV file, lists and numbers are text."""
        if not isinstance(cell, str):
            return cell
        if name in (LABELS, *LABEL_ALIASES) and (number := self._table.number(cell)) is not None:
            return int(number) if number.is_integer() else number
        items = as_list(cell)
        if items is None:
            return cell if cell.strip() else None
        return [int(item) if isinstance(item, str) and item.isdecimal() and len(item) < 19 else item for item in items]
