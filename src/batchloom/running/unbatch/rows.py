"""A batch's outputs to one value a row, by the rules that were declared or that a probe found."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from batchloom.core.errors import BatchError, NotByRowsError
from batchloom.core.tree import Children, Path, name_of, split_containers, walk
from batchloom.results.chunk import Cells, as_cells
from batchloom.running.unbatch.axes import (
    BatchAxes,
    Declared,
    InputAxis,
    PackedRule,
    Strided,
    TensorRule,
    declared_for,
    declared_rule,
)
from batchloom.running.unbatch.infer_axes import (
    NoStrideError,
    Observation,
    OutputKind,
    Rule,
    UnknownAxisError,
    find_rule,
    is_row_list,
    needs_lengths,
)
from batchloom.running.unbatch.strides import find_stride

Outputs = dict[Path, Any]
Run = tuple[Outputs, BatchAxes]
# Runs the row that is longest on some axes, cut to a length on them. `None` if that cannot be done.
Shortened = Callable[[tuple[InputAxis, ...], int], Run | None]


@contextmanager
def _blaming_no_row() -> Iterator[None]:
    """The step has run, so an error here says nothing against any row."""
    try:
        yield
    except (BatchError, MemoryError):
        raise
    except Exception as error:
        raise NotByRowsError(
            f"the step's outputs cannot be cut into rows ({type(error).__name__}: {error}). "
            "Keep only plain tensors, or lists with one entry a row."
        ) from error


@dataclass
class Rules:
    """What one probe found. It holds for every batch whose padded axes are among those that it varied."""

    by_path: dict[Path, Rule]
    groups: set[tuple[InputAxis, ...]]
    widths: dict[InputAxis, int]
    sizes: dict[Path, Sequence[int]]
    is_flattened: bool = False
    prompt_tokens: int = 0

    def per_batch(self) -> list[Path]:
        return [path for path, rule in self.by_path.items() if rule is OutputKind.PER_BATCH]

    def strayed(self, path: Path, view: torch.Tensor, inputs: BatchAxes) -> int | None:
        """An axis that the probe saw as fixed, but whose size has changed to one that no unpadded input explains."""
        rule = self.by_path[path]
        assert isinstance(rule, TensorRule)
        if not inputs.padded_groups and (inputs.num_rows == 1 or inputs.widths != self.widths):
            return None
        padded = {axis for group in inputs.padded_groups for axis in group}
        unpadded = {width for axis, width in inputs.widths.items() if axis not in padded}
        unpadded |= {width + self.prompt_tokens for width in unpadded}
        sizes = zip(rule.axes, view.shape[1:], self.sizes[path], strict=True)
        moved = (axis is None and size != before and size not in unpadded for axis, size, before in sizes)
        return next((place for place, strays in enumerate(moved) if strays), None)


class Unbatcher:
    def __init__(self, declared: Declared, prompt_tokens: int) -> None:
        self.declared, self._prompt_tokens = declared, prompt_tokens
        self._known: list[Rules] = []
        # Each stride keeps two runs with different numbers of frames, which a batch of similar rows may not show.
        self._strides: dict[Strided, list[Run]] = {}

    def all_declared(self, outputs: Outputs) -> Rules | None:
        """Rules that need no probe, if `axes=` covers every output."""
        covered = all(declared_for(self.declared, path) or leaf is None for path, leaf in self._walk(outputs, ()))
        return Rules({}, set(), {}, {}) if covered else None

    @_blaming_no_row()
    def known(self, outputs: Outputs, inputs: BatchAxes) -> Rules | None:
        """The rules of an earlier probe that cover this batch."""
        covering = (rules for rules in self._known if rules.groups.issuperset(inputs.groups))
        alike = (rules for rules in covering if rules.is_flattened == inputs.is_flattened)
        return next((rules for rules in alike if self._fit(rules, outputs, inputs)), None)

    @_blaming_no_row()
    def learn(self, runs: Sequence[Run], shortened: Shortened) -> Rules:
        """The rules that explain a batch (the first run) and its probes."""
        shortened = cache(shortened)
        while True:
            try:
                return self._learn([runs[0], *(run for own in self._strides.values() for run in own), *runs[1:]])
            except UnknownAxisError as error:
                self._add_stride(error, runs[0][1], shortened)

    def _add_stride(self, error: UnknownAxisError, inputs: BatchAxes, shortened: Shortened) -> None:
        """Find the input that the axis follows and by what stride, or raise."""

        def frames(group: tuple[InputAxis, ...], seen: dict[int, int], length: int) -> int:
            leaf = (run := shortened(group, length)) and self._leaves(run[0], [error.path]).get(error.path)
            if not torch.is_tensor(leaf) or (view := error.rule.rows_first(leaf, 1)) is None:
                return 0
            return seen.setdefault(length, view.shape[1 + error.place])

        moves = bool(self._strides)
        for group in inputs.padded_groups:
            seen: dict[int, int] = {}
            found = find_stride(partial(frames, group, seen), int(inputs.lengths(group[0]).max()))
            if found is not None and (strided := Strided(group[0], *found)) not in self._strides:
                shortest = {size: length for length, size in sorted(seen.items(), reverse=True) if size}
                runs = (shortened(group, length) for length in sorted(shortest.values())[:2])
                self._strides[strided] = list(filter(None, runs))
                return
            moves |= len({*seen.values()}) > 1
        if moves:
            error = NoStrideError(error.problem, error.field)
            error.is_wrong = bool(self._strides)
            self._strides.clear()
            self._known.clear()
        raise error

    def _learn(self, runs: Sequence[Run]) -> Rules:
        outputs, inputs = runs[0]
        by_path: dict[Path, Rule] = {}

        def split(path: Path, observations: list[Observation]) -> Children:
            children = [dict(split_containers(path, value) or ()) for value, _ in observations]
            if is_row_list(observations) or not children[0] or any(c.keys() != children[0].keys() for c in children):
                return None
            return [
                (key, [Observation(c[key], s.inputs) for c, s in zip(children, observations, strict=True)])
                for key in children[0]
            ]

        for root in outputs:
            for path, observations in walk([Observation(run.get(root), seen) for run, seen in runs], split, root):
                if declared_for(self.declared, path) is None:
                    by_path[path] = find_rule(path, observations, self._prompt_tokens, [*self._strides])
        rules = Rules(by_path, set(inputs.groups), inputs.widths, {}, inputs.is_flattened, self._prompt_tokens)
        for path, leaf in self._leaves(outputs, by_path).items():
            if isinstance(rule := by_path.get(path), TensorRule) and (view := rule.view(leaf, inputs)) is not None:
                rules.sizes[path] = view.shape[1:]
                self._refuse_strays(path, rule, leaf, inputs)
        self._known.insert(0, rules)
        del self._known[16:]
        return rules

    def _refuse_strays(self, path: Path, rule: TensorRule, leaf: Any, inputs: BatchAxes) -> None:
        """An axis that is fixed within each probe but differs between them depends on the data."""
        for earlier in self._known:
            if earlier.by_path.get(path) == rule and (view := rule.view(leaf, inputs)) is not None:
                place = earlier.strayed(path, view, inputs)
                if place is not None and earlier.groups.issuperset(inputs.groups):
                    raise needs_lengths(path, rule, place)

    def _leaves(self, outputs: Outputs, stops: Collection[Path]) -> Outputs:
        return dict(self._walk(outputs, stops))

    def _walk(self, outputs: Outputs, stops: Collection[Path]) -> Iterator[tuple[Path, Any]]:
        def split(path: Path, node: Any) -> Children:
            is_declared_list = isinstance(node, (list, tuple)) and self._declares_list(path, node)
            return None if path in stops or is_declared_list else split_containers(path, node)

        return (found for root, tree in outputs.items() for found in walk(tree, split, root))

    def _declares_list(self, path: Path, node: Sequence[Any]) -> bool:
        """`("row",)` on a list means that the list is the rows; on a tuple of tensors it describes each of them."""
        entries = declared_for(self.declared, path)
        is_tensors = isinstance(node, tuple) and all(map(torch.is_tensor, node))
        return entries is not None and tuple(entries) == ("row",) and not is_tensors

    def _fit(self, rules: Rules, outputs: Outputs, inputs: BatchAxes) -> bool:
        for path, leaf in self._leaves(outputs, rules.by_path).items():
            rule = rules.by_path.get(path)
            if isinstance(rule, TensorRule):
                view = rule.view(leaf, inputs)
                fits = view is not None and rules.strayed(path, view, inputs) is None
            elif isinstance(rule, PackedRule):
                fits = rule.view(leaf, inputs) is not None
            elif rule is OutputKind.ROW_LIST:
                fits = is_row_list([Observation(leaf, inputs)])
            elif rule is OutputKind.SHARED:
                fits = not torch.is_tensor(leaf) and split_containers(path, leaf) is None
            else:
                fits = rule is not None or declared_for(self.declared, path) is not None
            if not fits:
                return False
        return True

    @_blaming_no_row()
    def cut(self, rules: Rules, outputs: Outputs, inputs: BatchAxes) -> dict[Path, Cells]:
        """One column for each output. Per-batch outputs are among them only if the batch is one row."""
        columns: dict[Path, Cells] = {}
        for path, leaf in self._leaves(outputs, rules.by_path).items():
            rule, entries = rules.by_path.get(path, OutputKind.SHARED), declared_for(self.declared, path)
            if entries is not None and leaf is not None:
                rule = OutputKind.ROW_LIST if isinstance(leaf, (list, tuple)) else declared_rule(path, entries, inputs)
                if isinstance(rule, TensorRule):
                    rule = PackedRule.declared(rule, inputs) or rule
            if not isinstance(rule, OutputKind) and (view := rule.view(leaf, inputs)) is not None:
                columns[path] = rule.cut(path, view, inputs)
            elif rule is OutputKind.ROW_LIST and len(leaf) == inputs.num_rows:
                columns[path] = as_cells(leaf)
            elif rule is OutputKind.SHARED:
                columns[path] = [leaf] * inputs.num_rows
            elif rule is not OutputKind.PER_BATCH:
                raise _not_as_declared(path, entries, leaf, inputs)
            elif inputs.num_rows == 1:
                columns[path] = as_cells([leaf])
        return columns


def _not_as_declared(path: Path, entries: Any, leaf: Any, inputs: BatchAxes) -> BatchError:
    found = f"shape {tuple(leaf.shape)}" if torch.is_tensor(leaf) else f"a {type(leaf).__name__}"
    shapes = {name_of(field): placement.shape for field, placement in inputs.placements.items()}
    return BatchError(
        f"axes= declares {entries}, but the output is {found} for inputs of shapes {shapes}. Fix the declaration.",
        field=name_of(path),
    )
