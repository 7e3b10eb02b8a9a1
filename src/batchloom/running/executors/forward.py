"""The executor that runs a step once on each batch. Others change how the step is called, and inherit the rest."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.core.errors import BatchError
from batchloom.core.model import ModelInfo
from batchloom.core.tree import map_leaves, name_of, split_except_numbers, walk
from batchloom.running.executors.assembly import Assembler, Returned, wanted_outputs
from batchloom.running.executors.base import CannotBatchError, Logits, Rows
from batchloom.running.executors.batch_loss import BatchLoss
from batchloom.running.executors.bounds import guard_bounds
from batchloom.running.executors.cpu_kernels import quick_kernels
from batchloom.running.executors.device import Transfer, is_out_of_memory
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options, Step
from batchloom.running.scoring.loss import GREEDY, OF_THE_BATCH, REPLAYED, RowLoss, Terms, checked_losses, loss_terms
from batchloom.running.unbatch.axes import InputAxis, PackedRule, TensorRule
from batchloom.running.unbatch.infer_axes import choose_rows
from batchloom.running.unbatch.outputs import named_outputs
from batchloom.running.unbatch.rows import Rules, Run, Unbatcher

# So many of a position's logits are compared. A leak moves them all.
LOGIT_COLUMNS = 256
_LOGITS = ("logits",)


class ForwardExecutor:
    """Moves a batch to the device, calls the step, and cuts what is needed of its outputs back into rows."""

    def __init__(
        self, model: ModelInfo, collator: CollatorInfo, options: Options, step: Step, transfer: Transfer
    ) -> None:
        self.model, self.collator, self.options, self.step, self.transfer = model, collator, options, step, transfer
        self._is_stock = is_stock = model.is_transformers and isinstance(step, ModelCall)
        start = weakref.WeakMethod(self._start)  # A cycle would hold the model's memory until a garbage collection.
        self._is_coarse = partial(transfer.is_coarse, model)
        self.losses = BatchLoss(model, collator, lambda batch: start()(batch)[1]().terms, self._is_coarse, is_stock)  # type: ignore[misc]
        self._unbatcher = Unbatcher({**getattr(step, "axes", {}), **(options.axes or {})}, model.prompt_tokens)
        self._assembler = Assembler(model, collator, options)
        self.kernels = quick_kernels(model.model)
        self._waiting: deque[PreparedBatch] = deque()
        self._under_way: deque[tuple[PreparedBatch, Callable[[], Returned]]] = deque()
        self._takes_one_row_only = False

    def submit(self, batch: PreparedBatch) -> None:
        self._waiting.append(batch)

    def finished(self, wait: bool) -> Iterator[Rows]:
        try:
            while self._waiting or len(self._under_way) > (0 if wait else self.transfer.depth):
                if self._waiting and len(self._under_way) <= self.transfer.depth:
                    self._under_way.append(self._start(self._waiting.popleft()))
                else:
                    yield self._finish(*self._under_way.popleft())
        except Exception as error:
            self._waiting.clear()
            self._under_way.clear()
            self.transfer.require_alive(error)
            raise

    # What other executors change.

    window: tuple[int, int] | None = None  # The context and the stride, if longer rows are scored in windows.
    growth = 0, 1  # How many tokens a row grows by, and how many copies of it are alive at once.
    ids_a_row = 1  # More, if a dataset row runs as several sequences, each with an id of its own.
    forced_rung: str | None = None  # The rung to report, if `groups` splits every batch as that rung would.
    sees_given_padding = True  # Whether the model gets a batch padded as it is, so that a check can pad a row itself.

    def groups(self, batch: PreparedBatch) -> Sequence[Hashable] | None:
        """A key for each row, if only rows with the same key may run together."""
        tokens = batch.batch.known_placements.get((IDS,))
        if tokens is None or not tokens.layout.ndim or tokens.packed:
            return None
        # A sequence that is all padding (an absent choice, an empty row) gives outputs that mean nothing.
        firsts = tokens.layout.shapes[:, 0]
        if tokens.layout.ndim > 1:
            return firsts.tolist()  # type: ignore[no-any-return]
        return None if firsts.all() else (firsts == 0).tolist()

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        """The step's outputs, and the terms of the loss if they are known already. It fills `logits`, if given."""
        if logits is None:
            with self.kernels():
                return self.step(self.model.model, batch.copy()), None
        of_model: dict[int, Logits] = {}
        with self.kernels(), ExitStack() as hooks:
            # A step calls the model, or `generate` calls the one inside. Hooks inside would undo a compilation.
            for module in (self.model.model, self.model.inner)[: 1 if self.model.is_compiled else 2]:
                if isinstance(module, torch.nn.Module):
                    hook = module.register_forward_hook(lambda _, __, made: note_logits(made, batch, of_model))
                    hooks.enter_context(hook)
            returned = self.step(self.model.model, batch.copy())
        note_logits(named_outputs(returned).get("logits"), batch, logits)
        logits.update({} if logits else of_model)
        return returned, None

    # Running a batch.

    def _start(self, batch: PreparedBatch) -> tuple[PreparedBatch, Callable[[], Returned]]:
        """Start the step. Returns the batch as it ran (perhaps padded), and a function that waits for the outputs."""
        if batch.rounded is not None:
            with suppress(Exception):  # The model may insist on its padding. If the row is at fault, it fails again.
                return self._start(replace(batch, rounded=None))
            batch = replace(batch.rounded, is_alone=batch.is_alone, is_checked=batch.is_checked)
        options, logits = self.options, dict[int, Logits]()
        try:
            bounds: AbstractContextManager[Any] = nullcontext()
            if self.transfer.device.type != "cpu":
                bounds = guard_bounds(self.model, self.step, batch.inputs(), self.window, self.growth[0])
            self.model.forget_widths()
            moved = self.transfer.to_device(batch.inputs())
            recorder = self.losses.recorder(moved)
            watching = self.transfer.precision.watching() if batch.is_checked else nullcontext()
            with bounds, watching, recorder or nullcontext():
                returned, terms = self.call(moved, logits if batch.is_checked else None)
            outputs = named_outputs(returned)
            if terms is None and options.wants_loss:
                objective, shifts = self.collator.objective, self.model.shifts_labels
                terms = loss_terms(returned, outputs, moved, options.loss, objective, shifts, GREEDY in options.names)
                if recorder is not None and (replayed := recorder.replay(outputs.get("loss"))) is not None:
                    terms[REPLAYED] = replayed
            wanted = wanted_outputs(returned, outputs, moved, options)
        except BatchError as error:
            error.locate(batch.row_ids)
            raise
        wait = self.transfer.to_cpu([wanted.outputs, terms or {}, logits])
        wanted.outputs = {}  # This frees them on the device before the next batch starts.

        def arrived() -> Returned:
            wanted.outputs, wanted.terms, wanted.logits = wait()
            return wanted

        return batch, arrived

    def _finish(self, batch: PreparedBatch, wait: Callable[[], Returned]) -> Rows:
        returned = wait()
        loss = self.losses.of(returned.terms, batch)
        rules, probes = self._rules(batch, returned)
        if (per_batch := rules.per_batch()) and self.options.keep is not None and not batch.is_alone:
            raise CannotBatchError(f"the output {name_of(per_batch[0])!r} has no axis of rows", needs_alone=True)
        rows = self._rows(batch, returned, rules, loss)
        for probe, its in probes if batch.is_checked else ():
            its_loss = None if loss is None else self.losses.of_probe(its.terms, probe)
            if (its_loss is None) == (loss is None):
                row = probe.row_ids[0]
                rows.alone[row] = self._rows(probe, its, rules, its_loss).values(row)
        return rows

    def _rows(self, batch: PreparedBatch, returned: Returned, rules: Rules, loss: RowLoss | None) -> Rows:
        columns = self._unbatcher.cut(rules, returned.outputs, batch.axes)
        columns = self.step.by_row(columns) if isinstance(self.step, ModelCall) else columns
        if self.options.keep is None:
            columns = self._assembler.without(columns, rules.per_batch())
        chunk = self._assembler.chunk(batch, returned, columns, loss, self.window)
        if batch.is_checked and loss is not None and loss.form != OF_THE_BATCH:
            columns = {**columns, **checked_losses(loss)}
        return Rows(chunk, columns, returned.logits, self._is_coarse())

    # Finding the outputs' axes.

    def _rules(self, batch: PreparedBatch, returned: Returned) -> tuple[Rules, list[tuple[PreparedBatch, Returned]]]:
        """How to cut the outputs, and the probes that it took to find out."""
        rules = self._unbatcher.all_declared(returned.outputs) or self._unbatcher.known(returned.outputs, batch.axes)
        if (rules := rules or self._vocabulary_rules(batch, returned)) is not None:
            return rules, []
        if self.transfer.device.type == "cpu":  # The model may write its next outputs into the same memory.
            returned.outputs, returned.terms = _clone([returned.outputs, returned.terms])
        if self._learn_from_more_entries(batch) and (rules := self._unbatcher.known(returned.outputs, batch.axes)):
            return rules, []
        try:
            probes = [self._probe(batch, rows) for rows in choose_rows(batch.axes) if not self._takes_one_row_only]
        except Exception as error:
            if len(batch) > 1:
                raise
            self._takes_one_row_only, probes = not is_out_of_memory(error), []
        runs = [(run.outputs, ran.axes) for ran, run in [(batch, returned), *probes]]
        return self._unbatcher.learn(runs, partial(self._shortened, batch)), probes

    def _shortened(self, batch: PreparedBatch, axes: Sequence[InputAxis], length: int) -> Run | None:
        with suppress(Exception):  # The row is not as the user gave it, and may be too short for the model.
            if batch.may_cut:
                row, wait = self._start(batch.shortened(axes, length))
                return _clone(wait().outputs), row.axes
        return None

    def _learn_from_more_entries(self, batch: PreparedBatch) -> bool:
        """Where every graph has one node, outputs by node look like outputs by row. So probe with repeated nodes."""
        if self.model.is_transformers and IDS in batch.batch:  # Its pictures must match their placeholders.
            return False
        with suppress(Exception):  # The rows are not as the user gave them, and the step may refuse them.
            if (more := batch.with_single_entries_repeated()) is not None:
                more, wait = self._start(more)
                self._rules(more, wait())
                return True
        return False

    def _vocabulary_rules(self, batch: PreparedBatch, returned: Returned) -> Rules | None:
        """A stock language model's logits follow its tokens. A probe would hold several more copies of them."""
        if not self._is_stock or self.model.head is None or list(returned.outputs) != [_LOGITS]:
            return None
        tokens = (LABELS if self.model.is_encoder_decoder else IDS,)
        if (placement := batch.axes.placements.get(tokens)) is None or placement.layout.ndim != 1:
            return None
        padded = TensorRule(0, ((tokens, 0), None))
        rule = PackedRule.declared(padded, batch.axes) or padded
        fits = rule.view(returned.outputs[_LOGITS], batch.axes) is not None
        return Rules({_LOGITS: rule}, set(), {}, {}) if fits else None

    def _probe(self, batch: PreparedBatch, positions: list[int]) -> tuple[PreparedBatch, Returned]:
        probe = batch.unpadded(positions)
        if probe.rounded is not None and probe.rounded.axes.widths == batch.axes.widths and batch.may_cut:
            # If the model insists on rounded widths, the probe needs another rounded width than the batch has.
            multiple = max(placement.multiple for placement in batch.axes.placements.values())
            wider = max(batch.axes.widths.values()) // multiple * multiple + multiple
            probe.rounded = replace(probe.rounded, batch=batch.batch.select(positions, multiple_of=wider))
        probe, wait = self._start(probe)
        returned = wait()
        returned.outputs = _clone(returned.outputs)
        return probe, returned


def note_logits(made: Any, batch: Batch, logits: dict[int, Logits]) -> None:
    """Note a part of the logits, or else of the first output, if it has the batch's rows and none is noted yet."""
    outputs = named_outputs(made)
    leaves = (leaf for _, leaf in walk(outputs.get("logits", outputs), split_except_numbers))
    found = next(
        (leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.ndim > 1), None
    )
    if found is None or logits:
        return
    part = found[..., :LOGIT_COLUMNS].detach().clone()
    rows: Sequence[torch.Tensor] = part.unbind()
    if batch.packing is not None:
        tokens = batch.known_placements[IDS,]
        lengths = tokens.layout.shapes[:, 0].tolist()
        rows = part[0, : sum(lengths)].split(lengths) if part.shape[:2] == tokens.shape else ()  # type: ignore[no-untyped-call]
    if len(rows) == batch.num_rows:
        logits.update(zip(batch.row_ids or (), map(Logits, rows), strict=True))


def _clone(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, tree, split_except_numbers)
