"""Rows of choices: each choice runs as a sequence of its own, and the scores are then put together by row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.media import repeated_media
from batchloom.batching.names import COMPLETION, IDS, LABELS, MASK
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.choices import Choices
from batchloom.batching.objectives.seq2seq import Seq2Seq
from batchloom.core.errors import BatchError, option
from batchloom.core.layout import Array, Ints, Layout, offsets_of, ranges
from batchloom.core.model import ModelInfo
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, map_leaves, walk
from batchloom.loading.plan import Budget
from batchloom.results.chunk import PREDICTIONS, RIGHT, Cells, Chunk, side_by_side
from batchloom.running.executors.assembly import Assembler, Returned
from batchloom.running.executors.base import Logits, Rows, SharingExecutor
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.ladder import Ladder
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options
from batchloom.running.scoring.loss import GREEDY, Terms, checked_losses, loss_column, row_loss
from batchloom.running.scoring.totals import TOTALS, Totals

# The id of a choice's sequence is its row's id times this, plus its place in the row.
_IDS_A_ROW = 2**20
_USUAL_OUTPUTS = ("log_prob", GREEDY, "prediction")
_BY_TOKEN = "token_log_probs"


class ChoicesExecutor(LanguageExecutor):
    """Scores the sequences that `ChoicesLadder` makes of the rows."""

    ids_a_row = _IDS_A_ROW

    def __init__(self, model: ModelInfo, collator: CollatorInfo, options: Options, transfer: Transfer) -> None:
        if model.is_transformers and not (model.head is not None and (model.shifts_labels or model.is_encoder_decoder)):
            raise BatchError(
                f"Choices() needs a causal or an encoder-decoder language model, but got a {type(model.inner).__name__}"
                ". A model with a multiple-choice head takes the rows without an objective."
            )
        if own := [name for name in ("loss", "predictions", "targets") if callable(getattr(options, name))]:
            raise BatchError(f"Choices() takes no function as {option(own[0])}. Keep 'log_prob', and use that.")
        objective = Seq2Seq() if model.is_encoder_decoder else CausalLM()
        pad_id = getattr(collator.collate, "pad_id", None)
        self.collate = Collator(pad_id=pad_id, objective=objective, model=model.inner)
        step, options = ModelCall(model, options), replace(options, wants_loss=False, log_probs_suffice=False)
        self.names = {*(_USUAL_OUTPUTS if options.keep is None else ()), *options.names}
        of_sequences = replace(options, keep=tuple(self.names & {GREEDY}), wants_scores=False)
        super().__init__(model, replace(collator, objective=self.collate.objective), of_sequences, step, transfer)
        self.collator, self.options = collator, options
        self._slices_head = self._slices_head is None  # There is no loss of the model's own to compare with.
        self._vision = _vision_encoder(model) if getattr(collator.collate, "media", None) else None

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        with self.kernels(), self._encoding_once(batch), _seeing_once(self._vision):
            if long_rows := self._long_rows(batch):
                return {}, self._by_windows(batch, long_rows)
            return {}, self._token_terms(batch, self.objective.targets(batch), logits)

    @contextmanager
    def _encoding_once(self, batch: Batch) -> Iterator[None]:
        """An encoder gets each prompt once, and its output is repeated for the choices."""
        with ExitStack() as hooks:
            if self._can_encode_once() and not (is_new := _is_new_prompt(batch)).all():
                encoder, owners = self.model.inner.get_encoder(), is_new.cumsum(0) - 1

                def repeat(_: Any, __: Any, made: Any) -> None:
                    made["last_hidden_state"] = _pick(made[0], owners, len(made[0]))

                def narrow(_: Any, args: Any, kwargs: Any) -> Any:
                    return _pick((args, kwargs), is_new, len(is_new))

                hooks.enter_context(encoder.register_forward_pre_hook(narrow, with_kwargs=True))
                hooks.enter_context(encoder.register_forward_hook(repeat))
            yield

    def _can_encode_once(self) -> bool:
        model = self.model
        return model.is_encoder_decoder and model.is_transformers and not (model.is_compiled or model.prompt_tokens)

    def _finish(self, batch: PreparedBatch, wait: Callable[[], Returned]) -> Rows:
        returned = wait()
        loss = row_loss(returned.terms, batch.batch)
        assert loss is not None
        columns: dict[Path, Any] = {(name,): loss_column(name, loss) for name in ("log_prob", GREEDY, _BY_TOKEN)}
        totals = Totals.of(batch.axes, None, True, None)
        if self._can_encode_once():
            totals.saved_tokens = int(batch.axes.lengths(((IDS,), 0))[~_is_new_prompt(batch.batch).numpy()].sum())
        chunk = Chunk(np.array(batch.row_ids), columns, {TOTALS: totals.to_json()})
        return Rows(chunk, dict(checked_losses(loss)) if batch.is_checked else {}, returned.logits, self._is_coarse())


def _pick(tree: Any, rows: torch.Tensor, among: int) -> Any:
    """These rows of each tensor that has `among` of them."""

    def of(_: Path, leaf: Any) -> Any:
        return leaf[rows.to(leaf.device)] if torch.is_tensor(leaf) and leaf.shape[:1] == (among,) else leaf

    return map_leaves(of, tree)


def _vision_encoder(model: ModelInfo) -> Any:
    """The stock encoder that takes each picture or tile by itself, as CLIP's and SigLIP's do."""
    kinds = ("CLIPVisionModel", "SiglipVisionModel", "Idefics3VisionTransformer", "SmolVLMVisionTransformer")
    modules = model.inner.modules() if model.is_transformers and not model.is_compiled else ()
    return next((module for module in modules if type(module).__name__ in kinds), None)


@contextmanager
def _seeing_once(encoder: Any) -> Iterator[None]:
    """The encoder gets each distinct picture once, and its output is repeated for the choices."""
    owners: list[int] = []

    def narrow(_: Any, args: Any, kwargs: Any) -> Any:
        pixels = kwargs.get("pixel_values", args[0] if args else None)
        inputs = [
            leaf for _, leaf in walk([args, kwargs]) if torch.is_tensor(leaf) and leaf.shape[:1] == (len(pixels),)
        ]
        firsts: list[int] = []
        owners.clear()
        for at in range(len(pixels)):
            equal = (n for n, first in enumerate(firsts) if all(torch.equal(own[at], own[first]) for own in inputs))
            owners.append(next(equal, len(firsts)))
            firsts += [at] * (owners[-1] == len(firsts))
        return _pick((args, kwargs), torch.tensor(firsts), len(pixels))

    def repeat(_: Any, __: Any, made: Any) -> None:
        for name, value in made.items():
            made[name] = _pick(value, torch.tensor(owners), max(owners) + 1)

    with ExitStack() as hooks:
        if encoder is not None:
            hooks.enter_context(encoder.register_forward_pre_hook(narrow, with_kwargs=True))
            hooks.enter_context(encoder.register_forward_hook(repeat))
        yield


def _is_new_prompt(batch: Batch) -> torch.Tensor:
    inputs = torch.cat([batch[IDS], batch[MASK]], 1)
    return torch.nn.functional.pad((inputs[1:] != inputs[:-1]).any(1), (1, 0), value=True)


class ChoicesLadder(Ladder):
    """Takes and gives rows. In between they are sequences, which are batched, shared and checked as any others are."""

    def __init__(self, executor: ChoicesExecutor, check: bool, top: SharingExecutor | None = None) -> None:
        super().__init__(executor, check, top)
        self._choices, self._objective = executor, executor.collator.objective
        self._assembler = Assembler(executor.model, executor.collator, executor.options)
        self._unfinished: list[tuple[PreparedBatch, list[Rows]]] = []

    def submit(self, batch: PreparedBatch) -> None:
        sequences, most = self._sequences(batch), self._choices.options.max_tokens
        self._unfinished.append((batch, []))
        if batch.budget is not None:
            rows = batch.budget.max_rows and batch.budget.max_rows * batch.axes.widths[(IDS,), 0]
            sequences.budget = replace(batch.budget, max_rows=rows)
        is_too_large = batch.budget is None and most is not None and sequences.batch[IDS].numel() > most
        for part in sequences.within(Budget(most, None)) if is_too_large else [sequences]:
            super().submit(part)

    def finished(self, wait: bool) -> Iterator[Rows]:
        try:
            for rows in super().finished(wait):
                row = rows.row_ids[0] // _IDS_A_ROW
                place, (batch, parts) = next(own for own in enumerate(self._unfinished) if row in own[1][0].row_ids)
                parts.append(rows)
                if sum(len(part.row_ids) for part in parts) == _choice_counts(batch).sum():
                    del self._unfinished[place]
                    yield self._by_row(batch, parts)
        except Exception as error:
            self.drop()
            if isinstance(error, BatchError) and error.row is not None:
                error.row, error.position = error.row // _IDS_A_ROW, None
            raise

    def drop(self) -> None:
        super().drop()
        self._unfinished.clear()

    def _sequences(self, batch: PreparedBatch) -> PreparedBatch:
        placed, step = batch.inputs().placements(), self._choices.step
        lengths = placed[IDS,][1].layout.as_levels()[1]
        values: dict[str, Array] = {}
        media = repeated_media(batch.inputs(), np.repeat(np.arange(len(batch)), _choice_counts(batch)))
        for (name, *_), (tensor, placement) in placed.items():
            if name in media:
                continue
            if placement.layout.ndim == 2 and np.array_equal(placement.layout.as_levels()[1], lengths):
                values[str(name)] = placement.extract(tensor).values.numpy()
            elif name != LABELS and step.names(str(name)):
                problem = "is an input of the model, but Choices() gives it only fields with one entry for each token."
                raise BatchError(f"{problem} Remove it, or use Field(meta=True).", field=str(name))
        offsets = offsets_of(lengths)
        if self._choices.model.is_encoder_decoder:
            scored = values[COMPLETION] != 0
            parts = {IDS: ~scored & (values[MASK] != 0), LABELS: scored}
            columns = {name: _lists(offsets_of(own)[offsets], values[IDS][own]) for name, own in parts.items()}
        else:
            taken = (name for name in values if name == COMPLETION or step.passes(name))
            columns = {name: _lists(offsets, values[name]) for name in {IDS, *taken} - {LABELS}}
        sequences = self._choices.collate(pa.table(columns))
        for name, (tensor, placement) in media.items():
            sequences[name], sequences.known_placements[name,] = tensor, placement
        sequences.row_ids = _sequence_ids(batch).tolist()
        return PreparedBatch(sequences, {})

    def _by_row(self, batch: PreparedBatch, parts: list[Rows]) -> Rows:
        objective: Choices = self._objective
        counts, ids = _choice_counts(batch), np.concatenate([part.chunk.row_ids for part in parts])
        by_id = ids.argsort()
        order, names = by_id[np.searchsorted(ids, _sequence_ids(batch), sorter=by_id)], self._choices.names

        def joined(name: str) -> Ragged:
            own: list[Any] = [part.chunk.columns[name,] for part in parts]
            layout = Layout(np.concatenate([cells.layout.shapes for cells in own]))
            cells = Ragged(torch.cat([cells.values for cells in own]), layout).take(order)
            return Ragged(cells.values, Layout.from_levels(len(counts), [counts, *cells.layout.shapes.T]))

        log_probs = joined("log_prob")
        scores = log_probs.pad(-np.inf).numpy()
        predictions = np.where(np.isnan(scores).any(1), -1, scores.argmax(1))
        columns: dict[Path, Cells] = {(name,): joined(name) for name in (GREEDY, _BY_TOKEN) if name in names}
        columns["log_prob",] = log_probs
        columns["prediction",] = Ragged(torch.from_numpy(predictions), Layout.uniform(len(counts), ()))
        kept: dict[str, Path] = {name: (name,) for name in (*_USUAL_OUTPUTS, _BY_TOKEN) if name in names}
        returned, scored = Returned({}, kept, {}, [*_USUAL_OUTPUTS, _BY_TOKEN]), self._choices.options.predictions
        if (path := (scored or "prediction",)) in columns:
            returned.scored[PREDICTIONS] = path
        chunk = self._assembler.chunk(batch, returned, columns, None, None)

        totals, window = Totals(), self._choices.window
        for part in parts:
            totals.add(part.chunk.notes[TOTALS])
        padding, tokens = totals.positions - totals.real_positions, batch.axes.placements[IDS,].positions()[0]
        totals.rows, totals.real_positions, totals.positions = len(batch), tokens, tokens + padding
        totals.windowed_rows = int((batch.axes.lengths(((IDS,), 1)) > window[0]).sum()) if window else 0
        answers = objective.answers(batch.batch), objective.characters(batch.batch)
        right = totals.note_choices(batch.row_ids, scores, *answers)
        chunk.columns |= {RIGHT: side_by_side(*right)} if self._choices.options.may_compare else {}
        chunk.notes[TOTALS] = totals.to_json()
        return Rows(chunk, {}, is_coarse=any(part.is_coarse for part in parts))


def _choice_counts(batch: PreparedBatch) -> Ints:
    return batch.axes.lengths(((IDS,), 0))


def _sequence_ids(batch: PreparedBatch) -> Ints:
    return ranges(np.array(batch.row_ids) * _IDS_A_ROW, _choice_counts(batch))


def _lists(offsets: Ints, values: Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, values)
