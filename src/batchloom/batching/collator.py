"""Rows to a batch: the options, and the choice between the fast path and the general one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import pyarrow as pa

from batchloom.batching.batch import Batch
from batchloom.batching.fast_path import NotPlainError, PlainRows, read_plain, without_ones
from batchloom.batching.field import Field
from batchloom.batching.flat import FlatBatch
from batchloom.batching.general_path import (
    Read,
    align,
    assemble,
    limit_lengths,
    mark_packed,
    read_entries,
    require_packable,
)
from batchloom.batching.isolation import check_isolation
from batchloom.batching.media import Media
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, WORD_IDS
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.choices import Choices
from batchloom.batching.packing import Packing, refuse_marked_pictures
from batchloom.batching.processors import hears, sees, usual_fields
from batchloom.batching.reading import Rows, check_rows
from batchloom.core.errors import BatchError, count, require_positive, warn
from batchloom.core.model import config_value, unwrap
from batchloom.core.tree import Path

# Set by a caller that adds up `truncated_rows` and reports the total, in place of one warning a batch.
caller_reports_truncation: ContextVar[bool] = ContextVar("caller_reports_truncation", default=False)


class Collator:
    """Turns a list of rows, or an Arrow table, into a padded `Batch`. An ordinary picklable `collate_fn`.

        collator = Collator(tokenizer, fields={"image": Field(shape=(577, 768), optional=True)})
        batch = collator([{"input_ids": [5, 6, 7], "label": 1}, {"input_ids": [8], "label": 0}])

    Args:
        tokenizer: Supplies the pad id and the padding side. Text is not tokenised here. A processor also says how its
            sound or pictures are collated. With that of a vision-language or audio-language model, the rows' `images`
            or `audio` are decoded here.
        pad_id: What `input_ids` are padded with. By default the tokenizer's pad or end token, or else 0.
        fields: Options by dotted field name. Those of a nested mapping apply to all that it holds.
        objective: Turns the padded batch into the one to train or evaluate on.
        padding_side: "right" or "left". By default the tokenizer's, or else "right".
        multiple_of: Round the width of sequences up to a multiple of this.
        max_length: The most tokens that a row may have.
        overflow: "error", or "truncate" to cut longer rows and report them.
        truncation_side: "right", or "left" to keep the end of a long row. Giving it turns truncation on.
        pack: Put the rows end to end in one row, for a causal language model. The objective is `CausalLM()` by default,
            or `Choices()`.
        share: With `pack`, let a prefix that several rows or choices have stand once. Score the batch with `log_probs`.
        cu_seq_lens: Give a pack the `cu_seq_lens_*` and `max_length_*` that flash attention takes.
        seq_idx: Give a pack the `seq_idx` that state-space models take.
        model: Tells the objective what it needs, and is checked to keep packed rows apart. The collator does not
            hold on to it.
    """

    # For one that was pickled without them.
    media: Media | None = None
    share = False

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        pad_id: int | None = None,
        fields: Mapping[str, Field] | None = None,
        objective: Callable[[Batch], Batch] | None = None,
        padding_side: str | None = None,
        multiple_of: int | None = None,
        max_length: int | None = None,
        overflow: str = "error",
        truncation_side: str | None = None,
        pack: bool = False,
        share: bool = False,
        cu_seq_lens: bool = False,
        seq_idx: bool = False,
        model: Any = None,
    ) -> None:
        processor, tokenizer = tokenizer, getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds its tokenizer.
        self.processor = processor if hears(processor) or sees(processor) else None
        if tokenizer is self.processor:  # It has no tokenizer.
            tokenizer = None
        if tokenizer is not None and not hasattr(tokenizer, "pad_token_id"):
            raise BatchError(
                f"the first argument of Collator is a tokenizer, but got a {type(tokenizer).__name__}. "
                "Write Collator(tokenizer), Collator(pad_id=0), or collate(rows)."
            )
        require_positive(multiple_of=multiple_of, max_length=max_length)
        self.fields = usual_fields(self.processor) | dict(fields or {})
        for name, field in self.fields.items():
            if not isinstance(field, Field):
                raise BatchError(f"expected a Field(...) in fields=, but got {field!r}.", field=name)
        with suppress(BatchError):  # `encode` refuses such a processor, so the rows have its fields already.
            self.media = Media.of(processor, self.fields)
        self.fields = self.fields if self.media is None else self.media.fields | self.fields
        self.padding_side = padding_side or getattr(tokenizer, "padding_side", "right")
        if self.padding_side not in ("left", "right"):
            raise BatchError(f"padding_side is 'left' or 'right', but got {self.padding_side!r}.")
        if overflow not in ("error", "truncate"):
            raise BatchError(f"overflow is 'error' or 'truncate', but got {overflow!r}.")
        if truncation_side not in (None, "left", "right"):
            raise BatchError(f"truncation_side is 'left' or 'right', but got {truncation_side!r}.")
        candidates = (
            pad_id,
            getattr(tokenizer, "pad_token_id", None),
            config_value(model, "pad_token_id"),
            getattr(tokenizer, "eos_token_id", None),
        )
        self.pad_id: int = next((candidate for candidate in candidates if candidate is not None), 0)
        if not hasattr(self.pad_id, "__index__"):
            raise BatchError(f"pad_id is a token id, but got {self.pad_id!r}. Pass a whole number.")
        self.pad_type_id: int = getattr(tokenizer, "pad_token_type_id", 0)
        self.tokenizer = tokenizer
        self.not_per_token: frozenset[Path] = frozenset()
        self.multiple_of = multiple_of
        self.max_length = max_length
        self.overflow = "truncate" if truncation_side else overflow
        self.truncation_side = truncation_side or "right"
        self.packing, self.share = Packing(cu_seq_lens, seq_idx) if pack else None, share
        self.objective = CausalLM() if pack and objective is None else objective
        if isinstance(self.objective, type):
            raise BatchError(f"objective= takes an instance. Write {self.objective.__name__}().")
        if not (objective is None or callable(objective)):
            raise BatchError(f"objective= takes an objective, such as CausalLM() or Choices(), but got {objective!r}.")
        if (cu_seq_lens or seq_idx) and not pack:
            raise BatchError("cu_seq_lens= and seq_idx= describe a pack. Add pack=True.")
        if share and not pack:
            raise BatchError("share=True shares the prefixes within a pack. Add pack=True.")
        if share and (cu_seq_lens or seq_idx):
            raise BatchError("cu_seq_lens= and seq_idx= cannot describe shared prefixes. Leave out them or share=True.")
        if share and not isinstance(self.objective, (CausalLM, Choices)):
            raise BatchError(f"share=True is for CausalLM() and Choices(), but the objective is {objective!r}.")
        if pack and isinstance(self.objective, Objective) and not isinstance(self.objective, (CausalLM, Choices)):
            raise BatchError(
                f"pack=True is for causal models; rows would see each other under {type(objective).__name__}."
            )
        self.fields = dict.fromkeys(getattr(self.objective, "meta_fields", ()), Field(meta=True)) | self.fields
        if isinstance(self.objective, CausalLM):
            self.objective = self.objective.bound(processor, None).bound(self.media, None)
        self.bind_model(model)

    def bind_model(self, model: Any) -> None:
        """Let the objective learn about the model, and refuse a model that cannot take this collator's packs."""
        if isinstance(self.objective, Objective):
            self.objective = self.objective.bound(self.tokenizer, unwrap(model))
        if self.packing is not None and model is not None:
            check_isolation(model, Collator(pad_id=self.pad_id, pack=True, **vars(self.packing)), self.share)

    @property
    def flattens(self) -> bool:
        """Whether it pads the rows, and after the objective puts only their tokens in one row."""
        return self.packing is not None and (self.share or isinstance(self.objective, Choices))

    def unflattened(self) -> Collator:
        """A copy whose batches have their tokens by row, for evaluation, which shares prefixes by itself."""
        collator = copy.copy(self)
        if self.flattens:
            collator.packing, collator.share, collator.padding_side, collator.multiple_of = None, False, "right", None
        return collator

    def set_epoch(self, epoch: int) -> None:
        """Tell the objective which epoch it is, if it wants to know."""
        if hasattr(self.objective, "set_epoch"):
            self.objective.set_epoch(epoch)  # type: ignore[union-attr]

    def __call__(self, rows: Rows) -> Batch:
        """The batch of a list of mappings or tuples, or of an Arrow table. The rows are not changed."""
        return self.apply_objective(self.pad(rows))

    def apply_objective(self, batch: Batch) -> Batch:
        batch = batch if self.objective is None else _apply(self.objective, batch)
        if self.packing is None or not self.flattens:
            return batch
        return FlatBatch.of(batch, self.packing, self.share, self.multiple_of or 1)

    def pad(self, rows: Rows) -> Batch:
        """The batch before its objective."""
        rows = check_rows(rows, tuples=True)
        if self.packing is None and self.media is None:
            try:
                return PlainRows(read_plain(rows, self.fields), self).batch()
            except NotPlainError:
                pass
        return self.pad_in_general(rows)

    def pad_in_general(self, rows: Rows) -> Batch:
        rows, placeholders = (rows, []) if self.media is None else self.media.process(rows)
        entries, lists, meta = self._read(rows)
        cuts_left = self.truncation_side == "left"
        truncated = limit_lengths(entries, self.max_length, self.overflow == "truncate", cuts_left)
        if cuts_left and self.max_length and WORD_IDS in meta:
            meta[WORD_IDS] = [ids if ids is None else ids[-self.max_length :] for ids in meta[WORD_IDS]]
        if self.flattens:
            require_packable(entries, 1 + isinstance(self.objective, Choices))
        elif self.packing is not None:
            mark_packed(entries)
        batch = assemble(entries, lists)
        if self.packing is not None and not self.flattens:
            batch.packing = self.packing
            self.packing.describe(batch, batch.known_placements)
        batch.meta, batch.known_num_rows, batch.truncated_rows = meta, len(rows), truncated
        if self.media is not None:
            self.media.complete(batch, placeholders)
            if self.flattens and (made := [medium.main for medium in self.media.media if medium.main in batch]):
                problem = "rows with the same tokens may have other pictures or sounds, so they cannot be shared"
                raise BatchError(f"{problem}, or packed by choice. Leave out pack= and share=.", field=made[0])
        if self.packing is not None:
            refuse_marked_pictures(batch, batch.known_placements)
        if truncated and not caller_reports_truncation.get():
            warn(f"truncated {count(len(truncated), 'row')} of the batch to max_length={self.max_length}.")
        return batch

    def informed_by(self, sample: Rows) -> Collator:
        """A copy that knows which fields these rows show not to be per token, or this collator if there are none.

        In one batch alone, a vector of three numbers beside three tokens looks like one number a token, and would be
        rounded up or cut with them.
        """
        try:
            entries = self._read(check_rows(sample, tuples=True)).entries
        except BatchError:  # The error is raised again, with its row number, when that row's batch is made.
            return self
        return self.knowing({path for path, entry in entries.items() if entry.vary and not entry.follows_tokens})

    def knowing(self, not_per_token: Set[Path]) -> Collator:
        if not_per_token <= self.not_per_token:
            return self
        informed = copy.copy(self)
        informed.not_per_token |= frozenset(not_per_token)
        return informed

    def pad_values(self) -> dict[str, int]:
        """By field name; others pad with 0."""
        ids = self.pad_id
        return {
            IDS: ids,
            "decoder_input_ids": ids,
            LABELS: IGNORE,
            "special_tokens_mask": 1,  # With 0, code that reads this mask would take padding for text.
            "token_type_ids": self.pad_type_id,
        }

    def pads_apart_from_tokens(self, name: str) -> bool:
        """Whether a field that is as long as the tokens may still pad on another side, or to another width."""
        is_target = name in DECODER or (name == LABELS and getattr(self.objective, "has_decoder", False))
        return is_target or (name,) in self.not_per_token

    def _read(self, rows: Rows) -> Read:
        read = read_entries(rows, self.fields, self.pad_values())
        has_decoder = getattr(self.objective, "has_decoder", False)
        left, multiple = (False, 1) if self.flattens else (self.padding_side == "left", self.multiple_of or 1)
        align(read.entries, left, multiple, has_decoder, self.not_per_token)
        return read


def collate(rows: Rows, tokenizer: Any = None, **options: Any) -> Batch:
    """`collate(rows, pad_id=0)` is `Collator(pad_id=0)(rows)`."""
    return Collator(tokenizer, **options)(rows)


class PreparedTable:
    """The fast path for many batches of one Arrow table: it is read once, and a batch is then one gather a field.

    `collate(ids)` equals `collator(table.take(ids))`. Raises `NotPlainError` if the fast path does not apply.
    """

    def __init__(self, collator: Any, table: pa.RecordBatch) -> None:
        if type(collator) is not Collator or collator.packing is not None or collator.media is not None:
            raise NotPlainError
        try:
            columns = read_plain(table, collator.fields)
        except BatchError:  # The collator will raise it again, for a batch.
            raise NotPlainError from None
        self._collator, self._table = collator, table
        self._rows = PlainRows({name: without_ones(column) for name, column in columns.items()}, collator)

    def collate(self, row_ids: list[int]) -> Batch:
        ids = np.array(row_ids, np.int64)
        try:
            batch = self._rows.batch(ids)
        except NotPlainError:
            return self._collator(self._table.take(ids))
        return self._collator.apply_objective(batch)


def _apply(objective: Callable[[Batch], Batch], batch: Batch) -> Batch:
    result = objective(batch)
    if not isinstance(result, Mapping):
        raise BatchError(f"an objective must return the batch, but it returned a {type(result).__name__}.")
    if isinstance(result, Batch) and result.known_num_rows is not None:
        return result
    # The objective built a new mapping, which lacks the side information.
    batch.clear()
    batch.update(result)
    return batch
