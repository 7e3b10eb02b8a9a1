"""The contract of `executors/base.py`, held against every executor, bare and inside recovery and each rung."""

import itertools

import pytest
import torch

import batchloom as bl
from batchloom.core.model import Borrowed, ModelInfo
from batchloom.loading.fetching import Fetched
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.ladder import RUNGS, Ladder
from batchloom.running.executors.recovery import Recovery
from batchloom.running.inputs.collators import CollatorInfo, for_evaluation
from batchloom.running.inputs.prepared import Preparer
from batchloom.running.options import Options
from batchloom.running.run import executor_for
from tests.support import VOCAB, alone, assert_close, tiny, token_rows

ROWS = token_rows([9, 4, 17, 6, 12, 4, 17, 8, 2, 5, 5], name=lambda rng, _: str(rng.random()))


def logits_alone(model, ids):
    return alone(model, {"input_ids": ids}).logits[0]


def log_probs_alone(model, ids):
    return logits_alone(model, ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def tokens_alone(model, ids):
    return model.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :]


# For each executor: the collator and the step that call for it, the output to keep, and that output for a row alone.
JOBS = {
    "ForwardExecutor": (bl.Collator(), None, "logits", logits_alone),
    "ForwardExecutor, packs": (bl.Collator(pack=True), lambda model, batch: model(**batch), "logits", logits_alone),
    "LanguageExecutor": (bl.Collator(objective=bl.CausalLM()), None, "token_log_probs", log_probs_alone),
    "LanguageExecutor, packs": (bl.Collator(pack=True), None, "token_log_probs", log_probs_alone),
    "GenerateExecutor": (bl.Collator(multiple_of=4), bl.Generate(4), "sequences", tokens_alone),
}


def on_rung(name):
    def wrap(executor):
        ladder = Ladder(executor, check=True)
        ladder.go_down(name, None)
        return ladder

    return wrap


WRAPPERS = {
    "bare": lambda executor: executor,
    "recovery": lambda executor: Recovery(executor, executor.model),
    **{rung.name: on_rung(rung.name) for rung in RUNGS},
}


class Subject:
    def __init__(self, job, wrapper):
        collator, step, self.name, self._alone = JOBS[job]
        self.model = tiny("llama", "ForCausalLM")
        info, options = ModelInfo.of(self.model), Options(keep=(self.name, "name"), step=step)
        collator = CollatorInfo.of(for_evaluation(collator, info))
        self.base = executor_for(info, collator, options, Transfer(torch.device("cpu"), None))
        self.executor, self._preparer = WRAPPERS[wrapper](self.base), Preparer(collator, options.names)

    def submit(self, ids, rows=ROWS):
        self.executor.submit(self._preparer.prepare(Fetched(list(ids), [rows[row] for row in ids])))

    def assert_as_alone(self, finished, ids):
        assert sorted(row for rows in finished for row in rows.row_ids) == sorted(ids)
        for rows in finished:
            for position, row in enumerate(rows.row_ids):
                assert rows.chunk.columns["name",][position] == ROWS[row]["name"]
                assert_close(rows.chunk.columns[self.name,][position], self._alone(self.model, ROWS[row]["input_ids"]))


@pytest.fixture(params=itertools.product(JOBS, WRAPPERS, [0, 1]), ids=lambda param: "-".join(map(str, param)))
def subject(request, monkeypatch):
    job, wrapper, batches_behind = request.param
    monkeypatch.setattr(Transfer, "depth", batches_behind)
    made = Subject(job, wrapper)
    assert type(made.base).__name__ == job.partition(",")[0]
    with Borrowed(made.model, None, None).active():
        yield made


def test_every_executor_has_a_job_here():
    kinds = {ForwardExecutor, *ForwardExecutor.__subclasses__()}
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
    with pytest.raises(IndexError if subject.executor is subject.base else bl.BatchError):
        list(subject.executor.finished(wait=True))
    assert list(subject.executor.finished(wait=True)) == []
    subject.submit([3, 4])
    subject.assert_as_alone(list(subject.executor.finished(wait=True)), [3, 4])
