"""The contract of `executors/base.py`, held against every executor, bare and inside recovery and each rung.

A new executor needs one line in `JOBS`, and is then run in every setting.
"""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import pytest
import torch

import batchloom as bl
from batchloom.core.model import Borrowed, ModelInfo
from batchloom.loading.fetching import Fetched
from batchloom.loading.plan import Budget
from batchloom.running.executors.base import NotSharedError
from batchloom.running.executors.decode import DecodeExecutor
from batchloom.running.executors.device import Transfer, transfer_for
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.ladder import RUNGS
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.executors.prefixes import PrefixExecutor
from batchloom.running.executors.recovery import Recovery
from batchloom.running.inputs.collators import CollatorInfo, for_evaluation
from batchloom.running.inputs.prepared import Preparer
from batchloom.running.loop import ladder_for
from batchloom.running.options import Options
from batchloom.running.run import executor_for, top_rung_for
from tests.simulated_device import simulated
from tests.support import VOCAB, assert_close, in_windows, tiny, token_rows

ROWS = token_rows([9, 4, 17, 6, 12, 4, 17, 8, 2, 5, 5], name=lambda rng, _: str(rng.random()))


def logits_alone(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float()


def log_probs_alone(model, ids):
    return logits_alone(model, ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def windows_alone(model, ids):
    return in_windows(lambda part: logits_alone(model, part), ids, 8, 4)


def as_choices(row):
    ids = row["input_ids"]
    choices = [ids, [*ids[:-1], 7, 8]]
    return {**row, "input_ids": choices, "completion_mask": [[0] + [1] * (len(own) - 1) for own in choices]}


def choices_alone(model, ids):
    return torch.stack([log_probs_alone(model, own).sum() for own in as_choices({"input_ids": ids})["input_ids"]])


def tokens_alone(model, ids):
    return model.generate(torch.tensor([ids], device=model.device), max_new_tokens=4)[0, len(ids) :]


# For each executor: the collator and the step that call for it, the output to keep, and that output for a row alone.
JOBS = {
    "ForwardExecutor": (bl.Collator(), None, "logits", logits_alone),
    "ForwardExecutor, packs": (bl.Collator(pack=True), lambda model, batch: model(**batch), "logits", logits_alone),
    "TaggingExecutor": (bl.Collator(multiple_of=4), None, "logits", windows_alone),
    "LanguageExecutor": (bl.Collator(objective=bl.CausalLM()), None, "token_log_probs", log_probs_alone),
    "LanguageExecutor, packs": (bl.Collator(pack=True), None, "token_log_probs", log_probs_alone),
    "PrefixExecutor": (bl.Collator(objective=bl.CausalLM()), None, "token_log_probs", log_probs_alone),
    "ChoicesExecutor": (bl.Collator(objective=bl.Choices()), None, "log_prob", choices_alone),
    "GenerateExecutor": (bl.Collator(multiple_of=4), bl.Generate(4), "sequences", tokens_alone),
    "DecodeExecutor": (bl.Collator(multiple_of=4), bl.Generate(4), "sequences", tokens_alone),
}
TOP_RUNGS = ("PrefixExecutor", "DecodeExecutor")


def on_rung(name):
    def wrap(executor):
        ladder = ladder_for(executor, top_rung_for(executor) if name == "shared" else None)
        ladder.go_down(name, None)
        return ladder

    return wrap


WRAPPERS = {
    "bare": lambda executor: executor,
    "recovery": lambda executor: Recovery(executor, executor.model),
    **{rung.name: on_rung(rung.name) for rung in RUNGS},
}


class Setting(NamedTuple):
    device: str = "cpu"
    dtype: torch.dtype | None = None
    context: Any = contextlib.nullcontext
    tolerance: float = 2e-5


def autocast(device, dtype):
    return functools.partial(torch.autocast, device, dtype)


SETTINGS = {
    "float32": Setting(),
    "bfloat16": Setting(dtype=torch.bfloat16, tolerance=0.04),
    "float16": Setting(dtype=torch.float16, tolerance=0.01),
    "autocast": Setting(context=autocast("cpu", torch.bfloat16), tolerance=0.04),
    "simulated cuda": Setting("cuda", context=functools.partial(simulated, "cuda")),
    "simulated mps": Setting("mps", context=functools.partial(simulated, "mps")),
    "cuda float32": Setting("cuda", tolerance=2e-4),
    "cuda bfloat16": Setting("cuda", torch.bfloat16, tolerance=0.06),
    "cuda float16": Setting("cuda", torch.float16, tolerance=0.02),
    "cuda autocast": Setting("cuda", context=autocast("cuda", torch.bfloat16), tolerance=0.06),
}


def cases():
    """Every wrapper in float32 and on a GPU. Elsewhere the executor bare, and inside all of them at once."""
    for job, (name, setting) in itertools.product(JOBS, SETTINGS.items()):
        is_real_gpu = name.startswith("cuda")
        wrappers = WRAPPERS if name == "float32" or is_real_gpu else ("bare", RUNGS[0].name)
        # Those are a rung themselves, and this one gets its rows from a ladder.
        if job in (*TOP_RUNGS, "ChoicesExecutor"):
            wrappers = ["bare"] if job in TOP_RUNGS else [own for own in wrappers if own not in ("bare", "recovery")]
        for wrapper, behind in itertools.product(wrappers, [0, 1] if name == "float32" else [0]):
            marks = [pytest.mark.cuda] * is_real_gpu
            yield pytest.param((job, wrapper, setting, behind), id=f"{job}-{wrapper}-{name}-{behind}", marks=marks)


@functools.cache
def reference_model(setting):
    model = tiny("llama", "ForCausalLM").to(setting.device)
    for weight in model.parameters():  # Not `model.to`, which would round the rotary frequencies too.
        weight.data = weight.data.to(setting.dtype or torch.float32)
    return model


@functools.cache
def expected(job, setting, row):
    """Call it inside the setting's context."""
    return JOBS[job][3](reference_model(setting), ROWS[row]["input_ids"]).cpu()


class Subject:
    def __init__(self, job, wrapper, model, transfer, setting):
        collator, step, self.name, _ = JOBS[job]
        self._expected, self._tolerance = functools.partial(expected, job, setting), setting.tolerance
        info, options = (
            ModelInfo.of(model),
            Options(keep=(self.name, "name"), step=step, context=8 if job == "TaggingExecutor" else None),
        )
        collator = CollatorInfo.of(for_evaluation(collator, info))
        self.base = executor_for(info, collator, options, transfer)
        self.base = top_rung_for(self.base) if job in TOP_RUNGS else self.base
        self.executor, self._preparer = WRAPPERS[wrapper](self.base), Preparer(collator, options.names)
        self._budget = Budget(64, None) if wrapper == "shared" else None
        self._as_row = as_choices if job == "ChoicesExecutor" else dict

    def submit(self, ids, rows=ROWS):
        batch = self._preparer.prepare(Fetched(list(ids), [self._as_row(rows[row]) for row in ids]))
        batch.budget = self._budget
        self.executor.submit(batch)

    def assert_as_alone(self, finished, ids):
        assert sorted(row for rows in finished for row in rows.row_ids) == sorted(ids)
        for rows in finished:
            for position, row in enumerate(rows.row_ids):
                assert rows.chunk.columns["name",][position] == ROWS[row]["name"]
                assert_close(rows.chunk.columns[self.name,][position], self._expected(row), self._tolerance)


@pytest.fixture(params=list(cases()))
def subject(request, monkeypatch):
    job, wrapper, setting, batches_behind = request.param
    monkeypatch.setattr(Transfer, "depth", batches_behind)
    model = tiny("llama", "ForCausalLM")
    with setting.context():
        borrowed = Borrowed(model, setting.device, setting.dtype)
        with borrowed.active():
            made = Subject(job, wrapper, model, transfer_for(borrowed.device, borrowed.input_dtype), setting)
            assert type(made.base).__name__ == job.partition(",")[0]
            yield made


def test_every_executor_has_a_job_here():
    kinds = {
        ForwardExecutor,
        PrefixExecutor,
        DecodeExecutor,
        *ForwardExecutor.__subclasses__(),
        *LanguageExecutor.__subclasses__(),
    }
    assert {kind.__name__ for kind in kinds} == {job.partition(",")[0] for job in JOBS}


def test_each_row_comes_out_once_with_its_results_alone(subject):
    finished = list(subject.executor.finished(wait=True))
    for ids in ([7, 0, 3], [8], [10, 9], [6, 5, 4, 2, 1]):
        subject.submit(ids)
        finished += subject.executor.finished(wait=False)
    finished += subject.executor.finished(wait=True)
    subject.assert_as_alone(finished, range(len(ROWS)))


def test_reading_may_stop_after_any_rows(subject):
    for ids in ([0, 1, 5], [2, 3], [4]):
        subject.submit(ids)
    subject.assert_as_alone(list(iter(lambda: next(subject.executor.finished(wait=True), None), None)), range(6))


def test_after_an_error_it_holds_no_rows_and_goes_on(subject):
    subject.submit([0, 1], [ROWS[0], {**ROWS[1], "input_ids": [5, VOCAB]}])
    subject.submit([2, 3])
    with pytest.raises(
        (IndexError, NotSharedError, bl.BatchError) if subject.executor is subject.base else bl.BatchError
    ):
        list(subject.executor.finished(wait=True))
    assert list(subject.executor.finished(wait=True)) == []
    subject.submit([3, 4])
    subject.assert_as_alone(list(subject.executor.finished(wait=True)), [3, 4])
