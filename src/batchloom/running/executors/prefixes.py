"""The executor that computes a common prefix once: a batch's sequences run as a tree, a piece at a time.

Between pieces, and between batches, only the keys and values of the open path are kept. So memory is one path and one
piece.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.batching.names import IDS, IGNORE, LABELS, MASK
from batchloom.batching.objectives.causal import CausalLM
from batchloom.core.compare import agree
from batchloom.core.errors import dataset_row
from batchloom.core.layout import Array, Bools, Ints, length_mask
from batchloom.core.prefixes import Tree
from batchloom.running.executors.base import NotSharedError, Rows
from batchloom.running.executors.cover import Cover
from batchloom.running.executors.device import is_out_of_memory
from batchloom.running.executors.forward import LOGIT_COLUMNS
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.executors.model_call import refuse_unknown_ids
from batchloom.running.executors.tree_model import Past, TreeModel, why_no_trees
from batchloom.running.executors.vocabulary_head import TargetScores
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.scoring.totals import TOTALS


def why_not_shared(executor: LanguageExecutor) -> str | None:
    if not isinstance(executor.objective, CausalLM):
        return "that is for CausalLM() and Choices() with a decoder-only model"
    if not executor.collator.is_ours:
        return "the collator is not a plain Collator"
    reason = why_no_trees(executor.model)
    return reason or (
        None if executor.needs_only_scores else "more than losses and log-probabilities is kept or scored"
    )


class OpenPath(NamedTuple):
    """The last sequence that ran, which the next may go on from. A position's score holds for its `targets` only."""

    tokens: Ints
    past: Past
    states: torch.Tensor | None
    targets: Ints
    losses: Array
    misses: Bools

    @classmethod
    def empty(cls) -> OpenPath:
        return cls(np.zeros(0, np.int64), [], None, np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool))


class PrefixExecutor:
    """`plain` runs rows alone for the check, and makes the results. It takes the rows for which `can_run` is true.

    The check is not optional, since sharing is on unasked and a model may misread the mask or the positions.
    """

    name, cost = "shared", "prefixes are not shared, and every row is computed in full"

    def __init__(self, plain: LanguageExecutor) -> None:
        self._plain, self._model, self._path = plain, plain.model, OpenPath.empty()
        self._trees = TreeModel(plain.model, plain.transfer, plain.head, plain.options.max_tokens)
        self._waiting: deque[PreparedBatch] = deque()
        self._has_tried, self._cover, self._computed = False, Cover([1, 1, 3, 3, 64]), 0

    def can_run(self, batch: PreparedBatch) -> Bools:
        """For each row, whether it needs only its tokens, and no more positions than the model treats alike."""
        if batch.budget is None:  # Its rows have too little in common.
            return np.zeros(len(batch), bool)
        plain, placed = self._plain, batch.axes.placements
        given = {str(path[0]) for path, placement in placed.items() if not placement.derived}
        has_own_positions = "position_ids" in batch.batch and batch.batch.packing is None
        if LABELS not in batch.batch or has_own_positions or not plain.needs_only_tokens(given | {*batch.batch.meta}):
            return np.zeros(len(batch), bool)
        limits = plain.window and plain.window[0], self._model.rope_switch
        fits: Bools = batch.axes.lengths(((IDS,), 0)) <= min(filter(None, limits), default=np.inf)
        if MASK in given:  # Padding that the rows brought along may follow their tokens, but not come among them.
            shown = self._by_row(batch, batch.batch[MASK], 0) != 0
            fits &= ~(shown[:, 1:] & ~shown[:, :-1]).any(1)
        return fits

    def submit(self, batch: PreparedBatch) -> None:
        self._waiting.append(batch)

    def finished(self, wait: bool) -> Iterator[Rows]:
        try:
            while self._waiting:
                yield self._run(self._waiting.popleft())
        except Exception:
            self.drop()
            raise

    def drop(self) -> None:
        self._waiting.clear()

    def _run(self, batch: PreparedBatch) -> Rows:
        targets = self._plain.objective.targets(batch.batch)
        with self._counting():
            while True:
                try:
                    scores, checked = self._scores(batch, self._by_row(batch, targets, IGNORE))
                    break
                except NotSharedError:
                    raise
                except Exception as error:
                    self._plain.transfer.require_alive(error)
                    if not is_out_of_memory(error) or not self._trees.shrink():
                        # A bad row fails again on the next rung, where it can be told from a fault of the tree.
                        reason = f"the model fails on a tree with {type(error).__name__}: {error}"
                        raise NotSharedError(reason, is_sudden=self._has_tried) from None
            terms = self._plain.terms(scores, targets != IGNORE)
            rows = self._plain.rows_of(replace(batch, is_checked=bool(checked)), terms)
            for position, state in checked.items():
                self._compare_alone(batch, rows, position, state)
        notes, tokens = rows.chunk.notes[TOTALS], batch.axes.placements[IDS,].positions()[0]
        notes.update(shared_rows=len(batch), positions=tokens, saved_tokens=tokens - self._computed)
        self._computed = 0
        return rows

    @contextmanager
    def _counting(self) -> Iterator[None]:
        def count(_: Any, __: Any, inputs: dict[str, Any]) -> None:
            self._computed += inputs[IDS].numel()

        with self._model.model.register_forward_pre_hook(count, with_kwargs=True):
            yield

    @staticmethod
    def _by_row(batch: PreparedBatch, tensor: torch.Tensor, pad: int) -> Ints:
        """A field with one entry for each token, padded on the right even if it was packed."""
        return batch.axes.placements[IDS,].extract(tensor).pad(pad).long().numpy()

    def _scores(self, batch: PreparedBatch, targets: Ints) -> tuple[TargetScores, dict[int, tuple[int, torch.Tensor]]]:
        """The targets' scores, and for the rows to check, a position and its state."""
        refuse_unknown_ids(self._model, batch.batch)
        scored = targets != IGNORE
        if not len(live := np.flatnonzero(scored.any(1))):
            return TargetScores(torch.zeros(0), torch.zeros(0, dtype=torch.bool)), {}
        if not self._has_tried:
            with self._plain.kernels():
                self._require_fit(batch.unpadded([int(live[0])]))
        # No token after a sequence's last scored position can change a score.
        scored, targets = scored[live], targets[live]
        lengths = scored.shape[1] - scored[:, ::-1].argmax(1)
        path, self._path = self._path, OpenPath.empty()
        tree = Tree.of(self._by_row(batch, batch.batch[IDS], 0)[live], lengths, path.tokens)
        on_path = tree.nodes[tree.last, : lengths[tree.last]]
        with self._plain.kernels():
            states, layout = self._trees.feed(tree, path.past, path.states, on_path)
            nodes = tree.nodes[:, : lengths.max()][scored[:, : lengths.max()]]
            losses, misses = self._score(nodes, targets[scored], states, path)
        if np.isnan(losses).any():  # A mask does not hold NaN back, so one row's may have spread to the others.
            raise NotSharedError("a score is NaN")

        # The scores of the last sequence stand for those of later ones that begin as it does.
        own, stop = scored[tree.last, : len(on_path)], int(scored[: tree.last + 1].sum())
        its = np.zeros(len(on_path), np.int64)
        its[own] = np.arange(stop - own.sum(), stop)
        kept = states[torch.from_numpy(on_path).to(states.device)]
        last_targets = targets[tree.last, : len(on_path)]
        self._path = OpenPath(tree.tokens[on_path], path.past, kept, last_targets, losses[its], misses[its])

        real = length_mask(lengths, tree.nodes.shape[1], False)
        reach = np.stack([np.where(real, column[tree.nodes], 0).max(1) for column in layout], 1)
        costs, computed = batch.axes.lengths(((IDS,), 0))[live], len(tree.tokens) - len(path.tokens)
        checked = {
            int(live[row]): (lengths[row] - 1, states[tree.nodes[row, lengths[row] - 1], :LOGIT_COLUMNS].cpu())
            for row in self._cover.to_check(reach, costs, computed)
        }
        return TargetScores(torch.from_numpy(losses), torch.from_numpy(misses)), checked

    def _score(self, nodes: Ints, targets: Ints, states: torch.Tensor, path: OpenPath) -> tuple[Array, Bools]:
        """The head runs once on each node that has a target, unless the open path has that score already."""
        is_known = nodes < len(path.tokens)
        is_known[is_known] = path.targets[nodes[is_known]] == targets[is_known]
        pairs, pair_of = np.unique(nodes[~is_known] << 32 | targets[~is_known], return_inverse=True)
        needed, owners = np.unique(pairs >> 32, return_inverse=True)
        chosen = states[torch.from_numpy(needed).to(states.device)]
        found = self._plain.head.scores(chosen, torch.from_numpy(pairs & 0xFFFFFFFF), owners)
        new = found.losses.cpu().numpy()
        losses, misses = np.zeros(len(nodes), new.dtype), np.zeros(len(nodes), bool)
        losses[is_known], misses[is_known] = path.losses[nodes[is_known]], path.misses[nodes[is_known]]
        losses[~is_known] = new[pair_of]
        if found.misses is not None:
            misses[~is_known] = found.misses.cpu().numpy()[pair_of]
        return losses, misses

    # The checks.

    def _require_fit(self, row: PreparedBatch) -> None:
        if not self._plain.slices_head(row):
            raise NotSharedError("the model's loss or its logits are not those of its head alone")
        self._trees.try_out()
        self._has_tried = True

    def _compare_alone(self, batch: PreparedBatch, rows: Rows, position: int, state: tuple[int, torch.Tensor]) -> None:
        row = batch.row_ids[position]
        try:
            self._plain.submit(replace(batch.unpadded([position]), is_checked=True))
            alone = list(self._plain.finished(wait=True))[0].values(row)  # noqa: RUF015
        except Exception as error:
            if is_out_of_memory(error):  # It has no result alone to differ from.
                return
            raise NotSharedError(f"a row fails alone with {type(error).__name__}: {error}") from None
        # One token's loss is too noisy to compare in half precision. The head was checked apart.
        is_same = alone.is_coarse or agree(rows.values(row).outputs, alone.outputs)
        if not (
            is_same and alone.logits is not None and agree(state[1], alone.logits.values[state[0]], alone.is_coarse)
        ):
            which = dataset_row(row // self._plain.ids_a_row)
            raise NotSharedError(f"that changes the scores of {which} from those that it has alone", is_wrong=True)
