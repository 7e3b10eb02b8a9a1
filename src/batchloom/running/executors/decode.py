"""The executor that keeps generation batched: a freed slot goes to the next sequence, and prompts run as a tree."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from batchloom.batching.names import IDS, MASK
from batchloom.core.compare import agree
from batchloom.core.errors import dataset_row, option, warn
from batchloom.core.layout import Bools, Ints, offsets_of
from batchloom.core.prefixes import Sequences, Tree
from batchloom.running.executors.base import NotSharedError, Rows
from batchloom.running.executors.bounds import without_labels
from batchloom.running.executors.completions import Completion
from batchloom.running.executors.cover import Cover
from batchloom.running.executors.cpu_kernels import row_maxima
from batchloom.running.executors.device import is_out_of_memory
from batchloom.running.executors.forward import LOGIT_COLUMNS
from batchloom.running.executors.generate import Generate, GenerateExecutor
from batchloom.running.executors.model_call import refuse_unknown_ids
from batchloom.running.executors.sampling import sample_seed
from batchloom.running.executors.tree_model import Past, TreeModel, why_no_trees
from batchloom.running.executors.vocabulary_head import Head
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.scoring.totals import TOTALS

if TYPE_CHECKING:
    from batchloom.running.executors.slots import Slots

# So many are gathered before any runs, so that a free slot finds a row waiting, and common prefixes are seen.
_GATHERED_BATCHES, _GATHERED_ROWS = 64, 4096
# The cache's size in tokens, where the caller sets no limit.
_CPU_TOKENS, _GPU_TOKENS = 16384, 65536
_SHORTEST_COMMON_PREFIX = 8


@dataclass(eq=False)
class Prompt:
    """A row. `completions` has an entry for each sample that has ended, by its number."""

    batch: PreparedBatch
    position: int
    tokens: Ints
    most: int
    completions: dict[int, Sequence] = field(default_factory=dict)
    evidence: float = 0.0
    lay_apart: bool = False

    @property
    def row_id(self) -> int:
        return self.batch.row_ids[self.position]


@dataclass(eq=False)
class Sequence:
    """One sample of a prompt. `logits` is a part of its last step's, for the check."""

    prompt: Prompt
    number: int
    processors: Any
    generator: torch.Generator | None
    new: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    is_finished: bool = False
    was_padded: bool = False
    logits: torch.Tensor | None = None

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.new)


def why_not_decoded(executor: GenerateExecutor) -> str | None:
    if type(executor.generate).__call__ is not Generate.__call__:
        return "the step has a __call__ of its own"
    return why_no_trees(executor.model) or executor.stock.options.why_stock_only(executor.model)


class DecodeExecutor:
    """`plain` has the options, and makes the results. It takes the rows for which `can_run` is true."""

    name, cost = "continuous", "rows go through the model's own generate, which is slower"

    def __init__(self, plain: GenerateExecutor) -> None:
        self._plain, self._model, self._step, options = plain, plain.model, plain.generate, plain.options
        self._device, self._head = plain.transfer.device, Head(plain.model, False)
        self._trees = TreeModel(plain.model, plain.transfer, self._head, options.max_tokens)
        self._options = own = plain.stock.options
        self._samples, self._sampler, self._stops = own.sample_count, own.sampler, own.stops
        self._has_processors = True
        usual = None if options.batch_size else _CPU_TOKENS if self._device.type == "cpu" else _GPU_TOKENS
        self._most_tokens = options.max_tokens or usual
        self._most_slots = options.batch_size * self._samples if options.batch_size else 2**31
        self._gathered: list[PreparedBatch] = []
        self._work: Iterator[Rows] = iter(())
        self._path: tuple[Ints, Past, torch.Tensor | None] = np.zeros(0, np.int64), [], None
        self._joins_prefix: bool | None = None
        self._cover, self._slot_count, self._has_shrunk = Cover([1, 64, 64, 64]), 0, False

    def can_run(self, batch: PreparedBatch) -> Bools:
        """For each row, whether it is tokens only, and leaves room for all its new ones."""
        if batch.failure is not None or (prompts := self._prompts(batch)) is None:
            return np.zeros(len(batch), bool)
        limit = min(filter(None, (self._model.context, self._model.rope_switch)), default=np.inf)
        return np.array([0 < len(own.tokens) < len(own.tokens) + own.most <= limit for own in prompts])

    def _prompts(self, batch: PreparedBatch) -> list[Prompt] | None:
        inputs = self._plain.stock.inputs(batch.batch)
        ids, mask, placed = inputs.pop(IDS, None), inputs.pop(MASK, None), batch.axes.placements.get((IDS,))
        if (
            inputs
            or placed is None
            or ids.ndim != 2
            or ids.is_floating_point()
            or (mask is not None and mask.ndim != 2)
        ):
            return None
        shown = placed.mask() & (True if mask is None else mask.numpy() != 0)
        shown[(np.diff(shown, prepend=False) & shown).sum(1) > 1] = False  # A mask with holes.
        rows = (own[real] for own, real in zip(ids.long().numpy(), shown, strict=True))
        return [Prompt(batch, at, own, self._step.room(len(own))) for at, own in enumerate(rows)]

    def submit(self, batch: PreparedBatch) -> None:
        self._gathered.append(batch)

    def finished(self, wait: bool) -> Iterator[Rows]:
        try:
            while True:
                # Not `yield from`, which would close the work if the caller stops reading.
                while (rows := next(self._work, None)) is not None:
                    yield rows
                is_full = len(self._gathered) >= _GATHERED_BATCHES or sum(map(len, self._gathered)) >= _GATHERED_ROWS
                if not (self._gathered and (wait or is_full)):
                    return
                self._work, self._gathered = self._run(self._gathered), []
        except Exception:
            self.drop()
            raise

    def drop(self) -> None:
        self._gathered, self._work = [], iter(())

    # Choosing what runs together.

    def _run(self, batches: list[PreparedBatch]) -> Iterator[Rows]:
        waiting = dict.fromkeys(prompt for batch in batches for prompt in self._prompts(batch) or ())
        done: list[Prompt] = []
        while waiting:
            try:
                if self._joins_prefix is None:
                    with self._plain.kernels():
                        self._try_out()
                for batch in batches:
                    refuse_unknown_ids(self._model, without_labels(batch.batch))
                for prompt in self._decode(*self._next_group(list(waiting))):
                    done.append(prompt)
                    del waiting[prompt]
                    # A check then has several rows to choose from, and one of them can stand for all. One that ended
                    # at its first token could not, since it has been in no slot.
                    took_steps = prompt.most == 1 or any(len(own.new) > 1 for own in prompt.completions.values())
                    if (took_steps and len(done) * self._samples * 2 >= self._slot_count) or not waiting:
                        yield from self._results(done)
                        done = []
            except NotSharedError:
                raise
            except Exception as error:
                self._shrink(error)

    def _shrink(self, error: Exception) -> None:
        self._plain.transfer.require_alive(error)
        if not is_out_of_memory(error) or not (self._trees.shrink() | (self._slot_count > 1)):
            # A bad row fails again on the next rung, where it can be told from a fault of this one.
            reason = f"decoding fails with {type(error).__name__}: {error}"
            raise NotSharedError(reason, is_sudden=self._joins_prefix is not None) from None
        self._most_slots, self._path = max(self._slot_count // 2, 1), (np.zeros(0, np.int64), [], None)
        if not self._has_shrunk:
            self._has_shrunk = True
            warn(
                f"generation ran out of memory, so fewer rows run at once. Lower {option('max_tokens')} to avoid that."
            )

    def _next_group(self, prompts: list[Prompt]) -> tuple[list[Prompt], int, int]:
        """Rows that suit one width of slot, in the order of their tree; their common prefix; and that width."""
        lengths = np.array([len(prompt.tokens) for prompt in prompts])
        sequences, offsets = Sequences([prompt.tokens for prompt in prompts]), offsets_of(lengths)
        order, needs = sequences.order(offsets), lengths + [prompt.most - 1 for prompt in prompts]

        def common_to(rows: Ints) -> int:
            common = int(sequences.common(offsets[rows], lengths[rows])[1:].min(initial=lengths[rows[0]]))
            is_seen_whole = all(
                window is None or needs[rows].max() <= window for window in self._trees.windows.values()
            )
            return common * bool(self._joins_prefix and is_seen_whole and common >= _SHORTEST_COMMON_PREFIX)

        def slots_for(rows: Ints) -> tuple[int, int, int]:
            width = max(int(needs[rows].max()) - (common := common_to(rows)), 1)
            fitting = self._most_slots if self._most_tokens is None else (self._most_tokens - common) // width
            return max(min(fitting, self._most_slots), 1), common, width

        slots, common, width = slots_for(order)
        is_long = 2 * (needs[order] - common) >= width
        if (~is_long).sum() * self._samples > slots and is_long.any():  # Enough to fill narrower slots of their own.
            slots, common, width = slots_for(order := order[is_long])
        self._slot_count = min(slots, len(order) * self._samples)
        return [prompts[row] for row in order], common, width

    # Decoding.

    def _decode(self, prompts: list[Prompt], common: int, width: int) -> Iterator[Prompt]:
        """Yields each prompt when its last sample has ended."""
        from batchloom.running.executors.slots import Slots

        starts, slots = self._started(prompts), None
        live: list[Sequence | None] = [None] * self._slot_count
        while True:
            for slot in range(len(live)):
                while live[slot] is None and (start := next(starts, None)) is not None:
                    sequence, past, nodes = start
                    if sequence.logits is not None:  # Its first token has ended it.
                        yield from self._ended(sequence)
                        continue
                    if slots is None:
                        prefix = [(keys[:, :, :common].clone(), values[:, :, :common].clone()) for keys, values in past]
                        slots = Slots(past, len(live), width, prefix)
                    slots.fill(slot, past, torch.from_numpy(nodes[common:]))
                    live[slot] = sequence
            while None in live:  # No row is waiting, so the last sequences move into the gaps.
                if (last := live.pop()) is not None and slots is not None:
                    slots.move(len(live), gap := live.index(None), last.length - 1 - common)
                    live[gap] = last
            if slots is None or not (running := list(filter(None, live))):
                return
            self._advance(running, self._logits(running, slots, common))
            for slot, sequence in enumerate(running):
                if sequence.logits is not None:
                    live[slot] = None
                    yield from self._ended(sequence)

    def _ended(self, sequence: Sequence) -> Iterator[Prompt]:
        sequence.prompt.completions[sequence.number] = sequence
        if len(sequence.prompt.completions) == self._samples:
            yield sequence.prompt

    def _started(self, prompts: list[Prompt]) -> Iterator[tuple[Sequence, Past, Ints]]:
        """Each sample with its first token, and where its prompt's keys and values are. A few prompts run at a time."""
        lengths = np.array([len(prompt.tokens) for prompt in prompts])
        sequences, offsets = Sequences([prompt.tokens for prompt in prompts]), offsets_of(lengths)
        added, first = offsets_of(lengths - sequences.common(offsets[:-1], lengths)), 0
        while first < len(prompts):
            room = min(
                added[first] + self._trees.piece, added[first + 1] + min(self._trees.most_keys, 2**40) - lengths[first]
            )
            last = min(max(int(added.searchsorted(room, "right")) - 1, first + 1), first + self._slot_count)
            some, own = prompts[first:last], lengths[first:last]
            tokens, past, states = self._path
            self._path = np.zeros(0, np.int64), [], None
            padded = np.stack([np.pad(prompt.tokens, (0, own.max() - len(prompt.tokens))) for prompt in some])
            tree = Tree.of(padded, own, tokens)
            nodes = [row[:length] for row, length in zip(tree.nodes, own, strict=True)]
            kept = np.unique(np.concatenate(nodes))
            with self._plain.kernels():
                states, layout = self._trees.feed(tree, past, states, kept)
                logits = self._head.logits(states[torch.tensor([row[-1] for row in nodes], device=states.device)])
            for prompt, row, its in zip(some, nodes, logits, strict=True):
                prompt.completions.clear()
                prompt.lay_apart = bool(layout[2, row].any())
                processors = self._processors(prompt)
                for number in range(self._samples):
                    self._advance([sequence := self._sequence(prompt, number, processors)], its[None])
                    yield sequence, past, kept.searchsorted(row)
            self._trees.keep(past, np.isin(kept, on_path := nodes[tree.last]))
            self._path = tree.tokens[on_path], past, states[torch.from_numpy(on_path).to(states.device)]
            first = last

    def _processors(self, prompt: Prompt) -> Any:
        """The logits processors that `generate` would make for this prompt alone, less those of sampling."""
        if not self._has_processors:  # That does not depend on the row, and asking takes milliseconds.
            return None
        ids = torch.from_numpy(prompt.tokens)[None].to(self._device)
        options = self._options.for_generate(self._model, prompt.most) | {
            "custom_generate": lambda *_, logits_processor, **__: logits_processor,
            "cache_implementation": None,
        }
        processors = self._model.inner.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        self._has_processors = bool(processors)
        return processors

    def _sequence(self, prompt: Prompt, number: int, processors: Any) -> Sequence:
        generator = None
        if self._sampler is not None:
            generator = torch.Generator(self._device).manual_seed(sample_seed(self._step.seed, prompt.row_id, number))
        return Sequence(prompt, number, processors, generator)

    def _logits(self, live: list[Sequence], slots: Slots, common: int) -> torch.Tensor:
        from batchloom.running.executors.slots import CommonPrefix

        given = np.array([(sequence.new[-1], sequence.length - 1) for sequence in live])
        width = int(given[:, 1].max()) + 1 - common
        for sequence in live:
            sequence.was_padded |= sequence.length - common < width
        tokens, positions = torch.from_numpy(given).to(self._device)[:, :, None].unbind(1)
        slots.begin_step(positions[:, 0] - common, width)
        own, keys = positions[:, None, None], torch.arange(common, common + width, device=self._device)
        masks = self._trees.masks(keys <= own, own, keys)
        with self._plain.kernels(), CommonPrefix(slots) if common else nullcontext():
            logits: torch.Tensor = self._trees.call(tokens, positions, masks, slots)["logits"][:, -1]
        if common and not slots.has_joined_all:
            raise ValueError("its attention does not take the keys as the cache gives them")
        return logits

    def _advance(self, live: list[Sequence], logits: torch.Tensor) -> None:
        """Choose each sequence's next token. One that ends with it gets its `logits`."""
        logits = scores = logits.float().to(self._device)
        if live[0].processors:
            ids = (torch.tensor([[*own.prompt.tokens.tolist(), *own.new]], device=self._device) for own in live)
            rows = zip(live, ids, logits.clone().split(1), strict=True)  # type: ignore[no-untyped-call]
            scores = torch.cat([own.processors(seen, row) for own, seen, row in rows])
        if not live[0].new:
            live[0].prompt.evidence = float(scores.max() - logits.logsumexp(1))
        if self._sampler is None:
            best, chosen = row_maxima(scores)
        else:
            tokens, scores = self._sampler.noisy(scores, [own.generator for own in live])  # type: ignore[misc]
            best, places = row_maxima(scores)
            chosen = tokens.gather(1, places[:, None])[:, 0]
        if best.isnan().any():  # A mask does not hold NaN back, so it may have come from another row.
            raise NotSharedError("a logit is NaN")
        if self._plain.stock.wants_log_probs:
            found = logits.gather(1, chosen[:, None])[:, 0] - logits.logsumexp(1)
            for sequence, log_prob in zip(live, found.tolist(), strict=True):
                sequence.log_probs.append(log_prob)
        for row, (sequence, token) in enumerate(zip(live, chosen.tolist(), strict=True)):
            sequence.new.append(token)
            sequence.is_finished = self._stops.has_ended(sequence.prompt.tokens, sequence.new)
            if sequence.is_finished or len(sequence.new) >= sequence.prompt.most:
                sequence.logits = logits[row, :LOGIT_COLUMNS].to("cpu", copy=True)

    # Checks, and results.

    def _try_out(self) -> None:
        """Refuse a model that cannot run a tree, and find out whether its attention can be shown a common prefix."""
        from batchloom.running.executors.slots import Slots

        past = self._trees.try_out()
        prompt = Prompt(None, 0, np.zeros(past[0][0].shape[2], np.int64), 2)  # type: ignore[arg-type]
        try:
            self._logits([Sequence(prompt, 0, None, None, [0])], Slots(past, 1, 1, past), len(prompt.tokens))
            self._joins_prefix = True
        except ValueError:
            self._joins_prefix = False

    def _results(self, prompts: list[Prompt]) -> Iterator[Rows]:
        ended = [sequence for prompt in prompts for sequence in prompt.completions.values()]
        reach = np.array([(own.length - 2, len(own.new) > 1, own.was_padded, own.prompt.lay_apart) for own in ended])
        lengths = reach[:, 0] + 1
        for row in self._cover.to_check(reach, lengths, sum(len(own.new) for own in ended)):
            self._compare_alone(ended[row])
        by_batch: dict[PreparedBatch, list[Prompt]] = {}
        for prompt in prompts:
            by_batch.setdefault(prompt.batch, []).append(prompt)
        for batch, own in by_batch.items():
            completions = [[_completion(prompt.completions[n]) for n in range(self._samples)] for prompt in own]
            rows = self._plain.rows_of(batch, [prompt.position for prompt in own], completions)
            notes = rows.chunk.notes[TOTALS]
            notes.update(shared_rows=len(own), positions=notes["real_positions"])
            notes["log_prob_sum"] = sum(prompt.evidence for prompt in own) - len(own)
            yield rows

    def _compare_alone(self, sequence: Sequence) -> None:
        """One pass over the whole sequence gives the last step's logits, which depend on every key and value."""
        try:
            with self._plain.kernels():
                states = self._trees.states(np.array([*sequence.prompt.tokens, *sequence.new[:-1]]))
                alone = self._head.logits(states[-1:])[0, :LOGIT_COLUMNS].float().cpu()
        except Exception as error:
            if is_out_of_memory(error):  # It has no result alone to differ from.
                return
            raise
        if not agree(sequence.logits, alone, self._plain.transfer.is_coarse(self._model)):
            which = dataset_row(sequence.prompt.row_id)
            raise NotSharedError(f"that changes the logits of {which} from those that it has alone", is_wrong=True)


def _completion(sequence: Sequence) -> Completion:
    return Completion(torch.tensor(sequence.new), sequence.is_finished, torch.tensor(sequence.log_probs))
