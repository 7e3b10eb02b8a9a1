"""Workers end with the call that started them. Left to the garbage collector, each would stall it for five seconds."""

import gc
import multiprocessing
from itertools import islice

import pytest

import batchloom as bl
from batchloom.hf import Trainer
from tests.hosts.test_trainer_evaluation import Stream
from tests.hosts.trainers import arguments
from tests.support import a_class, tiny, token_rows

ROWS = token_rows([3, 4, 7, 5, 6, 2] * 20, label=a_class)
OPTIONS = {"batch_size": 4, "num_workers": 1}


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
    gc.disable()
    try:
        CALLS[call](tiny("bert", "ForSequenceClassification", num_labels=3), source(ROWS))
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()
