"""A call lets go of its workers and of the model when it ends. The garbage collector would be too late for both."""

import gc
import multiprocessing
import weakref
from itertools import islice

import pytest

import batchloom as bl
from batchloom.hf import Trainer
from tests.hosts.test_trainer_evaluation import Stream
from tests.hosts.trainers import arguments
from tests.running import test_executors
from tests.support import a_class, tiny, token_rows

ROWS = token_rows([3, 4, 7, 5, 6, 2] * 20, label=a_class)
OPTIONS = {"batch_size": 4, "num_workers": 1}


@pytest.fixture(autouse=True)
def without_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def stopping_with(error):
    def step(model, batch):
        if 50 in batch.row_ids:
            raise error
        return model(**batch)

    def call(model, rows):
        with pytest.raises(bl.BatchError if error is ValueError else error):
            bl.evaluate(model, rows, step=step, **OPTIONS)

    return call


def trainer(model, rows):
    options = arguments(dataloader_num_workers=1, max_steps=2)
    made = Trainer(model, options, bl.Collator(), ROWS, max_tokens=32)
    made.train()
    made.evaluate(ROWS if rows is ROWS else Stream(ROWS))


CALLS = {
    "evaluate": lambda model, rows: bl.evaluate(model, rows, **OPTIONS),
    "a row fails": stopping_with(ValueError),
    "Ctrl-C": stopping_with(KeyboardInterrupt),
    "predict": lambda model, rows: list(bl.predict(model, rows, **OPTIONS)),
    "predict, left early": lambda model, rows: next(bl.predict(model, rows, **OPTIONS)),
    "a loader, left early": lambda _, rows: list(islice(bl.loader(rows, **OPTIONS), 3)),
    "a loader that keeps them": lambda _, rows: list(bl.loader(rows, persistent_workers=True, **OPTIONS)),
    "Trainer": trainer,
}


@pytest.mark.parametrize("source", [lambda rows: rows, iter], ids=["list", "stream"])
@pytest.mark.parametrize("call", CALLS)
def test_no_worker_outlives_the_call(call, source):
    before = set(multiprocessing.active_children())
    CALLS[call](tiny("bert", "ForSequenceClassification", num_labels=3), source(ROWS))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("call", ["evaluate", "evaluate to disk", "resume", "predict"])
@pytest.mark.parametrize("job", test_executors.JOBS)
def test_the_model_is_freed_while_its_results_live(job, call, tmp_path):
    collator, step, keep, _ = test_executors.JOBS[job]
    rows = [*map(test_executors.as_choices if job == "ChoicesExecutor" else dict, test_executors.ROWS * 2)]
    model = tiny("llama", "ForCausalLM")
    options = {"step": step, "keep": keep, "share": job in test_executors.TOP_RUNGS}
    weights = weakref.ref(model.lm_head.weight)
    if call == "predict":
        results = list(bl.predict(model, iter(rows), collator, **options))
    for _ in range({"predict": 0, "resume": 2}.get(call, 1)):
        results = bl.evaluate(model, rows, collator, out=None if call == "evaluate" else tmp_path, **options)
    del model
    assert (len(results), weights() is None) == (len(rows), True)
